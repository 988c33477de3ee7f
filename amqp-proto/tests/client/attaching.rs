//! How links and sessions begin and end.

use servicebus_amqp_proto::client::{Cause, Event, LinkKind, Placement};
use servicebus_amqp_proto::codec::Item;
use servicebus_amqp_proto::frame::{Attach, Detach, End, Open, Performative, Transfer};

use crate::rig::*;

#[test]
fn three_hundred_links_are_ready_after_one_round_trip() {
    let mut rig = Rig::new();
    let kinds = [RECEIVER, LinkKind::Sender, LinkKind::Requests].into_iter().cycle().take(300);
    let links: Vec<_> = kinds.map(|kind| rig.start_attach(kind, Placement::Any).0).collect();
    for frame in rig.read_all() {
        match frame.performative {
            Performative::Begin(_) => rig.begin(frame.channel),
            Performative::Attach(attach) => rig.say(&granted(*attach)),
            other => panic!("{other:?} came before any answer"),
        }
    }
    links.into_iter().for_each(|link| assert_is!(rig.event(link), Some(Event::Attached(..))));
}

#[test]
fn attaches_that_the_broker_keeps_waiting_hold_up_no_other() {
    let mut rig = Rig::new();
    for channel in 0..200 {
        rig.start_attach(RECEIVER, Placement::Any);
        rig.read_all();
        rig.begin(channel);
    }
    rig.attach(LinkKind::Sender);
}

#[test]
fn links_share_sessions_once_channels_run_short() {
    let mut rig = Rig::new();
    let links: Vec<_> = (0..6000).map(|_| rig.attach(RECEIVER)).collect();
    rig.client.grant(links[5999], 1);
    let handle = sent!(rig, Flow).handle.unwrap();
    assert!(handle > 0);
    rig.say(&Transfer { handle, ..transfer(0) });
    assert_is!(rig.event(links[5999]), Some(Event::Delivery(..)));
    rig.attach(LinkKind::Sender);
}

#[test]
fn a_full_connection_refuses_links_and_still_has_room_for_requests() {
    let mut rig = Rig::opened_with(Open { channel_max: Some(63), ..Open::default() });
    let refusal = (0..1000).find_map(|_| rig.try_attach(RECEIVER, Placement::Any).err());
    assert_is!(refusal, Some(Cause::NoRoom));
    rig.grant_attaches();
    for _ in 0..100 {
        rig.attach(LinkKind::Requests);
    }
}

#[test]
fn a_refused_attach_waits_for_the_detach_that_gives_the_reason() {
    let mut rig = Rig::new();
    let (link, _) = rig.start_attach(RECEIVER, Placement::Any);
    sent!(rig, Begin);
    rig.begin(0);
    let attach = sent!(rig, Attach);
    rig.say(&Attach { source: Item::NULL, ..granted(*attach) });
    rig.pass(5 * SECOND);
    rig.expect_silence();

    rig.say(&Detach { handle: 0, closed: true, error: error("com.microsoft:timeout") });
    let Some(Event::Ended(_, Cause::Refused(Some(refusal)))) = rig.event(link) else { panic!() };
    assert_eq!(refusal.condition, "com.microsoft:timeout");
}

#[test]
fn an_attach_that_follows_the_brokers_own_end_is_ignored() {
    let mut rig = Rig::new();
    let (link, _) = rig.start_attach(RECEIVER, Placement::Any);
    sent!(rig, Begin);
    rig.begin(0);
    let attach = sent!(rig, Attach);
    rig.client.detach(link, rig.now);
    sent!(rig, End);
    rig.say(&End::default());
    rig.say(&granted(*attach));
    assert_is!(rig.client.cause(), None);
    rig.attach(RECEIVER);
}

#[test]
fn an_attach_that_is_never_answered_ends_alone_and_a_begin_ends_the_connection() {
    for is_begun in [true, false] {
        let mut rig = Rig::new();
        let (link, _) = rig.start_attach(RECEIVER, Placement::Any);
        rig.read_all();
        if is_begun {
            rig.begin(0);
        }
        rig.pass(TIMEOUT - SECOND);
        assert_is!(rig.event(link), None);
        rig.pass(SECOND);
        assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Late(..))));
        assert_eq!(rig.client.cause().is_none(), is_begun);
    }
}

#[test]
fn a_detach_that_is_never_answered_still_ends_the_link_and_its_session() {
    let (mut rig, link) = Rig::with(RECEIVER);
    rig.client.detach(link, rig.now);
    rig.pass(2 * SECOND);
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::LinkClosed)));
    assert!(sent!(rig, Detach).closed);
    sent!(rig, End);
    rig.say(&Detach { handle: 0, closed: true, error: None });
    rig.say(&End::default());
    rig.attach(RECEIVER);
}

#[test]
fn the_end_of_one_link_leaves_the_others_of_its_session_alone() {
    let mut rig = Rig::new();
    let (ending, session) = rig.attach_at(RECEIVER, Placement::New);
    let (staying, _) = rig.attach_at(RECEIVER, Placement::On(session));
    rig.say(&Detach { handle: 0, closed: true, error: error("amqp:link:detach-forced") });
    assert_is!(rig.event(ending), Some(Event::Ended(_, Cause::Detached(Some(_)))));
    assert_eq!(sent!(rig, Detach).handle, 0);
    rig.client.grant(staying, 1);
    assert_eq!(sent!(rig, Flow).handle, Some(1));
}
