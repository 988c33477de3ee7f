//! Sends keep to the broker's limits, and never wait for ever.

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
    let sends = ["dropped", "first", "second"].map(|body| started(link.send(text(body), 0, None)));
    let [dropped, first, _second] = sends;
    drop(dropped);
    peer.flow(0, 1, false).await;
    assert_eq!(peer.expect(TRANSFER).await.payload, b"first");
    // This flow has not seen the transfer yet, so it adds nothing.
    peer.flow(0, 1, true).await;
    assert_eq!(peer.expect(FLOW).await.number(6), 0);

    peer.send(DISPOSITION, fields![true, 0u32, NULL, true, composite(ACCEPTED, vec![])]).await;
    soon(first).await.unwrap();
}

#[tokio::test]
async fn a_large_message_keeps_to_the_brokers_frame_size_and_session_window() {
    let stage = Stage::new().await;
    let (mut peer, link) = stage.sender().await;
    let body: Bytes = (0..5000).map(|n| n as u8).collect();
    let _sending = started(link.send(body.clone(), 0, None));
    peer.send(FLOW, fields![0u32, 2u32, 0u32, 1000u32, 0u32, 0u32, 1u32]).await;
    let mut frames = vec![peer.expect(TRANSFER).await, peer.expect(TRANSFER).await];
    peer.expect_silence().await;

    peer.send(FLOW, fields![2u32, 100u32, 0u32, 1000u32]).await;
    while frames.last().unwrap().flag(5) {
        frames.push(peer.expect(TRANSFER).await);
    }
    let joined: Bytes = frames.into_iter().flat_map(|frame| frame.payload).collect();
    assert_eq!(joined, body);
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
        let [left, queued] = ["left", "queued"].map(|body| started(link.send(text(body), 0, None)));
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
    let sent = soon(link.send(text("waiting"), 0, None)).await;
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::Timeout);
    peer.expect(DETACH).await;
}

#[tokio::test]
async fn a_sender_with_nothing_to_send_gives_its_credit_up_when_drained() {
    let stage = Stage::new().await;
    let (mut peer, _link) = stage.sender().await;
    peer.send(FLOW, fields![0u32, 9u32, 0u32, 9u32, 0u32, 0u32, 5u32, NULL, true]).await;
    let reply = peer.expect(FLOW).await;
    assert_eq!((reply.number(5), reply.number(6)), (5, 0));
}
