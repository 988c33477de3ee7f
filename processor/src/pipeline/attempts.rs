//! The user's part of a job: an attempt, what follows its failures, and the wait for a retry in place.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use servicebus_settlement::{Decision, Ending, Failure, Outcome, later};
use servicebus_tracing_glue::{FailedAttempt, ProcessSpan};
use tokio::time::{Instant, sleep_until};

use super::{
    Pipeline,
    processing::{Processing, all_lost},
    user_code::{UserCode, error_type},
};
use crate::{
    ErrorContext, HealthState,
    context::{Attempt, SharedError},
    lifecycle::{Event, JobId},
};

#[derive(Clone, Copy)]
enum Waited {
    ToTheEnd,
    UntilStopped,
    UntilCircuitOpened,
    UntilLost,
}

pub(super) struct Attempts<'a> {
    pub(super) user_code: &'a UserCode,
    pub(super) job: JobId,
    pub(super) probe: bool,
    /// Whether the job's messages were parked.
    pub(super) parked: bool,
    pub(super) span: &'a ProcessSpan,
}

impl Attempts<'_> {
    /// Makes one attempt, and decides what follows it for every message.
    pub(super) async fn run(&self, messages: &mut [Processing]) {
        let is_conclusive = self.call_handler(messages).await;
        let failed = messages.iter().any(|message| message.failure.is_some());
        let succeeded = messages.iter().any(|message| message.succeeded);
        let has_breaker = self.pipeline().options.circuit_breaker.is_some();
        if is_conclusive && (failed || succeeded && has_breaker) {
            let mut failures = messages.iter().filter_map(|message| message.failure.as_ref());
            let healthy = succeeded || failures.all(|error| Failure::is_permanent(&**error));
            self.pipeline().tell(Event::Attempted { job: self.job, failed, healthy });
        }
        if failed {
            Box::pin(self.failed(messages)).await;
        }
    }

    /// Holds `messages` until `due`, and then moves them on together.
    pub(super) async fn wait(&self, messages: &mut [Processing], due: Instant) {
        let waited = tokio::select! {
            biased;
            state = self.paused() => match state {
                HealthState::Stopped | HealthState::Closing => Waited::UntilStopped,
                _ => Waited::UntilCircuitOpened,
            },
            _ = all_lost(messages, |_| true) => Waited::UntilLost,
            () = sleep_until(due) => Waited::ToTheEnd,
        };
        let remaining = due.saturating_duration_since(Instant::now());
        for message in messages {
            match (message.decision.take(), waited) {
                (Some(Decision::RunAgain(_)), Waited::ToTheEnd) => message.next_attempt(),
                (Some(Decision::RunAgain(_)), Waited::UntilStopped) => {
                    message.decide(Ending::Interrupted { parked: false });
                }
                (Some(Decision::RunAgain(_)), Waited::UntilCircuitOpened) => {
                    message.decide(Ending::CircuitOpened { remaining });
                }
                _ => message.decision = Some(Decision::Settle(Outcome::abandon())),
            }
            message.leave_unless_ours();
        }
    }

    pub(super) fn pipeline(&self) -> &Arc<Pipeline> {
        &self.user_code.pipeline
    }

    pub(super) async fn paused(&self) -> HealthState {
        self.pipeline().status_where(|status| status.snapshot.paused).await.snapshot.state
    }

    /// Reports each failure with what follows it.
    async fn failed(&self, messages: &mut [Processing]) {
        // A message takes its decision only after its report, since until then it can be cut off.
        let decisions: Vec<_> = messages.iter().map(|message| self.note_failure(message)).collect();
        // Side by side, so that a slow error handler does not hold a batch for the sum of its calls.
        let reports = self.reports(messages, &decisions).into_iter();
        join_all(reports.map(|report| self.user_code.report(report))).await;
        for (message, decision) in messages.iter_mut().zip(decisions) {
            if decision.is_some() {
                message.decision = decision;
                message.leave_unless_ours();
                if message.decision.as_ref().is_some_and(Decision::retries) {
                    self.pipeline().counters.retried.raise();
                }
            }
        }
    }

    /// Counts the message's failure, if it has one, and tells what is to follow.
    fn note_failure(&self, message: &Processing) -> Option<Decision> {
        let (error, attempt) = (message.failure.as_ref()?, message.attempt);
        message.held.close_outbox();
        self.pipeline().counters.failed.raise();
        let (original_id, error_type) = (message.original_id(), error_type(error));
        self.span.attempt_failed(&FailedAttempt { attempt, original_id, error_type, error });
        let (error, probe, parked) = (&**error, self.probe, self.parked);
        Some(match message.is_ours() {
            true => self.pipeline().rules.decide(Ending::Failed { error, attempt, probe, parked }),
            false => Decision::Leave,
        })
    }

    /// One for each error, which names its message if it has only one.
    fn reports(
        &self,
        messages: &[Processing],
        decisions: &[Option<Decision>],
    ) -> Vec<ErrorContext> {
        let address = |error: &SharedError| Arc::as_ptr(error).addr();
        let mut sharers: BTreeMap<usize, Vec<Attempt>> = BTreeMap::new();
        for (message, decision) in messages.iter().zip(decisions) {
            if let (Some(error), Some(next)) = (&message.failure, decision.clone()) {
                let original_id = message.original_id().map(str::to_owned);
                let attempt = Attempt { original_id, number: message.attempt, next };
                sharers.entry(address(error)).or_default().push(attempt);
            }
        }
        let reports = messages.iter().filter_map(|Processing { held, failure, .. }| {
            let error = failure.as_ref()?;
            let attempts = sharers.remove(&address(error))?;
            let report = held.error(held.source_of(error), Arc::clone(error));
            Some(match attempts.len() {
                1 => report.after(attempts),
                _ => report.about(None, held.channel.session_id()).after(attempts),
            })
        });
        reports.collect()
    }
}

/// When the messages that wait in their slot move on, if there are any.
pub(super) fn due(messages: &[Processing]) -> Option<Instant> {
    messages.iter().filter_map(Processing::delay).max().map(|delay| later(Instant::now(), delay))
}
