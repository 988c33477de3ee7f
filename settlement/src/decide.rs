//! What becomes of a message once an attempt has ended: one pure decision.

use std::{error::Error, time::Duration};

use servicebus_message::names;

use crate::{
    DeadLetterOptions, Failure, Holder, Outcome, RetryPolicy, back_off,
    failure::{self, Advice},
    retry::Waiting,
};

/// The settings that turn an [`Ending`] into a [`Decision`].
#[derive(Clone, Debug)]
pub struct Rules {
    /// What holds the messages.
    pub holder: Holder,
    /// Whether results settle messages at all.
    pub auto_complete: bool,
    /// Whether the messages are dead letters, which cannot be dead-lettered again.
    pub in_dead_letter_queue: bool,
    /// What to do instead of abandoning, one tier after another.
    pub retry: Vec<RetryPolicy>,
}

/// How a message's attempt ended.
#[derive(Clone, Copy, Debug)]
pub enum Ending<'a> {
    /// The handler returned `Ok`.
    Succeeded,
    /// The attempt failed.
    Failed {
        /// Why.
        error: &'a (dyn Error + 'static),
        /// The attempt's number, from 1.
        attempt: u32,
        /// Whether the attempt tested what an open circuit breaker protects.
        probe: bool,
        /// Whether the message was parked for this attempt.
        parked: bool,
    },
    /// No handler can be given the message, because its encoding is invalid.
    Malformed(&'a servicebus_message::Error),
    /// The processor paused while the message waited for its handler.
    Interrupted {
        /// Whether the message was parked for this attempt.
        parked: bool,
    },
    /// The circuit breaker opened while the message waited for a retry in place.
    CircuitOpened {
        /// What is left of the wait.
        remaining: Duration,
    },
    /// User code was cut off at the drain timeout.
    CutOff,
}

/// What to do with a message that its handler has not settled.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Settle it so.
    Settle(Outcome),
    /// Send no settlement.
    Leave,
    /// Keep it locked while the circuit breaker probes with another.
    SetAside,
    /// Hold it for so long, and run the handler again.
    RunAgain(Duration),
    /// Hold it for so long without a slot, and run the handler again.
    Park(Duration),
    /// Keep it locked, and run it again after an earlier message of its session.
    StayBehind,
    /// Hold it for so long, and abandon it.
    AbandonAfter(Duration),
    /// Schedule a copy for so much later, and complete it.
    Reschedule(Duration),
}

impl Decision {
    /// Whether a retry policy has another attempt in store.
    pub fn retries(&self) -> bool {
        matches!(self, Self::RunAgain(_) | Self::Park(_) | Self::Reschedule(_))
    }
}

impl Rules {
    /// Decides what follows `ending`.
    pub fn decide(&self, ending: Ending<'_>) -> Decision {
        match ending {
            _ if self.holder == Holder::Deleted => Decision::Leave,
            Ending::Succeeded if self.auto_complete => Decision::Settle(Outcome::Complete),
            Ending::Succeeded => self.leave(),
            Ending::Failed { error, attempt, probe, parked } => {
                self.after_failure(error, attempt, probe, parked)
            }
            Ending::Malformed(error) => self.dead_letter(DeadLetterOptions::malformed(error)),
            Ending::Interrupted { parked: true } => Decision::Park(Duration::ZERO),
            Ending::Interrupted { parked: false } => Decision::Settle(Outcome::Release),
            Ending::CircuitOpened { remaining } if self.parks_in_a_pause() => {
                Decision::Park(remaining)
            }
            // Abandon it, so that its delivery count rises. A release would let a poison message
            // reopen the breaker without end.
            Ending::CircuitOpened { .. } => Decision::Settle(Outcome::abandon()),
            Ending::CutOff => Decision::Settle(Outcome::abandon()),
        }
    }

    /// Whether the retry policy gives up if attempt number `attempt` fails.
    pub fn is_last_attempt(&self, attempt: u32) -> bool {
        !self.retry.is_empty() && self.tier_after(attempt).is_none()
    }

    fn after_failure(
        &self,
        error: &(dyn Error + 'static),
        attempt: u32,
        probe: bool,
        parked: bool,
    ) -> Decision {
        let asked = match failure::advice(error) {
            Some(Advice::Permanent) => {
                let kind = if failure::is_about_body(error) { "InvalidBody" } else { "Permanent" };
                return self.give_up(error, attempt, kind, "The failure is permanent");
            }
            Some(Advice::RetryAfter(delay)) => Some(delay),
            None => None,
        };
        let tier = self.tier_after(attempt);
        let own =
            tier.map(|(policy, waits)| back_off(policy.initial_delay, policy.max_delay, waits));
        let delay = asked.or(own).unwrap_or_default();
        match self.holder {
            _ if !self.auto_complete => return self.leave(),
            // A failed probe is no fault of the message, and costs it no attempt and no delivery.
            _ if probe && (parked || self.retry.iter().any(RetryPolicy::is_parked)) => {
                return Decision::Park(delay);
            }
            Holder::SessionLock if probe => return Decision::Settle(Outcome::Release),
            _ if probe => return Decision::SetAside,
            _ if self.retry.is_empty() => {
                return asked.map_or(Decision::Settle(Outcome::abandon()), Decision::AbandonAfter);
            }
            _ => {}
        }
        let Some((policy, _)) = tier else {
            let why = format!("Attempt {attempt} was the last");
            return self.give_up(error, attempt, "RetriesExhausted", &why);
        };
        match policy.waiting {
            Waiting::InPlace => Decision::RunAgain(delay),
            Waiting::Parked => Decision::Park(delay),
            Waiting::Rescheduled => Decision::Reschedule(delay),
        }
    }

    /// Whether a message must not be charged for the circuit breaker's pauses. They would end it
    /// before its policy does, and a session's next step would run without it.
    fn parks_in_a_pause(&self) -> bool {
        self.holder == Holder::SessionLock
            || self.retry.iter().any(|policy| policy.is_parked() || policy.is_forever())
    }

    /// The tier that makes the attempt after `attempt`, and which of its waits comes first, from 1.
    fn tier_after(&self, attempt: u32) -> Option<(&RetryPolicy, u32)> {
        let mut made = attempt;
        for (index, policy) in self.retry.iter().enumerate() {
            match made.checked_sub(policy.max_attempts) {
                Some(in_later_tiers) if !policy.is_forever() => made = in_later_tiers,
                // No wait comes before the first attempt of all.
                _ => return Some((policy, made.saturating_add(u32::from(index > 0)))),
            }
        }
        None
    }

    fn give_up(
        &self,
        error: &(dyn Error + 'static),
        attempts: u32,
        kind: &str,
        why: &str,
    ) -> Decision {
        let reason = failure::reason(error);
        let options = DeadLetterOptions::from(reason.map_or_else(|| error.to_string(), Into::into));
        let kind = options.reason.clone().filter(|_| reason.is_some()).unwrap_or(kind.to_owned());
        self.dead_letter(
            options
                .with_description(format!("{why}: {}", Failure::chain(error)))
                .with_property(names::FAILURE_KIND, kind)
                .with_property(names::FAILURE_ATTEMPTS, i64::from(attempts)),
        )
    }

    /// Abandoning a dead letter instead would bring it straight back, for ever.
    fn dead_letter(&self, options: DeadLetterOptions) -> Decision {
        match self.in_dead_letter_queue {
            true => Decision::Leave,
            false => Decision::Settle(Outcome::DeadLetter(options)),
        }
    }

    fn leave(&self) -> Decision {
        match self.holder.ends_with_link() {
            true => Decision::Settle(Outcome::abandon()),
            false => Decision::Leave,
        }
    }
}
