//! A settlement's result is the broker's answer.

use servicebus_amqp_proto::Value;
use servicebus_amqp_proto::client::{Answer, Cause, DeliveryState, Event, Failure};
use servicebus_amqp_proto::frame::{Composite, Disposition, Rejected, Role, Transfer};

use crate::rig::*;

const COMPLETE: DeliveryState = DeliveryState::ACCEPTED;
const LOCK_LOST: &str = "com.microsoft:message-lock-lost";

#[test]
fn a_dead_lettering_that_is_answered_rejected_without_an_error_has_worked() {
    let (mut rig, link) = Rig::holding(&[0]);
    let state = DeliveryState::rejected("com.microsoft:dead-letter", Value::Null);
    let ticket = rig.settle(link, 0, state);
    assert!(!sent!(rig, Disposition).settled);
    rig.report(Role::Sender, 0, 0, &Rejected::default().to_bytes());
    assert_is!(rig.answer(ticket), Some(Ok(Answer::Done)));
}

#[test]
fn neighbours_share_a_disposition_and_new_credit_follows_without_waiting() {
    let (mut rig, link) = Rig::holding(&[0, 1, 2, 3, 4]);
    for id in [2, 0, 4, 1] {
        rig.settle(link, id, COMPLETE);
        rig.client.grant(link, 1);
    }
    assert_is!(sent!(rig, Disposition), Disposition { first: 0, last: Some(2), .. });
    assert_is!(sent!(rig, Disposition), Disposition { first: 4, last: None, .. });
    assert_eq!(sent!(rig, Flow).link_credit, Some(4));
}

#[test]
fn what_the_broker_settled_first_keeps_that_outcome_and_sends_nothing() {
    let (mut rig, link) = Rig::holding(&[0]);
    rig.report(Role::Sender, 0, 0, &rejected(LOCK_LOST));
    let ticket = rig.settle(link, 0, COMPLETE);
    assert_is!(rig.answer(ticket), Some(Err(Failure::Refused(Some(it)))) if it.condition == LOCK_LOST);
    rig.expect_silence();
}

#[test]
fn an_answer_may_wrap_around_or_span_billions_of_ids() {
    for (first, last) in [(u32::MAX, 0), (0, u32::MAX)] {
        let (mut rig, link) = Rig::holding(&[u32::MAX, 0]);
        let tickets = [u32::MAX, 0].map(|id| rig.settle(link, id, COMPLETE));
        sent!(rig, Disposition);
        rig.report(Role::Sender, first, last, ACCEPTED);
        tickets.into_iter().for_each(|it| assert_is!(rig.answer(it), Some(Ok(Answer::Done))));
    }
}

#[test]
fn a_settlement_on_a_silent_link_is_unanswered_at_its_deadline_and_the_link_ends() {
    let (mut rig, link) = Rig::holding(&[0]);
    let ticket = rig.settle(link, 0, COMPLETE);
    rig.pass(TIMEOUT - SECOND);
    assert_is!(rig.answer(ticket), None);
    rig.pass(SECOND);
    assert_is!(rig.answer(ticket), Some(Err(Failure::Unanswered(Cause::Late(..)))));
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Late(..))));
}

#[test]
fn a_lost_answer_does_not_end_a_link_that_still_delivers() {
    let (mut rig, link) = Rig::holding(&[0]);
    let ticket = rig.settle(link, 0, COMPLETE);
    rig.client.grant(link, 1);
    rig.pass(SECOND);
    rig.deliver(1, b"");
    rig.pass(TIMEOUT);
    assert_is!(rig.answer(ticket), Some(Err(Failure::Unanswered(Cause::Late(..)))));
    assert_is!(rig.event(link), Some(Event::Delivery(..)));
    assert_is!(rig.event(link), None);
}

#[test]
fn an_answer_may_wait_behind_a_message_that_takes_minutes_to_arrive() {
    let (mut rig, link) = Rig::holding(&[0]);
    let ticket = rig.settle(link, 0, COMPLETE);
    rig.client.grant(link, 1);
    for _ in 0..10 {
        rig.pass(TIMEOUT / 2);
        rig.say(&Transfer { more: true, ..transfer(1) });
    }
    rig.say(&Transfer::default());
    rig.report(Role::Sender, 0, 0, ACCEPTED);
    assert_is!(rig.answer(ticket), Some(Ok(Answer::Done)));
}

#[test]
fn a_settlement_made_just_before_a_detach_precedes_it_and_is_still_answered() {
    let (mut rig, link) = Rig::holding(&[0]);
    let ticket = rig.settle(link, 0, COMPLETE);
    rig.client.detach(link, rig.now);
    sent!(rig, Disposition);
    sent!(rig, Detach);
    rig.report(Role::Sender, 0, 0, ACCEPTED);
    assert_is!(rig.answer(ticket), Some(Ok(Answer::Done)));
}
