//! The calls of the handler that make up one attempt, and each message's result from them.
//!
//! There is one call, unless a batch has to run again in parts.

use std::{future::pending, ops::Range, sync::Arc, time::Duration};

use servicebus_settlement::{Ending, Holder};
use tokio::time::timeout;

use super::{
    attempts::Attempts,
    processing::{Processing, all_lost, to_run},
    user_code::Ready,
};
use crate::{context::SharedError, handler::Batch};

/// How a call of the handler ended.
pub(super) enum Called {
    Returned(Result<(), SharedError>),
    /// All of its locks were lost, and the processor cancels such handlers.
    Cancelled(SharedError),
    /// It succeeded, and noted more than its one transaction can send.
    TooMuch(SharedError),
}

impl Attempts<'_> {
    /// Leaves each message with a decision or a failure. Tells whether the results say anything
    /// about the handler, which they do not if it was cancelled.
    pub(super) async fn call_handler(&self, messages: &mut [Processing]) -> bool {
        let (mut next, mut later_parts) = (Some(0..messages.len()), Vec::new());
        let mut is_conclusive = true;
        while let Some(part) = next.take().or_else(|| later_parts.pop()) {
            let Some(mut called) = self.call(&mut messages[part.clone()]).await else {
                self.hold_back(messages);
                continue;
            };
            self.hold_back(&mut messages[part.start..]);
            if let Called::Returned(Ok(())) = called {
                let broken_at = part.clone().find(|index| messages[*index].is_in_the_way());
                // The session's transaction would take in what the handler did after the failure.
                if let Some(end) = broken_at.filter(|_| self.is_one_transaction()) {
                    next = Some(part.start..end);
                    continue;
                }
                let is_done =
                    later_parts.is_empty() && !messages.iter().any(Processing::is_in_the_way);
                called = self.send_noted(&mut messages[part.clone()], is_done).await;
                self.hold_back(&mut messages[part.start..]);
            }
            let splits = self.pipeline().options.split_failed_batches;
            let middle = || middle(messages, &part);
            match called {
                Called::Returned(Ok(())) => {
                    to_run(&mut messages[part]).for_each(Processing::succeed)
                }
                Called::Returned(Err(_)) if splits && let Some(middle) = middle() => {
                    later_parts.extend([middle..part.end, part.start..middle]);
                }
                Called::TooMuch(_) if let Some(middle) = middle() => {
                    later_parts.extend([middle..part.end, part.start..middle]);
                }
                Called::Returned(Err(error)) | Called::TooMuch(error) => {
                    fail(&mut messages[part], &error)
                }
                Called::Cancelled(error) => {
                    is_conclusive = false;
                    fail(&mut messages[part], &error);
                }
            }
            self.hold_back(messages);
            if !later_parts.is_empty() {
                messages.iter().for_each(|message| message.held.keep_renewing());
            }
        }
        is_conclusive
    }

    /// Calls the handler for those of `messages` that are to run, unless none is left.
    async fn call(&self, messages: &mut [Processing]) -> Option<Called> {
        to_run(messages).next()?;
        let handler = tokio::select! {
            biased;
            handler = self.user_code.ready() => handler,
            () = self.waited_too_long() => {
                let ending = Ending::Interrupted { parked: self.parked };
                to_run(messages).for_each(|message| message.decide(ending));
                return None;
            }
        };
        to_run(messages).for_each(Processing::leave_unless_ours);
        if self.pipeline().options.atomic {
            to_run(messages).next()?.held.channel.state.lock().take_noted();
        }
        let contexts: Batch = messages.iter().filter_map(Processing::context).collect();
        if contexts.is_empty() {
            return None;
        }
        let called = self.run_handler(handler, contexts, messages).await;
        for message in to_run(messages) {
            message.held.bundle_ended().await;
            message.take_own_failure();
        }
        Some(called)
    }

    async fn run_handler(
        &self,
        handler: Ready<'_>,
        contexts: Batch,
        messages: &[Processing],
    ) -> Called {
        for context in &contexts {
            context.held.start_attempt(&context.message, self.span.context());
        }
        let options = &self.pipeline().options;
        if let ([only], None) = (&contexts[..], options.batch) {
            self.span.attempt(only.attempt);
        }
        let cancels = options.cancel_on_lock_loss && options.is_peek_lock();
        tokio::select! {
            biased;
            result = self.user_code.handle(handler, self.job, contexts) => {
                Called::Returned(result.map_err(SharedError::from))
            }
            Some(loss) = all_lost(messages, Processing::is_to_run), if cancels => {
                Called::Cancelled(Arc::new(loss.context("cancelled")))
            }
        }
    }

    /// In a session, puts whatever comes after a message that failed or goes back behind it, with no
    /// result.
    fn hold_back(&self, messages: &mut [Processing]) {
        if self.pipeline().rules.holder == Holder::SessionLock
            && let Some(first) = messages.iter().position(Processing::is_in_the_way)
        {
            messages[first + 1..].iter_mut().for_each(Processing::stay_behind);
        }
    }

    /// A message that waits for a tower service is handed back like one that waits for a slot.
    async fn waited_too_long(&self) {
        let options = &self.pipeline().options;
        if !options.is_peek_lock() {
            return pending().await;
        }
        let cap = options.renewal_cap().unwrap_or(Duration::MAX);
        let _ = Box::pin(timeout(cap, self.paused())).await;
    }
}

/// Where a failed call is split, if it can be: at the middle one of the messages that it leaves open.
fn middle(messages: &[Processing], part: &Range<usize>) -> Option<usize> {
    let open: Vec<usize> = part.clone().filter(|index| messages[*index].is_open()).collect();
    (open.len() > 1).then(|| open[open.len() / 2])
}

/// A call's error is that of the messages that it left open. If there are none it is still reported.
fn fail(messages: &mut [Processing], error: &SharedError) {
    if messages.iter().any(Processing::is_open) {
        to_run(messages).for_each(Processing::leave_unless_ours);
    }
    to_run(messages).for_each(|message| message.failure = Some(Arc::clone(error)));
}
