use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    Address, Body, Error, Message, Properties, Value,
    codec::{Item, Section, Sections},
    names, time,
};

const DELIVERY_COUNT_FIELD: usize = 4;
/// The encodings and charsets that need no decoding.
const UTF_8: [&str; 5] = ["", "utf-8", "utf8", "us-ascii", "identity"];

/// Where a message stands in its entity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageState {
    /// It is delivered in its turn.
    Active,
    /// It can be received only by its sequence number.
    Deferred,
    /// It waits for its scheduled time.
    Scheduled,
}

/// A message from the broker. It is cheap to clone, and decodes its parts when they are first read.
///
/// `Message::from(&received)` makes a copy to send on. The copy has no trace headers, so that it
/// joins the trace in which it is sent, and none of what the broker stamped. It keeps all else.
///
/// Sent back to the queue or topic that it came from, such a copy gets a new id unless you set one,
/// since duplicate detection would drop the old. It then starts again as a replayed dead letter
/// does, and [`original_message_id`](Self::original_message_id) stays the same.
#[derive(Clone)]
pub struct ReceivedMessage(Arc<Inner>);

struct Inner {
    sections: Sections,
    lock_token: Option<Uuid>,
    delivery_count: u32,
    address: Option<Arc<Address>>,
    sequence_number: i64,
    enqueued_time: Option<SystemTime>,
    locked_until: Option<SystemTime>,
    fields: OnceLock<Box<Message>>,
    body: OnceLock<Body>,
}

macro_rules! fields {
    ($($name:ident -> $type:ty;)*) => {$(
        #[doc = concat!("See [`Message::", stringify!($name), "`].")]
        pub fn $name(&self) -> $type {
            self.fields().$name()
        }
    )*};
}

impl ReceivedMessage {
    /// Checks the encoding of a message that was delivered.
    #[doc(hidden)]
    pub fn delivered(encoded: Bytes, lock_token: Option<Uuid>) -> Result<Self, Error> {
        Self::new(encoded, lock_token, false)
    }

    /// Checks the encoding of a message that was only looked at.
    #[doc(hidden)]
    pub fn peeked(encoded: Bytes) -> Result<Self, Error> {
        Self::new(encoded, None, true)
    }

    /// Notes where a message that was just made has come from.
    #[doc(hidden)]
    #[must_use]
    pub fn at(mut self, address: &Arc<Address>) -> Self {
        if let Some(inner) = Arc::get_mut(&mut self.0) {
            inner.address = Some(address.clone());
        }
        self
    }

    fn new(encoded: Bytes, lock_token: Option<Uuid>, peeked: bool) -> Result<Self, Error> {
        let sections = Sections::split(encoded)?;
        let (mut sequence_number, mut enqueued, mut locked_until) = (None, None, None);
        let annotations = sections.get(Section::MessageAnnotations).unwrap_or_default();
        for (name, value) in annotations.entries() {
            let is = |wanted: &str| name.text_bytes() == Some(wanted.as_bytes());
            if is(names::SEQUENCE_NUMBER) {
                sequence_number = value.as_i64();
            } else if is(names::ENQUEUED_TIME) {
                enqueued = value.as_i64();
            } else if is(names::LOCKED_UNTIL) {
                locked_until = value.as_i64();
            }
        }
        let mut header = sections.get(Section::Header).unwrap_or_default().list();
        let earlier = header.nth(DELIVERY_COUNT_FIELD).and_then(|count| count.as_u64());
        let delivery_count = earlier.unwrap_or_default().saturating_add(u64::from(!peeked));
        Ok(Self(Arc::new(Inner {
            sections,
            lock_token,
            delivery_count: u32::try_from(delivery_count).unwrap_or(u32::MAX),
            address: None,
            sequence_number: sequence_number.unwrap_or_default(),
            enqueued_time: enqueued.map(time::from_unix_millis),
            locked_until: locked_until.map(time::from_unix_millis),
            fields: OnceLock::new(),
            body: OnceLock::new(),
        })))
    }

    /// The size of all sections but the body, which is what Service Bus limits to 64 KiB.
    #[doc(hidden)]
    pub fn size_beside_body(&self) -> usize {
        let bodies = [Section::Data, Section::Sequence, Section::Value];
        let body: usize = bodies.map(|it| self.0.sections.raw(it).len()).iter().sum();
        self.0.sections.bytes().len() - body
    }

    /// The body.
    pub fn body(&self) -> &Body {
        self.0.body.get_or_init(|| Body::read(&self.0.sections))
    }

    /// The body as bytes. See [`Body::bytes`].
    pub fn bytes(&self) -> Result<Bytes, Error> {
        self.body().bytes()
    }

    /// The body as text. See [`Body::text`].
    pub fn text(&self) -> Result<&str, Error> {
        self.body().text().map_err(|error| self.with_declared_encoding(error))
    }

    /// The body decoded as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        self.body().json().map_err(|error| self.with_declared_encoding(error))
    }

    /// Names an encoding or a charset other than UTF-8, which is the likely cause of `error`.
    #[cold]
    fn with_declared_encoding(&self, error: Error) -> Error {
        let parameters = self.content_type().unwrap_or_default().split(';');
        let charset = parameters.filter_map(|it| it.split_once('=')).find_map(|(name, value)| {
            name.trim().eq_ignore_ascii_case("charset").then(|| value.trim_matches([' ', '"']))
        });
        let is_other = |name: &&str| !UTF_8.iter().any(|it| name.eq_ignore_ascii_case(it));
        let declared = [("content encoding", self.content_encoding()), ("charset", charset)];
        let other = declared.into_iter().find_map(|(what, it)| Some((what, it.filter(is_other)?)));
        match other {
            Some((what, name)) => error.context(format_args!(
                "the message's {what} is \"{name:.40}\", so decode its bytes() yourself"
            )),
            None => error,
        }
    }

    fields! {
        message_id -> Option<&str>;
        raw_message_id -> Option<Value>;
        correlation_id -> Option<&str>;
        raw_correlation_id -> Option<Value>;
        session_id -> Option<&str>;
        reply_to_session_id -> Option<&str>;
        subject -> Option<&str>;
        content_type -> Option<&str>;
        content_encoding -> Option<&str>;
        to -> Option<&str>;
        reply_to -> Option<&str>;
        time_to_live -> Option<Duration>;
        scheduled_enqueue_time -> Option<SystemTime>;
        partition_key -> Option<&str>;
        properties -> &Properties;
        annotations -> &Properties;
    }

    /// The application property called `name`.
    pub fn property(&self, name: &str) -> Option<&Value> {
        self.properties().get(name)
    }

    /// The application properties as they are encoded, to look a few up without decoding the rest.
    #[doc(hidden)]
    pub fn encoded_properties(&self) -> Option<Item<'_>> {
        self.0.sections.get(Section::ApplicationProperties)
    }

    /// How many bytes it came in.
    #[doc(hidden)]
    pub fn encoded_size(&self) -> usize {
        self.0.sections.bytes().len()
    }

    /// The number that identifies the message in its entity, or 0 from a broker that gives none.
    pub fn sequence_number(&self) -> i64 {
        self.0.sequence_number
    }

    /// The sequence number that the message had before it was forwarded.
    pub fn enqueued_sequence_number(&self) -> Option<i64> {
        self.annotations().get(names::ENQUEUE_SEQUENCE_NUMBER)?.as_i64()
    }

    /// How often the message has been delivered: 1 the first time. A peek does not count.
    pub fn delivery_count(&self) -> u32 {
        self.0.delivery_count
    }

    /// When the broker took the message in, by the broker's clock.
    pub fn enqueued_time(&self) -> Option<SystemTime> {
        self.0.enqueued_time
    }

    /// When the message expires, by the broker's clock.
    pub fn expires_at(&self) -> Option<SystemTime> {
        let enqueued = time::to_unix_millis(self.enqueued_time()?);
        let expires = enqueued.saturating_add(time::whole_millis(self.time_to_live()?));
        Some(time::from_unix_millis(expires))
    }

    /// When the lock was to run out as the message arrived. Renewals do not change this.
    pub fn locked_until(&self) -> Option<SystemTime> {
        self.0.locked_until
    }

    /// The token of the message's lock, if it was received under one.
    pub fn lock_token(&self) -> Option<Uuid> {
        self.0.lock_token
    }

    /// Whether the message is active, deferred or scheduled.
    pub fn state(&self) -> MessageState {
        match self.annotations().get(names::MESSAGE_STATE).and_then(Value::as_i64) {
            Some(1) => MessageState::Deferred,
            Some(2) => MessageState::Scheduled,
            _ => MessageState::Active,
        }
    }

    /// Why the message was dead-lettered.
    pub fn dead_letter_reason(&self) -> Option<&str> {
        self.property(names::DEAD_LETTER_REASON)?.as_str()
    }

    /// The details that go with [`dead_letter_reason`](Self::dead_letter_reason).
    pub fn dead_letter_description(&self) -> Option<&str> {
        self.property(names::DEAD_LETTER_DESCRIPTION)?.as_str()
    }

    /// The entity in which the message was dead-lettered, if it was forwarded from there.
    pub fn dead_letter_source(&self) -> Option<&str> {
        self.annotations().get(names::DEAD_LETTER_SOURCE)?.as_str()
    }

    pub(crate) fn address(&self) -> Option<&Address> {
        self.0.address.as_deref()
    }

    pub(crate) fn fields(&self) -> &Message {
        let read = || Box::new(Message::read_without_body(&self.0.sections));
        self.0.fields.get_or_init(read)
    }
}

impl AsRef<Self> for ReceivedMessage {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Bodies and properties may be confidential, so they are left out.
impl fmt::Debug for ReceivedMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceivedMessage")
            .field("message_id", &self.message_id())
            .field("session_id", &self.session_id())
            .field("sequence_number", &self.sequence_number())
            .field("delivery_count", &self.delivery_count())
            .finish_non_exhaustive()
    }
}
