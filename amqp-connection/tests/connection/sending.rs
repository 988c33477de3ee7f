//! What a sender's future gives, and what dropping it does.

use std::time::Duration;

use bytes::Bytes;
use servicebus_message::ErrorKind;
use tokio::io::AsyncWriteExt;

use crate::peer::*;

fn started<F: Future>(future: F) -> std::pin::Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(futures::FutureExt::now_or_never(&mut future).is_none());
    future
}

fn text(text: &'static str) -> Bytes {
    text.into()
}

#[tokio::test]
async fn a_send_waits_for_credit_and_one_that_is_dropped_meanwhile_never_leaves() {
    let stage = Stage::new().await;
    let (mut peer, link) = stage.sender().await;
    let sends = ["dropped", "first", "second"]
        .map(|body| started(link.send(vec![text(body)].into(), 0, None)));
    let [dropped, first, _second] = sends;
    drop(dropped);
    peer.flow(0, 1, false).await;
    assert_eq!(peer.expect(TRANSFER).await.payload, b"first");
    peer.send(DISPOSITION, fields![true, 0u32, NULL, true, composite(ACCEPTED, vec![])]).await;
    soon(first).await.unwrap();
}

#[tokio::test]
async fn however_a_link_ends_its_sends_learn_whether_they_had_left() {
    let endings = [
        Some((DETACH, fields![0u32, true])),
        Some((DETACH, fields![0u32, false])),
        Some((END, fields![error("amqp:connection:forced")])),
        Some((CLOSE, fields![error("amqp:connection:forced")])),
        None,
    ];
    for ending in endings {
        let stage = Stage::new().await;
        let (mut peer, link) = stage.sender().await;
        let [left, queued] =
            ["left", "queued"].map(|body| started(link.send(vec![text(body)].into(), 0, None)));
        peer.flow(0, 1, false).await;
        peer.expect(TRANSFER).await;
        match ending {
            Some((code, fields)) => peer.send(code, fields).await,
            None => peer.socket.shutdown().await.unwrap(),
        }
        assert_eq!(soon(left).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(soon(queued).await.unwrap_err().kind(), ErrorKind::Connection);
    }
}

#[tokio::test]
async fn a_send_that_gets_no_credit_in_time_fails_and_ends_its_link() {
    let stage = Stage::with(|options| options.try_timeout = Duration::from_secs(2)).await;
    let (mut peer, link) = stage.sender().await;
    let sent = soon(link.send(vec![text("waiting")].into(), 0, None)).await;
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::Timeout);
    peer.expect(DETACH).await;
}
