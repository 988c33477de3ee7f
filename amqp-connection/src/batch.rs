//! Encoded messages, and batches of them that know their size on the wire.

use std::sync::OnceLock;

use bytes::{Bytes, BytesMut};
use servicebus_amqp_proto::client::Payload;
use servicebus_message::codec::{Section, Writer};
use servicebus_message::{Error, Message, ReceivedMessage, Value, names};

use crate::errors::too_large;

/// The most messages that Service Bus takes in one batch.
const MAX_MESSAGES: usize = 4500;
/// A data section's descriptor, and the longer form of its binary's length.
const SECTION_OVERHEAD: usize = 8;
const GROUP_ID_FIELD: usize = 10;

/// A message as it goes on the wire.
#[derive(Clone, Debug)]
pub struct Encoded {
    head: Bytes,
    /// The message's own body, if that is plain bytes. It is copied only into frames.
    tail: Bytes,
    /// What it uses that a plain AMQP broker lacks.
    pub(crate) special_need: Option<&'static str>,
}

/// What the broker routes a message by. Few messages are asked for them, so they are read back.
#[derive(Default)]
struct Keys {
    message_id: Value,
    session_id: Value,
    partition_key: Value,
    via_partition_key: Value,
}

impl Encoded {
    /// Encodes `message`, or says what a broker would refuse about it.
    pub fn new(message: &Message) -> Result<Self, Error> {
        let mut head = Vec::new();
        let tail = message.encode_head(&mut head)?;
        Ok(Self { head: head.into(), tail, special_need: special_need(message) })
    }

    /// Their heads share a buffer. One for each would be a third of what sending them costs.
    pub fn all(messages: impl Iterator<Item = Result<Message, Error>>) -> Result<Vec<Self>, Error> {
        let (mut heads, mut parts) =
            (Vec::new(), Vec::with_capacity(messages.size_hint().0.min(MAX_MESSAGES)));
        for message in messages {
            let (message, start) = (message?, heads.len());
            let tail = message.encode_head(&mut heads)?;
            parts.push((start..heads.len(), tail, special_need(&message)));
        }
        let heads = Bytes::from(heads);
        let encoded =
            |(head, tail, special_need)| Self { head: heads.slice(head), tail, special_need };
        Ok(parts.into_iter().map(encoded).collect())
    }

    fn size(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub(crate) fn payload(&self) -> Payload {
        vec![self.head.clone(), self.tail.clone()].into()
    }

    fn bytes(&self) -> Bytes {
        [&*self.head, &*self.tail].concat().into()
    }

    fn keys(&self) -> Keys {
        let keys = |message: ReceivedMessage| Keys {
            message_id: message.raw_message_id().into(),
            session_id: message.session_id().into(),
            partition_key: message.partition_key().into(),
            via_partition_key: message.annotations().get(names::VIA_PARTITION_KEY).cloned().into(),
        };
        ReceivedMessage::peeked(self.bytes()).map(keys).unwrap_or_default()
    }

    /// The sections that open a batch which starts with this message.
    fn envelope(&self) -> Vec<u8> {
        let (mut out, own) = (Vec::new(), self.keys());
        let keys = present([
            (Value::Symbol(names::PARTITION_KEY.into()), own.partition_key),
            (Value::Symbol(names::VIA_PARTITION_KEY.into()), own.via_partition_key),
        ]);
        if !keys.is_empty() {
            Writer::new(&mut out)
                .descriptor(Section::MessageAnnotations as u8)
                .value(&Value::Map(keys));
        }
        let mut fields = vec![Value::Null; GROUP_ID_FIELD + 1];
        fields[0] = own.message_id;
        fields[GROUP_ID_FIELD] = own.session_id;
        Section::Properties.write(&fields, &mut Writer::new(&mut out));
        out
    }

    /// Its entry in a `schedule-message` request.
    pub(crate) fn schedule_entry(&self) -> Value {
        let own = self.keys();
        Value::Map(present([
            ("message".into(), self.bytes().into()),
            ("message-id".into(), own.message_id.to_string().into()),
            ("session-id".into(), own.session_id),
            ("partition-key".into(), own.partition_key),
            ("via-partition-key".into(), own.via_partition_key),
        ]))
    }
}

pub(crate) const SCHEDULING: &str = "scheduled messages";

/// RabbitMQ would deliver a scheduled message at once, and drops the whole connection over a
/// property of a described type.
fn special_need(message: &Message) -> Option<&'static str> {
    use Value::{DateTimeOffset, Described, TimeSpan, Uri};
    let is_described =
        |(_, value)| matches!(value, &(DateTimeOffset(_) | TimeSpan(_) | Uri(_) | Described(..)));
    if message.scheduled_enqueue_time().is_some() {
        Some(SCHEDULING)
    } else if message.properties().iter().any(is_described) {
        Some("properties of described types, such as time spans and URIs")
    } else {
        None
    }
}

fn present<const N: usize>(entries: [(Value, Value); N]) -> Vec<(Value, Value)> {
    entries.into_iter().filter(|(_, value)| *value != Value::Null).collect()
}

/// How many bytes an entity takes.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// In one message.
    pub message: usize,
    /// In one batch. The Premium tier takes far larger messages than batches.
    pub batch: usize,
}

impl Limits {
    /// Refuses a message that is too large.
    pub fn check(&self, message: &Encoded) -> Result<(), Error> {
        check_size("message", message.size(), self.message)
    }

    /// A scheduling request repeats each message's ids, and so can be up to three times a batch's size.
    #[must_use]
    pub fn for_scheduling(self) -> Self {
        Self { batch: self.batch / 3, ..self }
    }

    /// Splits `messages`, in their order, into batches that fit.
    pub fn split(&self, messages: Vec<Encoded>) -> Result<Vec<Batch>, Error> {
        let mut batches: Vec<Batch> = Vec::new();
        for message in messages {
            self.check(&message)?;
            match batches.last_mut() {
                Some(batch) if batch.has_room_for(&message) => batch.push(message),
                _ => batches.push(Batch::of_one(message, self.batch)),
            }
        }
        Ok(batches)
    }
}

pub(crate) fn check_size(what: &str, size: usize, limit: usize) -> Result<(), Error> {
    if size <= limit {
        return Ok(());
    }
    Err(too_large(what, size, limit))
}

/// Messages that go in one transfer. A batch of one goes as a plain message.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) messages: Vec<Encoded>,
    sections_size: usize,
    /// A batch of one has no envelope, and never works this out.
    envelope: OnceLock<Vec<u8>>,
    max_size: usize,
}

impl Batch {
    /// An empty batch that holds up to `max_size` bytes.
    pub fn new(max_size: usize) -> Self {
        Self { messages: Vec::new(), sections_size: 0, envelope: OnceLock::new(), max_size }
    }

    /// A batch of one message, whatever its size.
    pub fn of_one(message: Encoded, max_size: usize) -> Self {
        let mut batch = Self::new(max_size);
        batch.push(message);
        batch
    }

    /// Adds `message` if there is room. It is an error if an empty batch would have none either.
    pub fn try_add(&mut self, message: Encoded) -> Result<bool, Error> {
        check_size("message", message.size(), self.max_size)?;
        let fits = self.messages.is_empty() || self.has_room_for(&message);
        if fits {
            self.push(message);
        }
        Ok(fits)
    }

    fn has_room_for(&self, message: &Encoded) -> bool {
        self.messages.len() < MAX_MESSAGES
            && self.size_in_envelope() + section_size(message) <= self.max_size
    }

    fn push(&mut self, message: Encoded) {
        self.sections_size += section_size(&message);
        self.messages.push(message);
    }

    fn envelope(&self) -> &[u8] {
        self.messages.first().map_or(&[], |first| self.envelope.get_or_init(|| first.envelope()))
    }

    fn size_in_envelope(&self) -> usize {
        self.envelope().len() + self.sections_size
    }

    /// A batch for each of its messages.
    pub fn singles(&self) -> impl DoubleEndedIterator<Item = Self> {
        let messages = self.messages.iter().cloned();
        messages.map(|message| Self::of_one(message, self.max_size))
    }

    /// Its messages.
    pub fn messages(&self) -> &[Encoded] {
        &self.messages
    }

    /// Its size on the wire.
    pub fn size(&self) -> usize {
        match &self.messages[..] {
            [only] => only.size(),
            _ => self.size_in_envelope(),
        }
    }

    /// The size that it may reach.
    pub fn max_size(&self) -> usize {
        self.max_size
    }

    /// One message whose data sections are the encoded messages.
    pub(crate) fn in_envelope(&self) -> Payload {
        let tails: usize = self.messages.iter().map(|message| message.tail.len()).sum();
        let mut heads = BytesMut::with_capacity(self.size_in_envelope() - tails);
        let mut pieces = Vec::with_capacity(2 * self.messages.len());
        let mut start = self.envelope().to_vec();
        for message in &self.messages {
            Writer::new(&mut start).descriptor(Section::Data as u8).binary_start(message.size());
            heads.extend_from_slice(&start);
            heads.extend_from_slice(&message.head);
            pieces.extend([heads.split().freeze(), message.tail.clone()]);
            start.clear();
        }
        pieces.into()
    }
}

fn section_size(message: &Encoded) -> usize {
    let length = message.size();
    let saved_by_short_form = if length <= 255 { 3 } else { 0 };
    length + SECTION_OVERHEAD - saved_by_short_form
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sized(body: usize) -> Encoded {
        let message = Message::new(vec![0; body]).with_message_id("id").with_partition_key("key");
        Encoded::new(&message).unwrap()
    }

    #[test]
    fn a_batch_knows_its_exact_size_on_the_wire() {
        let mut batch = Batch::of_one(sized(0), usize::MAX);
        for body in 0..300 {
            assert!(batch.try_add(sized(body)).unwrap());
            assert_eq!(batch.size(), bytes::Buf::remaining(&batch.in_envelope()));
        }
    }

    #[test]
    fn a_message_too_large_for_a_batch_travels_alone_and_in_its_turn() {
        let limits = Limits { message: 10_000, batch: 1000 };
        let batches = limits.split([1, 1, 5000, 1, 1].map(sized).into()).unwrap();
        let counts: Vec<_> = batches.iter().map(|batch| batch.messages.len()).collect();
        assert_eq!(counts, [2, 1, 2]);
    }

    #[test]
    fn tiny_messages_are_split_by_count() {
        let limits = Limits { message: usize::MAX, batch: usize::MAX };
        let batches = limits.split(vec![sized(0); MAX_MESSAGES + 1]).unwrap();
        assert_eq!(batches[1].messages.len(), 1);
    }
}
