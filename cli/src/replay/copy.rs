//! The message that takes a dead letter's place.

use servicebus_message::{names, time};
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{Entity, Message, ReceivedMessage};
use sha2::{Digest, Sha256};

const ORIGINAL_ID: &str = "replay-original-message-id";

pub fn copy_of(dead: &ReceivedMessage, source: &Entity) -> Message {
    let mut copy = Message::from(dead).with_message_id(new_id(dead, source));
    let properties = copy.properties_mut();
    // With the attempt number left in, a retry policy would give up at the first failure.
    for name in [
        names::DEAD_LETTER_REASON,
        names::DEAD_LETTER_DESCRIPTION,
        names::RETRY_ATTEMPT,
        names::RETRY_ENTITY,
    ] {
        properties.remove(name);
    }
    let first_id = (properties.remove(ORIGINAL_ID))
        .or(properties.remove(names::RETRY_ORIGINAL_MESSAGE_ID))
        .or_else(|| dead.message_id().map(Into::into));
    if let Some(id) = first_id {
        properties.insert(ORIGINAL_ID, id);
    }
    if let Some(trace) = TraceContext::extract(dead) {
        trace.inject(&mut copy);
    }
    copy
}

/// Under its old id, duplicate detection would swallow the copy. This one is the same each time for
/// one dead letter, so that it does swallow a second copy, made after the command was killed.
fn new_id(dead: &ReceivedMessage, source: &Entity) -> String {
    let digest = Sha256::new()
        .chain_update(dead.sequence_number().to_be_bytes())
        .chain_update(dead.enqueued_time().map_or(0, time::to_unix_millis).to_be_bytes())
        .chain_update(source.path().to_lowercase())
        .chain_update(dead.message_id().unwrap_or_default())
        .finalize();
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}
