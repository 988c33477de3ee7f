//! The one maker of copies: for a retry, a replay, a move, a restore and a message that is sent back.
//!
//! A copy needs a new id, or duplicate detection would drop it and the message would be lost. So it
//! carries marks, which are properties that identify the first message. They are a stored format.
//! `docs/command.md` has the table of what each kind of copy keeps.
//!
//! What only our own crates need is a function here, and not a method, so that users do not see it.

use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use crate::{Address, Entity, Message, ReceivedMessage, Value, clock, names, time};

/// A message's sequence number and enqueue time, from which the ids of its outputs are derived.
pub type Arrival = (i64, Option<SystemTime>);

/// The names under which one kind of copy describes the first message.
struct Marks {
    original_id: &'static str,
    sequence_number: &'static str,
    enqueued_time: &'static str,
    /// The queue or subscription in which those two count. Elsewhere, other messages may have the
    /// same, such as the parts into which a handler has split the copy.
    entity: &'static str,
    /// The copy's own id. A message that was made from a copy inherits its properties, and this
    /// tells the two apart.
    own_id: &'static str,
}

const RETRY: Marks = Marks {
    original_id: names::RETRY_ORIGINAL_MESSAGE_ID,
    sequence_number: "retry-original-sequence-number",
    enqueued_time: "retry-original-enqueued-time",
    entity: names::RETRY_ENTITY,
    own_id: "retry-message-id",
};

const REPLAY: Marks = Marks {
    original_id: "replay-original-message-id",
    sequence_number: "replay-original-sequence-number",
    enqueued_time: "replay-original-enqueued-time",
    entity: "replay-original-entity",
    own_id: "replay-message-id",
};

/// A retry copy lives only for what is left of this many milliseconds. A replay gets them all again.
const FULL_LIFE: &str = "retry-original-time-to-live";

const DEATH: [&str; 5] = [
    names::DEAD_LETTER_REASON,
    names::DEAD_LETTER_DESCRIPTION,
    names::FAILURE_KIND,
    names::FAILURE_ATTEMPTS,
    names::FAILURE_GRACE_ENDED,
];

fn all_marks() -> impl Iterator<Item = &'static str> {
    let others = [names::RETRY_ATTEMPT, FULL_LIFE];
    RETRY.names().into_iter().chain(REPLAY.names()).chain(others).chain(DEATH)
}

impl Marks {
    fn names(&self) -> [&'static str; 5] {
        [self.original_id, self.sequence_number, self.enqueued_time, self.entity, self.own_id]
    }

    /// Whether `message` is the copy that was marked. The earliest copies do not say.
    fn belong_to(&self, message: &Message) -> Option<bool> {
        Some(message.property(self.own_id)?.as_str() == message.message_id())
    }

    /// What the copy carries, and where that counts. Earlier replay copies do not say where.
    fn carried_by<'a>(&self, message: &'a Message) -> Option<(Option<&'a str>, Arrival)> {
        let number = message.property(self.sequence_number)?.as_i64()?;
        let time = message.property(self.enqueued_time).and_then(Value::as_time);
        self.belong_to(message)?.then(|| (message.text_property(self.entity), (number, time)))
    }

    /// Gives `copy` the new `id`, and marks that replace any of this kind.
    fn mark(
        &self,
        copy: Message,
        id: &str,
        original_id: Option<&str>,
        carried: Option<(Option<&str>, Arrival)>,
    ) -> Message {
        let mut copy = copy.with_message_id(id);
        let (entity, arrival) = carried.unzip();
        let (number, time) = arrival.unzip();
        let (time, entity) = (time.flatten(), entity.flatten());
        let values = [original_id.into(), number.into(), time.into(), entity.into(), id.into()];
        for (name, value) in self.names().into_iter().zip(values) {
            match value {
                Value::Null => copy.properties.remove(name),
                value => copy.properties.insert(name, value),
            };
        }
        copy
    }
}

/// The id that `message` was first sent with, as a processor of `entity_path` sees it.
pub fn original_message_id_in<'a>(
    message: &'a ReceivedMessage,
    entity_path: &str,
) -> Option<&'a str> {
    let is_retry = RETRY.belong_to(message.fields()) == Some(true);
    message.fields().original_id(is_retry || is_retry_of(message, entity_path))
}

/// The sequence number and the enqueue time that the first message had in `entity_path`.
pub fn first_arrival_in(message: &ReceivedMessage, entity_path: &str) -> Arrival {
    let counts = |entity: Option<&str>| entity.is_none_or(|it| is_same(it, entity_path));
    match message.carried() {
        Some((entity, arrival)) if counts(entity) => arrival,
        _ => (message.sequence_number(), message.enqueued_time()),
    }
}

/// Whether `message` is a copy that a processor of `entity_path` made to try again.
pub fn is_retry_of(message: &ReceivedMessage, entity_path: &str) -> bool {
    message.fields().text_property(RETRY.entity).is_some_and(|it| is_same(it, entity_path))
}

/// The number of the attempt that the message is for in `entity_path`, from 1.
pub fn retry_attempt_in(message: &ReceivedMessage, entity_path: &str) -> u32 {
    let number =
        message.property(names::RETRY_ATTEMPT).filter(|_| is_retry_of(message, entity_path));
    let number = number.and_then(Value::as_i64).unwrap_or(1);
    u32::try_from(number.max(1)).unwrap_or(u32::MAX)
}

/// The copy with which a processor of `entity_path` makes attempt number `attempt`, scheduled
/// for `due` by the broker's clock. It expires when the message would have.
pub fn copy_for_retry(
    message: &ReceivedMessage,
    entity_path: &str,
    attempt: u32,
    due: SystemTime,
) -> Message {
    let (id, original_id) = (clock::new_uuid(), original_message_id_in(message, entity_path));
    let carried = (Some(entity_path), first_arrival_in(message, entity_path));
    let copy = RETRY
        .mark(Message::from(message), &id.to_string(), original_id, Some(carried))
        .with_property(names::RETRY_ATTEMPT, i64::from(attempt))
        .with_scheduled_enqueue_time(due);
    // A processor dead-letters a message that has no time left, and asks for no copy.
    let left = message.expires_at().and_then(|deadline| deadline.duration_since(due).ok());
    match left.filter(|left| left.as_millis() > 0).zip(message.full_life()) {
        Some((left, life)) => {
            copy.with_time_to_live(left).with_property(FULL_LIFE, time::whole_millis(life))
        }
        None => copy,
    }
}

/// The subscriptions that `message` of `source` is known to have been in.
pub fn subscriptions_passed(
    message: &ReceivedMessage,
    source: &Entity,
) -> impl Iterator<Item = Entity> {
    let first = message.carried().and_then(|(entity, _)| entity).map(Entity::from);
    let known = [message.consumer(source)].into_iter().chain(first);
    known.filter(|entity| entity.subscription_name().is_some())
}

/// What is sent to `destination` for `message`. If it goes back where it came from under the
/// id that it had there, that is a replay's copy.
#[must_use]
pub fn bound_for(message: Message, destination: &Address) -> Message {
    let is_home = |from: &&Address| from.is_reached_by(destination);
    let source = message.inherited.source.clone().filter(|_| message.inherited.message_id);
    let Some((source, from)) =
        source.as_ref().and_then(|source| Some((source, source.address().filter(is_home)?)))
    else {
        return message;
    };
    if from.entity.is_dead_letter_queue() && message == Message::from(source) {
        return source.copy_for_replay(&from.entity, &destination.entity);
    }
    // It may be one of several that were made of the source, each with outputs of its own.
    let id = clock::new_message_id();
    REPLAY.mark(source.anew(message, &from.entity), &id, source.original_message_id(), None)
}

/// What a handler or a database's transaction notes for `to`: a new message, with this `id` unless
/// it has its own. Only a dead letter that goes home unchanged is a replay's copy.
#[must_use]
pub fn noted_for(message: Message, to: &Entity, id: impl FnOnce() -> Option<String>) -> Message {
    let source = message.inherited.source.clone().filter(|_| message.inherited.message_id);
    let dead_letter = source.as_ref().and_then(|source| {
        let from = &source.address()?.entity;
        let goes_home = from.is_dead_letter_queue() && is_same(from.name(), to.name());
        goes_home.then_some((source, from))
    });
    let message = match dead_letter {
        Some((source, from)) if message == Message::from(source) => {
            return source.replayed_as(&id().unwrap_or_else(clock::new_message_id), from, to);
        }
        // It needs its whole time to live, and a retry queue needs to know whose it is.
        Some((source, from)) => source.anew(message, from),
        None => message.without_history(),
    };
    if message.has_own_id() { message } else { message.with_message_id(id()) }
}

/// A saved message under a new id, for an entity that may remember its old one. The id is the
/// same each time, so that such an entity drops it if it is restored twice, unless it was edited.
#[must_use]
pub fn restored(mut message: Message, saved_as: Arrival) -> Message {
    let saved = message.clone();
    // With a time to live, the encoding holds the time of day. An invalid message is never sent.
    let encoded = Message { time_to_live: None, ..saved.clone() }.encode().unwrap_or_default();
    let life = saved.time_to_live.unwrap_or_default().as_millis().to_be_bytes();
    let id = repeatable_id(saved_as, &[&life[..], &encoded].concat(), saved.message_id());
    if RETRY.belong_to(&saved) == Some(true) {
        message.properties.insert(RETRY.own_id, &id);
    }
    REPLAY.mark(message, &id, saved.first_id(), REPLAY.carried_by(&saved))
}

/// Drops what says why `message` died, which would mislead on a live message.
#[must_use]
pub fn without_death(mut message: Message) -> Message {
    message.properties.retain(|name, _| !DEATH.contains(&name));
    message
}

impl ReceivedMessage {
    /// The id that the message was first sent with.
    ///
    /// A rescheduled retry, and a message that was replayed, moved, restored or sent back, are
    /// copies with ids of their own.
    pub fn original_message_id(&self) -> Option<&str> {
        self.fields().first_id()
    }

    /// The copy that takes the place of this message of `source` in `to`, and starts again at its
    /// first attempt.
    ///
    /// Its id is the same each time, so that duplicate detection drops a second copy, which is made
    /// if the original could not be removed.
    pub fn copy_for_replay(&self, source: &Entity, to: &Entity) -> Message {
        let own = (self.sequence_number(), self.enqueued_time());
        let id = repeatable_id(own, source.path().to_lowercase().as_bytes(), self.message_id());
        self.replayed_as(&id, source, to)
    }

    fn replayed_as(&self, id: &str, source: &Entity, to: &Entity) -> Message {
        let consumer = self.consumer(source).path();
        let carried = match self.carried() {
            // A message that is only set aside is known again when it comes home.
            Some(carried) if !is_same(source.name(), to.name()) => carried,
            _ => (Some(&*consumer), first_arrival_in(self, &consumer)),
        };
        REPLAY.mark(
            self.anew(Message::from(self), source),
            id,
            self.original_message_id(),
            Some(carried),
        )
    }

    /// Like [`copy_for_replay`](Self::copy_for_replay), but a dead letter, which would have been
    /// kept for ever, does not start to expire.
    pub fn copy_for_move(&self, source: &Entity, to: &Entity) -> Message {
        let mut copy = self.copy_for_replay(source, to);
        copy.time_to_live.take_if(|_| source.is_dead_letter_queue());
        copy
    }

    /// The time to live that the message had before any retry shortened it.
    pub fn full_life(&self) -> Option<Duration> {
        let is_retry = RETRY.belong_to(self.fields()) == Some(true);
        let millis = self.property(FULL_LIFE).filter(|_| is_retry).and_then(Value::as_i64);
        let full = millis.and_then(|millis| millis.try_into().ok()).map(Duration::from_millis);
        full.max(self.time_to_live())
    }

    /// Takes from `copy` what tells of this message's attempts and its death in `source`.
    fn anew(&self, copy: Message, source: &Entity) -> Message {
        let mut copy = copy.without_history();
        if copy.time_to_live == self.time_to_live() {
            copy.time_to_live = self.full_life();
        }
        // A subscription's retry queue hands its processor only the copies that name it.
        let consumer = self.consumer(source);
        match consumer.subscription_name() {
            Some(_) => copy.with_property(RETRY.entity, consumer.path()),
            None => copy,
        }
    }

    /// The queue or subscription whose processor gets this message of `source`, or got it last.
    fn consumer(&self, source: &Entity) -> Entity {
        let named = self.fields().text_property(RETRY.entity).map(Entity::from);
        match source.subscription_name() {
            Some(name) => Entity::subscription(source.name(), name),
            None => named
                .filter(|named| named.subscription_name().is_some())
                .unwrap_or_else(|| Entity::queue(source.name())),
        }
    }

    fn carried(&self) -> Option<(Option<&str>, Arrival)> {
        RETRY.carried_by(self.fields()).or_else(|| REPLAY.carried_by(self.fields()))
    }
}

impl Message {
    /// Drops the marks that it inherited from a retry, a replay or a dead letter.
    #[must_use]
    pub fn without_history(mut self) -> Self {
        if let Some(source) = &self.inherited.source {
            self.properties.retain(|name, value| {
                !all_marks().any(|mark| mark == name) || source.property(name) != Some(value)
            });
        }
        self
    }

    fn first_id(&self) -> Option<&str> {
        self.original_id(RETRY.belong_to(self).unwrap_or(true))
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

fn repeatable_id((number, enqueued): Arrival, salt: &[u8], old_id: Option<&str>) -> String {
    let digest = Sha256::new()
        .chain_update(number.to_be_bytes())
        .chain_update(enqueued.map_or(0, time::to_unix_millis).to_be_bytes())
        .chain_update(salt)
        .chain_update(old_id.unwrap_or_default())
        .finalize();
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_same(path: &str, other: &str) -> bool {
    path.eq_ignore_ascii_case(other)
}
