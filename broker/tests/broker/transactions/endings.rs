use std::time::Duration;

use servicebus_broker::{Condition, EventKind, Fault, Operation};

use super::*;
use crate::LOCK;

const TIME_LIMIT: Duration = Duration::from_secs(120);

fn totals(broker: &Broker) -> [u64; 3] {
    let traffic = broker.traffic();
    [traffic.open_transactions, traffic.commits, traffic.rollbacks]
}

#[test]
fn transactions_can_be_declared_together_before_any_token_and_end_empty() {
    let broker = namespace();
    let mut peer = Peer::with_sasl(&broker, "ANONYMOUS", b"");
    let coordinator = peer.attach(coordinator()).unwrap();
    assert_eq!(coordinator.answer.field(6).code(), COORDINATOR);
    let [first, second] = [(); 2].map(|()| peer.declare(&coordinator).unwrap());
    assert_ne!(first, second);
    peer.discharge(&coordinator, first.clone(), true).unwrap();
    assert_eq!(totals(&broker), [1, 0, 1]);
    peer.discharge(&coordinator, second, false).unwrap();
    assert_eq!(peer.discharge(&coordinator, first, false), refused(UNKNOWN));
    assert_eq!(totals(&broker), [0, 1, 1]);
    assert_eq!((broker.usage().declares, broker.usage().discharges), (2, 3));
}

#[test]
fn a_transaction_is_unknown_on_another_connection_and_unharmed_by_it() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = ordinary(&broker);
    let (_, delivery) = peer.take_from("a");
    let id = peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();

    let mut other = Peer::connect(&broker);
    let sender = other.sender("a");
    other.transaction = Some(id);
    other.start_transfer(&sender, 0, false, &Message::new("new").encode().unwrap());
    assert_eq!(other.detached(&sender), UNKNOWN);
    assert_eq!(other.schedule("a", "new".into()), refused(UNKNOWN));
    peer.commit(&coordinator).unwrap();
    assert!(bodies(&broker, "a").is_empty());
}

#[test]
fn the_time_limit_counts_from_the_first_work() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("a");
    peer.begin(&coordinator);
    broker.sleep(TIME_LIMIT + LOCK);
    let (mut link, delivery) = peer.take_from("a");
    peer.complete(&delivery).unwrap();
    let time = broker.time(|| assert_eq!(peer.receive(&mut link).label(), "old#2"));
    assert_eq!(time, TIME_LIMIT.as_millis());
    assert_eq!(peer.send(&sender, "new"), refused(NOT_ALLOWED));
    assert_eq!(peer.commit(&coordinator), refused("amqp:transaction:timeout"));
    assert_eq!(totals(&broker), [0, 0, 1]);
}

#[test]
fn the_end_of_a_coordinator_rolls_back_its_own_transactions() {
    let broker = namespace();
    let (mut peer, staying) = ordinary(&broker);
    let (leaving, sender) = (peer.attach(coordinator()).unwrap(), peer.sender("a"));
    let [lost, kept] = [(&leaving, "lost"), (&staying, "kept")].map(|(coordinator, body)| {
        let id = peer.declare(coordinator).unwrap();
        peer.transaction = Some(id.clone());
        peer.send(&sender, body).unwrap();
        peer.transaction = None;
        id
    });
    peer.detach(leaving);
    assert_eq!(peer.discharge(&staying, lost, false), refused(UNKNOWN));
    peer.discharge(&staying, kept, false).unwrap();
    assert_eq!(bodies(&broker, "a"), ["kept"]);
    let kinds: Vec<_> = broker.entity("a").unwrap().events().iter().map(|e| e.kind()).collect();
    assert_eq!(kinds[1..], [EventKind::RolledBack, EventKind::Committed, EventKind::Enqueued]);
}

#[test]
fn faults_strike_declares_and_commits() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let sender = peer.sender("a");
    broker.inject(Fault::refuse(Operation::Declare, Condition::ServerBusy).times(1));
    assert_eq!(peer.declare(&coordinator), refused("com.microsoft:server-busy"));

    broker.inject(Fault::refuse(Operation::Commit, Condition::InternalError).on("a").times(1));
    peer.begin(&coordinator);
    peer.send(&sender, "rolled back").unwrap();
    peer.roll_back(&coordinator);
    peer.begin(&coordinator);
    peer.send(&sender, "refused").unwrap();
    assert_eq!(peer.commit(&coordinator), refused("amqp:internal-error"));
    assert_eq!(totals(&broker), [0, 0, 2]);

    for (fault, body) in
        [(Fault::lose_reply as fn(_) -> _, "unanswered"), (Fault::ignore, "ignored")]
    {
        broker.inject(fault(Operation::Discharge).times(1));
        peer.begin(&coordinator);
        peer.send(&sender, body).unwrap();
        let commit = control(composite![DISCHARGE, peer.transaction.take().unwrap()]);
        peer.start_transfer(&coordinator, 0, false, &commit);
        assert!(!peer.has(DISPOSITION));
    }
    assert_eq!((bodies(&broker, "a"), totals(&broker)), (vec!["unanswered".to_owned()], [1, 1, 2]));
}

#[test]
fn a_coordinator_refuses_what_is_no_local_transaction() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let distributed = control(composite![DECLARE, vec![1]]);
    assert_eq!(peer.transfer(&coordinator, 0, &distributed), refused("amqp:not-implemented"));
    assert_eq!(peer.send(&coordinator, "text"), refused("amqp:decode-error"));
    assert_eq!(peer.discharge(&coordinator, vec![1].into(), true), refused(UNKNOWN));
    peer.start_transfer(&coordinator, 0, true, &control(composite![DECLARE]));
    assert_eq!(peer.detached(&coordinator), NOT_ALLOWED);
}

#[test]
fn a_connection_may_have_10_000_open_transactions() {
    let broker = namespace();
    let (mut peer, coordinator) = ordinary(&broker);
    let declare = control(composite![DECLARE]);
    for _ in 0..10_000 {
        peer.start_transfer(&coordinator, 0, false, &declare);
    }
    assert_eq!(peer.declare(&coordinator), refused("amqp:resource-limit-exceeded"));
    peer.detach(coordinator);
    assert_eq!(totals(&broker), [0, 0, 10_000]);
}
