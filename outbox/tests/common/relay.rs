//! What is noted in a caller's transaction is sent if that commits, in order for each session.

use servicebus_broker::{Condition, Fault, Operation, Queue};
use servicebus_outbox::Relay;
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{Entity, ErrorKind, HealthState, Host, HostedRelay, Message};
use sqlx::Pool;

use super::rig::{Rig, bodies, soon, until};
use crate::DB;

async fn start(rig: &Rig) -> Relay<DB> {
    let relay = rig.app.outbox.relay(&rig.client);
    relay.start().await.unwrap();
    relay
}

fn step(session: &str, body: impl Into<Message>) -> (&'static str, Message) {
    ("ordered", body.into().with_session_id(session))
}

fn of_session(rig: &Rig, session: &str) -> Vec<String> {
    let messages = rig.entity("ordered").messages();
    let own = messages.iter().filter(|message| message.session_id() == Some(session));
    own.map(|message| message.text().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn only_what_is_committed_is_sent_with_its_trace() {
    const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let rig = Rig::new().await;
    let _relay = start(&rig).await;
    for (body, commits) in [("rolled back", false), ("committed", true)] {
        let mut transaction = rig.pool.begin().await.unwrap();
        let noting = rig.app.outbox.send(&mut transaction, "events", body);
        TraceContext::parse(TRACE, None).unwrap().scope(noting).await.unwrap();
        if commits {
            transaction.commit().await.unwrap();
        }
    }
    until(async || rig.rows("outbox").await == 0).await;
    assert_eq!(bodies(&rig.events), ["committed"]);
    assert_eq!(rig.events.messages()[0].property("traceparent").unwrap().as_str(), Some(TRACE));
}

#[tokio::test]
async fn what_can_never_be_sent_is_refused_at_once() {
    let rig = Rig::new().await;
    let (outbox, mut transaction) = (&rig.app.outbox, rig.pool.begin().await.unwrap());
    let refusal = outbox.send(&mut transaction, Entity::subscription("t", "s"), "x").await;
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::NotAllowed);
    let refusal = outbox.send(&mut transaction, "", "x").await;
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidConfiguration);
    let long_id = Message::new("x").with_message_id("i".repeat(200));
    let refusal = outbox.send(&mut transaction, "events", long_id).await;
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[tokio::test]
async fn a_message_that_is_sent_again_has_the_same_id() {
    let rig = Rig::new().await;
    rig.note([("events", Message::new("once"))]).await;
    rig.execute("CREATE TABLE @kept AS SELECT * FROM @servicebus_outbox").await;
    let _relay = start(&rig).await;
    until(async || rig.rows("outbox").await == 0).await;
    // As after a crash between the broker's answer and the deletion.
    let columns = "lane, destination, message";
    rig.execute(&format!("INSERT INTO @servicebus_outbox ({columns}) SELECT {columns} FROM @kept"))
        .await;
    soon(rig.broker.wait_until(|| rig.events.counts().available == 2)).await;
    let events = rig.events.messages();
    assert_eq!(events[0].message_id().unwrap(), events[1].message_id().unwrap());
}

#[tokio::test]
async fn several_relays_keep_each_sessions_order() {
    let rig = Rig::new().await;
    let other = rig.app_on(Pool::connect_lazy_with(rig.database.options.clone())).await;
    let (_ours, theirs) = (start(&rig).await, other.outbox.relay(&rig.client));
    theirs.start().await.unwrap();
    for round in 0..3 {
        let numbers = round * 500..(round + 1) * 500;
        rig.note(numbers.map(|n| step(&(n % 20).to_string(), n.to_string()))).await;
    }
    until(async || rig.rows("outbox").await == 0).await;
    for session in 0..20 {
        let (mut arrived, mut seen) = (of_session(&rig, &session.to_string()), Vec::new());
        arrived.retain(|body| {
            !seen.contains(body) && {
                seen.push(body.clone());
                true
            }
        });
        assert_eq!(arrived, Vec::from_iter((session..1500).step_by(20).map(|n| n.to_string())));
    }
}

#[tokio::test]
async fn a_row_that_cannot_be_sent_holds_up_only_its_own_session() {
    let rig = Rig::new().await;
    let too_large = || vec![0; 2 << 20];
    rig.note([step("held", "1"), step("held", too_large()), step("held", "3")]).await;
    rig.note([("events", Message::new(too_large())), ("events", Message::new("fine"))]).await;
    rig.note([("ordered", Message::new("has no session"))]).await;
    rig.note((0..100).map(|session| step(&session.to_string(), "fine"))).await;
    let relay = start(&rig).await;
    until(async || rig.rows("outbox").await == 4).await;
    rig.note([step("held", "4"), step("0", "later")]).await;
    until(async || rig.rows("outbox").await == 5 && relay.health().cause.is_some()).await;

    assert_eq!(
        (of_session(&rig, "held"), bodies(&rig.events)),
        (vec!["1".into()], vec!["fine".into()])
    );
    assert_eq!(of_session(&rig, "0"), ["fine", "later"]);
    let health = relay.health();
    assert_eq!((health.state, health.oldest_row.is_some()), (HealthState::Stalled, true));

    rig.execute("DELETE FROM @servicebus_outbox WHERE attempts > 0").await;
    until(async || rig.rows("outbox").await == 0 && relay.health().is_working()).await;
    assert_eq!(of_session(&rig, "held"), ["1", "3", "4"]);
}

#[tokio::test]
async fn no_lane_waits_again_for_a_silent_destination() {
    let rig = Rig::new().await;
    let silence = rig.broker.inject(Fault::hold(Operation::Send).on("events"));
    rig.note([("events", Message::new("first"))]).await;
    let relay = start(&rig).await;
    // The lane has given up on it, and its retry is waiting.
    soon(silence.wait_for_hits(2)).await;

    // These sessions are in every lane.
    let steps = || (0..100).map(|session| step(&session.to_string(), "fine"));
    rig.note(steps().chain([("events", Message::new("second"))])).await;
    until(async || rig.rows("outbox").await == 2).await;
    assert_eq!((rig.entity("ordered").messages().len(), silence.hits()), (100, 2));

    silence.clear();
    until(async || rig.rows("outbox").await == 0 && relay.health().is_working()).await;
    rig.note([("events", Message::new("third"))]).await;
    relay.close().await;
    assert!(bodies(&rig.events).ends_with(&["second".into(), "third".into()]));
}

#[tokio::test]
async fn no_retry_waits_for_a_silent_destination() {
    let rig = Rig::new().await;
    let silence = rig.broker.inject(Fault::hold(Operation::Send).on("events"));
    rig.note([("events", Message::new("unanswered"))]).await;
    rig.execute("UPDATE @servicebus_outbox SET lane = -1, attempts = 1, not_before = at").await;
    let _relay = start(&rig).await;
    soon(silence.wait_for_hits(1)).await;

    rig.broker.inject(Fault::refuse(Operation::Send, Condition::NotAllowed).on("ordered").times(1));
    rig.note([step("s", "refused")]).await;
    let refused = "SELECT destination FROM @servicebus_outbox WHERE attempts > 0";
    until(async || rig.column(refused).await.len() == 2).await;
    rig.note([step("s", "behind")]).await;
    until(async || rig.rows("outbox").await == 1).await;
    assert_eq!(of_session(&rig, "s"), ["refused", "behind"]);
    let still_waiting = "SELECT destination FROM @servicebus_outbox WHERE attempts = 1";
    assert_eq!(rig.column(still_waiting).await, ["events"]);
}

#[tokio::test]
async fn a_session_goes_on_in_order_once_its_queue_exists() {
    let rig = Rig::new().await;
    let to_late = |n: u32| ("late", Message::new(n.to_string()).with_session_id("s"));
    let relay = start(&rig).await;
    rig.note((0..3).map(to_late)).await;
    until(async || relay.health().state == HealthState::Stalled).await;
    assert!(relay.health().cause.unwrap().to_string().contains("sending to \"late\""));
    rig.note((3..6).map(to_late)).await;

    let late = rig.broker.add_queue(Queue::new("late").requires_session()).unwrap();
    rig.note((6..9).map(to_late)).await;
    until(async || rig.rows("outbox").await == 0).await;
    assert_eq!(bodies(&late), Vec::from_iter((0..9).map(|n| n.to_string())));
}

#[tokio::test]
async fn a_session_that_is_freed_during_a_round_is_not_set_aside_again() {
    let rig = Rig::new().await;
    rig.note([step("held", "refused"), step("held", "next"), step("other", "slow")]).await;
    // One round reads both sessions, and finds the first held up.
    rig.execute(
        "UPDATE @servicebus_outbox SET lane = 0; UPDATE @servicebus_outbox SET lane = -1 \
         WHERE id = (SELECT min(id) FROM @servicebus_outbox)",
    )
    .await;
    let held = rig.broker.inject(Fault::hold(Operation::Send));
    let relay = start(&rig).await;
    soon(held.wait_for_hits(1)).await;
    rig.execute("DELETE FROM @servicebus_outbox WHERE lane = -1").await;

    // A close sends what is in the lanes, and leaves what is set aside.
    tokio::join!(biased; relay.close(), async { held.clear() });
    assert_eq!(of_session(&rig, "held"), ["next"]);
}

#[tokio::test]
async fn an_unreadable_row_is_set_aside_with_the_cause() {
    let rig = Rig::new().await;
    rig.note([("events", Message::new("spoilt"))]).await;
    rig.execute("UPDATE @servicebus_outbox SET message = (SELECT substr(message, 1, 9))").await;
    rig.note([("events", Message::new("fine"))]).await;
    let relay = start(&rig).await;
    until(async || relay.health().cause.is_some()).await;
    assert!(relay.health().cause.unwrap().to_string().contains("cannot be read"));
    assert_eq!((bodies(&rig.events), rig.rows("outbox").await), (vec!["fine".into()], 1));
}

#[tokio::test]
async fn a_host_runs_it_and_its_close_sends_what_was_committed_last() {
    let rig = Rig::new().await;
    let host = Host::new().with(rig.app.outbox.relay(&rig.client));
    assert!(!host.health().ready);
    let report = host.run_until(async {
        let health = serde_json::to_value(host.health()).unwrap();
        assert_eq!((&health["ready"], &health["live"]), (&true.into(), &true.into()));
        assert_eq!(health["relays"][0]["state"], "running");
        let mut transaction = rig.pool.begin().await.unwrap();
        rig.app.outbox.send(&mut transaction, "events", "last").await.unwrap();
        transaction.commit().await.unwrap();
    });
    assert!(soon(report).await.unwrap().is_clean());
    assert_eq!(bodies(&rig.events), ["last"]);
    assert_eq!(host.start().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_close_ends_the_run_of_a_host_that_has_only_a_relay() {
    let rig = Rig::new().await;
    let host = Host::new().with(rig.app.outbox.relay(&rig.client));
    let closing = async {
        until(async || host.health().ready).await;
        host.close().await
    };
    let (ran, _) = tokio::join!(soon(host.run_until(std::future::pending::<()>())), closing);
    assert!(ran.unwrap().is_clean() && !host.health().live);
}

#[tokio::test]
async fn a_close_reports_what_the_broker_has_not_confirmed_and_keeps_it() {
    let rig = Rig::new().await;
    let ignored = rig.broker.inject(Fault::ignore(Operation::Send));
    rig.note([("events", Message::new("kept"))]).await;
    let relay = start(&rig).await;
    soon(ignored.wait_for_hits(1)).await;
    assert_eq!((relay.close().await.unconfirmed, rig.rows("outbox").await), (1, 1));
}
