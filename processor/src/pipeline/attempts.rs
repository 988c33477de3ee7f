//! The user's part of a job: an attempt, what follows its failures, and the wait for a retry in place.

use std::{collections::BTreeMap, sync::Arc};

use servicebus_settlement::{Decision, Ending, Failure, Outcome, later};
use servicebus_tracing_glue::ProcessSpan;
use tokio::time::{Instant, sleep_until};

use super::{
    Pipeline,
    processing::{Processing, all_lost},
    user_code::UserCode,
};
use crate::{
    ErrorContext, ErrorSource, HealthState,
    context::SharedError,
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
        self.pipeline().status_where(|status| status.vitals.paused).await.vitals.state
    }

    /// Reports each failure, and decides what follows it.
    async fn failed(&self, messages: &mut [Processing]) {
        for report in self.reports(messages) {
            self.user_code.report(report).await;
        }
        let counters = &self.pipeline().counters;
        for message in messages.iter_mut() {
            let Some(error) = message.failure.clone() else {
                continue;
            };
            let (attempt, probe, parked) = (message.attempt, self.probe, self.parked);
            message.decide(Ending::Failed { error: &*error, attempt, probe, parked });
            message.leave_unless_ours();
            counters.failed.raise();
            if message.decision.as_ref().is_some_and(Decision::retries) {
                counters.retried.raise();
            }
        }
    }

    /// One for each error, which names its message if it has only one.
    fn reports(&self, messages: &[Processing]) -> Vec<ErrorContext> {
        let address = |error: &SharedError| Arc::as_ptr(error).addr();
        let failed = || messages.iter().filter_map(|it| Some((&it.held, it.failure.as_ref()?)));
        let mut sharers: BTreeMap<usize, usize> = BTreeMap::new();
        failed().for_each(|(_, error)| *sharers.entry(address(error)).or_default() += 1);
        let reports = failed().filter_map(|(held, error)| {
            Some(match sharers.remove(&address(error))? {
                1 => held.error(held.source_of(error), Arc::clone(error)),
                _ => ErrorContext::shared(self.pipeline(), ErrorSource::Handler, Arc::clone(error))
                    .about(None, held.channel.session_id()),
            })
        });
        reports.collect()
    }
}

/// When the messages that wait in their slot move on, if there are any.
pub(super) fn due(messages: &[Processing]) -> Option<Instant> {
    messages.iter().filter_map(Processing::delay).max().map(|delay| later(Instant::now(), delay))
}
