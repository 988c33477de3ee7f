//! A message in a job, and what has been decided about it.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::{BoxError, Error, ReceivedMessage};
use servicebus_settlement::{Decision, Ending, Failure, Outcome};
use servicebus_tracing_glue::ProcessSpan;

use super::{
    Held, copies,
    user_code::{error_type, summary},
};
use crate::{
    ErrorSource, MessageContext, ParkedMessage,
    context::SharedError,
    lifecycle::{Delivered, Parked},
};

/// What a held message keeps about its attempts, outside any job.
#[derive(Default)]
pub(super) struct History {
    /// What its handler gave to `context.fail` in the current call.
    own_failure: Option<SharedError>,
    /// The number of the attempt that it is parked for, and the error of the last one.
    parked: Option<(u32, Error)>,
}

impl Held {
    pub(crate) fn fail(&self, error: BoxError) {
        self.history.lock().own_failure.get_or_insert_with(|| error.into());
    }
}

impl Delivered for Held {
    fn is_lost(&self) -> bool {
        self.loss().is_some()
    }

    fn size(&self) -> usize {
        self.message.as_ref().map_or(0, ReceivedMessage::encoded_size)
    }
}

/// However its job ends, renewal ends too, unless the message is [kept](Self::keep).
pub(super) struct Processing {
    pub(super) held: Held,
    /// The number of its current attempt, from 1.
    pub(super) attempt: u32,
    /// Why that attempt failed, if it has.
    pub(super) failure: Option<SharedError>,
    pub(super) succeeded: bool,
    /// Missing until the attempt has ended, and its failure is reported.
    pub(super) decision: Option<Decision>,
    stays_locked: bool,
}

impl Processing {
    /// No handler starts on a message that cannot be read, is no longer ours, or is another's copy.
    pub(super) fn admit(held: Held) -> Self {
        let pipeline = held.pipeline();
        let (attempt, decision) = match &held.message {
            Err(error) => {
                pipeline.report(held.error(ErrorSource::Receive, Arc::new(error.clone())));
                (0, Some(pipeline.rules.decide(Ending::Malformed(error))))
            }
            Ok(_) if held.may_be_redelivered() => (0, Some(Decision::Leave)),
            Ok(message)
                if held.channel.is_companion() && !message.is_retry_of(&pipeline.entity_path) =>
            {
                let error = copies::foreign(message, &held.channel.endpoint.entity);
                pipeline.report(held.error(ErrorSource::Receive, Arc::new(error.clone())));
                let error = &Failure::permanent(error).with_reason("Unroutable");
                let ending = Ending::Failed { error, attempt: 0, probe: false, parked: false };
                (0, Some(pipeline.rules.decide(ending)))
            }
            Ok(_) if let Some((attempt, _)) = held.history.lock().parked => (attempt, None),
            Ok(message) => match &pipeline.rules.retry[..] {
                [] => (message.delivery_count(), None),
                tiers if tiers.iter().any(|tier| tier.is_rescheduled()) => {
                    (copies::attempt(message, &pipeline.entity_path), None)
                }
                _ => (1, None),
            },
        };
        Self { held, attempt, failure: None, succeeded: false, decision, stays_locked: false }
    }

    /// Whether its handler is running, or is yet to run.
    pub(super) fn is_to_run(&self) -> bool {
        self.decision.is_none() && self.failure.is_none()
    }

    /// Whether it has no result yet, and is still ours to settle.
    pub(super) fn is_open(&self) -> bool {
        self.is_to_run() && self.is_ours()
    }

    /// Whether it failed or goes back, so that no later message of its session may pass it.
    pub(super) fn is_in_the_way(&self) -> bool {
        let returns =
            matches!(self.decision, Some(Decision::Settle(Outcome::Release) | Decision::Park(_)));
        match self.held.is_claimed() {
            true => self.held.is_returning(),
            false => self.failure.is_some() || returns,
        }
    }

    /// Only the cut-off ends a job while a handler runs or a retry waits.
    pub(super) fn is_cut_off(&self) -> bool {
        self.decision.is_none() || self.delay().is_some()
    }

    /// For how long it is to wait in its slot.
    pub(super) fn delay(&self) -> Option<Duration> {
        match self.decision {
            Some(Decision::RunAgain(delay) | Decision::AbandonAfter(delay)) => Some(delay),
            _ => None,
        }
    }

    /// What its handler is given, if it is to run.
    pub(super) fn context(&self) -> Option<MessageContext> {
        let message = self.held.message.as_ref().ok().filter(|_| self.is_to_run())?.clone();
        self.held.history.lock().own_failure = None;
        let (held, call) = (self.held.clone(), self.held.open_outbox());
        Some(MessageContext { held, message, attempt: self.attempt, call })
    }

    pub(super) fn decide(&mut self, ending: Ending<'_>) {
        self.decision = Some(self.held.pipeline().rules.decide(ending));
    }

    pub(super) fn take_own_failure(&mut self) {
        self.failure = self.held.history.lock().own_failure.take();
    }

    pub(super) fn succeed(&mut self) {
        self.succeeded = true;
        self.decide(Ending::Succeeded);
    }

    pub(super) fn next_attempt(&mut self) {
        self.attempt = self.attempt.saturating_add(1);
        self.failure = None;
    }

    /// Drops its result, since an earlier message of its session has to come first.
    pub(super) fn stay_behind(&mut self) {
        if self.decision.is_none() && self.is_ours() {
            (self.failure, self.decision) = (None, Some(Decision::StayBehind));
        }
    }

    pub(super) fn original_id(&self) -> Option<&str> {
        copies::original_id(self.held.message.as_ref().ok()?, &self.held.pipeline().entity_path)
    }

    pub(super) fn fail_span(&self, span: &ProcessSpan) {
        if let Some(error) = &self.failure {
            span.fail(error_type(error), error);
        }
    }

    /// Lets go of a message that its handler has settled, or that another consumer may have by now.
    pub(super) fn leave_unless_ours(&mut self) {
        if !self.is_ours() {
            self.decision = Some(Decision::Leave);
        }
    }

    /// Takes the message out of its job, still locked.
    pub(super) fn keep(mut self) -> Held {
        self.stays_locked = true;
        self.held.clone()
    }

    /// Takes it out to wait for `delay`. An attempt that was a `probe` does not count.
    pub(super) fn park(self, delay: Duration, probe: bool) -> Option<Parked<Held>> {
        let report =
            |error: &SharedError| self.held.error(self.held.source_of(error), Arc::clone(error));
        let before = self.held.history.lock().parked.take();
        let (attempt, error) = match &self.failure {
            Some(error) => {
                (self.attempt.saturating_add(u32::from(!probe)), summary(&report(error)))
            }
            None => before?,
        };
        self.held.history.lock().parked = Some((attempt, error.clone()));
        let first = ParkedMessage {
            message_id: self.original_id().map(str::to_owned),
            session_id: self.held.channel.session_id().map(str::to_owned),
            next_attempt: attempt,
            age: Duration::ZERO,
            last_error: error,
        };
        Some(Parked { messages: vec![self.keep()], delay, first })
    }

    pub(super) fn is_ours(&self) -> bool {
        !self.held.is_claimed() && !self.held.may_be_redelivered()
    }
}

impl Drop for Processing {
    fn drop(&mut self) {
        self.held.end_processing(self.stays_locked);
    }
}

pub(super) fn to_run(messages: &mut [Processing]) -> impl Iterator<Item = &mut Processing> {
    messages.iter_mut().filter(|message| message.is_to_run())
}

/// Waits until every message that is `wanted` has lost its lock.
pub(super) async fn all_lost(
    messages: &[Processing],
    wanted: fn(&Processing) -> bool,
) -> Option<Error> {
    let mut losses = Vec::new();
    for message in messages {
        if wanted(message) {
            losses.push(message.held.lost());
        }
    }
    join_all(losses).await.pop()
}
