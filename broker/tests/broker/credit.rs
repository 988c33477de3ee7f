use servicebus_broker::Value;

use crate::peer::*;
use crate::wire::*;
use crate::with_queue;

#[test]
fn credit_is_served_in_the_order_that_it_came_and_locks_no_more() {
    let (broker, queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let (mut early, mut late) = (peer.receiver("q"), peer.receiver("q"));
    peer.flow(&early, 2, false);
    peer.flow(&late, 1, false);
    peer.catch_up();
    queue.send_all(["a", "b", "c", "d"]).unwrap();
    let deliveries =
        [peer.delivery(&mut early), peer.delivery(&mut early), peer.delivery(&mut late)];
    assert_eq!(labels(&deliveries), ["a#1", "b#1", "c#1"]);
    assert_eq!((queue.counts().locked, queue.counts().available), (3, 1));
    assert_eq!((queue.ledger().peak_claimed, queue.ledger().credit), (3, 0));
}

#[test]
fn a_flow_that_crosses_a_delivery_does_not_grant_its_credit_twice() {
    let (broker, queue) = with_queue("q");
    queue.send_all(["a", "b", "c"]).unwrap();
    let mut peer = Peer::connect(&broker);
    let link = peer.receiver("q");
    peer.flow(&link, 1, false);
    peer.flow(&link, 2, false);
    peer.catch_up();
    assert_eq!(queue.counts().locked, 2);
}

#[test]
fn a_drain_is_answered_after_the_last_transfer_and_uses_up_the_credit() {
    let (broker, queue) = with_queue("q");
    queue.send_all(["a", "b"]).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    assert_eq!(labels(&peer.drain(&mut link, 5)), ["a#1", "b#1"]);
    assert_eq!(link.count, 5);
    queue.send("c").unwrap();
    assert!(peer.drain(&mut link, 0).is_empty());
    assert_eq!((queue.counts().available, queue.ledger().drains), (1, 2));
}

#[test]
fn a_large_message_keeps_to_the_peers_frame_size_and_window() {
    let (broker, queue) = with_queue("q");
    let body = "x".repeat(5000);
    queue.send(&*body).unwrap();
    let mut peer = Peer::with_limits(&broker, composite![OPEN, "peer", NULL, 512_u32], 2);
    let mut link = peer.receiver("q");
    let flow =
        composite![FLOW, 0_u32, 2_u32, 0_u32, WINDOW, link.handle, 0_u32, 1_u32, NULL, NULL, true];
    peer.wire.send(flow);
    peer.find(FLOW, |_| true);
    assert_eq!(peer.unread.len(), 2);

    peer.catch_up();
    peer.catch_up();
    assert!(peer.unread.iter().all(|frame| frame.size <= 512));
    assert_eq!(peer.delivery(&mut link).message().text().unwrap(), body);
}

#[test]
fn a_senders_credit_is_topped_up_unasked() {
    let (broker, queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let link = peer.sender("q");
    let limit = |flow: &Value| flow.field(5).as_i64().unwrap() + flow.field(6).as_i64().unwrap();
    let granted = limit(&peer.find(FLOW, |_| true).body);
    let bytes = servicebus_broker::Message::new("a").encode().unwrap();
    for _ in 0..granted {
        peer.start_transfer(&link, 0, true, &bytes);
    }
    assert!(limit(&peer.find(FLOW, |_| true).body) > granted);
    peer.catch_up();
    assert_eq!(queue.counts().available as i64, granted);
}

#[test]
fn the_credit_of_a_link_that_is_gone_takes_nothing() {
    let (broker, queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let link = peer.receiver("q");
    peer.flow(&link, 5, false);
    peer.wire.send(composite![END]);
    peer.find(END, |_| true);
    queue.send("a").unwrap();
    assert_eq!((queue.counts().available, queue.ledger().credit), (1, 0));
    assert_eq!(broker.traffic().open_links, 0);
}
