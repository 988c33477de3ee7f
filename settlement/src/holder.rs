use servicebus_message::{Error, ErrorKind};

use crate::ReceiveMode;

/// What keeps a delivered message from other consumers until it is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A lock of its own, which outlives its link and runs out unless it is renewed.
    MessageLock,
    /// Its session's lock, which ends with the link.
    SessionLock,
    /// The link of a plain AMQP broker, for as long as that lives.
    Link,
    /// Nothing, since the broker deleted it as it sent it.
    Deleted,
}

impl Holder {
    /// Whether an abandon can add properties to the message.
    pub fn takes_properties(self) -> bool {
        matches!(self, Self::MessageLock | Self::SessionLock)
    }

    /// The holder of what is received in `mode`, with or without sessions, from this kind of broker.
    pub fn of(mode: ReceiveMode, sessions: bool, is_service_bus: bool) -> Self {
        match mode {
            ReceiveMode::ReceiveAndDelete => Self::Deleted,
            _ if sessions => Self::SessionLock,
            _ if is_service_bus => Self::MessageLock,
            _ => Self::Link,
        }
    }

    /// Whether the message is held for as long as its link lives, so that it returns when the link
    /// ends, and never if it is just left alone.
    pub fn ends_with_link(self) -> bool {
        matches!(self, Self::SessionLock | Self::Link)
    }

    /// The error that says that the message is no longer held, and why.
    pub fn loss(self, text: impl Into<String>) -> Error {
        match self {
            Self::SessionLock => Error::new(ErrorKind::SessionLockLost, text),
            _ => Error::new(ErrorKind::LockLost, text),
        }
    }
}
