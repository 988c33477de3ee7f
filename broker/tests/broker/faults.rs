use std::time::{Duration, Instant, SystemTime};

use servicebus_broker::{Broker, Condition, EntityHandle, Fault, Operation, Queue};

use crate::peer::*;
use crate::wire::*;
use crate::{HOUR, LOCK, block_on, with_queue};

const BUSY: &str = "com.microsoft:server-busy";

/// A peer that holds the queue's one message.
fn holding() -> (Broker, EntityHandle, Peer, Link, Delivery) {
    let (broker, queue) = with_queue(Queue::new("q").lock_duration(9 * HOUR));
    queue.send("a").unwrap();
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let delivery = peer.receive(&mut link);
    (broker, queue, peer, link, delivery)
}

#[test]
fn each_effect_decides_when_an_operation_is_carried_out_and_when_it_is_answered() {
    let settle = Operation::Settle;
    for (fault, at_once, in_the_end) in [
        (Fault::ignore(settle), (0, false), (0, false)),
        (Fault::lose_reply(settle), (1, false), (1, false)),
        (Fault::delay(settle, HOUR), (0, false), (1, true)),
        (Fault::delay_reply(settle, HOUR), (1, false), (1, true)),
        (Fault::hold(settle).lasting(HOUR), (0, false), (1, true)),
        (Fault::refuse(settle, Condition::ServerBusy), (0, true), (0, true)),
    ] {
        let (broker, queue, mut peer, _link, delivery) = holding();
        broker.inject(fault.clone());
        peer.start_settlement(&delivery, composite![ACCEPTED]);
        for expected in [at_once, in_the_end] {
            let is_answered = peer.has(DISPOSITION);
            assert_eq!((queue.ledger().completed, is_answered), expected, "{fault:?}");
            broker.fast_forward(HOUR);
        }
    }
}

#[test]
fn a_fault_strikes_only_its_entity_and_its_turns() {
    let (broker, _queue) = with_queue("q");
    broker.add_queue("other").unwrap();
    let fault = broker
        .inject(Fault::refuse(Operation::Send, Condition::ServerBusy).on("Q").after(1).times(2));
    let mut peer = Peer::connect(&broker);
    let (link, other) = (peer.sender("q"), peer.sender("other"));
    for expected in [Ok(()), refused(BUSY), refused(BUSY), Ok(())] {
        assert_eq!(peer.send(&other, "a"), Ok(()));
        assert_eq!(peer.send(&link, "a"), expected);
    }
    assert_eq!(fault.hits(), 2);
}

#[test]
fn a_throttled_lock_is_renewed_and_settled_by_token_once_the_fault_clears() {
    let (broker, _queue, mut peer, _link, delivery) = holding();
    for operation in [Operation::Settle, Operation::Renew] {
        broker.inject(Fault::refuse(operation, Condition::ServerBusy));
    }
    assert_eq!(peer.complete(&delivery), refused(BUSY));
    assert_eq!(peer.renew("q", &delivery), refused(BUSY));
    assert_eq!(peer.settle_by_token("q", delivery.token(), "completed"), refused(BUSY));
    broker.clear_faults();
    peer.renew("q", &delivery).unwrap();
    assert_eq!(peer.settle_by_token("q", delivery.token(), "completed"), Ok(()));
}

#[test]
fn attaches_are_refused_or_held() {
    let (broker, _queue) = with_queue("q");
    broker.inject(Fault::refuse(Operation::Attach, Condition::InternalError).times(1));
    let held = broker.inject(Fault::hold(Operation::Attach));
    let mut peer = Peer::connect(&broker);
    assert_eq!(peer.attach(Attach::receiver("q")).unwrap_err(), "amqp:internal-error");
    let handle = peer.start_attach(Attach::receiver("q"));
    block_on(held.wait_for_hits(1));
    assert!(!peer.has(ATTACH));
    held.clear();
    peer.finish_attach(handle).unwrap();
    assert_eq!((broker.traffic().attaches, broker.traffic().attaches_refused), (2, 1));
}

#[test]
fn a_link_is_attached_and_detached_at_once() {
    let (broker, _queue) = with_queue("q");
    broker.inject(Fault::refuse(Operation::KeepLink, Condition::DetachForced));
    let mut peer = Peer::connect(&broker);
    let link = peer.receiver("q");
    assert_eq!(peer.detached(&link), "amqp:link:detach-forced");
}

#[test]
fn an_ignored_drain_leaves_its_credit_standing() {
    let (broker, queue, mut peer, mut link, _delivery) = holding();
    broker.inject(Fault::ignore(Operation::Drain));
    peer.flow(&link, 1, true);
    assert!(!peer.has(FLOW));
    queue.send("b").unwrap();
    assert_eq!(peer.delivery(&mut link).label(), "b#1");
}

#[test]
fn a_forced_detach_says_why_and_keeps_the_lock() {
    let (_broker, queue, mut peer, link, delivery) = holding();
    queue.detach_links(Condition::DetachForced);
    assert_eq!(peer.detached(&link), "amqp:link:detach-forced");
    assert_eq!(peer.settle_by_token("q", delivery.token(), "completed"), Ok(()));
}

#[test]
fn a_forgotten_link_answers_nothing_while_its_connection_works() {
    let (_broker, queue, mut peer, link, delivery) = holding();
    queue.forget_links();
    queue.send("b").unwrap();
    peer.flow(&link, 5, true);
    peer.start_settlement(&delivery, composite![ACCEPTED]);
    peer.wire.send(composite![DETACH, link.handle, true]);
    peer.catch_up();
    assert!(peer.unread.is_empty(), "{:?}", peer.unread);
    let mut link = peer.receiver("q");
    assert_eq!(peer.receive(&mut link).label(), "b#1");
}

#[test]
fn connections_are_cut_closed_and_refused() {
    let (broker, _queue) = with_queue("q");
    let mut cut = Peer::connect(&broker);
    broker.cut_connections();
    assert!(cut.wire.read().is_none());

    let mut closed = Peer::connect(&broker);
    broker.close_connections(Condition::ConnectionForced);
    assert_eq!(closed.closed(), "amqp:connection:forced");

    broker.inject(Fault::refuse(Operation::Connect, Condition::ConnectionForced).times(1));
    let refused = std::net::TcpStream::connect(broker.address());
    block_on(broker.wait_until(|| broker.traffic().connections_refused == 1));
    drop(refused);
    Peer::connect(&broker).sender("q");
}

#[test]
fn a_black_hole_swallows_bytes_both_ways() {
    let (broker, queue, mut peer, link, delivery) = holding();
    peer.flow(&link, 1, false);
    peer.catch_up();
    broker.black_hole_connections();
    queue.send("swallowed").unwrap();
    peer.start_settlement(&delivery, composite![ACCEPTED]);
    Peer::connect(&broker).sender("q");
    broker.cut_connections();
    assert!(peer.wire.read().is_none());
    assert_eq!((queue.counts().locked, queue.ledger().completed), (2, 0));
}

#[test]
fn latency_delays_a_round_trip() {
    let (broker, _queue, mut peer, _link, delivery) = holding();
    let latency = Duration::from_millis(50);
    broker.set_latency(latency);
    let started = Instant::now();
    peer.complete(&delivery).unwrap();
    assert!(started.elapsed() >= latency);
}

#[test]
fn a_skewed_clock_moves_the_times_that_clients_see_but_not_the_lock() {
    let (broker, queue) = with_queue("q");
    queue.send("a").unwrap();
    broker.set_clock_behind(HOUR);
    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    let delivery = peer.receive(&mut link);
    assert!(delivery.message().locked_until().unwrap() < SystemTime::now() - HOUR + 2 * LOCK);
    broker.set_clock_ahead(HOUR);
    let renewed = peer.renew("q", &delivery).unwrap();
    let until = renewed.get("expirations").unwrap().as_slice().unwrap()[0].as_time();
    assert!(until.unwrap() > SystemTime::now() + HOUR);
}

#[test]
fn raw_bytes_are_delivered_as_they_are_and_can_be_dead_lettered() {
    let (_broker, queue, mut peer, mut link, _delivery) = holding();
    queue.send_raw(&b"not AMQP"[..], None).unwrap();
    let delivery = peer.receive(&mut link);
    assert_eq!(delivery.bytes, b"not AMQP");
    let error = composite![
        ERROR,
        symbol("com.microsoft:dead-letter"),
        NULL,
        map!["DeadLetterReason" => "Odd"]
    ];
    peer.settle(&delivery, composite![REJECTED, error]).unwrap();
    let dead = &queue.dead_letters()[0];
    assert_eq!((dead.text().unwrap(), dead.dead_letter_reason()), ("not AMQP", Some("Odd")));
}

#[test]
fn locks_expire_on_demand() {
    let (_broker, queue, mut peer, _link, delivery) = holding();
    queue.expire_locks();
    assert_eq!(peer.complete(&delivery), refused("com.microsoft:message-lock-lost"));
}
