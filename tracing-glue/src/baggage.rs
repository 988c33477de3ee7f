//! W3C baggage as it is written in the application property `baggage`.

use std::fmt::Write;

use opentelemetry::baggage::Baggage;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use servicebus_message::Message;

pub(crate) const PROPERTY: &str = "baggage";

/// What the W3C recommendation has every platform pass on. `Baggage` itself keeps to 64 members.
const MAX_LEN: usize = 8192;

const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%').add(b'+');

/// Gives `None` unless some member can be read. The others are left out, like those past the limits.
pub(crate) fn parse(header: &str) -> Option<Baggage> {
    let mut baggage = Baggage::new();
    let mut length = 0;
    for member in header.split(',') {
        length += member.len() + 1;
        if length > MAX_LEN + 1 {
            break;
        }
        let (pair, metadata) = member.split_once(';').unwrap_or((member, ""));
        if let Some((key, value)) = pair.split_once('=') {
            let value = percent_decode_str(value.trim_ascii()).decode_utf8_lossy().into_owned();
            baggage.insert_with_metadata(key.trim_ascii().to_owned(), value, metadata);
        }
    }
    Some(baggage).filter(|baggage| !baggage.is_empty())
}

/// The members in the order of their keys, less any that would take it past the limit.
pub(crate) fn header(baggage: &Baggage) -> Option<String> {
    Some(extended(String::new(), baggage, &Baggage::new())).filter(|header| !header.is_empty())
}

/// Adds the members that the message does not have. A `baggage` property that holds anything else
/// is the user's own, and stays.
pub(crate) fn write(baggage: &Baggage, message: &mut Message) {
    if baggage.is_empty() {
        return;
    }
    let header = match message.property(PROPERTY) {
        None => header(baggage),
        Some(own) => {
            own.as_str().and_then(|own| Some(extended(own.to_owned(), baggage, &parse(own)?)))
        }
    };
    if let Some(header) = header {
        message.properties_mut().insert(PROPERTY, header);
    }
}

fn extended(mut header: String, baggage: &Baggage, present: &Baggage) -> String {
    let mut members = Vec::from_iter(baggage.iter().filter(|(key, _)| present.get(key).is_none()));
    members.sort_by_key(|(key, _)| key.as_str());
    for (key, (value, metadata)) in members {
        let before = header.len();
        let comma = if before == 0 { "" } else { "," };
        let _ = write!(header, "{comma}{key}={}", utf8_percent_encode(value.as_str(), ESCAPED));
        let metadata = metadata.as_str();
        let is_plain = |byte| matches!(byte, b' '..=b'~') && byte != b',';
        if !metadata.is_empty() && metadata.bytes().all(is_plain) {
            let _ = write!(header, ";{metadata}");
        }
        if header.len() > MAX_LEN {
            header.truncate(before);
        }
    }
    header
}
