//! An error, and where it came from.

use std::{error, fmt, sync::Arc};

use servicebus_message::{Error, ErrorKind, ReceivedMessage, copies};
use servicebus_settlement::{Failure, Outcome, chain};

use super::{
    Control,
    attempt::{self, Attempt},
};

pub(crate) type SharedError = Arc<dyn error::Error + Send + Sync>;

/// What a processor was doing when an error came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorSource {
    /// Connecting, attaching or receiving, or reading a message whose encoding is invalid.
    Receive,
    /// Running the handler, which failed, panicked or timed out.
    Handler,
    /// Completing a message, or sending or committing what goes with that.
    Complete,
    /// Settling a message in any other way, or scheduling its retry.
    Abandon,
    /// Keeping a message's or a session's lock.
    RenewLock,
    /// Accepting a session, or running its opening hook.
    AcceptSession,
    /// Running a session's closing hook.
    CloseSession,
}

impl ErrorSource {
    pub(crate) fn of(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Complete => Self::Complete,
            _ => Self::Abandon,
        }
    }
}

impl fmt::Display for ErrorSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Receive => "receiving",
            Self::Handler => "the handler",
            Self::Complete => "completing",
            Self::Abandon => "settling",
            Self::RenewLock => "keeping the lock",
            Self::AcceptSession => "accepting a session",
            Self::CloseSession => "closing a session",
        })
    }
}

/// An error, and where it came from. It displays as one line that says both.
///
/// The alternate form, `{:#}`, is the default log line. It adds the error's causes, and after a failed
/// attempt its number and what follows:
///
/// ```text
/// orders: the handler failed for message "o-17": no invoice: connection refused (attempt 2, retry in 4 s)
/// ```
#[derive(Clone)]
pub struct ErrorContext {
    control: Arc<Control>,
    source: ErrorSource,
    error: SharedError,
    message: Option<ReceivedMessage>,
    session_id: Option<String>,
    attempts: Vec<Attempt>,
}

impl ErrorContext {
    pub(crate) fn new(control: &Arc<Control>, source: ErrorSource, error: SharedError) -> Self {
        let control = Arc::clone(control);
        Self { control, source, error, message: None, session_id: None, attempts: Vec::new() }
    }

    pub(crate) fn about(self, message: Option<&ReceivedMessage>, session_id: Option<&str>) -> Self {
        Self { message: message.cloned(), session_id: session_id.map(str::to_owned), ..self }
    }

    pub(crate) fn after(self, attempts: Vec<Attempt>) -> Self {
        Self { attempts, ..self }
    }

    /// The error. A handler's is the one that it returned, less any [`Failure`] around it, so it can
    /// be downcast. Any other is an [`Error`].
    pub fn error(&self) -> &(dyn error::Error + Send + Sync + 'static) {
        self.error.downcast_ref().map_or(&*self.error, Failure::get_ref)
    }

    /// The kind of the error if it is an [`Error`], and else [`ErrorKind::Handler`].
    pub fn kind(&self) -> ErrorKind {
        self.error().downcast_ref().map_or(ErrorKind::Handler, Error::kind)
    }

    /// What the processor was doing.
    pub fn source(&self) -> ErrorSource {
        self.source
    }

    /// The message concerned, if there is exactly one and it could be read.
    pub fn message(&self) -> Option<&ReceivedMessage> {
        self.message.as_ref()
    }

    /// The id that the message concerned was first sent with.
    pub fn original_message_id(&self) -> Option<&str> {
        copies::original_message_id_in(self.message()?, self.entity_path())
    }

    /// The number of the attempt that failed, if the error ended one message's attempt.
    pub fn attempt(&self) -> Option<u32> {
        match &self.attempts[..] {
            [only] => Some(only.number),
            _ => None,
        }
    }

    /// The session concerned, if there is one.
    pub fn session_id(&self) -> Option<&str> {
        self.session_id.as_deref()
    }

    processor_methods!();

    /// The error with its causes, for the health to keep.
    pub(crate) fn summary(&self) -> Error {
        Error::new(self.kind(), format!("{} failed: {}", self.source, chain(self.error())))
    }

    /// What the processor mends by itself is a warning. What needs a person is an error. An outage is
    /// logged when the circuit opens, and not again for each probe.
    pub(crate) fn log(&self) {
        let is_mended = |own: &Error| {
            own.is_transient()
                || matches!(own.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost)
        };
        let needs_person = match &self.attempts[..] {
            [] if self.source == ErrorSource::Handler => true,
            [] => !self.error().downcast_ref().is_some_and(is_mended),
            attempts => attempts.iter().any(Attempt::is_last),
        };
        let kind = self.kind().as_str();
        if needs_person {
            tracing::error!(kind, "{self:#}");
        } else if self.attempts.iter().any(|attempt| attempt.in_outage) {
            tracing::debug!(kind, "{self:#}");
        } else {
            tracing::warn!(kind, "{self:#}");
        }
    }

    fn control(&self) -> &Arc<Control> {
        &self.control
    }
}

impl fmt::Display for ErrorContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} failed", self.entity_path(), self.source)?;
        if let Some(id) = self.original_message_id() {
            write!(f, " for message {id:?}")?;
        }
        if let Some(id) = self.session_id() {
            write!(f, " in session {id:?}")?;
        }
        if !f.alternate() {
            return write!(f, ": {}", self.error);
        }
        write!(f, ": {}", chain(self.error()).replace(char::is_control, " "))?;
        attempt::describe(&self.attempts, f)
    }
}

impl fmt::Debug for ErrorContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorContext")
            .field("entity_path", &self.entity_path())
            .field("source", &self.source)
            .field("error", &self.error)
            .field("message", &self.message)
            .field("session_id", &self.session_id)
            .finish()
    }
}
