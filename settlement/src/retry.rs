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
///
/// In settings it is a table with a `kind` (`in_place`, `parked` or `rescheduled`) and any of
/// `max_attempts`, `forever`, `initial_delay` and `max_delay`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "crate::settings::RetrySettings")]
#[must_use]
pub struct RetryPolicy {
    pub(crate) waiting: Waiting,
    pub(crate) max_attempts: u32,
    pub(crate) initial_delay: Duration,
    pub(crate) max_delay: Duration,
}

/// Where a message is between two attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    InPlace,
    Parked,
    Rescheduled,
}

impl RetryPolicy {
    /// Keeps the message, its lock and its slot, waits, and runs the handler again.
    ///
    /// Order is kept, so this serves sessions and subscriptions too. Stopping or closing cuts the
    /// wait short and hands the message back with its delivery count unchanged.
    pub fn in_place() -> Self {
        Self {
            waiting: Waiting::InPlace,
            max_attempts: 10,
            initial_delay: Duration::from_secs(1),
            max_delay: Duration::from_secs(60),
        }
    }

    /// Keeps the message and its lock, and lets others have its slot while it waits.
    ///
    /// In a session it keeps its place too, and the session waits without a session slot. So one
    /// session backs off in order while the others go on. Stopping or closing hands the message back
    /// with its delivery count unchanged.
    pub fn parked() -> Self {
        Self { waiting: Waiting::Parked, ..Self::in_place() }
    }

    /// Schedules a copy of the message, and completes the original once that is confirmed.
    ///
    /// The slot is free meanwhile, and delays may be long. A crash between the two steps leaves a
    /// duplicate, unless the processor is atomic. This serves queues without sessions, and
    /// subscriptions that have a retry queue.
    pub fn rescheduled() -> Self {
        Self { waiting: Waiting::Rescheduled, ..Self::in_place() }
    }

    /// How often the handler runs in all, the first time included. The default is 10.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// Never gives up, for steps that must not be skipped. It replaces
    /// [`max_attempts`](Self::max_attempts).
    ///
    /// A [permanent](crate::Failure::permanent) failure still ends a message. So can its time to
    /// live, and the entity's maximum delivery count, towards which each lost lock counts.
    pub fn forever(self) -> Self {
        self.max_attempts(u32::MAX)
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
        self.waiting == Waiting::Rescheduled
    }

    #[doc(hidden)]
    pub fn is_in_place(&self) -> bool {
        self.waiting == Waiting::InPlace
    }

    #[doc(hidden)]
    pub fn is_parked(&self) -> bool {
        self.waiting == Waiting::Parked
    }

    #[doc(hidden)]
    pub fn is_forever(&self) -> bool {
        self.max_attempts == u32::MAX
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
