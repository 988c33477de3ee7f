//! What becomes of a message once an attempt has ended: one pure decision.

use std::{error::Error, time::Duration};

use servicebus_message::names;

use crate::{
    DeadLetterOptions, Failure, Holder, Outcome, RetryPolicy, back_off,
    failure::{self, Advice},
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
    },
    /// No handler can be given the message, because its encoding is invalid.
    Malformed(&'a servicebus_message::Error),
    /// The processor paused while the message waited for its handler.
    Interrupted,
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
    /// Hold it for so long, and abandon it.
    AbandonAfter(Duration),
    /// Schedule a copy for so much later, and complete it.
    Reschedule(Duration),
}

impl Rules {
    /// Decides what follows `ending`.
    pub fn decide(&self, ending: Ending<'_>) -> Decision {
        match ending {
            _ if self.holder == Holder::Deleted => Decision::Leave,
            Ending::Succeeded if self.auto_complete => Decision::Settle(Outcome::Complete),
            Ending::Succeeded => self.leave(),
            Ending::Failed { error, attempt, probe } => self.after_failure(error, attempt, probe),
            Ending::Malformed(error) => self.dead_letter(DeadLetterOptions::malformed(error)),
            Ending::Interrupted => Decision::Settle(Outcome::Release),
            Ending::CutOff => Decision::Settle(Outcome::abandon()),
        }
    }

    /// Whether the retry policy gives up if attempt number `attempt` fails.
    pub fn is_last_attempt(&self, attempt: u32) -> bool {
        !self.retry.is_empty() && self.tier_after(attempt).is_none()
    }

    fn after_failure(&self, error: &(dyn Error + 'static), attempt: u32, probe: bool) -> Decision {
        let asked = match failure::advice(error) {
            Some(Advice::Permanent) => {
                let kind = if failure::is_about_body(error) { "InvalidBody" } else { "Permanent" };
                return self.give_up(error, attempt, kind, "The failure is permanent");
            }
            Some(Advice::RetryAfter(delay)) => Some(delay),
            None => None,
        };
        match self.holder {
            _ if !self.auto_complete => return self.leave(),
            // A failed probe is no fault of the message, so it goes back uncharged.
            Holder::SessionLock if probe => return Decision::Settle(Outcome::Release),
            _ if probe => return Decision::SetAside,
            _ if self.retry.is_empty() => {
                return asked.map_or(Decision::Settle(Outcome::abandon()), Decision::AbandonAfter);
            }
            _ => {}
        }
        let Some((policy, waits)) = self.tier_after(attempt) else {
            let why = format!("Attempt {attempt} was the last");
            return self.give_up(error, attempt, "RetriesExhausted", &why);
        };
        let own = || back_off(policy.initial_delay, policy.max_delay, waits);
        let delay = asked.unwrap_or_else(own);
        match policy.rescheduled {
            true => Decision::Reschedule(delay),
            false => Decision::RunAgain(delay),
        }
    }

    /// The tier that makes the attempt after `attempt`, and which of its waits comes first, from 1.
    fn tier_after(&self, attempt: u32) -> Option<(&RetryPolicy, u32)> {
        let mut made = attempt;
        for (index, policy) in self.retry.iter().enumerate() {
            match made.checked_sub(policy.max_attempts) {
                // No wait comes before the first attempt of all.
                None => return Some((policy, made + u32::from(index > 0))),
                Some(in_later_tiers) => made = in_later_tiers,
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
