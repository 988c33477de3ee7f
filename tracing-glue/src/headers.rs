//! W3C trace context as it is written in application properties.

use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId, TraceState};
use servicebus_message::names::{DIAGNOSTIC_ID, TRACEPARENT, TRACESTATE};
use servicebus_message::{Message, ReceivedMessage};

/// The W3C recommendation allows 32 members, each with a key and a value of 256 bytes.
const MAX_TRACESTATE_LEN: usize = 32 * (256 + 1 + 256 + 1);

/// The trace headers of a received message.
#[derive(Default)]
pub(crate) struct Received<'a> {
    parent: Option<&'a str>,
    diagnostic_id: Option<&'a str>,
    state: Option<&'a str>,
    pub(crate) baggage: Option<&'a str>,
}

impl<'a> Received<'a> {
    /// Every message comes through here, so it takes one pass and decodes no property.
    pub(crate) fn of(message: &'a ReceivedMessage) -> Self {
        let mut headers = Self::default();
        let Some(properties) = message.encoded_properties() else {
            return headers;
        };
        for (name, value) in properties.entries() {
            match name.as_str() {
                Some(TRACEPARENT) => headers.parent = value.as_str(),
                Some(DIAGNOSTIC_ID) => headers.diagnostic_id = value.as_str(),
                Some(TRACESTATE) => headers.state = value.as_str(),
                Some(crate::baggage::PROPERTY) => headers.baggage = value.as_str(),
                _ => {}
            }
        }
        headers
    }

    pub(crate) fn parent(&self) -> Option<SpanContext> {
        first_valid([self.parent, self.diagnostic_id], self.state)
    }
}

pub(crate) fn of_received(message: &ReceivedMessage) -> Option<SpanContext> {
    Received::of(message).parent()
}

pub(crate) fn of_outgoing(message: &Message) -> Option<SpanContext> {
    let text = |name| message.property(name)?.as_str();
    first_valid([text(TRACEPARENT), text(DIAGNOSTIC_ID)], text(TRACESTATE))
}

fn first_valid(parents: [Option<&str>; 2], state: Option<&str>) -> Option<SpanContext> {
    parents.into_iter().find_map(|parent| parse(parent?, state))
}

pub(crate) fn write(context: &SpanContext, message: &mut Message) {
    let (properties, parent) = (message.properties_mut(), traceparent(context));
    properties.insert(TRACEPARENT, &parent);
    properties.insert(DIAGNOSTIC_ID, parent);
    match tracestate(context) {
        Some(state) => properties.insert(TRACESTATE, state),
        None => properties.remove(TRACESTATE),
    };
}

pub(crate) fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<SpanContext> {
    Some(remote(parse_traceparent(traceparent)?, tracestate))
}

pub(crate) fn traceparent(context: &SpanContext) -> String {
    let (trace, span) = (context.trace_id(), context.span_id());
    format!("00-{trace}-{span}-{:02x}", context.trace_flags())
}

pub(crate) fn tracestate(context: &SpanContext) -> Option<String> {
    Some(context.trace_state().header()).filter(|state| !state.is_empty())
}

type Parent = (TraceId, SpanId, TraceFlags);

/// A `tracestate` that can't be read is left out: it does not spoil a good `traceparent`.
fn remote((trace, span, flags): Parent, tracestate: Option<&str>) -> SpanContext {
    let printable = |byte| matches!(byte, b' '..=b'~' | b'\t');
    let state: Option<TraceState> = tracestate
        .filter(|state| state.len() <= MAX_TRACESTATE_LEN && state.bytes().all(printable))
        .and_then(|state| state.parse().ok());
    SpanContext::new(trace, span, flags, true, state.unwrap_or_default())
}

// OpenTelemetry's own parser lives in its SDK, which a library must not impose on its users.
fn parse_traceparent(text: &str) -> Option<Parent> {
    /// "Sampled" and "random trace id". The other bits must not be passed on.
    const KNOWN_FLAGS: u8 = 0b11;

    let (known, rest) = text.trim_ascii().as_bytes().split_first_chunk::<55>()?;
    let [version] = hex(&known[..2])?;
    let well_ended = match version {
        0x00 => rest.is_empty(),
        0xff => false,
        _ => matches!(rest, [] | [b'-', ..]),
    };
    if !well_ended || [known[2], known[35], known[52]] != *b"---" {
        return None;
    }
    let trace = TraceId::from_bytes(hex(&known[3..35])?);
    let span = SpanId::from_bytes(hex(&known[36..52])?);
    let [flags] = hex(&known[53..])?;
    let valid = trace != TraceId::INVALID && span != SpanId::INVALID;
    valid.then(|| (trace, span, TraceFlags::new(flags & KNOWN_FLAGS)))
}

fn hex<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    let digit = |byte: u8| match byte {
        b'0'..=b'9' => Some(byte - b'0'),
        b'a'..=b'f' => Some(byte - b'a' + 10),
        _ => None,
    };
    let mut bytes = [0; N];
    for (byte, [high, low]) in bytes.iter_mut().zip(digits.as_chunks().0) {
        *byte = digit(*high)? << 4 | digit(*low)?;
    }
    Some(bytes)
}
