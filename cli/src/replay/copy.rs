//! The message that takes a dead letter's place.

use servicebus_message::time;
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{Entity, Message, ReceivedMessage};
use sha2::{Digest, Sha256};

pub fn copy_of(dead: &ReceivedMessage, source: &Entity) -> Message {
    let mut copy = dead.copy_for_replay(&new_id(dead, source));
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
