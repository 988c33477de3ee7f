//! The user's part of a job: the handler, the error handler, and any retries in place.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::Error;
use servicebus_settlement::{Rules, Verdict};
use servicebus_tracing_glue::ProcessSpan;
use tokio::time::sleep;

use super::user_code::{UserCode, error_type};
use crate::{
    ErrorContext, ErrorSource, MessageContext,
    context::SharedError,
    lifecycle::{Event, JobId},
};

/// How a job's user code ended.
pub(super) enum Conclusion {
    /// The handler has run for the last time, and failed with this error or succeeded.
    Ran(Option<SharedError>),
    /// The wait for a retry was cut short.
    Interrupted,
    /// The circuit breaker's probe failed, which is no fault of the message.
    ProbeFailed,
    CutOff,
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
        let pipeline = &self.user_code.pipeline;
        loop {
            let Err(error) = self.attempt(contexts).await else {
                return Conclusion::Ran(None);
            };
            let context = self.describe(&error, contexts);
            let error_type = error_type(&context);
            Box::pin(self.user_code.report(context)).await;
            contexts.retain(is_open);
            let failed_probe =
                self.probe && pipeline.rules.auto_complete && !Rules::is_permanent(&*error);
            let judge = |first: &MessageContext| pipeline.rules.judge(Some(&*error), first.attempt);
            let conclusion = match contexts
                .first()
                .filter(|_| pipeline.options.is_peek_lock())
                .map(judge)
            {
                Some(_) if failed_probe => Conclusion::ProbeFailed,
                Some(Verdict::RunAgain(delay)) => {
                    if Box::pin(self.wait(delay, contexts)).await {
                        contexts.iter_mut().for_each(|context| context.attempt += 1);
                        continue;
                    }
                    Conclusion::Interrupted
                }
                Some(Verdict::AbandonAfter(delay)) => {
                    Box::pin(self.wait(delay, contexts)).await;
                    Conclusion::Ran(Some(error.clone()))
                }
                _ => Conclusion::Ran(Some(error.clone())),
            };
            self.span.fail(error_type, &error);
            return conclusion;
        }
    }

    async fn attempt(&self, contexts: &[MessageContext]) -> Result<(), SharedError> {
        let pipeline = &self.user_code.pipeline;
        for context in contexts {
            context
                .held
                .start_attempt(&context.message, self.span.context());
        }
        let result = tokio::select! {
            biased;
            result = self.user_code.handle(self.job, contexts) => result,
            mut losses = all_lost(contexts), if pipeline.options.cancel_on_lock_loss && pipeline.options.is_peek_lock() => {
                return losses.pop().map_or(Ok(()), |loss| Err(Arc::new(loss.context("cancelled"))));
            }
        };
        if pipeline.options.circuit_breaker.is_some() {
            let healthy = result
                .as_ref()
                .err()
                .is_none_or(|error| Rules::is_permanent(&**error));
            pipeline.tell(Event::Attempted {
                job: self.job,
                healthy,
            });
        }
        result.map_err(SharedError::from)
    }

    fn describe(&self, error: &SharedError, contexts: &[MessageContext]) -> ErrorContext {
        match contexts {
            [only] => only.held.error(only.held.source_of(error), error.clone()),
            _ => ErrorContext::shared(
                &self.user_code.pipeline,
                ErrorSource::Handler,
                error.clone(),
            ),
        }
    }

    /// Tells whether the whole delay passed, with a message left to try.
    async fn wait(&self, delay: Duration, contexts: &mut Vec<MessageContext>) -> bool {
        contexts
            .iter()
            .for_each(|context| context.held.keep_renewing());
        let paused = self
            .user_code
            .pipeline
            .status_where(|status| status.vitals.paused);
        let waited = tokio::select! {
            biased;
            _ = paused => false,
            _ = all_lost(contexts) => false,
            () = sleep(delay) => true,
        };
        contexts.retain(is_open);
        waited && !contexts.is_empty()
    }
}

/// Whether the message is still ours to settle.
fn is_open(context: &MessageContext) -> bool {
    !context.held.is_claimed() && !context.held.is_forfeit()
}

async fn all_lost(contexts: &[MessageContext]) -> Vec<Error> {
    join_all(contexts.iter().map(|context| context.held.lost())).await
}
