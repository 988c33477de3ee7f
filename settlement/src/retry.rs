use std::time::Duration;

/// When and how a failed message is tried again, instead of being abandoned.
///
/// The delay doubles with each attempt, and gets up to as much again at random. After the last
/// attempt the message is dead-lettered, with the last error as the reason.
///
/// ```
/// # use std::time::Duration;
/// # use servicebus_settlement::RetryPolicy;
/// let policy = RetryPolicy::rescheduled()
///     .max_attempts(8)
///     .initial_delay(Duration::from_secs(5))
///     .max_delay(Duration::from_secs(3600));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RetryPolicy {
    pub(crate) rescheduled: bool,
    pub(crate) max_attempts: u32,
    pub(crate) initial_delay: Duration,
    pub(crate) max_delay: Duration,
}

impl RetryPolicy {
    /// Keeps the message, its lock and its slot, waits, and runs the handler again.
    ///
    /// Order is kept, so this serves sessions and subscriptions too. Stopping or closing cuts the
    /// wait short and hands the message back with its delivery count unchanged.
    pub fn in_place() -> Self {
        Self {
            rescheduled: false,
            max_attempts: 10,
            initial_delay: Duration::from_secs(1),
            max_delay: Duration::from_secs(60),
        }
    }

    /// Schedules a copy of the message, and completes the original once that is confirmed.
    ///
    /// The slot is free meanwhile, and delays may be long. A crash between the two steps leaves a
    /// duplicate. This serves only queues without sessions.
    pub fn rescheduled() -> Self {
        Self { rescheduled: true, ..Self::in_place() }
    }

    /// How often the handler runs in all, the first time included. The default is 10.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// The least delay before the second attempt. The default is 1 s.
    pub fn initial_delay(self, initial_delay: Duration) -> Self {
        Self { initial_delay, ..self }
    }

    /// The longest delay between two attempts. The default is 1 min.
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self { max_delay, ..self }
    }

    #[doc(hidden)]
    pub fn is_rescheduled(&self) -> bool {
        self.rescheduled
    }

    /// What is wrong with the policy, if anything.
    #[doc(hidden)]
    pub fn fault(&self) -> Option<&'static str> {
        if self.max_attempts == 0 {
            Some("retry: max_attempts must be at least 1")
        } else if self.initial_delay > self.max_delay {
            Some("retry: initial_delay must not be longer than max_delay")
        } else {
            None
        }
    }
}
