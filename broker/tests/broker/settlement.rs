use servicebus_broker::Queue;
use servicebus_message::MessageState;

use crate::peer::*;
use crate::wire::*;
use crate::{LOCK, bodies, with_queue};

const LOCK_LOST: &str = "com.microsoft:message-lock-lost";

#[test]
fn an_abandon_costs_a_delivery_and_a_release_does_not() {
    let (broker, queue) = with_queue("q");
    queue.send_all(["a", "b"]).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let outcomes = [
        composite![RELEASED],
        composite![MODIFIED],
        composite![MODIFIED, true, false],
        composite![ACCEPTED],
    ];
    for (outcome, label) in outcomes.into_iter().zip(["a#1", "a#1", "a#2", "a#3"]) {
        let delivery = peer.receive(&mut link);
        assert_eq!(delivery.label(), label);
        assert_eq!(peer.settle(&delivery, outcome.clone()).unwrap().code(), outcome.code());
    }
    assert_eq!(bodies(&queue), ["b"]);
}

#[test]
fn the_last_allowed_delivery_ends_in_the_dead_letter_queue_whether_abandoned_or_expired() {
    let (broker, queue) = with_queue(Queue::new("q").max_delivery_count(2));
    queue.send_all(["abandoned", "expired"]).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    for _ in 0..2 {
        let deliveries = peer.drain(&mut link, 2);
        peer.abandon(&deliveries[0]).unwrap();
        broker.fast_forward(LOCK);
    }
    assert_eq!(bodies(&queue.dead_letter_queue()), ["abandoned", "expired"]);
    for message in queue.dead_letters() {
        assert_eq!(message.dead_letter_reason(), Some("MaxDeliveryCountExceeded"));
    }
}

#[test]
fn a_dead_letter_keeps_its_reason_with_either_kind_of_key_and_cannot_die_twice() {
    let (broker, queue) = with_queue("q");
    let mut peer = Peer::connect(&broker);
    let (mut link, mut dead_letters) = (peer.receiver("q"), peer.receiver("q/$deadletterqueue"));
    for key in [symbol, |text: &str| text.into()] {
        queue.send("a").unwrap();
        let info = map![key("DeadLetterReason") => "Invalid", key("DeadLetterErrorDescription") => NULL, key("line") => 7];
        let outcome = composite![
            REJECTED,
            composite![ERROR, symbol("com.microsoft:dead-letter"), NULL, info]
        ];
        let delivery = peer.receive(&mut link);
        assert_eq!(peer.settle(&delivery, outcome.clone()), Ok(composite![REJECTED, NULL]));

        let dead = peer.receive(&mut dead_letters);
        assert_eq!(dead.message().dead_letter_reason(), Some("Invalid"));
        assert_eq!(dead.message().property("DeadLetterErrorDescription"), None);
        assert_eq!(dead.message().property("line"), Some(&7.into()));
        assert_eq!(peer.settle(&dead, outcome), refused("amqp:not-allowed"));
    }
}

#[test]
fn changed_properties_replace_those_of_the_same_name() {
    let (broker, queue) = with_queue("q");
    let message =
        servicebus_broker::Message::new("a").with_property("kept", 1).with_property("tries", 1);
    queue.send(message).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let first = peer.receive(&mut link);
    peer.settle(&first, composite![MODIFIED, NULL, NULL, map![symbol("tries") => 2]]).unwrap();
    let second = peer.receive(&mut link).message();
    assert_eq!(*second.properties(), [("kept", 1), ("tries", 2)].into_iter().collect());
}

#[test]
fn a_renewal_outlasts_the_first_lock_and_a_lost_lock_refuses_everything() {
    let (broker, queue) = with_queue("q");
    queue.send("a").unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let first = peer.receive(&mut link);
    for _ in 0..4 {
        broker.fast_forward(LOCK / 2);
        peer.renew("q", &first).unwrap();
    }
    assert_eq!(queue.counts().locked, 1);

    broker.fast_forward(LOCK);
    let second = peer.receive(&mut link);
    assert_eq!(second.label(), "a#2");
    assert_eq!(peer.renew("q", &first), refused(LOCK_LOST));
    assert_eq!(peer.settle_by_token("q", first.token(), "completed"), refused(LOCK_LOST));
    assert_eq!(peer.complete(&first), refused(LOCK_LOST));
    assert_eq!(peer.complete(&second), Ok(()));
    let ledger = queue.ledger();
    assert_eq!((ledger.renewals, ledger.renewals_refused, ledger.settlements_refused), (4, 1, 2));
}

#[test]
fn a_lock_outlives_its_connection_unless_locks_are_voided() {
    for (voids, expected) in [(false, Ok(())), (true, refused(LOCK_LOST))] {
        let (broker, queue) = with_queue("q");
        broker.void_locks_on_disconnect(voids);
        queue.send("a").unwrap();
        let mut peer = Peer::connect(&broker);
        let mut link = peer.receiver("q");
        let token = peer.receive(&mut link).token();
        broker.cut_connections();
        assert_eq!(Peer::connect(&broker).settle_by_token("q", token, "completed"), expected);
    }
}

#[test]
fn a_deferred_message_is_reached_only_by_its_number() {
    let (broker, queue) = with_queue("q");
    let number = queue.send("a").unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let body = map!["sequence-numbers" => array([number]), "receiver-settle-mode" => 1_u32];
    let fetch = |peer: &mut Peer| peer.manage("q", "receive-by-sequence-number", body.clone());
    assert_eq!(fetch(&mut peer), refused("com.microsoft:message-not-found"));

    let delivery = peer.receive(&mut link);
    peer.settle(&delivery, composite![MODIFIED, NULL, true]).unwrap();
    for status in ["abandoned", "defered", "suspended"] {
        assert!(peer.drain(&mut link, 1).is_empty());
        let reply = fetch(&mut peer).unwrap();
        assert_eq!(messages_in(&reply)[0].state(), MessageState::Deferred);
        let entry = &reply.get("messages").unwrap().as_slice().unwrap()[0];
        let Some(&servicebus_broker::Value::Uuid(token)) = entry.get("lock-token") else {
            panic!("{entry:?} has no lock token");
        };
        peer.settle_by_token("q", token, status).unwrap();
    }
    assert_eq!(bodies(&queue.dead_letter_queue()), ["a"]);
}

#[test]
fn one_disposition_settles_a_range_and_a_settled_one_gets_no_answer() {
    let (broker, queue) = with_queue("q");
    queue.send_all(["a", "b", "c", "d"]).unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    peer.drain(&mut link, 4);
    peer.wire.send(composite![DISPOSITION, true, 0_u32, 2_u32, true, composite![ACCEPTED]]);
    assert!(!peer.has(DISPOSITION));
    assert_eq!(bodies(&queue), ["d"]);
}

#[test]
fn receive_and_delete_sends_settled_messages_that_are_gone() {
    let (broker, queue) = with_queue("q");
    queue.send("a").unwrap();
    let mut peer = Peer::connect(&broker);
    let settle_modes = [1_u8.into(), 0_u8.into()];
    let mut link = peer.attach(Attach { settle_modes, ..Attach::receiver("q") }).unwrap();
    let delivery = peer.receive(&mut link);
    assert_eq!(*delivery.transfer.field(4), true.into());
    assert_eq!(delivery.message().locked_until(), None);
    assert!(queue.messages().is_empty());
}
