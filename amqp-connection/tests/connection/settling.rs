//! What a settlement's future gives.

use std::time::Duration;

use futures::FutureExt;
use servicebus_amqp_connection::{DeliveryState, Events, LinkHandle};
use servicebus_message::{ErrorKind, Value};

use crate::peer::*;

async fn holding(stage: &Stage, ids: &[u32]) -> (Peer, LinkHandle, Events) {
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(ids.len() as u32);
    peer.expect(FLOW).await;
    for id in ids {
        peer.deliver(*id, b"").await;
        transfer(&mut events).await;
    }
    (peer, link, events)
}

async fn answer(peer: &mut Peer, first: u32, last: u32, outcome: Value) {
    peer.send(DISPOSITION, fields![false, first, last, true, outcome]).await;
}

fn accepted() -> Value {
    composite(ACCEPTED, Vec::new())
}

fn lock_lost() -> Value {
    composite(REJECTED, fields![error("com.microsoft:message-lock-lost")])
}

#[tokio::test]
async fn a_settlement_waits_for_the_answer_and_reports_a_refusal() {
    let stage = Stage::new().await;
    let (mut peer, link, _events) = holding(&stage, &[0]).await;
    let mut settling = link.settle(0, DeliveryState::ACCEPTED, None).boxed();
    assert!(!peer.expect(DISPOSITION).await.flag(3), "it is sent unsettled");
    assert!((&mut settling).now_or_never().is_none());

    answer(&mut peer, 0, 0, lock_lost()).await;
    let refusal = soon(settling).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::LockLost);
    assert!(refusal.to_string().contains("the broker's words"));
}

#[tokio::test]
async fn a_detach_parts_settlements_into_confirmed_unknown_and_never_sent() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = holding(&stage, &[0, 1, 2]).await;
    let [confirmed, unanswered] = [0, 1].map(|id| link.settle(id, DeliveryState::ACCEPTED, None));
    peer.expect(DISPOSITION).await;
    answer(&mut peer, 0, 0, accepted()).await;
    peer.send(DETACH, fields![0u32, true, error("amqp:link:detach-forced")]).await;
    assert_eq!(ended(&mut events).await.condition(), Some("amqp:link:detach-forced"));

    confirmed.await.unwrap();
    assert_eq!(unanswered.await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    let never_sent = link.settle(2, DeliveryState::ACCEPTED, None).await;
    assert_eq!(never_sent.unwrap_err().kind(), ErrorKind::Connection);
}

#[tokio::test]
async fn a_settlement_that_is_never_answered_is_unknown_at_its_deadline() {
    let stage = Stage::with(|options| options.try_timeout = Duration::from_secs(2)).await;
    let (_peer, link, _events) = holding(&stage, &[0]).await;
    let settled = soon(link.settle(0, DeliveryState::ACCEPTED, None)).await;
    assert_eq!(settled.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn a_settlement_too_large_for_a_frame_is_refused_and_the_message_stays_held() {
    let stage = Stage::new().await;
    let (mut peer, link, _events) = holding(&stage, &[0]).await;
    let long = Value::Map(vec![("text".into(), "x".repeat(2000).into())]);
    let settled = link.settle(0, DeliveryState::modified(false, false, long), None).await;
    assert_eq!(settled.unwrap_err().kind(), ErrorKind::InvalidArgument);
    drop(link.settle(0, DeliveryState::RELEASED, None));
    peer.expect(DISPOSITION).await;
}
