//! A client that misbehaves loses its own connection, and nothing else.

use servicebus_broker::{Broker, Value};

use crate::peer::*;
use crate::wire::*;
use crate::{block_on, with_queue};

const OVER_LIMIT: &str = "amqp:resource-limit-exceeded";

fn assert_serves_others(broker: &Broker) {
    let mut peer = Peer::connect(broker);
    let link = peer.sender("q");
    assert_eq!(peer.send(&link, "a"), Ok(()));
}

fn nested(levels: usize) -> Vec<u8> {
    (0..levels).fold(vec![0x45], |inner, _| {
        let size = (inner.len() as u32 + 4).to_be_bytes();
        [&[0xd0][..], &size, &[0, 0, 0, 1], &inner].concat()
    })
}

#[test]
fn a_bad_frame_closes_only_its_connection_with_the_cause() {
    let (broker, _queue) = with_queue("q");
    let frame =
        |body: &[u8]| [&(body.len() as u32 + 8).to_be_bytes()[..], &[2, 0, 0, 0], body].concat();
    let billions_of_nulls = b"\x00\x53\x13\xc0\x0b\x01\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40";
    let (framing, decoding) = ("amqp:connection:framing-error", "amqp:decode-error");
    for (bytes, condition) in [
        (vec![0xff; 4], framing),
        (vec![0, 0, 0, 3], framing),
        (vec![0, 0, 0, 8, 9, 0, 0, 0], decoding),
        (frame(b"\x00\x53\x13\xd0\xff\xff\xff\xff"), decoding),
        (frame(billions_of_nulls), decoding),
        (frame(&[&b"\x00\x53\x13"[..], &nested(7000)].concat()), decoding),
        (frame(&[0; 60_000]), decoding),
        (frame(&encode(&composite![ATTACH, "no handle"])), decoding),
        (frame(&encode(&composite![OPEN, "again"])), "amqp:illegal-state"),
        (frame(&encode(&composite![TRANSFER, 9_u32])), "amqp:session:unattached-handle"),
    ] {
        let mut peer = Peer::connect(&broker);
        peer.wire.write(&bytes);
        assert_eq!(peer.closed(), condition, "{:x?}", &bytes[..4]);
        assert!(peer.wire.read().is_none());
    }
    assert_serves_others(&broker);
}

#[test]
fn a_message_with_deeply_nested_properties_is_refused() {
    let (broker, _queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let link = peer.sender("q");
    let message = [&b"\x00\x53\x73"[..], &nested(5000)].concat();
    assert_eq!(peer.transfer(&link, 0, &message), refused("amqp:decode-error"));
}

#[test]
fn a_receiver_that_never_reads_locks_only_what_the_socket_holds() {
    let (broker, queue) = with_queue("q");
    queue.send_all(std::iter::repeat_n(vec![0; 200_000], 2000)).unwrap();
    let mut deaf = Peer::connect(&broker);
    let link = deaf.receiver("q");
    deaf.flow(&link, u32::MAX, false);
    block_on(queue.wait_until(|queue| queue.counts().locked > 0));

    let mut other = Peer::connect(&broker);
    let mut link = other.receiver("q");
    assert_eq!(other.drain(&mut link, 20).len(), 20);
    assert!(queue.counts().locked < 500, "{:?}", queue.counts());
}

#[test]
fn a_client_that_asks_for_ever_more_replies_and_takes_none_is_closed() {
    let (broker, queue) = with_queue("q");
    queue.send_all(std::iter::repeat_n(vec![0; 200_000], 6)).unwrap();
    let mut peer = Peer::connect(&broker);
    let requests = peer.sender("q/$management");
    peer.receiver("q/$management");
    let peek = request("peek-message", map!["from-sequence-number" => 1_i64, "message-count" => 6]);
    for _ in 0..40 {
        peer.start_transfer(&requests, 0, true, &peek.encode().unwrap());
    }
    assert_eq!(peer.closed(), OVER_LIMIT);
    assert_serves_others(&broker);
}

#[test]
fn half_sent_messages_on_many_links_are_held_only_up_to_a_limit() {
    let (broker, _queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let links: Vec<Link> = (0..200).map(|_| peer.sender("q")).collect();
    for link in links {
        let transfer =
            encode(&composite![TRANSFER, link.handle, link.handle, vec![0], 0_u32, false, true]);
        for _ in 0..4 {
            peer.wire.write_body(0, &[&transfer[..], &[0; 60_000]].concat());
        }
    }
    assert_eq!(peer.closed(), OVER_LIMIT);
    assert_serves_others(&broker);
}

#[test]
fn a_session_has_at_most_256_links() {
    let (broker, _queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    for _ in 0..257 {
        peer.start_attach(Attach::receiver("q"));
    }
    assert_eq!(peer.closed(), OVER_LIMIT);
    assert_eq!(peer.unread.len(), 256);
}

#[test]
fn what_the_broker_does_not_do_is_refused_clearly() {
    let (broker, _queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    assert_eq!(peer.manage("q", "purge", map![]), refused("amqp:not-implemented"));
    let list_for_array = map!["lock-tokens" => Value::List(vec![uuid::Uuid::max().into()])];
    assert_eq!(
        peer.manage("q", "renew-lock", list_for_array),
        refused("com.microsoft:argument-error")
    );

    let mut http = Wire::connect(&broker);
    http.write(b"GET /$Resources/queues HTTP/1.0\r\n\r\n");
    let answer = String::from_utf8(http.read_to_end()).unwrap();
    let wanted = if cfg!(feature = "admin") { "401 Unauthorized" } else { "without the feature" };
    assert!(answer.contains(wanted), "{answer}");

    let mut older = Wire::connect(&broker);
    assert_eq!(&older.exchange_headers(b"AMQP\x00\x00\x09\x01"), SASL);
    assert!(older.read().is_none());
}

#[test]
fn a_jms_browser_or_selector_is_refused_and_takes_no_message() {
    let (broker, queue) = with_queue("q");
    queue.send("a").unwrap();
    let mut peer = Peer::connect(&broker);
    let deleting = |mode: &str, filter: servicebus_broker::Value| Attach {
        source: composite![SOURCE, "q", NULL, NULL, NULL, NULL, NULL, symbol(mode), filter],
        settle_modes: [1_u8.into(), 0_u8.into()],
        ..Attach::receiver("q")
    };
    let selector = map![symbol("jms-selector") => described(0x468c_0000_0004, "n > 1".into())];
    for attach in [deleting("copy", NULL), deleting("move", selector)] {
        let handle = peer.start_attach(attach);
        peer.flow(&Link { handle, answer: NULL, count: 0 }, 10, false);
        assert_eq!(peer.finish_attach(handle).unwrap_err(), "amqp:not-implemented");
    }
    let mut link = peer.attach(deleting("move", map![])).unwrap();
    assert_eq!(peer.receive(&mut link).label(), "a#1");
}
