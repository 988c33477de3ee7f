//! The copy that a rescheduled retry sends, and the properties by which it is known again.

use servicebus_message::{Message, ReceivedMessage, Value, clock, names};

/// The number of the attempt that `message` is for.
pub(super) fn attempt(message: &ReceivedMessage, entity_path: &str) -> u32 {
    let number = own_property(message, entity_path, names::RETRY_ATTEMPT).and_then(Value::as_i64);
    number.map_or(1, |number| u32::try_from(number.max(1)).unwrap_or(u32::MAX))
}

pub(crate) fn original_id<'a>(message: &'a ReceivedMessage, entity_path: &str) -> Option<&'a str> {
    let id = own_property(message, entity_path, names::RETRY_ORIGINAL_MESSAGE_ID);
    id.and_then(Value::as_str).or(message.message_id())
}

/// The id is new each time, or duplicate detection would drop the copy and lose the message.
pub(super) fn for_next_attempt(message: &ReceivedMessage, entity_path: &str) -> Message {
    let mut copy = Message::from(message)
        .with_message_id(clock::new_uuid().to_string())
        .with_property(names::RETRY_ATTEMPT, i64::from(attempt(message, entity_path)) + 1)
        .with_property(names::RETRY_ENTITY, entity_path);
    match original_id(message, entity_path) {
        Some(id) => copy.properties_mut().insert(names::RETRY_ORIGINAL_MESSAGE_ID, id),
        None => copy.properties_mut().remove(names::RETRY_ORIGINAL_MESSAGE_ID),
    };
    copy
}

fn own_property<'a>(
    message: &'a ReceivedMessage,
    entity_path: &str,
    name: &str,
) -> Option<&'a Value> {
    let counted_by = message.property(names::RETRY_ENTITY)?.as_str()?;
    message.property(name).filter(|_| counted_by.eq_ignore_ascii_case(entity_path))
}
