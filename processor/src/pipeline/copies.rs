//! The copy that a rescheduled retry sends.

use servicebus_message::{Message, ReceivedMessage, clock};

pub(super) fn attempt(message: &ReceivedMessage, entity_path: &str) -> u32 {
    message.retry_attempt_in(entity_path)
}

pub(crate) fn original_id<'a>(message: &'a ReceivedMessage, entity_path: &str) -> Option<&'a str> {
    message.original_message_id_in(entity_path)
}

pub(super) fn for_next_attempt(message: &ReceivedMessage, entity_path: &str) -> Message {
    let attempt = attempt(message, entity_path).saturating_add(1);
    message.copy_for_retry(&clock::new_uuid().to_string(), entity_path, attempt)
}
