//! Requests, whose answer is a reply on a second link.

use servicebus_amqp_proto::client::{
    Answer, Cause, Event, Failure, LinkId, LinkKind, Placement, Ticket,
};
use servicebus_amqp_proto::codec::encoded;
use servicebus_amqp_proto::frame::{Attach, Role, Transfer, code};

use crate::rig::*;

fn ready() -> (Rig, LinkId) {
    let (mut rig, link) = Rig::with(LinkKind::Requests);
    rig.flow(0, 100);
    (rig, link)
}

fn reply(rig: &mut Rig, request: Ticket) {
    let properties = encoded(|writer| {
        writer
            .descriptor(code::PROPERTIES)
            .list(|it| _ = it.nulls(5).string(&request.0.to_string()));
    });
    rig.say_with(&Transfer { handle: 1, settled: Some(true), ..transfer(0) }, &properties);
}

#[test]
fn a_reply_is_enough_though_its_request_is_never_settled() {
    let (mut rig, link) = ready();
    let request = rig.send(link, "");
    rig.read_all();
    reply(&mut rig, request);
    assert_is!(rig.answer(request), Some(Ok(Answer::Reply(_))));
    rig.pass(2 * TIMEOUT);
    assert_is!(rig.event(link), None);
}

#[test]
fn a_request_that_is_accepted_awaits_its_reply_and_one_that_is_rejected_does_not() {
    let (mut rig, link) = ready();
    let [accepted, refused] = ["", ""].map(|body| rig.send(link, body));
    rig.read_all();
    rig.report(Role::Receiver, 0, 0, ACCEPTED);
    rig.report(Role::Receiver, 1, 1, &rejected("com.microsoft:server-busy"));
    assert_is!(rig.answer(accepted), None);
    assert_is!(rig.answer(refused), Some(Err(Failure::Refused(Some(_)))));
}

#[test]
fn a_forgotten_pair_of_links_ends_though_each_caller_waits_only_seconds() {
    let (mut rig, link) = ready();
    for _ in 0..20 {
        assert_is!(rig.event(link), None);
        let request = rig.send(link, "");
        rig.pass(3 * SECOND);
        rig.client.withdraw(link, request);
    }
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Late(..))));
}

#[test]
fn a_request_beyond_its_own_links_size_limit_is_refused_before_it_is_sent() {
    let mut rig = Rig::new();
    let (link, _) = rig.start_attach(LinkKind::Requests, Placement::Any);
    sent!(rig, Begin);
    rig.begin(0);
    let (requests, replies) = (sent!(rig, Attach), sent!(rig, Attach));
    rig.say(&Attach { max_message_size: Some(1000), ..granted(*requests) });
    rig.say(&granted(*replies));
    rig.flow(0, 100);
    rig.read_all();

    let request = rig.send(link, vec![0; 1001]);
    assert_is!(
        rig.answer(request),
        Some(Err(Failure::MessageTooLarge { size: 1001, limit: 1000 }))
    );
    rig.expect_silence();
}
