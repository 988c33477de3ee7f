//! Partitioned queues and topics.

use std::collections::BTreeSet;
use std::time::SystemTime;

use servicebus_broker::{Broker, EntityHandle, Message, Queue, Subscription, Topic, Value};

use crate::peer::*;
use crate::wire::*;
use crate::{HOUR, bodies, start, with_queue};

const BATCH: u32 = 0x8001_3700;
const NOT_ALLOWED: &str = "amqp:not-allowed";

fn keyed(body: &str, key: &str) -> Message {
    Message::new(body).with_partition_key(key)
}

/// Each message's partition, and its number within that.
fn places(entity: &EntityHandle) -> Vec<(i64, i64)> {
    let place = |number: i64| (number >> 48, number & ((1 << 48) - 1));
    entity.messages().iter().map(|message| place(message.sequence_number())).collect()
}

#[test]
fn messages_without_a_key_go_to_sixteen_partitions_in_turn_and_a_batch_stays_in_one() {
    let (broker, queue) = with_queue(Queue::new("q").partitioned());
    let mut peer = Peer::connect(&broker);
    let link = peer.sender("q");
    (0..16).for_each(|_| peer.send(&link, "single").unwrap());
    peer.transfer(&link, BATCH, &batch(["a".into(), "b".into()])).unwrap();
    let rest = (2..=16).map(|partition| (partition, 1));
    assert_eq!(
        places(&queue),
        [(1, 1), (1, 2), (1, 3)].into_iter().chain(rest).collect::<Vec<_>>()
    );
}

#[test]
fn the_session_id_the_partition_key_and_under_duplicate_detection_the_id_pick_a_partition() {
    let (_broker, queue) = with_queue(Queue::new("q").partitioned().duplicate_detection(HOUR));
    let plain = || Message::new("");
    let alike = [plain().with_session_id("k"), keyed("", "k"), plain().with_message_id("k")];
    queue.send_all(alike).unwrap();
    let partition = places(&queue)[0].0;
    assert_eq!(places(&queue), [1, 2, 3].map(|number| (partition, number)));

    queue.send_all((0..100).map(|n| keyed("", &format!("order-{n}")))).unwrap();
    assert_eq!(places(&queue).iter().map(|place| place.0).collect::<BTreeSet<_>>().len(), 16);
}

#[test]
fn a_duplicate_has_the_same_id_and_the_same_key() {
    let (_broker, queue) = with_queue(Queue::new("q").partitioned().duplicate_detection(HOUR));
    let sent = [keyed("first", "1"), keyed("other key", "2"), keyed("again", "1")];
    queue.send_all(sent.map(|message| message.with_message_id("id"))).unwrap();
    assert_eq!((queue.counts().available, queue.ledger().duplicates), (2, 1));
    assert!(!bodies(&queue).contains(&"again".to_owned()));
}

#[test]
fn a_batch_with_several_keys_is_refused_whole() {
    let broker = start(Broker::builder());
    let plain = broker.add_queue(Queue::new("plain").partitioned()).unwrap();
    let once =
        broker.add_queue(Queue::new("once").partitioned().duplicate_detection(HOUR)).unwrap();
    let mut peer = Peer::connect(&broker);
    for (path, messages, is_taken) in [
        ("plain", [keyed("", "1"), keyed("", "2")], false),
        ("plain", [keyed("", "1"), "".into()], false),
        ("plain", [keyed("", "1"), Message::new("").with_session_id("1")], true),
        ("once", ["".into(), "".into()], false),
        ("once", [keyed("", "1"), keyed("", "1")], true),
    ] {
        let link = peer.sender(path);
        let answer = peer.transfer(&link, BATCH, &batch(messages));
        assert_eq!(answer, if is_taken { Ok(()) } else { refused(NOT_ALLOWED) });
    }
    assert_eq!((plain.counts().available, once.counts().available), (2, 2));
}

#[test]
fn a_partition_key_has_to_equal_the_session_id() {
    let (broker, _queue) = with_queue(Queue::new("q").partitioned());
    let mut bytes = keyed("", "key-1").with_session_id("key-1").encode().unwrap().to_vec();
    let first = bytes.windows(5).position(|window| window == b"key-1").unwrap();
    bytes[first + 4] = b'2';
    let mut peer = Peer::connect(&broker);
    let link = peer.sender("q");
    assert_eq!(peer.transfer(&link, 0, &bytes), refused(NOT_ALLOWED));
}

#[test]
fn partitions_deliver_in_turn_and_each_in_its_order() {
    let (broker, queue) = with_queue(Queue::new("q").partitioned());
    let sent = ["a1", "a2", "a3", "b1", "b2"];
    queue.send_all(sent.map(|body| keyed(body, &body[..1]))).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    assert_eq!(labels(&peer.drain(&mut link, 9)), ["b1#1", "a1#1", "b2#1", "a2#1", "a3#1"]);
}

#[test]
fn a_peek_shows_one_partition_and_the_next_goes_on_to_another() {
    let (broker, queue) = with_queue(Queue::new("q").partitioned());
    queue.send_all([keyed("oldest", "a"), keyed("b1", "b"), keyed("b2", "b")]).unwrap();
    let (mut peer, mut from) = (Peer::connect(&broker), 0_i64);
    for expected in [&["b1", "b2"][..], &["oldest"]] {
        let request = map!["from-sequence-number" => from, "message-count" => 10];
        let page = messages_in(&peer.manage("q", "peek-message", request).unwrap());
        assert_eq!(page.iter().map(|it| it.text().unwrap()).collect::<Vec<_>>(), expected);
        from = page.last().unwrap().sequence_number() + 1;
    }
}

#[test]
fn deferred_messages_are_fetched_one_partition_at_a_time() {
    let (broker, queue) = with_queue(Queue::new("q").partitioned());
    let numbers = ["a", "b"].map(|body| queue.send(body).unwrap());
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    for delivery in peer.drain(&mut link, 2) {
        peer.settle_by_token("q", delivery.token(), "defered").unwrap();
    }
    let mut fetch = |numbers: &[i64]| -> Answer<Value> {
        let numbers = array(numbers.iter().copied());
        let request = map!["sequence-numbers" => numbers, "receiver-settle-mode" => 1_u32];
        peer.manage("q", "receive-by-sequence-number", request)
    };
    assert_eq!(fetch(&numbers), refused(NOT_ALLOWED));
    assert_eq!(messages_in(&fetch(&numbers[1..]).unwrap())[0].text().unwrap(), "b");
}

#[test]
fn a_batch_delete_finds_the_old_messages_of_every_partition() {
    let (broker, queue) = with_queue(Queue::new("q").partitioned());
    queue.send(keyed("old", "a")).unwrap();
    broker.fast_forward(2 * HOUR);
    queue.send(keyed("new", "b")).unwrap();
    let request = map!["message-count" => 9, "enqueued-time-utc" => SystemTime::now() + HOUR];
    Peer::connect(&broker).manage("q", "batch-delete-messages", request).unwrap();
    assert_eq!(bodies(&queue), ["new"]);
}

#[test]
fn a_message_keeps_its_partition_when_due_and_in_subscriptions_and_loses_it_when_forwarded() {
    let forwarding = |target: &str| Subscription::new(target).forward_to(target);
    let topic = Topic::new("t").partitioned().subscription("s");
    let topic = topic.subscription(forwarding("plain")).subscription(forwarding("wide"));
    let wide = Queue::new("wide").partitioned();
    let broker = start(Broker::builder().queue("plain").queue(wide).topic(topic));
    let entity = |path: &str| broker.entity(path).unwrap();
    entity("wide").send("first turn").unwrap();
    entity("t").send_all([Message::new("later").with_delay(HOUR), "now".into()]).unwrap();
    broker.fast_forward(2 * HOUR);

    assert_eq!(places(&entity("t/Subscriptions/s")), [(1, 1), (2, 1)]);
    assert_eq!(bodies(&entity("t/Subscriptions/s")), ["later", "now"]);
    assert_eq!(places(&entity("plain")), [(0, 1), (0, 2)]);
    assert_eq!(places(&entity("wide")), [(1, 1), (2, 1), (3, 1)]);
}

#[test]
fn config_json_can_ask_for_partitions() {
    let config = r#"{"UserConfig": {"Namespaces": [{"Name": "n",
        "Queues": [{"Name": "q", "Properties": {"EnablePartitioning": true}}]}]}}"#;
    let broker = start(Broker::builder().config(config));
    assert_eq!(broker.entity("q").unwrap().send("").unwrap(), (1 << 48) + 1);
}
