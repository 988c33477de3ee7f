use std::time::{Duration, UNIX_EPOCH};

use servicebus_broker::{Broker, Condition, EventKind, Fault, Message, Operation};

use crate::paused::{Paused, START};
use crate::peer::*;
use crate::wire::*;
use crate::{HOUR, LOCK};

fn with_queue() -> Paused {
    Paused::start(Broker::builder().queue("q").max_message_size(8 << 20))
}

#[test]
fn locks_and_schedules_follow_a_paused_clock() {
    let broker = with_queue();
    let queue = broker.entity("q").unwrap();
    let due = UNIX_EPOCH + START + 24 * HOUR;
    queue.send(Message::new("a").with_scheduled_enqueue_time(due)).unwrap();
    broker.sleep(25 * HOUR);
    assert_eq!((queue.events()[0].kind(), queue.events()[0].time()), (EventKind::Enqueued, due));

    let mut peer = Peer::connect(&broker);
    let mut link = peer.receiver("q");
    peer.receive(&mut link);
    assert_eq!(broker.time(|| peer.receive(&mut link)), LOCK.as_millis());
}

#[test]
fn jitter_adds_to_the_latency_and_repeats_for_a_seed() {
    let run = |seed| {
        fastrand::seed(seed);
        let broker = with_queue();
        broker.set_latency(Duration::from_millis(100));
        broker.set_jitter(Duration::from_millis(50));
        broker.entity("q").unwrap().send("a").unwrap();
        let mut peer = Peer::connect(&broker);
        let round_trips: Vec<u128> = (0..20).map(|_| broker.time(|| peer.catch_up())).collect();
        let mut link = peer.receiver("q");
        (round_trips, peer.receive(&mut link).bytes)
    };
    let (round_trips, _) = run(1);
    assert!(round_trips.iter().all(|time| (100..=150).contains(time)), "{round_trips:?}");
    assert_eq!(run(1), run(1));
    assert_ne!(round_trips, run(2).0);
}

#[test]
fn bandwidth_limits_each_direction() {
    let broker = with_queue();
    broker.set_bandwidth(100_000);
    let mut peer = Peer::connect(&broker);
    let (sender, mut receiver) = (peer.sender("q"), peer.receiver("q"));
    let up = broker.time(|| peer.send(&sender, vec![0; 1_000_000]).unwrap());
    let down = broker.time(|| peer.receive(&mut receiver));
    assert!([up, down].iter().all(|time| (10_000..10_100).contains(time)), "{up}, {down}");

    broker.set_bandwidth(None);
    assert_eq!(broker.time(|| peer.send(&sender, vec![0; 1_000_000]).unwrap()), 0);
}

#[test]
fn replies_and_other_links_overtake_a_large_message() {
    let broker = with_queue();
    broker.entity("q").unwrap().send(vec![7; 4_000_000]).unwrap();
    broker.add_queue("small").unwrap().send("a").unwrap();
    broker.set_bandwidth(200_000);
    let mut peer = Peer::connect(&broker);
    let (mut large, mut small) = (peer.receiver("q"), peer.receiver("small"));
    peer.flow(&large, 1, false);
    let time = broker.time(|| {
        let delivery = peer.receive(&mut small);
        peer.renew("small", &delivery).unwrap();
    });
    assert!(time < 4000, "four round trips took {time} ms of the large message's 20 s");
    assert_eq!(peer.delivery(&mut large).message().bytes().unwrap()[..], [7; 4_000_000]);
}

#[test]
fn a_refused_request_tells_the_time_on_the_brokers_clock() {
    let broker = with_queue();
    broker.set_clock_ahead(HOUR);
    let reply = Peer::connect(&broker).exchange("q/$management", request("renew-lock", NULL));
    let description = reply.unwrap().property("statusDescription").unwrap().to_string();
    assert!(
        description.ends_with("SystemTracker:q, Timestamp:2027-01-15T09:00:00"),
        "{description}"
    );
}

#[test]
fn late_credit_leaves_its_messages_to_others_and_holds_up_its_drain() {
    let broker = with_queue();
    broker.entity("q").unwrap().send_all(["a", "b"]).unwrap();
    broker.inject(Fault::delay(Operation::Receive, Duration::from_secs(3)).times(1));
    let mut peer = Peer::connect(&broker);
    let (mut late, mut prompt) = (peer.receiver("q"), peer.receiver("q"));
    peer.flow(&late, 5, false);
    assert_eq!(peer.receive(&mut prompt).label(), "a#1");
    let time = broker.time(|| assert_eq!(labels(&peer.drain(&mut late, 5)), ["b#1"]));
    assert_eq!(time, 3000);
}

#[test]
fn only_the_credit_that_a_fault_strikes_is_held_and_refused_credit_ends_its_link() {
    let broker = with_queue();
    let queue = broker.entity("q").unwrap();
    let held = broker.inject(Fault::hold(Operation::Receive).after(1).times(1));
    let mut peer = Peer::connect(&broker);
    let link = peer.receiver("q");
    [1, 3, 4].into_iter().for_each(|credit| peer.flow(&link, credit, false));
    peer.catch_up();
    queue.send_all(["a"; 5]).unwrap();
    assert_eq!(queue.counts().locked, 2);
    held.clear();
    assert_eq!(queue.counts().locked, 4);

    broker.inject(Fault::refuse(Operation::Receive, Condition::ServerBusy));
    peer.flow(&link, 5, false);
    assert_eq!(peer.detached(&link), "com.microsoft:server-busy");
    assert_eq!(queue.counts().available, 1);
}
