//! The copy that a rescheduled retry sends.

use servicebus_message::{Entity, Error, ErrorKind, Message, ReceivedMessage, clock, names};

pub(super) fn attempt(message: &ReceivedMessage, entity_path: &str) -> u32 {
    message.retry_attempt_in(entity_path)
}

pub(crate) fn original_id<'a>(message: &'a ReceivedMessage, entity_path: &str) -> Option<&'a str> {
    message.original_message_id_in(entity_path)
}

pub(super) fn for_attempt_after(
    attempt: u32,
    message: &ReceivedMessage,
    entity_path: &str,
) -> Message {
    message.copy_for_retry(&clock::new_uuid().to_string(), entity_path, attempt.saturating_add(1))
}

/// What is wrong with a message in a retry `queue` that is no copy of this processor's.
pub(super) fn foreign(message: &ReceivedMessage, queue: &Entity) -> Error {
    let what = match message.property(names::RETRY_ENTITY).and_then(|owner| owner.as_str()) {
        Some(owner) => format!("a copy for {owner:?}; give each subscription a queue of its own"),
        None => "a message that is no retry copy".to_owned(),
    };
    Error::new(ErrorKind::NotAllowed, format!("the retry queue {:?} holds {what}", queue.path()))
}
