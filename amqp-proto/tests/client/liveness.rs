//! Heartbeats, and connections that are dead without saying so.

use servicebus_amqp_proto::client::{Cause, Event, GRACE};
use servicebus_amqp_proto::frame::{HEARTBEAT, Open, Performative};

use crate::rig::*;

#[test]
fn an_idle_connection_sends_heartbeats_at_half_the_brokers_limit() {
    let mut rig = Rig::opened_with(Open { idle_time_out: Some(240_000), ..Open::default() });
    rig.pass(3600 * SECOND);
    let frames = rig.read_all();
    assert!(frames.iter().all(|frame| matches!(frame.performative, Performative::Heartbeat)));
    assert_eq!(frames.len(), 30);
}

#[test]
fn a_broker_that_goes_silent_is_noticed() {
    let (mut rig, link) = Rig::with(RECEIVER);
    assert_eq!(rig.client.poll_timeout(), rig.now + IDLE);
    rig.client.handle_timeout(rig.now + IDLE);
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Silent("sent nothing", IDLE))));
    assert!(rig.client.is_finished());
}

#[test]
fn a_broker_that_stops_reading_is_noticed_though_it_sends_heartbeats() {
    let (mut rig, link) = Rig::with(RECEIVER);
    rig.client.grant(link, 1);
    rig.client.poll_transmit(&mut Vec::new(), rig.now);
    rig.client.handle_input(HEARTBEAT, rig.now + IDLE / 2);
    rig.client.handle_timeout(rig.now + IDLE);
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::Silent("read nothing", IDLE))));
}

#[test]
fn closing_ends_in_time_though_the_broker_never_replies() {
    let (mut rig, link) = Rig::with(RECEIVER);
    rig.client.close(Cause::ConnectionClosed, rig.now);
    sent!(rig, Close);
    assert!(!rig.client.is_finished());
    rig.pass(GRACE);
    assert!(rig.client.is_finished());
    assert_is!(rig.event(link), Some(Event::Ended(_, Cause::ConnectionClosed)));
}
