//! The parsers of this crate, for a fuzzer. None may panic, hang or exhaust memory on any input.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::frame::{self, Tail, code};
use crate::tap::{Inbound, Tap};
use crate::{ConnectionString, Endpoint, Link, Plan, Settling};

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

/// What a broker sends once a session on channel 0 has begun, with a sender and a receiver.
pub fn frames(bytes: &[u8]) {
    let tap = Arc::new(Tap::default());
    let plan = Plan {
        address: String::new(),
        sends: true,
        receives: Some(Settling::Confirmed),
        session: None,
        patience: Duration::ZERO,
    };
    let (route, _events) = plan.route(tap.outbox.clone());
    tap.expect_begin(route.clone());
    let mut inbound = Inbound::new(tap.clone());
    let mut wire = Vec::new();
    frame::write(&mut wire, 0, code::OPEN, &["broker".into()], Tail::None);
    let begin = [0u16.into(), 0u32.into(), 100u32.into(), 100u32.into()];
    frame::write(&mut wire, 0, code::BEGIN, &begin, Tail::None);
    let _ = inbound.take_frames(&wire);
    let link = Link::new(route, Duration::from_secs(60));
    link.grant(100);
    let _answer = link.send(Bytes::from_static(&[0; 1000]), 0);
    tap.outbox.write(&mut wire);
    let _ = inbound.take_frames(bytes);
    tap.outbox.write(&mut wire);
}
