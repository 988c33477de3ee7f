//! The calls of the handler that make up one attempt, and each message's result from them.
//!
//! There is one call, unless a batch has to run again in parts.

use std::{future::pending, ops::Range, sync::Arc, time::Duration};

use servicebus_settlement::{Decision, Ending, Holder, Outcome};
use tokio::time::timeout;

use super::{
    attempts::Attempts,
    processing::{Processing, all_lost, to_run},
    user_code::Ready,
};
use crate::{context::SharedError, handler::Batch};

/// How a call of the handler ended.
enum Called {
    Returned(Result<(), SharedError>),
    /// All of its locks were lost, and the processor cancels such handlers.
    Cancelled(SharedError),
}

impl Attempts<'_> {
    /// Leaves each message with a decision or a failure. Tells whether the results say anything
    /// about the handler, which they do not if it was cancelled.
    pub(super) async fn call_handler(&self, messages: &mut [Processing]) -> bool {
        let (mut next, mut later_parts) = (Some(0..messages.len()), Vec::new());
        let mut is_conclusive = true;
        while let Some(part) = next.take().or_else(|| later_parts.pop()) {
            let Some(called) = self.call(&mut messages[part.clone()]).await else {
                self.hold_back(messages);
                continue;
            };
            to_run(&mut messages[part.clone()]).for_each(Processing::take_own_failure);
            let is_broken_off = self.hold_back(&mut messages[part.start..]);
            match called {
                // The session's transaction would take in what the handler did after the failure.
                Called::Returned(Ok(())) if is_broken_off && self.is_one_transaction() => {
                    next = Some(part);
                }
                Called::Returned(Ok(())) => self.succeeded(&mut messages[part]).await,
                Called::Returned(Err(_)) if let Some(middle) = self.middle(messages, &part) => {
                    later_parts.extend([middle..part.end, part.start..middle]);
                }
                Called::Returned(Err(error)) => fail(&mut messages[part], &error),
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
        let contexts: Batch = messages.iter().filter_map(Processing::context).collect();
        if contexts.is_empty() {
            return None;
        }
        Some(self.run_handler(handler, contexts, messages).await)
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

    async fn succeeded(&self, messages: &mut [Processing]) {
        to_run(messages).for_each(Processing::succeed);
    }

    /// Where a failed call is split, if it is: at the middle one of the messages that it leaves open.
    fn middle(&self, messages: &[Processing], part: &Range<usize>) -> Option<usize> {
        if !self.pipeline().options.split_failed_batches {
            return None;
        }
        let open: Vec<usize> = part.clone().filter(|index| messages[*index].is_open()).collect();
        (open.len() > 1).then(|| open[open.len() / 2])
    }

    /// In a session, puts whatever comes after a message that failed or goes back behind it, with no
    /// result. Tells whether there is such a message.
    fn hold_back(&self, messages: &mut [Processing]) -> bool {
        if self.pipeline().rules.holder != Holder::SessionLock {
            return false;
        }
        let blocks = |message: &Processing| match message.held.is_claimed() {
            true => message.held.is_returning(),
            false => {
                message.failure.is_some()
                    || matches!(
                        message.decision,
                        Some(Decision::Settle(Outcome::Release) | Decision::Park(_))
                    )
            }
        };
        let Some(first) = messages.iter().position(blocks) else {
            return false;
        };
        messages[first + 1..].iter_mut().for_each(Processing::stay_behind);
        true
    }

    fn is_one_transaction(&self) -> bool {
        false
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

/// A call's error is that of the messages that it left open. If there are none it is still reported.
fn fail(messages: &mut [Processing], error: &SharedError) {
    if messages.iter().any(Processing::is_open) {
        to_run(messages).for_each(Processing::leave_unless_ours);
    }
    to_run(messages).for_each(|message| message.failure = Some(Arc::clone(error)));
}
