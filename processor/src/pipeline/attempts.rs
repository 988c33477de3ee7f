//! The user's part of a job: the handler, the error handler, and any retries in place.

use std::{future::pending, sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::Error;
use servicebus_settlement::{Decision, Ending, Failure, Outcome};
use servicebus_tracing_glue::ProcessSpan;
use tokio::time::{sleep, timeout};

use super::{
    Held,
    processing::{Processing, undecided},
    user_code::{Ready, UserCode, error_type},
};
use crate::{
    ErrorContext, ErrorSource, HealthState, MessageContext,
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
    pub(super) span: &'a ProcessSpan,
}

impl Attempts<'_> {
    /// Runs the handler until the end of every message is decided.
    pub(super) async fn run(&self, messages: &mut [Processing]) {
        while undecided(messages).next().is_some() {
            let handler = tokio::select! {
                biased;
                handler = self.user_code.ready() => handler,
                () = self.waited_too_long() => {
                    return undecided(messages).for_each(|it| it.decide(Ending::Interrupted));
                }
            };
            undecided(messages).for_each(Processing::leave_unless_ours);
            let contexts: Vec<_> = messages.iter().filter_map(Processing::context).collect();
            if contexts.is_empty() {
                return;
            }
            match self.attempt(handler, &contexts).await {
                Ok(()) => undecided(messages).for_each(|it| it.decide(Ending::Succeeded)),
                Err(error) => Box::pin(self.failed(error, &contexts, messages)).await,
            }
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
            Some(loss) = all_lost(contexts.iter().map(|it| &it.held)), if cancels => {
                return Err(Arc::new(loss.context("cancelled")));
            }
        };
        if pipeline.options.circuit_breaker.is_some() {
            let healthy = result.as_ref().err().is_none_or(|error| Failure::is_permanent(&**error));
            pipeline.tell(Event::Attempted { job: self.job, healthy });
        }
        result.map_err(SharedError::from)
    }

    /// Reports the failure, decides what follows it for each message, and waits out any delay.
    async fn failed(
        &self,
        error: SharedError,
        contexts: &[MessageContext],
        messages: &mut [Processing],
    ) {
        let report = match contexts {
            [only] => only.held.error(only.held.source_of(&error), error.clone()),
            _ => {
                ErrorContext::shared(&self.user_code.pipeline, ErrorSource::Handler, error.clone())
            }
        };
        let error_type = error_type(&report);
        self.user_code.report(report).await;
        undecided(messages).for_each(Processing::leave_unless_ours);
        for message in undecided(messages) {
            let (attempt, probe) = (message.attempt, self.probe);
            message.decide(Ending::Failed { error: &*error, attempt, probe });
        }
        self.wait(messages).await;
        if undecided(messages).next().is_none() {
            self.span.fail(error_type, &error);
        }
    }

    /// Holds the messages whose decision has a delay, and then moves them on together.
    async fn wait(&self, messages: &mut [Processing]) {
        let Some(delay) = messages.iter().find_map(delay_of) else {
            return;
        };
        let mut waiting: Vec<_> = messages.iter_mut().filter(|it| delay_of(it).is_some()).collect();
        waiting.iter().for_each(|message| message.held.keep_renewing());
        let waited = tokio::select! {
            biased;
            state = self.paused() => match state {
                HealthState::Stopped | HealthState::Closing => Waited::UntilStopped,
                _ => Waited::UntilCircuitOpened,
            },
            _ = all_lost(waiting.iter().map(|message| &message.held)) => Waited::UntilLost,
            () = sleep(delay) => Waited::ToTheEnd,
        };
        for message in &mut waiting {
            match (message.decision.take(), waited) {
                (Some(Decision::RunAgain(_)), Waited::ToTheEnd) => message.attempt += 1,
                (Some(Decision::RunAgain(_)), Waited::UntilStopped) => {
                    message.decide(Ending::Interrupted);
                }
                // Abandon it, so that its delivery count rises. A release would let a poison message
                // reopen the breaker without end.
                _ => message.decision = Some(Decision::Settle(Outcome::abandon())),
            }
            message.leave_unless_ours();
        }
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

fn delay_of(message: &Processing) -> Option<Duration> {
    match message.decision {
        Some(Decision::RunAgain(delay) | Decision::AbandonAfter(delay)) => Some(delay),
        _ => None,
    }
}

async fn all_lost(messages: impl Iterator<Item = &Held>) -> Option<Error> {
    let mut losses = Vec::new();
    for held in messages {
        losses.push(held.lost());
    }
    join_all(losses).await.pop()
}
