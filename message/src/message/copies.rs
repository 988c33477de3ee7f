//! The copies that retries and replays send, and the properties by which they are known again.
//!
//! A copy needs a new id, or duplicate detection would drop it and the message would be lost. So it
//! carries along what identifies the first message. These properties are a stored format.

use std::time::SystemTime;

use crate::{Entity, Message, ReceivedMessage, Value, names};

/// The names under which one kind of copy describes the first message.
struct Marks {
    original_id: &'static str,
    sequence_number: &'static str,
    enqueued_time: &'static str,
    /// The copy's own id. A message that was made from a copy inherits its properties, and this
    /// tells the two apart.
    own_id: &'static str,
}

const RETRY: Marks = Marks {
    original_id: names::RETRY_ORIGINAL_MESSAGE_ID,
    sequence_number: "retry-original-sequence-number",
    enqueued_time: "retry-original-enqueued-time",
    own_id: "retry-message-id",
};

const REPLAY: Marks = Marks {
    original_id: "replay-original-message-id",
    sequence_number: "replay-original-sequence-number",
    enqueued_time: "replay-original-enqueued-time",
    own_id: "replay-message-id",
};

const HISTORY_PREFIXES: [&str; 3] = ["retry-", "replay-", "failure-"];

impl Marks {
    fn names(&self) -> [&'static str; 4] {
        [self.original_id, self.sequence_number, self.enqueued_time, self.own_id]
    }

    /// Whether `message` is the copy that was marked. Copies made by version 0.1.0 do not say.
    fn belong_to(&self, message: &ReceivedMessage) -> Option<bool> {
        Some(message.property(self.own_id)?.as_str() == message.message_id())
    }

    fn copy(&self, message: &ReceivedMessage, original_id: Option<&str>, id: &str) -> Message {
        let mut copy = Message::from(message).with_message_id(id);
        let (sequence_number, enqueued_time) = message.first_arrival();
        let values = [original_id.into(), sequence_number.into(), enqueued_time.into(), id.into()];
        for (name, value) in self.names().into_iter().zip(values) {
            match value {
                Value::Null => copy.properties.remove(name),
                value => copy.properties.insert(name, value),
            };
        }
        copy
    }
}

impl ReceivedMessage {
    /// The id that the message was first sent with.
    ///
    /// A rescheduled retry and a replayed dead letter are copies with ids of their own.
    pub fn original_message_id(&self) -> Option<&str> {
        self.original_id(RETRY.belong_to(self).unwrap_or(true))
    }

    /// The same, as a processor of `entity_path` sees it.
    #[doc(hidden)]
    pub fn original_message_id_in(&self, entity_path: &str) -> Option<&str> {
        self.original_id(self.is_retry_of(entity_path) || RETRY.belong_to(self) == Some(true))
    }

    /// The sequence number and the enqueue time that the first message had.
    #[doc(hidden)]
    pub fn first_arrival(&self) -> (i64, Option<SystemTime>) {
        let carried = |marks: Marks| {
            let number = self.property(marks.sequence_number)?.as_i64()?;
            let time = self.property(marks.enqueued_time).and_then(Value::as_time);
            marks.belong_to(self)?.then_some((number, time))
        };
        let own = (self.sequence_number(), self.enqueued_time());
        carried(RETRY).or_else(|| carried(REPLAY)).unwrap_or(own)
    }

    /// Whether this is a copy that a processor of `entity_path` made to try again.
    #[doc(hidden)]
    pub fn is_retry_of(&self, entity_path: &str) -> bool {
        self.text_property(names::RETRY_ENTITY)
            .is_some_and(|it| it.eq_ignore_ascii_case(entity_path))
    }

    /// The number of the attempt that the message is for in `entity_path`, from 1.
    #[doc(hidden)]
    pub fn retry_attempt_in(&self, entity_path: &str) -> u32 {
        let number = self.property(names::RETRY_ATTEMPT).filter(|_| self.is_retry_of(entity_path));
        let number = number.and_then(Value::as_i64).unwrap_or(1);
        u32::try_from(number.max(1)).unwrap_or(u32::MAX)
    }

    /// The copy, under `id`, with which a processor of `entity_path` makes attempt number `attempt`.
    #[doc(hidden)]
    pub fn copy_for_retry(&self, id: &str, entity_path: &str, attempt: u32) -> Message {
        RETRY
            .copy(self, self.original_message_id_in(entity_path), id)
            .with_property(names::RETRY_ATTEMPT, i64::from(attempt))
            .with_property(names::RETRY_ENTITY, entity_path)
    }

    /// The copy, under `id`, that takes a dead letter's place and starts again at its first attempt.
    #[doc(hidden)]
    pub fn copy_for_replay(&self, id: &str) -> Message {
        let mut copy = REPLAY.copy(self, self.original_message_id(), id);
        let death = [names::DEAD_LETTER_REASON, names::DEAD_LETTER_DESCRIPTION];
        let failure = [names::FAILURE_KIND, names::FAILURE_ATTEMPTS, names::RETRY_ATTEMPT];
        for name in RETRY.names().into_iter().chain(death).chain(failure) {
            copy.properties.remove(name);
        }
        // A subscription's retry queue hands its processor only the copies that name it.
        let origin = self.text_property(names::RETRY_ENTITY).map(Entity::from);
        if origin.is_none_or(|origin| origin.subscription_name().is_none()) {
            copy.properties.remove(names::RETRY_ENTITY);
        }
        copy
    }

    fn original_id(&self, is_retry: bool) -> Option<&str> {
        let is_replay = REPLAY.belong_to(self).unwrap_or(true);
        let marked = |marks: Marks, holds| self.text_property(marks.original_id).filter(|_| holds);
        marked(REPLAY, is_replay).or(marked(RETRY, is_retry)).or(self.message_id())
    }

    fn text_property(&self, name: &str) -> Option<&str> {
        self.property(name)?.as_str()
    }
}

impl Message {
    /// Drops the properties that tell of another message's retries, replays and failures.
    #[doc(hidden)]
    #[must_use]
    pub fn without_history(mut self) -> Self {
        let is_history = |name: &str| HISTORY_PREFIXES.iter().any(|it| name.starts_with(it));
        self.properties.retain(|name| !is_history(name));
        self
    }
}
