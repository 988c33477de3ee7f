//! The user's part of a job: the handler, the error handler, and any retries in place.

use std::{future::pending, sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::Error;
use servicebus_settlement::{Rules, Verdict};
use servicebus_tracing_glue::ProcessSpan;
use tokio::time::{sleep, timeout};

use super::user_code::{Ready, UserCode, error_type};
use crate::{
    ErrorContext, ErrorSource, HealthState, MessageContext,
    context::SharedError,
    lifecycle::{Event, JobId},
};

/// How a job's user code ended.
pub(super) enum Conclusion {
    /// The handler has run for the last time, and failed with this error or succeeded.
    Ran(Option<SharedError>),
    /// The wait for a retry, or for a tower service, was cut short.
    Interrupted,
    /// The circuit breaker's probe failed, which is no fault of the message.
    ProbeFailed,
    CutOff,
}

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
    pub(super) span: &'a ProcessSpan,
}

impl Attempts<'_> {
    /// Leaves in `contexts` the messages of the last attempt.
    pub(super) async fn run(&self, contexts: &mut Vec<MessageContext>) -> Conclusion {
        loop {
            let handler = tokio::select! {
                biased;
                handler = self.user_code.ready() => handler,
                () = self.waited_too_long() => return Conclusion::Interrupted,
            };
            contexts.retain(is_open);
            if contexts.is_empty() {
                return Conclusion::Ran(None);
            }
            let Err(error) = self.attempt(handler, contexts).await else {
                return Conclusion::Ran(None);
            };
            if let Some(conclusion) = Box::pin(self.failed(error, contexts)).await {
                return conclusion;
            }
            contexts.iter_mut().for_each(|context| context.attempt += 1);
        }
    }

    async fn attempt(
        &self,
        handler: Ready<'_>,
        contexts: &[MessageContext],
    ) -> Result<(), SharedError> {
        let pipeline = &self.user_code.pipeline;
        for context in contexts {
            context.held.start_attempt(&context.message, self.span.context());
        }
        let cancels = pipeline.options.cancel_on_lock_loss && pipeline.options.is_peek_lock();
        let result = tokio::select! {
            biased;
            result = self.user_code.handle(handler, self.job, contexts) => result,
            Some(loss) = all_lost(contexts), if cancels => {
                return Err(Arc::new(loss.context("cancelled")));
            }
        };
        if pipeline.options.circuit_breaker.is_some() {
            let healthy = result.as_ref().err().is_none_or(|error| Rules::is_permanent(&**error));
            pipeline.tell(Event::Attempted { job: self.job, healthy });
        }
        result.map_err(SharedError::from)
    }

    /// Reports the failure and waits out any delay. Without a conclusion, the handler runs again.
    async fn failed(
        &self,
        error: SharedError,
        contexts: &mut Vec<MessageContext>,
    ) -> Option<Conclusion> {
        let pipeline = &self.user_code.pipeline;
        let report = match contexts.as_slice() {
            [only] => only.held.error(only.held.source_of(&error), error.clone()),
            _ => ErrorContext::shared(pipeline, ErrorSource::Handler, error.clone()),
        };
        let error_type = error_type(&report);
        self.user_code.report(report).await;
        contexts.retain(is_open);
        let first = contexts.first().filter(|_| pipeline.options.is_peek_lock());
        let verdict = first.map(|first| pipeline.rules.judge(Some(&*error), first.attempt));
        let failed_probe =
            self.probe && pipeline.rules.auto_complete && !Rules::is_permanent(&*error);
        let conclusion = match verdict {
            Some(_) if failed_probe => Conclusion::ProbeFailed,
            Some(Verdict::RunAgain(delay)) => match self.wait(delay, contexts).await {
                Waited::ToTheEnd => return None,
                Waited::UntilStopped => Conclusion::Interrupted,
                // Released, a bad message would start again at 1 and open the breaker for ever.
                Waited::UntilCircuitOpened | Waited::UntilLost => {
                    Conclusion::Ran(Some(error.clone()))
                }
            },
            Some(Verdict::AbandonAfter(delay)) => {
                self.wait(delay, contexts).await;
                Conclusion::Ran(Some(error.clone()))
            }
            _ => Conclusion::Ran(Some(error.clone())),
        };
        self.span.fail(error_type, &error);
        Some(conclusion)
    }

    async fn wait(&self, delay: Duration, contexts: &mut Vec<MessageContext>) -> Waited {
        contexts.iter().for_each(|context| context.held.keep_renewing());
        let waited = tokio::select! {
            biased;
            state = self.paused() => match state {
                HealthState::Stopped | HealthState::Closing => Waited::UntilStopped,
                _ => Waited::UntilCircuitOpened,
            },
            _ = all_lost(contexts) => Waited::UntilLost,
            () = sleep(delay) => Waited::ToTheEnd,
        };
        contexts.retain(is_open);
        waited
    }

    /// A message that waits for a tower service is handed back like one that waits for a slot.
    async fn waited_too_long(&self) {
        let options = &self.user_code.pipeline.options;
        if !options.is_peek_lock() {
            return pending().await;
        }
        let cap = options.renewal_cap().unwrap_or(Duration::MAX);
        let _ = Box::pin(timeout(cap, self.paused())).await;
    }

    async fn paused(&self) -> HealthState {
        let paused = self.user_code.pipeline.status_where(|status| status.vitals.paused);
        paused.await.vitals.state
    }
}

/// Whether the message is still ours to settle.
fn is_open(context: &MessageContext) -> bool {
    !context.held.is_claimed() && !context.held.is_forfeit()
}

async fn all_lost(contexts: &[MessageContext]) -> Option<Error> {
    join_all(contexts.iter().map(|context| context.held.lost())).await.pop()
}
