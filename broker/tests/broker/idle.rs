//! Entities that are deleted for being idle.

use std::time::{Duration, UNIX_EPOCH};

use servicebus_broker::{Broker, Message, Queue, Subscription, Topic};

use crate::paused::{Paused, START};
use crate::peer::*;
use crate::wire::*;

const IDLE: Duration = Duration::from_secs(20);
const MOMENT: Duration = Duration::from_millis(10);

fn temporary(name: &str) -> Queue {
    Queue::new(name).auto_delete_on_idle(IDLE)
}

/// Asserts that the first entity is deleted when it has been idle from now on, and not before.
#[track_caller]
fn goes_when_idle(broker: &Paused) {
    let before = broker.entity_paths();
    broker.sleep(IDLE - MOMENT);
    assert_eq!(broker.entity_paths(), before);
    broker.sleep(2 * MOMENT);
    assert!(!broker.entity_paths().contains(&before[0]));
}

#[test]
fn a_send_or_a_peek_restarts_the_idle_time_and_an_unused_link_does_not_hold_it() {
    let broker = Paused::start(Broker::builder().queue(temporary("q")));
    let mut peer = Peer::connect(&broker);
    let link = peer.sender("q");
    broker.sleep(IDLE - MOMENT);
    peer.send(&link, "goes with its queue").unwrap();
    broker.sleep(IDLE - MOMENT);
    let peek = map!["from-sequence-number" => 0_i64, "message-count" => 1];
    peer.manage("q/$DeadLetterQueue", "peek-message", peek).unwrap();
    goes_when_idle(&broker);
    assert_eq!(peer.detached(&link), "amqp:not-found");
}

#[test]
fn a_waiting_receiver_keeps_its_entity() {
    for queue in [temporary("q"), temporary("q").requires_session()] {
        let has_sessions = queue.settings().requires_session;
        let broker = Paused::start(Broker::builder().queue(queue));
        let mut peer = Peer::connect(&broker);
        if has_sessions {
            peer.start_attach(Attach::session("q", NULL));
        } else {
            let link = peer.receiver("q");
            peer.flow(&link, 1, false);
        }
        broker.sleep(IDLE * 5 / 2);
        drop(peer);
        goes_when_idle(&broker);
    }
}

#[test]
fn a_scheduled_message_or_forwarding_keeps_an_entity() {
    let builder = Broker::builder().queue(temporary("q")).queue("next");
    let broker = Paused::start(builder.queue(temporary("forwards").forward_to("next")));
    let message =
        Message::new("later").with_scheduled_enqueue_time(UNIX_EPOCH + START + IDLE * 5 / 2);
    broker.entity("q").unwrap().send(message).unwrap();
    broker.sleep(IDLE * 5 / 2);
    goes_when_idle(&broker);
    assert_eq!(broker.entity_paths(), ["next", "forwards"]);
}

#[test]
fn a_subscription_is_kept_only_by_receivers_and_they_keep_its_topic_too() {
    let subscription = |name| Subscription::new(name).auto_delete_on_idle(IDLE / 2);
    let topic = Topic::new("t").auto_delete_on_idle(IDLE);
    let topic = topic.subscription(subscription("read")).subscription(subscription("unread"));
    let broker = Paused::start(Broker::builder().topic(topic));
    let mut peer = Peer::connect(&broker);
    let link = peer.receiver("t/Subscriptions/read");
    peer.flow(&link, 10, false);
    broker.sleep(IDLE / 2 - MOMENT);
    broker.entity("t").unwrap().send("for both").unwrap();
    broker.sleep(2 * MOMENT);
    assert_eq!(broker.entity_paths(), ["t", "t/Subscriptions/read"]);

    broker.sleep(2 * IDLE);
    peer.detach(link);
    broker.sleep(IDLE - MOMENT);
    assert_eq!(broker.entity_paths(), ["t"]);
    broker.sleep(2 * MOMENT);
    assert!(broker.entity_paths().is_empty());
}
