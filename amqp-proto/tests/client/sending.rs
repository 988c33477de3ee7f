//! Sends keep to the broker's limits, and their deadlines are their link's.

use bytes::Bytes;
use servicebus_amqp_proto::client::{Answer, Cause, Event, Failure, LinkId, LinkKind, Placement};
use servicebus_amqp_proto::frame::{Flow, Frame, Open, Performative, Role};

use crate::rig::*;

fn with_credit(credit: u32) -> (Rig, LinkId) {
    let mut rig = Rig::opened_with(Open::default());
    let link = rig.attach(LinkKind::Sender);
    rig.flow(0, credit);
    (rig, link)
}

/// The ids of the deliveries that begin among these frames.
fn begun(frames: Vec<Frame<'_>>) -> Vec<u32> {
    let id = |frame: Frame<'_>| match frame.performative {
        Performative::Transfer(transfer) => transfer.delivery_id,
        _ => None,
    };
    frames.into_iter().filter_map(id).collect()
}

#[test]
fn a_flow_that_crossed_a_transfer_adds_no_credit() {
    let (mut rig, link) = with_credit(1);
    let _ = ["first", "second"].map(|body| rig.send(link, body));
    assert_eq!(rig.read().unwrap().payload, b"first");
    rig.say(&Flow { echo: true, ..flow(0, 1) });
    assert_eq!(sent!(rig, Flow).link_credit, Some(0));
    rig.expect_silence();
}

#[test]
fn a_large_message_keeps_to_the_brokers_frame_size_and_session_window() {
    let (mut rig, link) = Rig::with(LinkKind::Sender);
    let body: Bytes = (0..5000).map(|n| n as u8).collect();
    rig.send(link, body.clone());
    rig.say(&Flow { incoming_window: 2, ..flow(0, 1) });
    let mut frames = rig.read_all();
    assert_eq!(frames.len(), 2);

    rig.say(&Flow { next_incoming_id: Some(2), incoming_window: 100, ..Flow::default() });
    frames.extend(rig.read_all());
    assert_eq!(frames.iter().flat_map(|frame| frame.payload.to_vec()).collect::<Bytes>(), body);
}

#[test]
fn a_sender_with_nothing_to_send_gives_its_credit_up_when_drained() {
    let (mut rig, _) = Rig::with(LinkKind::Sender);
    rig.say(&Flow { drain: true, ..flow(0, 5) });
    assert_is!(sent!(rig, Flow), Flow { delivery_count: Some(5), link_credit: Some(0), .. });
}

#[test]
fn a_link_that_stops_answering_ends_though_every_caller_gave_up_long_before() {
    for credit in [0, 100] {
        let (mut rig, link) = with_credit(credit);
        for _ in 0..12 {
            assert_is!(rig.event(link), None);
            let ticket = rig.send(link, "impatient");
            rig.pass(TIMEOUT / 12);
            rig.client.withdraw(link, ticket);
        }
        assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Late(..))));
    }
}

#[test]
fn a_long_queue_that_moves_is_never_timed_out_and_only_16_mib_await_answers() {
    let (mut rig, link) = with_credit(u32::MAX);
    let body = Bytes::from(vec![0; 100 << 10]);
    let tickets: Vec<_> = (0..400).map(|_| rig.send(link, body.clone())).collect();
    let mut sent = Vec::new();
    for (id, ticket) in (0..).zip(tickets) {
        rig.pass(SECOND);
        sent.extend(begun(rig.read_all()));
        assert!((sent.len() - id as usize - 1) * body.len() < 16 << 20);
        rig.report(Role::Receiver, id, id, ACCEPTED);
        assert_is!(rig.answer(ticket), Some(Ok(Answer::Done)));
    }
    assert_eq!(sent, (0..400).collect::<Vec<_>>());
    assert_is!(rig.event(link), None);
}

#[test]
fn a_message_that_is_passed_over_fails_alone() {
    let (mut rig, link) = with_credit(2);
    let [skipped, taken] = ["skipped", "taken"].map(|body| rig.send(link, body));
    rig.pass(SECOND);
    rig.report(Role::Receiver, 1, 1, ACCEPTED);
    rig.pass(TIMEOUT);
    assert_is!(rig.answer(taken), Some(Ok(Answer::Done)));
    assert_is!(rig.answer(skipped), Some(Err(Failure::Unanswered(Cause::Late(..)))));
    assert_is!(rig.event(link), None);
}

#[test]
fn a_huge_message_holds_up_no_other_link() {
    let (mut rig, bulk) = with_credit(1);
    let others = [LinkKind::Sender, LinkKind::Requests].map(|kind| {
        let link = rig.attach(kind);
        rig.flow(0, 1);
        link
    });
    rig.send(bulk, vec![0; 10 << 20]);
    rig.take_write();
    others.into_iter().for_each(|link| _ = rig.send(link, "small"));
    rig.start_attach(RECEIVER, Placement::Any);

    let (mut bulk_bytes, mut overtaking) = (0, 0);
    while overtaking < 3 {
        let frame = rig.read().unwrap();
        bulk_bytes += frame.payload.len();
        let is_attach = matches!(frame.performative, Performative::Attach(_));
        overtaking += usize::from(is_attach || frame.payload == b"small");
    }
    assert!(bulk_bytes < 512 << 10, "they waited behind {bulk_bytes} bytes");
}

#[test]
fn links_on_one_session_share_its_delivery_ids_and_one_answer_may_span_them() {
    let mut rig = Rig::new();
    let (first, session) = rig.attach_at(LinkKind::Sender, Placement::New);
    let (second, _) = rig.attach_at(LinkKind::Sender, Placement::On(session));
    (0..2).for_each(|handle| rig.say(&Flow { handle: Some(handle), ..flow(0, 9) }));
    let tickets = [first, second, first].map(|link| rig.send(link, ""));
    assert_eq!(begun(rig.read_all()), [0, 1, 2]);
    rig.report(Role::Receiver, 0, 2, ACCEPTED);
    tickets.into_iter().for_each(|it| assert_is!(rig.answer(it), Some(Ok(Answer::Done))));
}
