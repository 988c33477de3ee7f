use std::{error::Error, iter, time::Duration};

use crate::{
    AbandonOptions, DeadLetterOptions, Outcome, RetryPolicy, back_off,
    failure::{Advice, Advised},
};

/// A chain of causes can be a loop.
const MAX_CAUSES: usize = 32;

/// The settings that turn a handler's result into a [`Verdict`].
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Whether results settle messages at all.
    pub auto_complete: bool,
    /// Whether the lock lasts as long as its link, so that a message left alone would never return.
    pub link_holds_lock: bool,
    /// Whether the message is a dead letter, which cannot be dead-lettered again.
    pub in_dead_letter_queue: bool,
    /// What to do instead of abandoning.
    pub retry: Option<RetryPolicy>,
}

/// What to do with a message that its handler has not settled.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Settle it so.
    Settle(Outcome),
    /// Let its lock run out.
    Leave,
    /// Hold it for so long, and run the handler again.
    RunAgain(Duration),
    /// Hold it for so long, and abandon it.
    AbandonAfter(Duration),
    /// Schedule a copy for so much later, and complete it.
    Reschedule(Duration),
}

impl Rules {
    /// Judges attempt number `attempt`, which ended with `error` or else succeeded.
    pub fn judge(&self, error: Option<&(dyn Error + 'static)>, attempt: u32) -> Verdict {
        let Some(error) = error else {
            return match self.auto_complete {
                true => Verdict::Settle(Outcome::Complete),
                false => self.leave(),
            };
        };
        let asked = match advice(error) {
            Some(Advice::Permanent) => return self.give_up(error, "The failure is permanent"),
            Some(Advice::RetryAfter(delay)) => Some(delay),
            None => None,
        };
        if !self.auto_complete {
            return self.leave();
        }
        let Some(policy) = self.retry else {
            return asked.map_or_else(abandon, Verdict::AbandonAfter);
        };
        if attempt >= policy.max_attempts {
            return self.give_up(error, &format!("Attempt {attempt} was the last"));
        }
        let own = || back_off(policy.initial_delay, policy.max_delay, attempt);
        let delay = asked.unwrap_or_else(own);
        match policy.rescheduled {
            true => Verdict::Reschedule(delay),
            false => Verdict::RunAgain(delay),
        }
    }

    /// Judges a message that no handler can be given, because its encoding is invalid.
    pub fn judge_malformed(&self, error: &servicebus_message::Error) -> Verdict {
        let options = DeadLetterOptions::from("MalformedMessage");
        self.dead_letter(options.with_description(error.to_string()))
    }

    /// Whether `error` says that the message is at fault, and not what the handler depends on.
    pub fn is_permanent(error: &(dyn Error + 'static)) -> bool {
        matches!(advice(error), Some(Advice::Permanent))
    }

    fn give_up(&self, error: &(dyn Error + 'static), why: &str) -> Verdict {
        let chain: Vec<String> =
            causes(error).filter(|cause| !cause.is::<Advised>()).map(ToString::to_string).collect();
        let options = DeadLetterOptions::from(error.to_string());
        self.dead_letter(options.with_description(format!("{why}: {}", chain.join(": "))))
    }

    /// Abandoning a dead letter instead would bring it straight back, for ever.
    fn dead_letter(&self, options: DeadLetterOptions) -> Verdict {
        match self.in_dead_letter_queue {
            true => Verdict::Leave,
            false => Verdict::Settle(Outcome::DeadLetter(options)),
        }
    }

    fn leave(&self) -> Verdict {
        if self.link_holds_lock { abandon() } else { Verdict::Leave }
    }
}

fn abandon() -> Verdict {
    Verdict::Settle(Outcome::Abandon(AbandonOptions::new()))
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source()).take(MAX_CAUSES)
}

fn advice(error: &(dyn Error + 'static)) -> Option<Advice> {
    causes(error).find_map(|cause| Some(cause.downcast_ref::<Advised>()?.advice))
}
