pub mod copies;
mod limits;
mod wire;

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{Body, Error, ErrorKind, Properties, ReceivedMessage, Value, clock, names};

/// A message to send.
///
/// ```
/// # use servicebus_message::Message;
/// let message = Message::new("two coffees")
///     .with_message_id("order-17")
///     .with_subject("order")
///     .with_property("table", 4);
/// assert_eq!(message.property("table").and_then(|table| table.as_i64()), Some(4));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    body: Body,
    message_id: Option<Id>,
    correlation_id: Option<Id>,
    session_id: Option<String>,
    reply_to_session_id: Option<String>,
    subject: Option<String>,
    content_type: Option<String>,
    content_encoding: Option<String>,
    to: Option<String>,
    reply_to: Option<String>,
    time_to_live: Option<Duration>,
    properties: Properties,
    annotations: Properties,
    carried: wire::Carried,
    inherited: Inherited,
}

/// Which values came from a received message, and have not been set since.
#[derive(Clone, Debug, Default)]
struct Inherited {
    source: Option<ReceivedMessage>,
    message_id: bool,
    correlation_id: bool,
    partition_key: bool,
}

/// Where a value came from makes no difference on the wire.
impl PartialEq for Inherited {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// AMQP allows an id to be a UUID, a number or bytes, where Service Bus SDKs show text.
#[derive(Clone, Debug, PartialEq)]
struct Id {
    text: String,
    other_type: Option<Value>,
}

impl Id {
    fn new(value: Value) -> Option<Self> {
        let (text, other_type) = match value {
            Value::Null => return None,
            Value::String(text) => (text, None),
            Value::Uuid(_) | Value::U64(_) | Value::Binary(_) => (value.to_string(), Some(value)),
            _ => (value.to_string(), None),
        };
        Some(Self { text, other_type })
    }

    fn to_value(&self) -> Value {
        self.other_type.clone().unwrap_or_else(|| (&self.text).into())
    }
}

macro_rules! text_fields {
    ($($get:ident, $set:ident: $doc:literal;)*) => {$(
        #[doc = $doc]
        pub fn $get(&self) -> Option<&str> {
            self.$get.as_deref()
        }

        #[doc = concat!("Sets [`", stringify!($get), "`](Self::", stringify!($get), ").")]
        #[must_use]
        pub fn $set(mut self, $get: impl Into<String>) -> Self {
            self.$get = Some($get.into());
            self
        }
    )*};
}

impl Message {
    /// A message with `body`: text, bytes or a [`Body`].
    pub fn new(body: impl Into<Body>) -> Self {
        Self::default().with_body(body)
    }

    /// A message with `value` as its JSON body, and the content type `application/json`.
    pub fn json<T: Serialize + ?Sized>(value: &T) -> Result<Self, Error> {
        let body = serde_json::to_vec(value).map_err(|error| {
            let text = format!("the body cannot be written as JSON: {error}");
            Error::new(ErrorKind::InvalidBody, text)
        })?;
        Ok(Self::new(body).with_content_type("application/json"))
    }

    /// The body.
    pub fn body(&self) -> &Body {
        &self.body
    }

    /// Replaces the body.
    #[must_use]
    pub fn with_body(mut self, body: impl Into<Body>) -> Self {
        self.body = body.into();
        self
    }

    /// The id that duplicate detection goes by, as text. A sender fills in a missing one.
    pub fn message_id(&self) -> Option<&str> {
        self.message_id.as_ref().map(|id| id.text.as_str())
    }

    /// The message id in its AMQP type: a string, a UUID, a `u64` or bytes.
    pub fn raw_message_id(&self) -> Option<Value> {
        self.message_id.as_ref().map(Id::to_value)
    }

    /// Sets the message id. A UUID, a `u64` or bytes keep their type, [`Value::Null`] removes the
    /// id, and any other value becomes text.
    #[must_use]
    pub fn with_message_id(mut self, id: impl Into<Value>) -> Self {
        self.message_id = Id::new(id.into());
        self.inherited.message_id = false;
        self
    }

    /// Whether it was given an id, and has not just inherited that of a received message.
    pub fn has_own_id(&self) -> bool {
        self.message_id.is_some() && !self.inherited.message_id
    }

    /// The id of the request or conversation that this message belongs to, as text.
    pub fn correlation_id(&self) -> Option<&str> {
        self.correlation_id.as_ref().map(|id| id.text.as_str())
    }

    /// The correlation id in its AMQP type: a string, a UUID, a `u64` or bytes.
    pub fn raw_correlation_id(&self) -> Option<Value> {
        self.correlation_id.as_ref().map(Id::to_value)
    }

    /// Sets the correlation id, from the same types as [`with_message_id`](Self::with_message_id).
    #[must_use]
    pub fn with_correlation_id(mut self, id: impl Into<Value>) -> Self {
        self.correlation_id = Id::new(id.into());
        self.inherited.correlation_id = false;
        self
    }

    /// Whether it was given a correlation id, and has not just inherited one.
    pub fn has_own_correlation_id(&self) -> bool {
        self.correlation_id.is_some() && !self.inherited.correlation_id
    }

    /// The session that this message belongs to.
    pub fn session_id(&self) -> Option<&str> {
        self.session_id.as_deref()
    }

    /// Sets [`session_id`](Self::session_id). A partition key that came from a received message
    /// follows it, since the two must be equal.
    #[must_use]
    pub fn with_session_id(mut self, session_id: impl Into<String>) -> Self {
        let session_id = session_id.into();
        if self.inherited.partition_key && self.partition_key().is_some() {
            self.annotations.insert(names::PARTITION_KEY, &session_id);
        }
        self.session_id = Some(session_id);
        self
    }

    text_fields! {
        reply_to_session_id, with_reply_to_session_id: "The session that a reply should go to.";
        subject, with_subject: "What the message is about. Filters call it `Label`.";
        content_type, with_content_type: "The body's media type.";
        content_encoding, with_content_encoding: "How the body is compressed, such as `gzip`.";
        to, with_to: "The address that the application means the message for.";
        reply_to, with_reply_to: "The entity that a reply should go to.";
    }

    /// How long the message may wait before it expires.
    pub fn time_to_live(&self) -> Option<Duration> {
        self.time_to_live
    }

    /// Sets [`time_to_live`](Self::time_to_live). The entity's own setting caps it.
    #[must_use]
    pub fn with_time_to_live(mut self, time_to_live: Duration) -> Self {
        self.time_to_live = Some(time_to_live);
        self
    }

    /// When the message becomes available, if not at once.
    pub fn scheduled_enqueue_time(&self) -> Option<SystemTime> {
        self.annotations.get(names::SCHEDULED_ENQUEUE_TIME)?.as_time()
    }

    /// Sets [`scheduled_enqueue_time`](Self::scheduled_enqueue_time).
    #[must_use]
    pub fn with_scheduled_enqueue_time(mut self, time: SystemTime) -> Self {
        self.annotations.insert(names::SCHEDULED_ENQUEUE_TIME, time);
        self
    }

    /// Makes the message available once `delay` has passed, counted from this call.
    ///
    /// It sets [`scheduled_enqueue_time`](Self::scheduled_enqueue_time) by this machine's clock, or
    /// by the virtual one on a test bus.
    #[must_use]
    pub fn with_delay(self, delay: Duration) -> Self {
        self.with_scheduled_enqueue_time(clock::after(delay))
    }

    /// The key that picks a partition of a partitioned entity.
    pub fn partition_key(&self) -> Option<&str> {
        self.annotations.get(names::PARTITION_KEY)?.as_str()
    }

    /// Sets [`partition_key`](Self::partition_key). With a session id, the two must be equal.
    #[must_use]
    pub fn with_partition_key(mut self, key: impl Into<String>) -> Self {
        self.annotations.insert(names::PARTITION_KEY, key.into());
        self.inherited.partition_key = false;
        self
    }

    /// The application property called `name`.
    pub fn property(&self, name: &str) -> Option<&Value> {
        self.properties.get(name)
    }

    /// Sets an application property. Sending refuses one that is a list, a map or an array.
    #[must_use]
    pub fn with_property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.properties.insert(name, value);
        self
    }

    /// The application properties.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// The application properties, to change.
    pub fn properties_mut(&mut self) -> &mut Properties {
        &mut self.properties
    }

    /// The AMQP message annotations.
    pub fn annotations(&self) -> &Properties {
        &self.annotations
    }

    /// The AMQP message annotations, to change.
    pub fn annotations_mut(&mut self) -> &mut Properties {
        &mut self.annotations
    }
}

impl From<&ReceivedMessage> for Message {
    fn from(received: &ReceivedMessage) -> Self {
        let mut message = received.fields().clone().with_body(received.body().clone());
        for name in names::TRACE_HEADERS {
            message.properties.remove(name);
        }
        for name in names::BROKER_ANNOTATIONS {
            message.annotations.remove(name);
        }
        let source = Some(received.clone());
        message.inherited =
            Inherited { source, message_id: true, correlation_id: true, partition_key: true };
        message
    }
}

impl From<ReceivedMessage> for Message {
    fn from(received: ReceivedMessage) -> Self {
        Self::from(&received)
    }
}

/// A message with that body.
impl<T: Into<Body>> From<T> for Message {
    fn from(body: T) -> Self {
        Self::new(body)
    }
}
