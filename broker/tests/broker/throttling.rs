use std::time::Duration;

use servicebus_broker::{Broker, Message, Queue, Rule, Subscription, Tier, Topic};

use crate::paused::Paused;
use crate::peer::*;
use crate::wire::*;

const BUSY: &str = "com.microsoft:server-busy";
const SECOND: Duration = Duration::from_secs(1);

fn with_backlog(tier: Tier, count: usize) -> Paused {
    let broker = Paused::start(Broker::builder().queue("q").queue("other").tier(tier));
    broker.entity("q").unwrap().send_all(vec!["a"; count]).unwrap();
    broker
}

#[test]
fn deliveries_and_the_end_of_their_drain_wait_for_credits() {
    for (tier, millis) in [(Tier::Basic, 2000), (Tier::Standard, 2000), (Tier::Premium, 0)] {
        let broker = with_backlog(tier, 2500);
        let mut peer = Peer::connect(&broker);
        let mut link = peer.receiver("q");
        let time = broker.time(|| assert_eq!(peer.drain(&mut link, 3000).len(), 2500));
        assert_eq!((time, broker.usage().credits), (millis, 2500));
    }
}

#[test]
fn without_credit_only_settlements_and_renewals_are_carried_out() {
    let broker = with_backlog(Tier::Standard, 1000);
    let mut peer = Peer::connect(&broker);
    let (sender, mut receiver) = (peer.sender("other"), peer.receiver("q"));
    let deliveries = peer.drain(&mut receiver, 1000);
    let peek = map!["from-sequence-number" => 0_i64, "message-count" => 1];
    assert_eq!(peer.send(&sender, "b"), refused(BUSY));
    assert_eq!(peer.manage("q", "peek-message", peek), refused(BUSY));
    peer.renew("q", &deliveries[0]).unwrap();
    peer.complete(&deliveries[0]).unwrap();
    peer.settle_by_token("q", deliveries[1].token(), "completed").unwrap();

    broker.sleep(SECOND);
    assert_eq!(peer.send(&sender, "b"), Ok(()));
    assert_eq!(broker.entity("other").unwrap().counts().available, 1);
    let usage = broker.usage();
    assert_eq!((usage.throttled, usage.sends, usage.peeks), (2, 2, 1));
    assert_eq!((usage.lock_renewals, usage.settlements, usage.settlements_by_token), (1, 1, 1));
}

#[test]
fn a_batch_may_overdraw_and_the_next_seconds_pay_for_it() {
    let broker = with_backlog(Tier::Standard, 0);
    let mut peer = Peer::connect(&broker);
    let sender = peer.sender("q");
    assert_eq!(peer.transfer(&sender, BATCH, &batch(vec![Message::new("a"); 2500])), Ok(()));
    broker.sleep(SECOND);
    assert_eq!(peer.send(&sender, "b"), refused(BUSY));
    broker.sleep(SECOND);
    assert_eq!(peer.send(&sender, "b"), Ok(()));
}

#[test]
fn starved_links_take_turns() {
    let broker = with_backlog(Tier::Standard, 5000);
    let [busy, other] = ["q", "other"].map(|path| broker.entity(path).unwrap());
    other.send_all(vec!["b"; 5000]).unwrap();
    let mut peer = Peer::connect(&broker);
    for link in [peer.receiver("q"), peer.receiver("other")] {
        peer.flow(&link, 5000, false);
    }
    let time = broker.time(|| (0..5000).for_each(|_| drop(peer.find(TRANSFER, |_| true))));
    let shares = [busy, other].map(|queue| queue.ledger().delivered);
    assert!(time == 4000 && shares.iter().all(|&share| share >= 2000), "{shares:?} in {time} ms");
}

#[test]
fn rules_cost_credits_and_each_64_kib_is_billed() {
    let picky = Subscription::new("b").rule(Rule::sql("x", "x = 1")).rule(Rule::sql("y", "y = 1"));
    let topic = Topic::new("t").subscription("a").subscription(picky);
    let broker = Paused::start(Broker::builder().topic(topic).tier(Tier::Standard));
    let mut peer = Peer::connect(&broker);
    let (sender, mut receiver) = (peer.sender("t"), peer.receiver("t/Subscriptions/a"));
    peer.send(&sender, vec![0; 96 * 1024]).unwrap();
    let delivery = peer.receive(&mut receiver);
    peer.renew("t/Subscriptions/a", &delivery).unwrap();
    peer.complete(&delivery).unwrap();
    assert_eq!((broker.usage().credits, broker.usage().billed_operations), (4 + 1, 2 + 2 + 1 + 1));
}

#[test]
fn an_entity_takes_5000_receivers() {
    let queue = Queue::new("q").requires_session();
    let broker = Paused::start(Broker::builder().queue(queue).tier(Tier::Premium));
    let wait_for_sessions = |_| {
        let mut peer = Peer::connect(&broker);
        (0..250).for_each(|_| _ = peer.start_attach(Attach::session("q", NULL)));
        peer.catch_up();
        peer
    };
    let mut peers: Vec<Peer> = (0..20).map(wait_for_sessions).collect();
    assert_eq!(peers[0].attach(Attach::session("q", "a")).unwrap_err(), BUSY);
}
