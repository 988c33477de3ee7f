//! What the inbox knows a message by. These hashes are part of the stored format.

use std::time::SystemTime;

use servicebus_message::{BoxError, Entity, Message, ReceivedMessage, time};
use servicebus_processor::unit_of_work::{Input, Session};

use super::Rules;
use crate::digest::digest;

#[derive(Clone, Copy)]
pub(crate) struct Identity {
    /// The same for all copies, whoever made them.
    pub(crate) key: [u8; 16],
    /// The same for redeliveries, retries and replays, and another for a sender's duplicate.
    pub(crate) origin: [u8; 16],
    pub(crate) session: Option<[u8; 16]>,
    pub(crate) first_enqueued: Option<SystemTime>,
}

impl Identity {
    pub(crate) fn of(input: &Input, rules: &Rules) -> Result<Self, BoxError> {
        let consumer = input.entity_path().to_lowercase();
        // A message that is sent home and dies again would otherwise be skipped, and so be lost.
        let own = (input.message().sequence_number(), input.message().enqueued_time());
        let is_death = own.1.is_some() && Entity::from(input.entity_path()).is_dead_letter_queue();
        let (sequence_number, first_enqueued) = if is_death { own } else { input.origin() };
        let millis = first_enqueued.map_or(0, time::to_unix_millis);
        let (number, millis) = (sequence_number.to_be_bytes(), millis.to_be_bytes());
        let id = match &rules.key {
            _ if is_death => None,
            Some(key) => Some(key(input)?),
            None => input.original_message_id().filter(|id| !id.is_empty()).map(str::to_owned),
        };
        let key: [u8; 16] = match id {
            Some(id) if id.is_empty() => return Err("the key is empty".into()),
            Some(id) => digest(&[consumer.as_bytes(), id.as_bytes()]),
            None if first_enqueued.is_some() => digest(&[consumer.as_bytes(), &number, &millis]),
            None => return Err("the message has no id, and its broker does not number it".into()),
        };
        let session = input.session().map(session_key);
        Ok(Self { key, origin: digest(&[&key, &number, &millis]), session, first_enqueued })
    }
}

pub(super) fn session_key(session: &Session) -> [u8; 16] {
    digest(&[session.entity_path.to_lowercase().as_bytes(), session.id.as_bytes()])
}

pub(super) fn body_hash(message: &ReceivedMessage) -> i64 {
    let encoded = |_| Message::new(message.body().clone()).encode();
    i64::from_be_bytes(digest(&[&message.bytes().or_else(encoded).unwrap_or_default()]))
}
