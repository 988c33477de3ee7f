use servicebus_message::{Error, Properties, ReceivedMessage, Value, names};

/// Service Bus takes no more in a dead letter's reason or description. It counts UTF-16 units.
const MAX_DEAD_LETTER_TEXT: usize = 4096;
/// Nor does it take a message whose properties come to more bytes, those texts included.
const MAX_PROPERTIES_SIZE: usize = 64 * 1024;
/// Enough for the names and the lengths of what a dead-lettering adds.
const DEAD_LETTER_OVERHEAD: usize = 256;

/// What becomes of a delivered message.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// It is removed.
    Complete,
    /// It is available again, and its delivery count rises.
    Abandon(AbandonOptions),
    /// It stays, to be received only by its sequence number.
    Defer(DeferOptions),
    /// It moves to the dead-letter queue.
    DeadLetter(DeadLetterOptions),
    /// It is available again, and its delivery count stays. Only its own link can do this.
    Release,
}

impl Outcome {
    /// An abandon that changes nothing about the message.
    pub fn abandon() -> Self {
        Self::Abandon(AbandonOptions::new())
    }

    /// Whether a message with this outcome is out of the way of those behind it.
    pub fn removes(&self) -> bool {
        !matches!(self, Self::Abandon(_) | Self::Release)
    }

    /// Cuts a dead letter's texts to the room that the properties of `message` leave. The broker
    /// would refuse them each time that the message came, and never count that as a delivery.
    pub fn fit_to(&mut self, message: &ReceivedMessage) {
        let room = || {
            MAX_PROPERTIES_SIZE.saturating_sub(message.size_beside_body() + DEAD_LETTER_OVERHEAD)
        };
        if let Self::Abandon(AbandonOptions { properties }) = self
            && room() == 0
        {
            properties.remove(names::FAILURE_GRACE_ENDED);
            properties.remove(names::FAILURE_KIND);
        }
        let Self::DeadLetter(DeadLetterOptions { reason, description, properties }) = self else {
            return;
        };
        let mut room = room();
        if room == 0 {
            properties.remove(names::FAILURE_KIND);
            properties.remove(names::FAILURE_ATTEMPTS);
        }
        let added = properties.iter().map(|(name, value)| name.len() + value.to_string().len());
        room = room.saturating_sub(added.sum());
        for text in [reason, description].into_iter().flatten() {
            text.truncate(text.floor_char_boundary(room));
            room -= text.len();
        }
    }
}

/// How to abandon a message.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AbandonOptions {
    /// Application properties to set on the message.
    #[doc(hidden)]
    pub properties: Properties,
}

/// How to defer a message.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeferOptions {
    /// Application properties to set on the message.
    #[doc(hidden)]
    pub properties: Properties,
}

/// How to dead-letter a message. A string converts into options with that reason.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeadLetterOptions {
    /// Why the message is dead-lettered.
    #[doc(hidden)]
    pub reason: Option<String>,
    /// The details that go with the reason.
    #[doc(hidden)]
    pub description: Option<String>,
    /// Application properties to set on the message.
    #[doc(hidden)]
    pub properties: Properties,
}

macro_rules! with_properties {
    ($($options:ty),*) => {$(
        impl $options {
            /// Options that change nothing about the message.
            pub fn new() -> Self {
                Self::default()
            }

            /// Sets an application property on the message.
            #[must_use]
            pub fn with_property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
                self.properties.insert(name, value);
                self
            }
        }
    )*};
}

with_properties!(AbandonOptions, DeferOptions, DeadLetterOptions);

impl DeadLetterOptions {
    /// Sets the reason, cut to the 4,096 characters that Service Bus takes.
    #[must_use]
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.reason = Some(shorten(reason.into()));
        self
    }

    /// Sets the description, cut to the 4,096 characters that Service Bus takes.
    #[must_use]
    pub fn with_description(mut self, description: impl Into<String>) -> Self {
        self.description = Some(shorten(description.into()));
        self
    }

    /// For a message whose encoding is invalid, and which no handler has seen.
    #[doc(hidden)]
    pub fn malformed(error: &Error) -> Self {
        Self::from("MalformedMessage")
            .with_description(error.to_string())
            .with_property(names::FAILURE_KIND, "Malformed")
            .with_property(names::FAILURE_ATTEMPTS, 0_i64)
    }
}

impl From<&str> for DeadLetterOptions {
    fn from(reason: &str) -> Self {
        Self::new().with_reason(reason)
    }
}

impl From<String> for DeadLetterOptions {
    fn from(reason: String) -> Self {
        Self::new().with_reason(reason)
    }
}

fn shorten(mut text: String) -> String {
    let mut units = 0;
    let excess = text.char_indices().find(|(_, character)| {
        units += character.len_utf16();
        units > MAX_DEAD_LETTER_TEXT
    });
    text.truncate(excess.map_or(text.len(), |(index, _)| index));
    text
}
