//! Credit, drains, probes, and deliveries from their frames.

use servicebus_amqp_proto::client::{Answer, Cause, Event, Failure, LinkId};
use servicebus_amqp_proto::frame::{self, Flow, Transfer};

use crate::rig::*;

/// How many deliveries a flow allows since the link began.
fn allowed_by(flow: Flow<'_>) -> u32 {
    flow.delivery_count.unwrap().wrapping_add(flow.link_credit.unwrap()).wrapping_sub(FIRST_COUNT)
}

fn count(deliveries: u32) -> u32 {
    FIRST_COUNT.wrapping_add(deliveries)
}

fn with_credit(credit: u32) -> (Rig, LinkId) {
    let (mut rig, link) = Rig::with(RECEIVER);
    rig.client.grant(link, credit);
    assert_eq!(allowed_by(sent!(rig, Flow)), credit);
    (rig, link)
}

fn draining(credit: u32) -> (Rig, LinkId) {
    let (mut rig, link) = with_credit(credit);
    rig.client.drain(link);
    assert!(sent!(rig, Flow).drain);
    (rig, link)
}

#[test]
fn a_flow_behind_deliveries_does_not_count_them_twice() {
    let (mut rig, link) = with_credit(5);
    (0..3).for_each(|id| rig.deliver(id, b""));
    rig.say(&Flow { echo: true, ..flow(count(3), 2) });
    let echo = sent!(rig, Flow);
    assert_eq!((echo.delivery_count, echo.link_credit), (Some(count(3)), Some(2)));

    rig.client.grant(link, 1);
    assert_eq!(allowed_by(sent!(rig, Flow)), 6);
}

#[test]
fn a_drain_ends_after_its_last_transfer_though_the_reply_lacks_the_drain_flag() {
    let (mut rig, link) = draining(5);
    rig.flow(count(0), 5);
    rig.deliver(0, b"");
    rig.flow(count(5), 0);
    assert_is!(rig.event(link), Some(Event::Delivery(..)));
    assert_is!(rig.event(link), Some(Event::Drained(_)));

    rig.client.grant(link, 2);
    let Flow { delivery_count, link_credit, drain, .. } = sent!(rig, Flow);
    assert_eq!((delivery_count, link_credit, drain), (Some(count(5)), Some(2), false));
}

#[test]
fn a_drain_ends_without_a_reply_once_whole_deliveries_use_the_credit_up() {
    let (mut rig, link) = draining(1);
    rig.say(&Transfer { more: true, ..transfer(0) });
    assert_is!(rig.event(link), None);
    rig.say(&Transfer::default());
    assert_is!(rig.event(link), Some(Event::Delivery(..)));
    assert_is!(rig.event(link), Some(Event::Drained(_)));
}

#[test]
fn a_drain_that_is_answered_minutes_late_ends_then_and_no_sooner() {
    let (mut rig, link) = draining(1);
    rig.pass(5 * TIMEOUT);
    assert_is!(rig.event(link), None);
    rig.flow(count(1), 0);
    assert_is!(rig.event(link), Some(Event::Drained(_)));
}

#[test]
fn a_transfer_that_trails_the_drains_reply_is_still_taken() {
    let (mut rig, link) = draining(1);
    rig.flow(count(1), 0);
    rig.deliver(0, b"late");
    assert_is!(rig.event(link), Some(Event::Drained(_)));
    assert_is!(rig.event(link), Some(Event::Delivery(_, it)) if it.payload == "late");
}

#[test]
fn a_transfer_beyond_all_credit_ends_the_link() {
    let (mut rig, link) = Rig::with(RECEIVER);
    rig.deliver(0, b"");
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Violation(_))));
    sent!(rig, Detach);
}

#[test]
fn a_probe_is_answered_by_an_echo() {
    let (mut rig, link) = with_credit(3);
    let probe = rig.probe(link);
    assert!(sent!(rig, Flow).echo);
    rig.flow(count(0), 3);
    assert_is!(rig.answer(probe), Some(Ok(Answer::Done)));
    rig.pass(2 * TIMEOUT);
    rig.expect_silence();
}

#[test]
fn a_server_that_never_echoes_is_probed_by_a_drain_and_gets_its_credit_back() {
    let (mut rig, link) = with_credit(3);
    for round in 1..=3 {
        let probe = rig.probe(link);
        assert!(sent!(rig, Flow).echo);
        rig.pass(10 * SECOND);
        assert!(sent!(rig, Flow).drain);
        rig.flow(count(3 * round), 0);
        assert_is!(rig.answer(probe), Some(Ok(Answer::Done)));
        assert_is!(sent!(rig, Flow), Flow { link_credit: Some(3), drain: false, .. });
        rig.pass(TIMEOUT);
    }
    assert_is!(rig.event(link), None);
}

#[test]
fn a_link_that_answers_no_probe_ends() {
    let (mut rig, link) = with_credit(3);
    let probe = rig.probe(link);
    rig.pass(TIMEOUT - SECOND);
    assert_is!(rig.event(link), None);
    rig.pass(SECOND);
    assert_is!(rig.answer(probe), Some(Err(Failure::Unanswered(Cause::Late(..)))));
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Late(..))));
}

#[test]
fn a_probe_outlasts_a_message_that_takes_minutes_to_arrive() {
    let (mut rig, link) = with_credit(1);
    let probe = rig.probe(link);
    for _ in 0..10 {
        rig.pass(TIMEOUT / 2);
        rig.say_with(&Transfer { more: true, ..transfer(0) }, b"part");
    }
    assert_is!(rig.answer(probe), None);
    rig.say(&Transfer::default());
    assert_is!(rig.event(link), Some(Event::Delivery(_, it)) if it.payload.len() == 40);
    assert_is!(rig.answer(probe), Some(Ok(Answer::Done)));
}

#[test]
fn a_delivery_is_joined_from_its_frames_however_the_bytes_are_cut() {
    let (mut rig, link) = with_credit(1);
    let (mut wire, mut unread) = (Vec::new(), Vec::new());
    let first = Transfer { more: true, ..transfer(9) };
    frame::write_with(&mut wire, rig.channel, &first, |out| out.extend(b"one "));
    frame::write_with(&mut wire, rig.channel, &Transfer::default(), |out| out.extend(b"two"));
    for byte in wire {
        unread.push(byte);
        unread.drain(..rig.client.handle_input(&unread, rig.now));
    }
    let Some(Event::Delivery(_, delivery)) = rig.event(link) else { panic!("nothing came") };
    assert_eq!((delivery.id, delivery.tag), (9, Some([7; 16])));
    assert_eq!(delivery.payload, "one two");
}

#[test]
fn an_aborted_delivery_is_dropped_and_its_credit_made_good() {
    let (mut rig, link) = with_credit(1);
    rig.say(&Transfer { aborted: true, ..transfer(0) });
    assert_eq!(allowed_by(sent!(rig, Flow)), 2);
    rig.deliver(1, b"");
    assert_is!(rig.event(link), Some(Event::Delivery(_, it)) if it.id == 1);
}

#[test]
fn a_payload_that_would_overflow_a_decoders_stack_is_handed_over_unread() {
    let (mut rig, link) = with_credit(1);
    let endless_descriptors = [0; 60_000];
    rig.deliver(0, &endless_descriptors);
    assert_is!(rig.event(link), Some(Event::Delivery(_, it)) if it.payload == endless_descriptors[..]);
}

#[test]
fn a_message_beyond_128_mib_ends_its_link() {
    let (mut rig, link) = with_credit(1);
    for _ in 0..=(128 << 20) >> 15 {
        rig.say_with(&Transfer { more: true, ..transfer(0) }, &[0; 1 << 15]);
    }
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Oversized(_))));
}
