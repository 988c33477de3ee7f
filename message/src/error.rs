use std::{error, fmt, sync::Arc};

use crate::redact::without_secrets;

/// Any error. Handlers return it, so `?` works on every error type.
pub type BoxError = Box<dyn error::Error + Send + Sync>;

/// What went wrong, for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The message's lock is gone, so the message will be delivered again.
    LockLost,
    /// The session's lock is gone, so its unsettled messages will be delivered again.
    SessionLockLost,
    /// The session asked for is held by another receiver.
    SessionCannotBeLocked,
    /// No queue, topic or subscription has that name.
    EntityNotFound,
    /// The entity exists, but is disabled.
    EntityDisabled,
    /// No message has that sequence number.
    MessageNotFound,
    /// The key or token is wrong, has expired or lacks a right.
    Unauthorized,
    /// The broker is throttling, and did not carry the request out.
    Busy,
    /// A deadline passed.
    Timeout,
    /// The connection or link could not be made, or was lost.
    Connection,
    /// The request was sent and never answered. It may have taken effect.
    OutcomeUnknown,
    /// The message or batch is larger than the entity takes.
    MessageTooLarge,
    /// The entity is full, or another quota is used up.
    QuotaExceeded,
    /// The broker does not allow this operation on this entity.
    NotAllowed,
    /// An entity or rule of that name exists already.
    AlreadyExists,
    /// This kind of broker, or this build, cannot do that.
    Unsupported,
    /// A connection string or an option is wrong.
    InvalidConfiguration,
    /// A value given to an operation is wrong.
    InvalidArgument,
    /// Bytes from the peer are not valid AMQP, or are beyond the stated limits.
    InvalidEncoding,
    /// The body is not the text, bytes or JSON that was asked for.
    InvalidBody,
    /// The message has been settled before, or needs no settlement.
    AlreadySettled,
    /// The client or processor has been closed.
    Closed,
    /// A handler, a session hook or a tower service failed or panicked.
    Handler,
    /// The broker failed in a way that no other kind describes.
    Broker,
    /// An outbox's database failed, or could not be reached.
    Database,
}

impl ErrorKind {
    /// A short name that never changes, such as `lock_lost`, for logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::LockLost => "lock_lost",
            Self::SessionLockLost => "session_lock_lost",
            Self::SessionCannotBeLocked => "session_cannot_be_locked",
            Self::EntityNotFound => "entity_not_found",
            Self::EntityDisabled => "entity_disabled",
            Self::MessageNotFound => "message_not_found",
            Self::Unauthorized => "unauthorized",
            Self::Busy => "busy",
            Self::Timeout => "timeout",
            Self::Connection => "connection",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::MessageTooLarge => "message_too_large",
            Self::QuotaExceeded => "quota_exceeded",
            Self::NotAllowed => "not_allowed",
            Self::AlreadyExists => "already_exists",
            Self::Unsupported => "unsupported",
            Self::InvalidConfiguration => "invalid_configuration",
            Self::InvalidArgument => "invalid_argument",
            Self::InvalidEncoding => "invalid_encoding",
            Self::InvalidBody => "invalid_body",
            Self::AlreadySettled => "already_settled",
            Self::Closed => "closed",
            Self::Handler => "handler",
            Self::Broker => "broker",
            Self::Database => "database",
        }
    }

    fn is_transient(self) -> bool {
        use ErrorKind::*;
        matches!(self, Busy | Timeout | Connection | OutcomeUnknown | Handler | Broker | Database)
    }

    fn of_condition(condition: &str) -> Self {
        let name =
            condition.strip_prefix("com.microsoft:").or_else(|| condition.strip_prefix("amqp:"));
        match name.unwrap_or_default() {
            "message-lock-lost" => Self::LockLost,
            "session-lock-lost" => Self::SessionLockLost,
            "session-cannot-be-locked" => Self::SessionCannotBeLocked,
            "not-found" | "resource-deleted" => Self::EntityNotFound,
            "entity-disabled" => Self::EntityDisabled,
            "message-not-found" => Self::MessageNotFound,
            "unauthorized-access" | "auth-failed" => Self::Unauthorized,
            "server-busy" => Self::Busy,
            "timeout" => Self::Timeout,
            "link:detach-forced"
            | "link:transfer-limit-exceeded"
            | "connection:forced"
            | "connection:framing-error"
            | "container-close" => Self::Connection,
            "link:message-size-exceeded" => Self::MessageTooLarge,
            "resource-limit-exceeded" => Self::QuotaExceeded,
            "not-allowed"
            | "link:stolen"
            | "illegal-state"
            | "precondition-failed"
            | "no-matching-subscription" => Self::NotAllowed,
            "entity-already-exists" => Self::AlreadyExists,
            "not-implemented" => Self::Unsupported,
            "argument-error" | "argument-out-of-range" | "invalid-field" | "decode-error" => {
                Self::InvalidArgument
            }
            _ => Self::Broker,
        }
    }
}

/// The error of every operation: a [kind](Self::kind) to match on, and a text that names the cause.
///
/// Where the broker refused something, the text is the broker's own, with its tracking id.
/// Where another error led to this one, such as an I/O error or a handler's,
/// [`source`](error::Error::source) gives it with its type. The text tells of it too.
#[derive(Clone)]
pub struct Error(Arc<Fields>);

/// Behind a pointer, they do not weigh on every result and every future that can fail.
#[derive(Clone)]
struct Fields {
    kind: ErrorKind,
    transient: bool,
    text: Arc<str>,
    condition: Option<Arc<str>>,
    source: Option<Arc<dyn error::Error + Send + Sync>>,
    sent: Vec<usize>,
}

impl Error {
    /// An error of `kind` that displays as `text`, less any key, signature or password in it.
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let (transient, text) = (kind.is_transient(), without_secrets(text.into()).into());
        Self(Arc::new(Fields {
            kind,
            transient,
            text,
            condition: None,
            source: None,
            sent: Vec::new(),
        }))
    }

    fn fields_mut(&mut self) -> &mut Fields {
        Arc::make_mut(&mut self.0)
    }

    /// Keeps the error that led to this one.
    #[must_use]
    pub fn with_source(self, source: impl Into<BoxError>) -> Self {
        self.with_shared_source(source.into().into())
    }

    /// Keeps the error that led to this one, where others hold it too.
    #[doc(hidden)]
    #[must_use]
    pub fn with_shared_source(mut self, source: Arc<dyn error::Error + Send + Sync>) -> Self {
        self.fields_mut().source = Some(source);
        self
    }

    /// Whether the two are clones of one error, and not just alike.
    #[doc(hidden)]
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.text, &other.0.text)
    }

    /// The error that a broker means by an AMQP `condition`. An unknown one is transient.
    pub fn from_condition(condition: &str, description: &str) -> Self {
        let mut error = Self::new(ErrorKind::of_condition(condition), description);
        error.fields_mut().condition = Some(condition.into());
        error
    }

    /// Marks an error that trying again will not mend, whatever its kind.
    #[must_use]
    pub fn lasting(mut self) -> Self {
        self.fields_mut().transient = false;
        self
    }

    /// Marks an error that trying again may mend, whatever its kind.
    #[must_use]
    pub fn transient(mut self) -> Self {
        self.fields_mut().transient = true;
        self
    }

    /// Puts `context` before the text.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        let context = without_secrets(context.to_string());
        self.fields_mut().text = format!("{context}: {}", self.0.text).into();
        self
    }

    /// Notes which messages of a call the broker took before it failed.
    #[doc(hidden)]
    #[must_use]
    pub fn with_sent(mut self, positions: Vec<usize>) -> Self {
        self.fields_mut().sent = positions;
        self
    }

    /// After `send_all` or `schedule_all`, the positions of the messages that the broker did confirm,
    /// from 0 and in rising order. After any other operation it is empty.
    pub fn sent(&self) -> &[usize] {
        &self.0.sent
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same request may succeed if it is made again.
    ///
    /// `Busy`, `Timeout`, `Connection`, `Broker` and `OutcomeUnknown` usually are, but an untrusted
    /// certificate or a proxy's refusal is not. `Unauthorized` is if only a link's token lapsed.
    /// Service Bus also answers "not found" while it moves an entity between its nodes, so
    /// `EntityNotFound` is transient unless the broker's text says that the entity could not be
    /// found.
    pub fn is_transient(&self) -> bool {
        self.0.transient
    }

    /// The broker's AMQP error condition, such as `com.microsoft:server-busy`, if it gave one.
    pub fn condition(&self) -> Option<&str> {
        self.0.condition.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.0.text, self.condition()) {
            (text, None) => f.write_str(text),
            ("", Some(condition)) => f.write_str(condition),
            (text, Some(condition)) => write!(f, "{text} ({condition})"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fields { kind, text, condition, source, .. } = &*self.0;
        let mut error = f.debug_struct("Error");
        error.field("kind", kind).field("text", text).field("condition", condition);
        error.field("source", source).finish_non_exhaustive()
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// The source of an error whose receiver took sessions where the entity has none, or the reverse.
/// It holds the broker's own refusal, for a caller that words its own advice.
#[derive(Debug)]
pub struct SessionMismatch(pub Error);

impl SessionMismatch {
    /// Whether `refusal` is one. Only its words tell it from that for an entity without receivers.
    pub fn is(refusal: &Error) -> bool {
        refusal.kind() == ErrorKind::NotAllowed && refusal.to_string().contains("sessionful")
    }
}

impl fmt::Display for SessionMismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl error::Error for SessionMismatch {}
