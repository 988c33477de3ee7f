//! What Azure was seen to do that nobody would guess, and that the broker does too.

use std::time::{Duration, UNIX_EPOCH};

use servicebus_broker::{Broker, BrokerBuilder, Message, Queue, Topic, Value};
use servicebus_message::MessageState;

use crate::paused::{Paused, START};
use crate::peer::*;
use crate::tokens::{ROOT, SAS, UNAUTHORIZED, put, sign};
use crate::wire::*;
use crate::{HOUR, LOCK, bodies};

const NOT_FOUND: &str = "com.microsoft:message-not-found";

fn with_q(builder: BrokerBuilder) -> Paused {
    Paused::start(builder.queue("q"))
}

fn in_an_hour(body: &str) -> Message {
    Message::new(body).with_scheduled_enqueue_time(UNIX_EPOCH + START + HOUR)
}

#[test]
fn a_token_for_a_missing_queue_or_topic_is_not_found() {
    let broker = &with_q(Broker::builder().topic(Topic::new("t")));
    let mut peer = Peer::with_sasl(broker, "ANONYMOUS", b"");
    let [good, bad] = [ROOT, (ROOT.0, "wrong")].map(|key| sign(key, "", UNIX_EPOCH + START + HOUR));
    assert_eq!(put(&mut peer, SAS, "none", &bad), 401);
    let statuses = ["", "Q/$management", "t/Subscriptions/none", "none", "none/Subscriptions/s"]
        .map(|path| put(&mut peer, SAS, path, &good));
    assert_eq!(statuses, [202, 202, 202, 404, 404]);
}

#[test]
fn a_signature_lasts_five_minutes_longer() {
    let broker = &with_q(Broker::builder());
    let mut peer = Peer::with_sasl(broker, "ANONYMOUS", b"");
    let token = sign(ROOT, "q", UNIX_EPOCH + START + Duration::from_secs(10));
    put(&mut peer, SAS, "q", &token);
    let link = peer.sender("q");
    let mut seconds = 0;
    while !peer.has(DETACH) {
        broker.sleep(Duration::from_secs(10));
        seconds += 10;
    }
    assert_eq!(peer.detached(&link), UNAUTHORIZED);
    assert_eq!(put(&mut peer, SAS, "q", &token), 401);
    assert_eq!(seconds, 310);
}

#[test]
fn a_binary_property_and_a_time_to_live_of_zero_are_refused() {
    let broker = &with_q(Broker::builder());
    let mut peer = Peer::connect(broker);
    let link = peer.sender("q");
    let binary = peer.send(&link, Message::new("a").with_property("raw", vec![1]));
    let header = encode(&composite![0x70, NULL, NULL, 0_u32]);
    let short_lived = peer.transfer(&link, 0, &[header, encode(&described(0x77, NULL))].concat());
    broker.sleep(LOCK);
    let answers = ([binary, short_lived], broker.entity("q").unwrap().counts().available);
    let refusals = ["amqp:link:message-size-exceeded", "com.microsoft:argument-out-of-range"];
    assert_eq!(answers, (refusals.map(refused), 0));
}

#[test]
fn properties_that_differ_only_in_case_become_one() {
    let broker = &with_q(Broker::builder());
    let queue = broker.entity("q").unwrap();
    let message = Message::new("a").with_property("Größe", 1).with_property("other", 2);
    queue.send(message.with_property("grÖße", 3)).unwrap();
    let stored = &queue.messages()[0];
    let properties =
        ["Größe", "other", "grÖße"].map(|name| stored.property(name).and_then(Value::as_i64));
    assert_eq!(properties, [Some(3), Some(2), None]);
}

#[test]
fn cancelling_twice_or_too_late_is_no_error_but_what_was_never_scheduled_is() {
    let broker = &with_q(Broker::builder());
    let queue = broker.entity("q").unwrap();
    let [twice, late, active] = [in_an_hour("twice"), in_an_hour("late"), "active".into()]
        .map(|message| queue.send(message).unwrap());
    let cancel = |number: i64| {
        let body = map!["sequence-numbers" => array([number])];
        Peer::connect(broker).manage("q", "cancel-scheduled-message", body).map(drop)
    };
    cancel(twice).unwrap();
    broker.sleep(2 * HOUR);
    let answers = [twice, late, active, 99].map(cancel);
    assert_eq!(bodies(&queue), ["active", "late"]);
    let never = || refused("amqp:not-allowed");
    assert_eq!(answers, [Ok(()), Ok(()), never(), never()]);
}

#[test]
fn an_ordinary_delivery_has_three_annotations() {
    let broker = &with_q(Broker::builder());
    broker.entity("q").unwrap().send("a").unwrap();
    let mut peer = Peer::connect(broker);
    let mut link = peer.receiver("q");
    let message = peer.receive(&mut link).message();
    let mut names = Vec::from_iter(message.annotations().iter().map(|(name, _)| name));
    names.sort();
    assert_eq!(names, ["x-opt-enqueued-time", "x-opt-locked-until", "x-opt-sequence-number"]);
}

#[test]
fn a_message_that_has_come_due_still_shows_as_scheduled() {
    let broker = &with_q(Broker::builder());
    broker.entity("q").unwrap().send(in_an_hour("a")).unwrap();
    broker.sleep(2 * HOUR);
    let mut peer = Peer::connect(broker);
    let mut link = peer.receiver("q");
    let states = peer.receive(&mut link).message().state();
    assert_eq!(states, MessageState::Scheduled);
}

#[test]
fn a_peek_stops_before_a_scheduled_message_unless_it_begins_with_one() {
    let broker = &with_q(Broker::builder());
    let messages = ["a".into(), in_an_hour("B"), "c".into(), in_an_hour("D"), "e".into()];
    broker.entity("q").unwrap().send_all(messages).unwrap();
    let mut peer = Peer::connect(broker);
    let pages = [1_i64, 2, 3].map(|from| {
        let body = map!["from-sequence-number" => from, "message-count" => 10];
        let found = messages_in(&peer.manage("q", "peek-message", body).unwrap());
        found.iter().map(|message| message.text().unwrap()).collect::<String>()
    });
    assert_eq!(pages, ["a", "BcDe", "c"]);
}

#[test]
fn abandoning_a_dead_letter_does_not_count() {
    let broker = &with_q(Broker::builder());
    broker.entity("q").unwrap().send("a").unwrap();
    let mut peer = Peer::connect(broker);
    let (mut live, mut dead) = (peer.receiver("q"), peer.receiver("q/$DeadLetterQueue"));
    for outcome in [MODIFIED, REJECTED] {
        let delivery = peer.receive(&mut live);
        peer.settle(&delivery, composite![outcome]).unwrap();
    }
    let deliveries = [(); 2].map(|()| {
        let delivery = peer.receive(&mut dead);
        peer.abandon(&delivery).unwrap();
        delivery.label()
    });
    assert_eq!(deliveries, ["a#2", "a#2"]);
}

#[test]
fn a_fifth_hop_ends_among_the_ordinary_dead_letters() {
    let link = |n: u8| Queue::new(n.to_string()).forward_to((n + 1).to_string());
    let chain = (1..=5).map(link).fold(Broker::builder().queue("6"), BrokerBuilder::queue);
    let broker = &with_q(chain);
    broker.entity("1").unwrap().send("a").unwrap();
    let fifth = broker.entity("5").unwrap();
    let reasons = [fifth.transfer_dead_letter_queue(), fifth.dead_letter_queue()].map(|queue| {
        queue.messages().iter().filter_map(|dead| dead.dead_letter_reason()).collect::<String>()
    });
    assert_eq!(reasons, ["", "Maximum transfer hop count is exceeded."]);
}

#[test]
fn messages_stay_in_their_source_while_its_target_is_deleted() {
    let dying = Queue::new("dying").time_to_live(LOCK).dead_letter_on_expiration();
    let sources = (Broker::builder().queue(Queue::new("front").forward_to("q")))
        .queue(dying.forward_dead_letters_to("q"));
    let broker = &with_q(sources);
    let [front, dying, target] = ["front", "dying", "q"].map(|it| broker.entity(it).unwrap());
    target.delete().unwrap();
    front.send_all(["a", "b"]).unwrap();
    dying.send("dead").unwrap();
    broker.sleep(2 * LOCK);
    let kept = [front.counts().available, dying.counts().dead_lettered];
    let transferred = [&front, &dying].map(|it| it.counts().transfer_dead_lettered);
    broker.add_queue("q").unwrap();
    front.send("c").unwrap();
    let seen = (kept, transferred, bodies(&target).concat());
    assert_eq!(seen, ([2, 1], [0, 0], "abc".to_owned()));
}

#[test]
fn only_a_deferred_message_that_is_not_locked_can_be_received_by_number() {
    let broker = &with_q(Broker::builder());
    broker.entity("q").unwrap().send_all(["deferred", "locked", "active"]).unwrap();
    let mut peer = Peer::connect(broker);
    let mut link = peer.receiver("q");
    let deliveries = peer.drain(&mut link, 2);
    peer.settle(&deliveries[0], composite![MODIFIED, false, true]).unwrap();
    let answers = [1_i64, 1, 2, 3, 99].map(|number| {
        let body = map!["sequence-numbers" => array([number]), "receiver-settle-mode" => 1_u32];
        peer.manage("q", "receive-by-sequence-number", body).err().unwrap_or_default()
    });
    assert_eq!(answers, ["", NOT_FOUND, NOT_FOUND, NOT_FOUND, NOT_FOUND]);
}
