//! A message in a job, and what has been decided about it.

use std::sync::Arc;

use servicebus_settlement::{Decision, Ending};

use super::{Held, copies};
use crate::{ErrorSource, MessageContext};

/// However its job ends, renewal ends too, unless the message is [kept](Self::keep).
pub(super) struct Processing {
    pub(super) held: Held,
    /// The number of its current attempt, from 1.
    pub(super) attempt: u32,
    /// Missing while its handler is running, or is yet to run.
    pub(super) decision: Option<Decision>,
    stays_locked: bool,
}

impl Processing {
    /// No handler starts on a message that cannot be read, or that is no longer ours.
    pub(super) fn admit(held: Held) -> Self {
        let pipeline = held.pipeline();
        let (attempt, decision) = match &held.message {
            Err(error) => {
                pipeline.report(held.error(ErrorSource::Receive, Arc::new(error.clone())));
                (0, Some(pipeline.rules.decide(Ending::Malformed(error))))
            }
            Ok(_) if held.is_forfeit() => (0, Some(Decision::Leave)),
            Ok(message) => match &pipeline.rules.retry[..] {
                [] => (message.delivery_count(), None),
                tiers if tiers.iter().any(|tier| tier.is_rescheduled()) => {
                    (copies::attempt(message, &pipeline.entity_path), None)
                }
                _ => (1, None),
            },
        };
        Self { held, attempt, decision, stays_locked: false }
    }

    /// What its handler is given, unless its end is decided.
    pub(super) fn context(&self) -> Option<MessageContext> {
        let message = self.held.message.as_ref().ok().filter(|_| self.decision.is_none())?.clone();
        Some(MessageContext { held: self.held.clone(), message, attempt: self.attempt })
    }

    pub(super) fn decide(&mut self, ending: Ending<'_>) {
        self.decision = Some(self.held.pipeline().rules.decide(ending));
    }

    /// Lets go of a message that its handler has settled, or that another consumer may have by now.
    pub(super) fn leave_unless_ours(&mut self) {
        if self.held.is_claimed() || self.held.is_forfeit() {
            self.decision = Some(Decision::Leave);
        }
    }

    /// Takes the message out of its job, still locked.
    pub(super) fn keep(mut self) -> Held {
        self.stays_locked = true;
        self.held.clone()
    }
}

impl Drop for Processing {
    fn drop(&mut self) {
        self.held.end_processing(self.stays_locked);
    }
}

/// The messages whose handler is running, or is yet to run.
pub(super) fn undecided(messages: &mut [Processing]) -> impl Iterator<Item = &mut Processing> {
    messages.iter_mut().filter(|message| message.decision.is_none())
}
