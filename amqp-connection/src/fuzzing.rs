//! The parsers of this crate, for a fuzzer. None may panic, hang or exhaust memory on any input.

use std::io::Cursor;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fe2o3_amqp::sasl_profile::SaslProfile;
use futures::FutureExt;
use servicebus_amqp_proto::client::{
    Connection, DeliveryState, Event, LinkKind, OutgoingDelivery, Placement, SettleMode, Ticket,
};
use servicebus_amqp_proto::frame::{self, Begin, Open, SASL_HEADER};

use crate::connection::plan;
use crate::{ConnectionString, Endpoint, Options};

/// Connection strings, AMQP URLs and endpoints.
pub fn connection_string(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = ConnectionString::parse(&text);
    let _ = Endpoint::parse(&text);
}

/// A reply from `$cbs` or `$management`.
pub fn reply(bytes: &[u8]) {
    let _ = crate::request::parse_reply(Bytes::copy_from_slice(bytes));
}

/// What a broker sends after its SASL header, which is the only input that fe2o3 decodes.
pub fn handshake(bytes: &[u8]) {
    let reader = Box::new(Cursor::new([SASL_HEADER, bytes].concat()));
    let socket = (reader as _, Box::new(tokio::io::sink()) as _);
    let opening = crate::handshake::handshake(socket, "", SaslProfile::Anonymous, Duration::MAX);
    let _ = opening.now_or_never();
}

/// What a broker sends once a session on channel 0 has begun, with a link of each kind attaching.
/// Their names are `0` to `3`. Every link is used as it becomes ready, and time passes.
pub fn frames(bytes: &[u8]) {
    let (timeouts, mut now) = (Options::default().timeouts(), Instant::now());
    let (mut connection, mut wire) = (Connection::new(timeouts, now), Vec::new());
    frame::write(&mut wire, 0, &Open::default());
    connection.handle_input(&std::mem::take(&mut wire), now);
    let receiver = LinkKind::Receiver(SettleMode::Confirmed);
    let kinds = [receiver, LinkKind::Sender, LinkKind::Requests, LinkKind::Coordinator];
    let mut placement = Placement::New;
    for (name, kind) in kinds.into_iter().enumerate() {
        let mut plan = plan(kind, String::new(), timeouts);
        plan.name = name.to_string();
        let attached = connection.attach(&plan, placement, now);
        placement = attached.map_or(placement, |(_, session)| Placement::On(session));
    }
    let begin = Begin { remote_channel: Some(0), incoming_window: 100, ..Begin::default() };
    frame::write(&mut wire, 0, &begin);

    let mut tickets = (0..).map(Ticket);
    let mut ticket = move || tickets.next().unwrap_or(Ticket(0));
    for chunk in bytes.chunks(64) {
        wire.extend(chunk);
        let used = connection.handle_input(&wire, now);
        wire.drain(..used);
        while let Some(event) = connection.poll_event() {
            match event {
                Event::Attached(link, _) => {
                    let payload = Bytes::from_static(&[0; 1000]);
                    connection.send(link, OutgoingDelivery::plain(payload), ticket());
                    connection.grant(link, 100);
                    connection.probe(link, ticket());
                }
                Event::Delivery(link, delivery) => {
                    connection.settle(link, delivery.id, DeliveryState::ACCEPTED, ticket());
                    connection.drain(link);
                }
                _ => {}
            }
        }
        connection.poll_transmit(&mut Vec::new(), now);
        connection.handle_sent();
        now += Duration::from_secs(5);
        connection.handle_timeout(now);
    }
}
