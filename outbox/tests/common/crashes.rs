//! An instance dies between the database's commit and the broker's.

use std::time::Duration;

use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{HostedRelay, Message, MessageContext, ServiceBusClient, Value};

use super::rig::{App, Rig, bodies, soon, until};

async fn crash_after_one_payment(atomic: bool) -> Rig {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    rig.crash_after(1, move |client, app| {
        let builder = client.processor("payments");
        let builder = if atomic { builder.atomic() } else { builder };
        builder.process_message(|context| app.book_and_announce(context))
    })
    .await;
    rig
}

#[tokio::test]
async fn the_redelivery_sends_what_was_stored_without_the_handler() {
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    for atomic in [false, true] {
        let rig = Rig::new().await;
        let mut payment = Message::new("a").with_message_id("a");
        TraceContext::parse(TRACE, None).unwrap().inject(&mut payment);
        rig.payments.send(payment).unwrap();
        rig.crash_after(1, move |client, app| {
            let builder = client.processor("payments");
            let builder = if atomic { builder.atomic() } else { builder };
            builder.process_message(|context| async move {
                app.book(&context).await?;
                let event = Message::new("first").with_message_id(7_u64).with_property("n", 1_u8);
                context.send("events", event)?;
                Ok(context.send("events", "second")?)
            })
        })
        .await;
        rig.payments.expire_locks();
        rig.drain(if atomic { rig.bookkeeper().atomic() } else { rig.bookkeeper() }).await;

        assert_eq!((rig.app.calls(), rig.rows("outputs").await), (1, 0));
        assert_eq!(bodies(&rig.events), ["first", "second"]);
        let event = rig.events.messages().remove(0);
        assert_eq!(event.raw_message_id(), Some(Value::U64(7)));
        assert_eq!(event.property("n"), Some(&Value::U8(1)));
        assert_eq!(event.property("traceparent").unwrap().as_str().unwrap()[..35], TRACE[..35]);
    }
}

#[tokio::test]
async fn a_senders_duplicate_neither_sends_nor_deletes_the_stored_outputs() {
    let rig = crash_after_one_payment(true).await;
    let replay = rig.take_for_replay().await;
    rig.pay("a", "a");
    rig.drain(rig.bookkeeper().atomic()).await;
    assert_eq!((rig.events.messages().len(), rig.rows("outputs").await), (0, 1));

    rig.payments.send(replay).unwrap();
    rig.drain(rig.bookkeeper().atomic()).await;
    assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["a".into()], 1));
}

#[tokio::test]
async fn atomic_outputs_are_never_swept_and_wait_for_the_replay() {
    let rig = crash_after_one_payment(true).await;
    let replay = rig.take_for_replay().await;
    rig.age("outputs", 600).await;
    let relay = rig.app.outbox.relay(&rig.client);
    relay.start().await.unwrap();
    until(async || relay.health().held_outputs == 1 || !rig.events.messages().is_empty()).await;
    relay.close().await;
    assert_eq!(rig.events.messages().len(), 0);

    rig.payments.send(replay).unwrap();
    rig.drain(rig.bookkeeper().atomic()).await;
    assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["a".into()], 1));
}

#[tokio::test]
async fn held_outputs_whose_message_is_gone_leave_once_an_operator_lets_them() {
    let rig = crash_after_one_payment(true).await;
    rig.take_for_replay().await;
    rig.age("outputs", 600).await;
    rig.execute("UPDATE @servicebus_outputs SET state = 'unsent' WHERE state = 'held'").await;
    let relay = rig.app.outbox.relay(&rig.client);
    relay.start().await.unwrap();
    soon(rig.broker.wait_until(|| bodies(&rig.events) == ["a"])).await;
}

#[tokio::test]
async fn other_outputs_are_swept_under_the_id_that_a_replay_gives_them() {
    let rig = crash_after_one_payment(false).await;
    let replay = rig.take_for_replay().await;
    rig.age("outputs", 600).await;
    let relay = rig.app.outbox.relay(&rig.client);
    relay.start().await.unwrap();
    soon(rig.broker.wait_until(|| rig.events.counts().available == 1)).await;
    relay.close().await;

    rig.payments.send(replay).unwrap();
    rig.drain(rig.bookkeeper()).await;
    let events = rig.events.messages();
    assert_eq!((events.len(), rig.app.calls()), (2, 1));
    assert_eq!(events[0].message_id(), events[1].message_id());
}

#[tokio::test]
async fn two_replays_of_one_message_in_a_batch_lose_nothing() {
    let rig = crash_after_one_payment(false).await;
    let replay = rig.take_for_replay().await;
    rig.payments.send_all([replay.clone(), replay]).unwrap();
    let wait = Duration::from_millis(100);
    rig.drain(rig.processor().process_batch(2, wait, |_| async { Err("not to be called".into()) }))
        .await;
    assert_eq!((bodies(&rig.events)[0].as_str(), rig.reasons().len()), ("a", 0));
}

#[tokio::test]
async fn a_sessions_state_and_order_survive() {
    for atomic in [false, true] {
        let processor = move |client: ServiceBusClient, app: App| {
            let builder = client.session_processor("steps").unit_of_work(app.outbox.clone());
            let builder = if atomic { builder.atomic() } else { builder };
            builder.process_message(|context: MessageContext| async move {
                app.book(&context).await?;
                let so_far: String = context.session_state_json().await?.unwrap_or_default();
                let so_far = so_far + context.message().text()?;
                context.set_session_state_json(&so_far).await?;
                Ok(context.send("events", so_far)?)
            })
        };
        let rig = Rig::new().await;
        let step = |id: &str| Message::new(id).with_message_id(id).with_session_id("s");
        rig.entity("steps").send_all(["a", "b", "a", "c"].map(step)).unwrap();
        rig.crash_after(1, processor).await;
        rig.entity("steps").expire_locks();
        rig.drain(processor(rig.client.clone(), rig.app.clone())).await;

        assert_eq!(rig.bookings().await, ["a", "b", "c"]);
        assert_eq!(bodies(&rig.events), ["a", "ab", "abc"]);
        assert_eq!(rig.entity("steps").session_state("s").unwrap(), "\"abc\"");
    }
}
