use std::{error::Error, fmt, iter, time::Duration};

use servicebus_message::{BoxError, ErrorKind};

use crate::timing::SHORTEST_REPEAT;

/// A chain of causes can be a loop.
const MAX_CAUSES: usize = 32;

/// A handler's error, with advice on what to do about it.
///
/// Return it as the handler's error, or as a [`source`](Error::source) of that error. It displays
/// as the error that it wraps.
///
/// ```
/// # use servicebus_message::BoxError;
/// # use servicebus_settlement::Failure;
/// fn quantity(text: &str) -> Result<u32, BoxError> {
///     Ok(text.parse().map_err(Failure::permanent)?)
/// }
/// ```
#[derive(Debug)]
pub struct Failure(Advised);

/// The advice is a link of its own in the chain of causes. A transparent wrapper, such as
/// `anyhow::Error`, hides the error that it wraps, but not that error's source.
#[derive(Debug)]
struct Advised {
    error: BoxError,
    advice: Advice,
    reason: Option<String>,
}

/// What an error says about trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// The message can never pass.
    Permanent,
    /// The next attempt should come so much later.
    RetryAfter(Duration),
    /// A dependency wants no call at all for so long.
    Throttled(Duration),
    /// The broker failed, whatever the message.
    BrokersFault,
}

impl Advice {
    /// The first advice in `error` and its causes.
    pub fn of(error: &(dyn Error + 'static)) -> Option<Self> {
        causes(error).find_map(|cause| Some(cause.downcast_ref::<Advised>()?.advice))
    }

    /// Puts the advice among the causes of one of our own errors, so that it is found however a
    /// handler passes that on.
    pub fn attach(self, error: servicebus_message::Error) -> servicebus_message::Error {
        error.clone().with_source(Advised { error: error.into(), advice: self, reason: None })
    }
}

impl Failure {
    /// Trying again cannot help, so the message is dead-lettered now with `error` as the reason.
    ///
    /// A dead letter cannot be dead-lettered again, so in a dead-letter queue the message is left
    /// until its lock runs out.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self(Advised { error: error.into(), advice: Advice::Permanent, reason: None })
    }

    /// The next attempt should come after `delay`, instead of the retry policy's own.
    ///
    /// Without a retry policy, the message is held for that long and then abandoned.
    pub fn retry_after(error: impl Into<BoxError>, delay: Duration) -> Self {
        Self(Advised { error: error.into(), advice: Advice::RetryAfter(delay), reason: None })
    }

    /// A dependency has refused the call, and wants none for `wait`, as with HTTP's 429.
    ///
    /// The processor starts no handler for that long, 100 ms at least, and then tries this message
    /// first. Others follow when that call ends, or after a second. No attempt is counted, so the
    /// message never dies of this.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use servicebus_settlement::Failure;
    /// let failure = Failure::throttled("too many requests", Duration::from_secs(1));
    /// ```
    pub fn throttled(error: impl Into<BoxError>, wait: Duration) -> Self {
        let advice = Advice::Throttled(wait.max(SHORTEST_REPEAT));
        Self(Advised { error: error.into(), advice, reason: None })
    }

    /// Names the failure. If the message is dead-lettered for it, `reason` is the dead letter's
    /// reason and its `failure-kind`, so that its like can be counted and selected together.
    ///
    /// ```
    /// # use servicebus_settlement::Failure;
    /// let failure = Failure::permanent("no customer has the id 17").with_reason("UnknownCustomer");
    /// ```
    #[must_use]
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.0.reason = Some(reason.into());
        self
    }

    /// The error that this wraps.
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.0.error
    }
}

/// `error` and its causes in one line. A cause that its effect already quotes is not repeated.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in causes(error).skip(1).filter(|cause| !cause.is::<Advised>()) {
        let text = cause.to_string();
        if !line.ends_with(&text) {
            line = format!("{line}: {text}");
        }
    }
    line
}

/// The `error.type` of a failure that is the sender's, and not the handler's.
pub fn senders_fault(error: &(dyn Error + 'static)) -> Option<&'static str> {
    match reason(error) {
        Some("Unroutable") => Some("unroutable"),
        _ => is_about_body(error).then(|| ErrorKind::InvalidBody.as_str()),
    }
}

pub(crate) fn reason<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a str> {
    causes(error).find_map(|cause| cause.downcast_ref::<Advised>()?.reason.as_deref())
}

/// Whether the body was not the text, bytes or JSON that the handler asked for.
pub(crate) fn is_about_body(error: &(dyn Error + 'static)) -> bool {
    causes(error)
        .map(|cause| cause.downcast_ref::<Advised>().map_or(cause, |advised| &*advised.error))
        .filter_map(|cause| cause.downcast_ref::<servicebus_message::Error>())
        .any(|own| own.kind() == ErrorKind::InvalidBody)
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source()).take(MAX_CAUSES)
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Advised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.advice {
            Advice::Permanent => f.write_str("not to be retried"),
            Advice::RetryAfter(delay) => write!(f, "to be retried after {delay:?}"),
            Advice::Throttled(wait) => write!(f, "throttled for {wait:?}"),
            Advice::BrokersFault => f.write_str("no fault of the message"),
        }
    }
}

impl Error for Advised {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.error.source()
    }
}
