//! A session's state follows what was committed, and a replay never puts an older one back.

use std::{sync::Arc, time::Duration};

use servicebus_broker::{Condition, Fault, Operation};
use servicebus_processor::{Message, ProcessorBuilder, ReceivedMessage, RetryPolicy};

use super::rig::{Rig, bodies};

/// Adds each step to the state. The output of "c" alone goes to "ordered".
fn stepper(rig: &Rig, atomic: bool, batch: usize) -> ProcessorBuilder {
    let app = rig.app.clone();
    let builder = rig.client.session_processor("steps").unit_of_work(app.outbox.clone());
    let builder = if atomic { builder.atomic() } else { builder };
    let builder = builder.retry(RetryPolicy::in_place().max_attempts(1));
    builder.process_batch(batch, Duration::from_millis(200), move |batch| async move {
        for context in batch {
            app.book(&context).await?;
            let text = context.message().text()?;
            let so_far: String = context.session_state_json().await?.unwrap_or_default();
            context.set_session_state_json(&(so_far + text)).await?;
            let to = if text == "c" { "ordered" } else { "events" };
            context.send(to, Message::new(text).with_session_id("s"))?;
        }
        Ok(())
    })
}

fn step(id: &str) -> Message {
    Message::new(id).with_message_id(id).with_session_id("s")
}

fn replay(dead: &ReceivedMessage) -> Message {
    dead.copy_for_replay(&"steps".into(), &"steps".into())
}

fn refusal() -> Fault {
    Fault::refuse(Operation::Send, Condition::NotAllowed).on("ordered")
}

async fn crash_after_step_a(rig: &Rig, atomic: bool) {
    rig.crash_after(1, move |client, app| {
        let builder = client.session_processor("steps");
        let builder = if atomic { builder.atomic() } else { builder };
        builder.process_message(|context| async move {
            context.set_session_state_json(&"a").await?;
            app.book_and_announce(context).await
        })
    })
    .await;
    rig.entity("steps").expire_locks();
}

#[tokio::test]
async fn a_committed_step_that_dies_leaves_its_state_and_its_replay_only_sends() {
    for (atomic, batch) in [(false, 3), (true, 3), (false, 1), (true, 1)] {
        let rig = Rig::new().await;
        let (steps, refusal) = (rig.entity("steps"), rig.broker.inject(refusal()));
        steps.send_all(["a", "b", "c"].map(step)).unwrap();
        rig.drain(stepper(&rig, atomic, batch)).await;
        assert_eq!(steps.session_state("s").unwrap(), "\"abc\"");

        refusal.clear();
        steps.send(step("d")).unwrap();
        steps.send_all(steps.dead_letters().iter().map(replay)).unwrap();
        rig.drain(stepper(&rig, atomic, batch)).await;
        assert_eq!(steps.session_state("s").unwrap(), "\"abcd\"");
        assert_eq!(rig.bookings().await, ["a", "b", "c", "d"]);
        assert_eq!(bodies(&rig.entity("ordered")), ["c"]);
    }
}

#[tokio::test]
async fn a_replay_that_is_the_first_to_commit_stores_its_state_after_a_crash() {
    for atomic in [false, true] {
        let rig = Rig::new().await;
        let steps = rig.entity("steps");
        steps.send(step("a")).unwrap();
        let failing = rig.client.session_processor("steps");
        let failing = failing.retry(RetryPolicy::in_place().max_attempts(1));
        rig.drain(failing.process_message(|_| async { Err("not yet".into()) })).await;

        steps.send(replay(&steps.dead_letters()[0])).unwrap();
        crash_after_step_a(&rig, atomic).await;
        rig.drain(stepper(&rig, atomic, 1)).await;
        assert_eq!((steps.session_state("s").unwrap(), rig.app.calls()), ("\"a\"".into(), 1));
    }
}

/// The step "a" is committed, its instance is killed, and it dies before another can take it.
async fn with_a_dead_committed_step(atomic: bool) -> Rig {
    let rig = Rig::new().await;
    let steps = rig.entity("steps");
    steps.send(step("a")).unwrap();
    crash_after_step_a(&rig, atomic).await;
    let session = rig.client.receiver("steps").accept_session("s").await.unwrap();
    let dying = session.receive(1, Duration::from_secs(30)).await.unwrap();
    session.dead_letter(&dying[0], "MaxDeliveryCountExceeded").await.unwrap();
    assert_eq!(steps.session_state("s"), None);
    session.close().await;
    rig
}

#[tokio::test]
async fn the_next_step_finds_the_state_of_one_that_died_after_a_crash() {
    for atomic in [false, true] {
        let rig = with_a_dead_committed_step(atomic).await;
        rig.entity("steps").send(step("b")).unwrap();
        rig.drain(stepper(&rig, atomic, 1)).await;
        assert_eq!(rig.entity("steps").session_state("s").unwrap(), "\"ab\"");
        assert_eq!(rig.rows("states").await, 0);
    }
}

#[tokio::test]
async fn the_opening_hook_finds_that_state_too() {
    let rig = with_a_dead_committed_step(false).await;
    rig.entity("steps").send(step("b")).unwrap();
    let hooked = stepper(&rig, false, 1).on_session_open(|session| async move {
        let so_far: String = session.session_state_json().await?.unwrap_or_default();
        Ok(session.set_session_state_json(&(so_far + "-")).await?)
    });
    rig.drain(hooked).await;
    assert_eq!(rig.entity("steps").session_state("s").unwrap(), "\"a-b\"");
}

#[tokio::test]
async fn no_state_stays_pending_to_undo_the_closing_hook() {
    let rig = Arc::new(Rig::new().await);
    rig.entity("steps").send(step("a")).unwrap();
    let seen = rig.clone();
    let hooked = stepper(&rig, false, 1).on_session_close(|session| async move {
        session.clear_session_state().await?;
        Ok(session.set_session_state_json(&seen.rows("states").await).await?)
    });
    rig.drain(hooked).await;
    assert_eq!(rig.entity("steps").session_state("s").unwrap(), "0");
}

#[tokio::test]
async fn a_state_that_is_too_large_for_the_broker_does_not_stop_its_session() {
    let rig = Rig::new().await;
    let (steps, app) = (rig.entity("steps"), rig.app.clone());
    steps.send_all(["a", "b"].map(step)).unwrap();
    let builder = rig.client.session_processor("steps").unit_of_work(app.outbox.clone());
    rig.drain(builder.process_message(|context| async move {
        let size = if app.book(&context).await? == 1 { 2 << 20 } else { 1 };
        Ok(context.set_session_state(vec![b'x'; size]).await?)
    }))
    .await;
    assert_eq!((steps.session_state("s").unwrap(), rig.app.calls()), ("x".into(), 2));
    let dead = steps.dead_letters();
    assert_eq!(dead.iter().map(|it| it.text().unwrap()).collect::<Vec<_>>(), ["a"]);
}
