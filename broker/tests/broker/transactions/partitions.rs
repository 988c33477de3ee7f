//! A transaction lies in one partition.

use super::*;

/// The entities of `namespace`, all partitioned.
fn partitioned() -> Paused {
    let queue = |name| Queue::new(name).partitioned();
    let builder = Broker::builder().queue(queue("a")).queue(queue("b"));
    let topic = Topic::new("t").partitioned().subscription("x");
    Paused::start(builder.queue(queue("s").requires_session()).topic(topic))
}

fn via(key: &str, mut message: Message) -> Message {
    message.annotations_mut().insert("x-opt-via-partition-key", key);
    message
}

#[test]
fn work_with_one_key_commits_or_rolls_back() {
    for (source, fed_by) in [("a", "a"), ("s", "s"), ("t/Subscriptions/x", "t")] {
        let broker = partitioned();
        seed(&broker, fed_by, "old");
        let (mut peer, coordinator) = ordinary(&broker);
        let ((_link, delivery), sender) = (peer.take_from(source), peer.sender(fed_by));
        let work = |peer: &mut Peer| {
            peer.begin(&coordinator);
            peer.complete(&delivery).unwrap();
            peer.send(&sender, in_session("new", "1")).unwrap();
            if source == "s" {
                peer.set_state(b"next").unwrap();
            }
        };
        work(&mut peer);
        peer.roll_back(&coordinator);
        assert_eq!(bodies(&broker, source), ["old"]);
        work(&mut peer);
        peer.commit(&coordinator).unwrap();
        assert_eq!(bodies(&broker, source), ["new"]);
    }
}

#[test]
fn a_deferred_message_can_be_completed_again_after_a_rollback() {
    let broker = partitioned();
    let number = broker.entity("a").unwrap().send("old").unwrap();
    let (mut peer, coordinator) = ordinary(&broker);
    let (_link, delivery) = peer.take_from("a");
    peer.settle_by_token("a", delivery.token(), "defered").unwrap();
    let request = map!["sequence-numbers" => array([number]), "receiver-settle-mode" => 1_u32];
    let reply = peer.manage("a", "receive-by-sequence-number", request).unwrap();
    let entry = &reply.get("messages").unwrap().as_slice().unwrap()[0];
    let Some(&Value::Uuid(token)) = entry.get("lock-token") else {
        panic!("the message has no lock token");
    };

    peer.begin(&coordinator);
    peer.settle_by_token("a", token, "completed").unwrap();
    peer.roll_back(&coordinator);
    peer.settle_by_token("a", token, "completed").unwrap();
    assert_eq!(peer.settle_by_token("a", token, "completed"), refused(LOCK_LOST));
}

#[test]
fn a_send_needs_a_key_and_one_of_the_transactions_partition() {
    let broker = partitioned();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("a");
    for second in [in_session("", "2"), "no key".into()] {
        peer.begin(&coordinator);
        peer.send(&sender, Message::new("").with_partition_key("1")).unwrap();
        assert_eq!(peer.send(&sender, second), refused(NOT_ALLOWED));
        assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    }
    assert!(bodies(&broker, "a").is_empty());
}

#[test]
fn messages_of_two_partitions_are_settled_only_apart() {
    let broker = partitioned();
    broker.entity("a").unwrap().send_all(["first", "second"]).unwrap();
    let (mut peer, coordinator) = ordinary(&broker);
    let (mut link, first) = peer.take_from("a");
    let second = peer.receive(&mut link);
    peer.begin(&coordinator);
    peer.complete(&first).unwrap();
    assert_eq!(peer.complete(&second), refused(NOT_ALLOWED));
    peer.roll_back(&coordinator);
    for delivery in [first, second] {
        peer.complete(&delivery).unwrap();
    }
    assert!(bodies(&broker, "a").is_empty());
}

#[test]
fn cancelling_belongs_to_the_partition_of_the_message() {
    let broker = partitioned();
    let (mut peer, coordinator) = ordinary(&broker);
    let number = peer.schedule("a", in_session("", "2")).unwrap();
    peer.begin(&coordinator);
    peer.schedule("a", in_session("", "1")).unwrap();
    assert_eq!(peer.cancel("a", &number), refused(NOT_ALLOWED));
}

#[test]
fn the_via_key_names_the_transactions_partition_and_each_message_keeps_its_own_key() {
    let broker = partitioned();
    broker.entity("a").unwrap().send(via("1", "old".into())).unwrap();
    let (mut peer, coordinator) = cross_entity(&broker);
    let (_link, delivery) = peer.take_from("a");
    let (to_b, to_t) = (peer.sender("b"), peer.sender("t"));
    let keyed = |key: &str| Message::new("new").with_partition_key(key);
    for astray in [keyed("1"), via("2", keyed("1"))] {
        peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        assert_eq!(peer.send(&to_b, astray), refused(NOT_ALLOWED));
        peer.roll_back(&coordinator);
    }

    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    peer.send(&to_b, via("1", keyed("2"))).unwrap();
    peer.send(&to_t, via("1", keyed("3"))).unwrap();
    peer.commit(&coordinator).unwrap();
    for (path, key) in [("b", "2"), ("t/Subscriptions/x", "3")] {
        assert_eq!(broker.entity(path).unwrap().messages()[0].partition_key(), Some(key));
    }
    assert!(bodies(&broker, "a").is_empty());
    assert_eq!(peer.attach(Attach::receiver("b")).unwrap_err(), NOT_ALLOWED);
}
