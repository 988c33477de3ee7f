use servicebus_broker::{Condition, Fault, Operation, Tier};

use super::*;
use crate::HOUR;

#[test]
fn sends_arrive_with_the_commit_and_vanish_with_a_rollback() {
    for path in ["a", "s"] {
        let broker = namespace();
        let (mut peer, coordinator) = ordinary(&broker);
        let sender = peer.sender(path);
        peer.begin(&coordinator);
        peer.send(&sender, in_session("lost", "1")).unwrap();
        peer.roll_back(&coordinator);

        peer.begin(&coordinator);
        peer.send(&sender, in_session("first", "1")).unwrap();
        peer.send(&sender, in_session("second", "1")).unwrap();
        assert!(bodies(&broker, path).is_empty());
        peer.commit(&coordinator).unwrap();
        assert_eq!(bodies(&broker, path), ["first", "second"]);
        assert_eq!(peer.take_from(path).1.message().sequence_number(), 1);
    }
}

#[test]
fn a_send_and_a_schedule_for_two_sessions_commit_together() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("s");
    peer.begin(&coordinator);
    let number = peer.schedule("s", in_session("later", "2")).unwrap();
    peer.send(&sender, in_session("now", "1")).unwrap();
    peer.commit(&coordinator).unwrap();
    let scheduled = &broker.entity("s").unwrap().messages()[0];
    assert_eq!(
        (scheduled.text().unwrap(), scheduled.sequence_number()),
        ("later", number.as_i64().unwrap())
    );

    assert_eq!(*peer.attach(Attach::session("s", NULL)).unwrap().session_id(), "1".into());
    broker.sleep(HOUR);
    let next = Peer::connect(&broker).attach(Attach::session("s", "2")).map(drop);
    assert_eq!((next, broker.entity("s").unwrap().counts().available), (Ok(()), 2));
}

#[test]
fn after_a_rollback_no_session_is_next_but_one_can_be_named() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("s");
    peer.begin(&coordinator);
    peer.send(&sender, in_session("now", "1")).unwrap();
    peer.schedule("s", in_session("later", "2")).unwrap();
    peer.roll_back(&coordinator);
    assert_eq!(peer.attach(Attach::session("s", NULL)).unwrap_err(), "com.microsoft:timeout");
    peer.attach(Attach::session("s", "1")).unwrap();
    assert!(bodies(&broker, "s").is_empty());
}

#[test]
fn a_cancellation_waits_for_the_commit() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let number = peer.schedule("a", "later".into()).unwrap();
    peer.begin(&coordinator);
    peer.cancel("a", &number).unwrap();
    peer.roll_back(&coordinator);

    peer.begin(&coordinator);
    peer.cancel("a", &number).unwrap();
    assert_eq!(bodies(&broker, "a"), ["later"]);
    peer.commit(&coordinator).unwrap();
    assert!(bodies(&broker, "a").is_empty());
}

#[test]
fn plain_sends_go_on_beside_an_open_transaction() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let (to_a, to_b) = (peer.sender("a"), peer.sender("b"));
    peer.begin(&coordinator);
    peer.send(&to_a, "inside").unwrap();
    let id = peer.transaction.take().unwrap();
    peer.send(&to_a, "beside").unwrap();
    peer.send(&to_b, "elsewhere").unwrap();
    peer.discharge(&coordinator, id, false).unwrap();
    assert_eq!(bodies(&broker, "a"), ["beside", "inside"]);
    assert_eq!(bodies(&broker, "b"), ["elsewhere"]);
}

#[test]
fn duplicates_are_looked_for_at_the_commit() {
    let broker = namespace();
    let queue = broker.add_queue(Queue::new("d").duplicate_detection(HOUR)).unwrap();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("d");
    for (body, fail) in [("rolled back", true), ("kept", false), ("repeated", false)] {
        let id = peer.begin(&coordinator);
        peer.send(&sender, Message::new(body).with_message_id("same")).unwrap();
        peer.discharge(&coordinator, id, fail).unwrap();
    }
    assert_eq!(crate::bodies(&queue), ["kept"]);
}

#[test]
fn a_second_entity_is_refused_and_so_is_the_commit() {
    let broker = namespace();
    seed(&broker, "a", "in a");
    seed(&broker, "b", "in b");
    let (mut peer, coordinator) = ordinary(&broker);
    let ((_, first), (_, second)) = (peer.take_from("a"), peer.take_from("b"));
    let to_b = peer.sender("b");
    peer.begin(&coordinator);
    peer.complete(&first).unwrap();
    assert_eq!(peer.complete(&second), refused(NOT_ALLOWED));
    assert_eq!(peer.send(&to_b, "new"), refused(NOT_ALLOWED));
    assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    assert_eq!([peer.complete(&first), peer.complete(&second)], [Ok(()), Ok(())]);
    assert!(bodies(&broker, "b").is_empty());
}

#[test]
fn any_refused_send_keeps_the_transaction_from_committing() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("s");
    broker.inject(Fault::refuse(Operation::Send, Condition::ServerBusy).after(1).times(1));
    for (message, condition) in [
        (in_session("throttled", "1"), "com.microsoft:server-busy"),
        (Message::new("no session"), NOT_ALLOWED),
        (Message::new(vec![0; 300_000]), "amqp:link:message-size-exceeded"),
    ] {
        peer.begin(&coordinator);
        peer.send(&sender, in_session("good", "1")).unwrap();
        assert_eq!(peer.send(&sender, message), refused(condition));
        assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    }
    assert!(bodies(&broker, "s").is_empty());
}

#[test]
fn a_transaction_takes_100_messages_in_sends_batches_and_schedules() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("a");
    let fill = |peer: &mut Peer| {
        peer.begin(&coordinator);
        peer.transfer(&sender, BATCH, &batch(vec![Message::new("m"); 98])).unwrap();
        peer.schedule("a", "m".into()).unwrap();
        peer.send(&sender, "m").unwrap();
    };
    fill(&mut peer);
    assert_eq!(peer.send(&sender, "m"), refused("amqp:resource-limit-exceeded"));
    assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    fill(&mut peer);
    peer.commit(&coordinator).unwrap();
    assert_eq!(bodies(&broker, "a").len(), 100);
}

#[test]
fn the_basic_tier_has_no_transactions() {
    let broker = Paused::start(Broker::builder().tier(Tier::Basic));
    assert_eq!(Peer::connect(&broker).attach(coordinator()).unwrap_err(), NOT_ALLOWED);
}
