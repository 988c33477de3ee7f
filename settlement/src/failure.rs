use std::{error::Error, fmt, time::Duration};

use servicebus_message::BoxError;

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
pub(crate) struct Advised {
    error: BoxError,
    pub(crate) advice: Advice,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Advice {
    Permanent,
    RetryAfter(Duration),
}

impl Failure {
    /// Trying again cannot help, so the message is dead-lettered now with `error` as the reason.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self(Advised { error: error.into(), advice: Advice::Permanent })
    }

    /// The next attempt should come after `delay`, instead of the retry policy's own.
    ///
    /// Without a retry policy, the message is held for that long and then abandoned.
    pub fn retry_after(error: impl Into<BoxError>, delay: Duration) -> Self {
        Self(Advised { error: error.into(), advice: Advice::RetryAfter(delay) })
    }

    /// The error that this wraps.
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.0.error
    }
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
        }
    }
}

impl Error for Advised {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.error.source()
    }
}
