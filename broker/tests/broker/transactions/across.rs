use servicebus_broker::Status;

use super::*;
use crate::{HOUR, LOCK};

const X: &str = "t/Subscriptions/x";

/// A link of the old form, which attaches to `via` and names its destination.
fn old_form(via: &str, destination: &str) -> Attach {
    let properties = map![symbol("com.microsoft:transfer-destination-address") => destination];
    Attach { properties, ..Attach::sender(via) }
}

#[test]
fn a_completion_commits_with_sends_to_a_queue_and_a_topic() {
    for (source, fed_by) in [("a", "a"), ("s", "s"), ("in/Subscriptions/z", "in")] {
        let broker = namespace();
        broker.add_topic(Topic::new("in").subscription("z")).unwrap();
        seed(&broker, fed_by, "old");
        let (mut peer, coordinator) = cross_entity(&broker);
        let (mut link, mut delivery) = peer.take_from(source);
        let senders = [peer.sender("b"), peer.sender("t")];
        let work = |peer: &mut Peer, delivery: &Delivery| {
            peer.begin(&coordinator);
            peer.complete(delivery).unwrap();
            senders.iter().for_each(|sender| peer.send(sender, "new").unwrap());
        };
        work(&mut peer, &delivery);
        peer.roll_back(&coordinator);
        peer.abandon(&delivery).unwrap();
        delivery = peer.receive(&mut link);
        assert_eq!(delivery.label(), "old#2");
        assert!(bodies(&broker, "b").is_empty() && bodies(&broker, X).is_empty());

        work(&mut peer, &delivery);
        peer.commit(&coordinator).unwrap();
        assert_eq!([bodies(&broker, "b"), bodies(&broker, X)], [["new"], ["new"]]);
        assert!(bodies(&broker, source).is_empty());
    }
}

#[test]
fn links_may_first_be_used_inside_the_transaction_and_other_nodes_do_not_count() {
    let broker = namespace();
    let (mut peer, _signal) = cross_entity(&broker);
    peer.sender("$cbs");
    peer.sender("t/$management");
    let coordinator = peer.attach(coordinator()).unwrap();
    peer.begin(&coordinator);
    for path in ["a", "b"] {
        let sender = peer.sender(path);
        peer.send(&sender, "new").unwrap();
    }
    peer.commit(&coordinator).unwrap();
    assert_eq!([bodies(&broker, "a"), bodies(&broker, "b")], [["new"], ["new"]]);
    peer.receiver("a");
}

#[test]
fn only_the_entity_of_the_first_link_can_be_received_from() {
    let broker = namespace();
    let (mut peer, coordinator) = cross_entity(&broker);
    let to_b = peer.sender("b");
    peer.send(&to_b, "old").unwrap();
    for attach in [Attach::receiver("a"), Attach::session("s", NULL), Attach::receiver(X)] {
        assert_eq!(peer.attach(attach).unwrap_err(), NOT_ALLOWED);
    }
    let peek = map!["from-sequence-number" => 0_i64, "message-count" => 1];
    assert_eq!(peer.manage("a", "peek-message", peek), refused(NOT_ALLOWED));
    peer.receiver("b/$DeadLetterQueue");

    let ((_, delivery), to_a) = (peer.take_from("b"), peer.sender("a"));
    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    peer.send(&to_a, "new").unwrap();
    peer.commit(&coordinator).unwrap();
    assert_eq!([bodies(&broker, "a"), bodies(&broker, "b")], [vec!["new"], vec![]]);
}

#[test]
fn the_via_entity_outlasts_its_link_and_covers_a_whole_topic() {
    let broker = namespace();
    let (mut peer, _coordinator) = cross_entity(&broker);
    let first = peer.receiver(X);
    peer.detach(first);
    peer.sender("a");
    assert_eq!(peer.attach(Attach::receiver("a")).unwrap_err(), NOT_ALLOWED);
    peer.receiver("t/Subscriptions/y");
}

#[test]
fn a_message_returns_when_its_lock_ends_if_the_connection_drops_before_the_commit() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let work = || {
        let (mut peer, coordinator) = cross_entity(&broker);
        let ((_, delivery), sender) = (peer.take_from("a"), peer.sender("b"));
        peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        peer.send(&sender, delivery.label()).unwrap();
        (peer, coordinator)
    };
    let _cut_off = work();
    broker.cut_connections();
    let time = broker.time(|| {
        let (mut peer, coordinator) = work();
        peer.commit(&coordinator).unwrap();
    });
    assert_eq!((time, bodies(&broker, "b")), (LOCK.as_millis(), vec!["old#2".to_owned()]));
}

#[test]
fn a_schedule_reaches_another_entity_and_can_be_cancelled_by_its_number() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = cross_entity(&broker);
    let (_, delivery) = peer.take_from("a");
    peer.begin(&coordinator);
    let numbers = ["cancelled", "kept"].map(|body| peer.schedule("b", body.into()).unwrap());
    peer.complete(&delivery).unwrap();
    peer.commit(&coordinator).unwrap();
    peer.cancel("b", &numbers[0]).unwrap();
    assert_eq!(broker.entity("b").unwrap().counts().scheduled, 1);
    broker.sleep(HOUR);
    assert_eq!(Peer::connect(&broker).take_from("b").1.label(), "kept#1");
}

#[test]
fn what_a_disabled_or_full_destination_cannot_take_is_a_transfer_dead_letter() {
    for (source, via) in [("a", "a"), (X, "t")] {
        let broker = namespace();
        broker.add_queue(Queue::new("full").max_size(1)).unwrap().send("filler").unwrap();
        seed(&broker, via, "old");
        let (mut peer, coordinator) = cross_entity(&broker);
        let (_, delivery) = peer.take_from(source);
        let senders = [peer.sender("b"), peer.sender("full")];
        broker.entity("b").unwrap().set_status(Status::SendDisabled).unwrap();
        peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        senders.iter().for_each(|sender| peer.send(sender, "new").unwrap());
        peer.commit(&coordinator).unwrap();

        let via = broker.entity(via).unwrap();
        let dead = via.transfer_dead_letter_queue();
        let reasons =
            dead.messages().into_iter().map(|m| m.dead_letter_reason().unwrap().to_owned());
        let expected = ["com.microsoft:entity-disabled", "amqp:resource-limit-exceeded"];
        assert_eq!(reasons.collect::<Vec<_>>(), expected);
        assert_eq!(via.counts().transfer_dead_lettered, 2);
        assert_eq!(peer.take_from(dead.path()).1.label(), "new#1");
    }
}

#[test]
fn a_destination_that_is_deleted_fails_the_commit() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = cross_entity(&broker);
    let ((_, delivery), sender) = (peer.take_from("a"), peer.sender("b"));
    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    peer.send(&sender, "new").unwrap();
    broker.entity("b").unwrap().delete().unwrap();
    assert_eq!(peer.detached(&sender), "amqp:not-found");
    assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    assert_eq!(bodies(&broker, "a"), ["old"]);
}

#[test]
fn the_old_form_names_the_destination_in_a_property() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = ordinary(&broker);
    let (_, delivery) = peer.take_from("a");
    assert_eq!(peer.attach(old_form("a", "nowhere")).unwrap_err(), "amqp:not-found");
    assert_eq!(peer.attach(old_form("a", X)).unwrap_err(), NOT_ALLOWED);
    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    for destination in ["b", "t"] {
        let sender = peer.attach(old_form("a", destination)).unwrap();
        peer.send(&sender, Message::new("new").with_partition_key(destination)).unwrap();
    }
    peer.open_node("b/$management", old_form("a/$management", "b"), "a/$management").unwrap();
    peer.schedule("b", "later".into()).unwrap();
    peer.commit(&coordinator).unwrap();

    assert_eq!([bodies(&broker, "a"), bodies(&broker, "b")], [vec![], vec!["later", "new"]]);
    assert_eq!(broker.entity(X).unwrap().messages()[0].partition_key(), Some("t"));
}
