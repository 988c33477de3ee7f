//! Whose fault a failure is, and what follows: one pure decision.

use std::{error::Error, time::Duration};

use servicebus_message::{BackOff, names};

use crate::{
    AbandonOptions, Advice, DeadLetterOptions, Holder, Outcome, Retry, chain, failure,
    retry::Waiting, timing::SHORTEST_REPEAT,
};

/// It has no jitter, so that ten deliveries end within five minutes.
const BACK_OFF: BackOff =
    BackOff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

/// The settings that turn an [`Ending`] into a [`Decision`].
#[derive(Clone, Debug)]
pub struct Rules {
    /// What holds the messages.
    pub holder: Holder,
    /// Whether results settle messages at all.
    pub auto_complete: bool,
    /// Whether the messages are dead letters, which cannot be dead-lettered again.
    pub in_dead_letter_queue: bool,
    /// How a failed message is tried again.
    pub retry: Retry,
}

/// What the other messages show about one that has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    /// Whether another message has succeeded between its last two failures.
    pub others_succeeded: bool,
    /// Whether it would be rash to charge it for failing alone: an untried message waits, or
    /// another has succeeded since it last failed. Within its grace, it is also so while several are
    /// failing, and for a session's step.
    pub more_is_at_stake: bool,
    /// Whether its grace has ended, here or in the processor that had it before.
    pub is_out_of_grace: bool,
    /// Whether so many fail that none is charged.
    pub is_circuit_open: bool,
    /// How often it has failed in this processor.
    pub failures: u32,
    /// How many of those failures were its own.
    pub own_failures: u32,
}

/// A failed attempt.
#[derive(Clone, Copy, Debug)]
pub struct Failed<'a> {
    /// Why it failed.
    pub error: &'a (dyn Error + 'static),
    /// Its number, from 1.
    pub attempt: u32,
    /// How often the message has been delivered.
    pub delivery_count: u32,
    /// For how long the message may still wait before its time to live endangers it.
    pub time_left: Option<Duration>,
    /// What the other messages show.
    pub evidence: Evidence,
}

/// How a message's turn ended.
#[derive(Clone, Copy, Debug)]
pub enum Ending<'a> {
    /// The handler returned `Ok`.
    Succeeded,
    /// The handler failed, or what it noted could not be sent.
    Failed(Failed<'a>),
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
    /// Keep it locked for a while.
    Wait(Wait),
    /// Schedule a copy for so much later, and complete it.
    Reschedule(Duration),
    /// Keep it locked, and run it again once an earlier message is out of the way.
    StayBehind,
}

/// The time that a failed message spends locked, outside any handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// How long it lasts.
    pub delay: Duration,
    /// Whether other messages are kept from its slot meanwhile.
    pub keeps_slot: bool,
    /// What follows.
    pub next: Next,
}

/// What follows a [`Wait`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The policy's next attempt.
    Attempt,
    /// The same attempt, since the failure was not the message's fault.
    Repeat,
    /// An abandon.
    Abandon,
    /// An abandon if it still fails alone by then, and otherwise the same attempt.
    AbandonIfAlone,
}

/// Whose fault a failure is.
enum Fault {
    /// The message's, and no attempt can pass.
    Permanent,
    /// The message's: others succeed, or it is its first failure and there is no outage.
    Message,
    /// Nothing has succeeded since it last failed, so only time can tell.
    Unclear,
    /// A dependency's, which is down.
    Outage,
    /// A dependency's, which wants no call for so long.
    Throttled(Duration),
    /// The broker's.
    Broker,
}

impl Wait {
    /// A wait that leaves the slot to others.
    pub fn parked(delay: Duration, next: Next) -> Self {
        Self { delay, keeps_slot: false, next }
    }
}

impl Failed<'_> {
    fn fault(&self) -> Fault {
        let Evidence { others_succeeded, is_out_of_grace, is_circuit_open, failures, .. } =
            self.evidence;
        match Advice::of(self.error) {
            Some(Advice::Permanent) => Fault::Permanent,
            Some(Advice::Throttled(wait)) => Fault::Throttled(wait),
            Some(Advice::BrokersFault) => Fault::Broker,
            _ if is_circuit_open => Fault::Outage,
            _ if others_succeeded || failures.max(self.delivery_count) <= 1 => Fault::Message,
            // Another processor has waited for an outage to end, and this one has no failure on record.
            _ if is_out_of_grace && failures == 0 => Fault::Message,
            _ => Fault::Unclear,
        }
    }

    fn asked_delay(&self) -> Option<Duration> {
        if let Some(Advice::RetryAfter(delay)) = Advice::of(self.error) {
            Some(delay)
        } else {
            None
        }
    }

    /// Some entities count no deliveries, so the `failures` that were seen here count too.
    fn back_off(&self, failures: u32) -> Duration {
        self.asked_delay().unwrap_or_else(|| match failures.max(self.delivery_count) {
            0 | 1 => Duration::ZERO,
            failures => BACK_OFF.exactly_after(failures - 1),
        })
    }
}

impl Rules {
    /// Decides what follows `ending`.
    pub fn decide(&self, ending: Ending<'_>) -> Decision {
        match ending {
            _ if self.holder == Holder::Deleted => Decision::Leave,
            Ending::Succeeded if self.auto_complete => Decision::Settle(Outcome::Complete),
            Ending::Succeeded => self.leave(),
            Ending::Failed(failed) => self.after_failure(&failed),
            Ending::Malformed(error) => self.dead_letter(DeadLetterOptions::malformed(error)),
            Ending::Interrupted => Decision::Settle(Outcome::Release),
            Ending::CutOff => Decision::Settle(Outcome::abandon()),
        }
    }

    /// Decides what follows the wait after `failed`, by the evidence as it is now. `None` has the
    /// handler called.
    ///
    /// A processor that `is_ending` makes no more calls.
    pub fn after_wait(&self, failed: &Failed<'_>, next: Next, is_ending: bool) -> Option<Decision> {
        let is_charged = match next {
            _ if failed.evidence.is_circuit_open => false,
            Next::Attempt | Next::Repeat => false,
            Next::Abandon => true,
            Next::AbandonIfAlone => is_ending || !failed.evidence.more_is_at_stake,
        };
        match is_charged {
            true => Some(Decision::Settle(self.charge(failed))),
            false => is_ending.then_some(Decision::Settle(Outcome::Release)),
        }
    }

    /// The end of its grace goes with the message, or each processor that got it would wait anew.
    fn charge(&self, failed: &Failed<'_>) -> Outcome {
        let had_grace = failed.evidence.is_out_of_grace && matches!(self.retry, Retry::BackOff);
        let (options, delivery) = (AbandonOptions::new(), i64::from(failed.delivery_count));
        Outcome::Abandon(match had_grace && self.holder.takes_properties() {
            true => options.with_property(names::FAILURE_GRACE_ENDED, delivery),
            false => options,
        })
    }

    fn after_failure(&self, failed: &Failed<'_>) -> Decision {
        let Evidence { failures, own_failures, .. } = failed.evidence;
        let park = |delay, next| Decision::Wait(Wait::parked(delay, next));
        let abandon_after = |delay: Duration| match delay.is_zero() {
            true => Decision::Settle(Outcome::abandon()),
            false => park(delay, Next::Abandon),
        };
        match (failed.fault(), &self.retry) {
            (Fault::Permanent, _) => {
                let is_about_body = failure::is_about_body(failed.error);
                let kind = if is_about_body { "InvalidBody" } else { "Permanent" };
                self.give_up(failed, kind, "The failure is permanent")
            }
            _ if !self.auto_complete => self.leave(),
            _ if failed.time_left == Some(Duration::ZERO) => self.expire(failed),
            (Fault::Throttled(delay), _) => {
                Decision::Wait(Wait { delay, keeps_slot: true, next: Next::Repeat })
            }
            (Fault::Broker, _) => park(BACK_OFF.exactly_after(failures), Next::Repeat),
            (Fault::Outage, _) => park(failed.asked_delay().unwrap_or_default(), Next::Repeat),
            (_, Retry::Policies(_)) => self.by_policy(failed),
            (_, Retry::AtOnce) => abandon_after(failed.asked_delay().unwrap_or_default()),
            (Fault::Message, Retry::BackOff) => abandon_after(failed.back_off(own_failures)),
            (Fault::Unclear, Retry::BackOff) => {
                park(failed.back_off(failures).max(SHORTEST_REPEAT), Next::AbandonIfAlone)
            }
        }
    }

    fn by_policy(&self, failed: &Failed<'_>) -> Decision {
        let Some((waiting, delay)) = self.retry.wait_after(failed.attempt) else {
            let why = format!("Attempt {} was the last", failed.attempt);
            return self.give_up(failed, "RetriesExhausted", &why);
        };
        let delay = failed.asked_delay().unwrap_or(delay);
        match waiting {
            Waiting::Rescheduled if failed.time_left.is_some_and(|left| left < delay) => {
                self.expire(failed)
            }
            Waiting::Rescheduled => Decision::Reschedule(delay),
            Waiting::Parked => Decision::Wait(Wait::parked(delay, Next::Attempt)),
            Waiting::InPlace => {
                Decision::Wait(Wait { delay, keeps_slot: true, next: Next::Attempt })
            }
        }
    }

    /// Decides on a message that can wait no longer. Most entities delete what expires, and in a
    /// session that takes all other messages along.
    pub fn expire(&self, failed: &Failed<'_>) -> Decision {
        self.give_up(failed, "Expired", "A time to live would end before the next attempt")
    }

    fn give_up(&self, failed: &Failed<'_>, kind: &str, why: &str) -> Decision {
        let (own_reason, causes) = (failure::reason(failed.error), chain(failed.error));
        let options = DeadLetterOptions::from(own_reason.unwrap_or(&causes));
        let kind = own_reason.and(options.reason.clone()).unwrap_or(kind.to_owned());
        self.dead_letter(
            options
                .with_description(format!("{why}: {causes}"))
                .with_property(names::FAILURE_KIND, kind)
                .with_property(names::FAILURE_ATTEMPTS, i64::from(failed.attempt)),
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
