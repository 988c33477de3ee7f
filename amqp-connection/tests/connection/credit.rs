//! Credit, drains, probes, and deliveries from their frames.

use std::time::Duration;

use servicebus_message::ErrorKind;

use crate::peer::*;

/// How many deliveries a flow allows since the link began.
fn allowed_by(flow: &Frame) -> u32 {
    flow.number(5).wrapping_add(flow.number(6)).wrapping_sub(FIRST_COUNT)
}

fn count(deliveries: u32) -> u32 {
    FIRST_COUNT.wrapping_add(deliveries)
}

#[tokio::test]
async fn a_flow_behind_unread_deliveries_does_not_count_them_twice() {
    let stage = Stage::new().await;
    let (mut peer, link, _unread) = stage.receiver().await;
    link.grant(5);
    assert_eq!(allowed_by(&peer.expect(FLOW).await), 5);
    for id in 0..3 {
        peer.deliver(id, b"").await;
    }
    peer.flow(count(3), 2, true).await;
    let echo = peer.expect(FLOW).await;
    assert_eq!((echo.number(5), echo.number(6)), (count(3), 2));

    link.grant(1);
    assert_eq!(allowed_by(&peer.expect(FLOW).await), 6);
}

#[tokio::test]
async fn a_drain_ends_after_its_last_transfer_though_the_reply_lacks_the_drain_flag() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(5);
    link.drain();
    assert!(peer.expect(FLOW).await.flag(8));
    peer.flow(count(0), 5, false).await;
    peer.deliver(0, b"").await;
    peer.flow(count(5), 0, false).await;
    transfer(&mut events).await;
    drained(&mut events).await;

    link.grant(2);
    let resumed = peer.expect(FLOW).await;
    assert_eq!((resumed.number(5), resumed.number(6), resumed.flag(8)), (count(5), 2, false));
}

#[tokio::test]
async fn a_drain_ends_without_a_reply_once_deliveries_use_the_credit_up() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    link.drain();
    peer.expect(FLOW).await;
    peer.deliver(0, b"").await;
    transfer(&mut events).await;
    drained(&mut events).await;
}

#[tokio::test]
async fn a_transfer_that_trails_the_drains_reply_is_still_taken() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    link.drain();
    peer.expect(FLOW).await;
    peer.flow(count(1), 0, false).await;
    peer.deliver(0, b"late").await;
    drained(&mut events).await;
    assert_eq!(transfer(&mut events).await.payload, "late");
}

#[tokio::test]
async fn a_transfer_beyond_all_credit_ends_the_link() {
    let stage = Stage::new().await;
    let (mut peer, _link, mut events) = stage.receiver().await;
    peer.deliver(0, b"").await;
    assert!(ended(&mut events).await.to_string().contains("without credit"));
    peer.expect(DETACH).await;
}

#[tokio::test]
async fn a_probe_asks_for_an_echo_and_fails_if_none_comes() {
    let stage = Stage::with(|options| options.try_timeout = Duration::from_secs(2)).await;
    let (mut peer, link, _events) = stage.receiver().await;
    let echoing = async {
        assert!(peer.expect(FLOW).await.flag(9));
        peer.flow(count(0), 0, false).await;
    };
    tokio::join!(link.probe(), echoing).0.unwrap();
    assert_eq!(link.probe().await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn a_delivery_is_joined_from_its_frames_however_the_bytes_are_cut() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    peer.expect(FLOW).await;
    let first = peer.frame(TRANSFER, fields![0u32, 9u32, vec![7; 16], 0u32, false, true], b"one ");
    let last = peer.frame(TRANSFER, fields![0u32], b"two");
    for byte in [first, last].concat() {
        peer.write(&[byte]).await;
        tokio::task::yield_now().await;
    }
    let delivery = transfer(&mut events).await;
    assert_eq!((delivery.id, delivery.tag), (9, Some([7; 16])));
    assert_eq!(delivery.payload, "one two");
}

#[tokio::test]
async fn an_aborted_delivery_is_dropped_and_its_credit_made_good() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    peer.expect(FLOW).await;
    let aborted = fields![0u32, 0u32, vec![7], 0u32, false, false, NULL, NULL, false, true];
    peer.send(TRANSFER, aborted).await;
    assert_eq!(allowed_by(&peer.expect(FLOW).await), 2);
    peer.deliver(1, b"").await;
    assert_eq!(transfer(&mut events).await.id, 1);
}

#[tokio::test]
async fn a_payload_that_would_overflow_a_decoders_stack_is_handed_over_unread() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    peer.expect(FLOW).await;
    let endless_descriptors = [0; 60_000];
    peer.deliver(0, &endless_descriptors).await;
    assert_eq!(transfer(&mut events).await.payload, endless_descriptors[..]);
}

#[tokio::test]
async fn a_message_beyond_128_mib_ends_its_link() {
    let stage = Stage::new().await;
    let (mut peer, link, mut events) = stage.receiver().await;
    link.grant(1);
    peer.expect(FLOW).await;
    let part = peer.frame(TRANSFER, fields![0u32, 0u32, vec![7], 0u32, false, true], &[0; 1 << 15]);
    for _ in 0..=(128 << 20) >> 15 {
        peer.write(&part).await;
    }
    assert_eq!(ended(&mut events).await.kind(), ErrorKind::MessageTooLarge);
}
