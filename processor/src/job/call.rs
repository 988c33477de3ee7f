//! The first step: one call of the handler, which leaves each message with a result.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Advice, Decision, Ending, Holder, later};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Job, Part,
    turn::{Stage, Turn},
};
use crate::{
    config::Form,
    control::SharedError,
    delivery::Effects,
    handler::{MessageContext, Ready},
    health::HealthState,
    lifecycle::Messages,
    unit_of_work::Work,
};

/// How long a handler has to clean up, between `lock_lost()` and its cancellation.
const WARNING_TIME: Duration = Duration::from_secs(1);
/// The warning comes so long before a lock would run out, which leaves time to renew it once more.
const LAST_MOMENT: Duration = Duration::from_secs(3);

/// Why a call ended before its handler did.
pub(super) struct Cancelled(pub(super) Error);

impl Job<'_> {
    pub(super) async fn call(&self, part: &mut Part) {
        let returned = {
            let calling = pin!(self.call_when_ready(part));
            self.consumer.control.cut_off.run_until_cancelled(calling).await
        };
        if returned.is_none() {
            uncalled(part).for_each(|turn| drop(turn.held.end_call()));
            self.cut_off(part);
        }
    }

    async fn call_when_ready(&self, part: &mut Part) {
        let Some((handler, now)) = self.ready(part).await else { return };
        match &self.user_code.unit_of_work {
            Some(store) => {
                // A claim may have to wait, and must not keep other jobs from a tower service.
                handler.pass(&self.consumer.mailbox, self.id);
                Box::pin(self.call_in_work(&**store, part)).await
            }
            None => self.call_handler(handler, part, None, now).await,
        }
    }

    /// Waits until the handler can be called. It gives `None` if no message is left for it.
    pub(super) async fn ready(&self, part: &mut Part) -> Option<(Ready<'_>, Instant)> {
        let handler = tokio::select! {
            biased;
            handler = self.user_code.ready() => handler,
            () = self.waited_too_long() => {
                uncalled(part).for_each(|turn| turn.decide(Ending::Interrupted));
                return None;
            }
        };
        let now = Instant::now();
        uncalled(part)
            .filter(|turn| !turn.is_ours_at(now))
            .for_each(|turn| turn.follow(Decision::Leave));
        part.iter().any(Turn::is_uncalled).then_some((handler, now))
    }

    pub(super) async fn call_handler(
        &self,
        handler: Ready<'_>,
        part: &mut Part,
        work: Option<&Arc<dyn Work>>,
        started: Instant,
    ) {
        let contexts = self.contexts(part, work);
        for context in &contexts {
            self.span.iter().for_each(|span| {
                context.held.start_attempt(&context.message, span.context(), started)
            });
        }
        let is_shared = contexts.len() > 1;
        let result = {
            let handling = pin!(self.user_code.handle(handler, self.id, contexts));
            self.unless_cancelled(handling, part, started).await
        };
        for turn in part.iter().filter(|turn| turn.held.is_being_settled()) {
            Box::pin(turn.held.settled_by_hand()).await;
        }
        let state = part.first().and_then(|turn| turn.held.link.take_state());
        for turn in uncalled(part) {
            match turn.held.end_call() {
                Ok(sends) => turn.effects = Effects { sends, state: None },
                Err(own_failure) => turn.stage = Stage::Failed(own_failure),
            }
        }
        match result {
            Ok(Ok(())) => {
                if state.is_some()
                    && let Some(last) =
                        uncalled(part).filter(|turn| !turn.held.is_being_settled()).last()
                {
                    last.effects.state = state;
                }
                uncalled(part).for_each(|turn| turn.stage = Stage::Succeeded);
            }
            Ok(Err(error)) => self.fail(part, error.into(), is_shared),
            Err(Cancelled(cause)) => self.fail(part, Arc::new(cause), is_shared),
        }
    }

    /// Gives the messages that have no result the `error` of their call, which they may have shared.
    pub(super) fn fail(&self, part: &mut Part, error: SharedError, is_shared: bool) {
        // The error is that of the messages that it left open. If there are none it is still reported.
        if uncalled(part).any(|turn| turn.is_ours()) {
            uncalled(part)
                .filter(|turn| !turn.is_ours())
                .for_each(|turn| turn.follow(Decision::Leave));
        }
        let blames_no_message =
            matches!(Advice::of(&*error), Some(Advice::Throttled(_) | Advice::BrokersFault));
        let splits = is_shared
            && !blames_no_message
            && self.user_code.calls.form == Form::Batch { splits: true };
        for turn in uncalled(part) {
            turn.effects = Effects::default();
            turn.stage = match splits && turn.is_ours() {
                true => Stage::FailedTogether,
                false => Stage::Failed(Arc::clone(&error)),
            };
        }
        if splits {
            tracing::debug!(entity = self.consumer.control.entity_path, %error, "splitting a failed batch");
        }
    }

    fn contexts(&self, part: &Part, work: Option<&Arc<dyn Work>>) -> Messages<MessageContext> {
        let mut contexts = Messages::<MessageContext>::new();
        for turn in part.iter().filter(|turn| turn.is_uncalled()) {
            let Ok(message) = turn.held.message.clone() else { continue };
            let earlier =
                contexts.last().filter(|_| self.is_in_order()).map(|context| &context.held);
            let call = turn.held.begin_call(earlier, work);
            contexts.push(MessageContext {
                held: turn.held.clone(),
                message,
                attempt: turn.attempt,
                job: self.id,
                call,
            });
        }
        if let ([only], Form::Single, Some(span)) =
            (&contexts[..], self.user_code.calls.form, &self.span)
        {
            span.attempt(only.attempt);
        }
        contexts
    }

    /// Runs `user_code` until it ends, or until the locks of the messages of its call are gone.
    pub(super) async fn unless_cancelled<T>(
        &self,
        user_code: impl Future<Output = T>,
        part: &Part,
        started: Instant,
    ) -> Result<T, Cancelled> {
        // Most handlers end at their first poll, and never pay for these.
        let lost = async { Box::pin(self.all_lost(part)).await };
        let overdue = async { Box::pin(self.outlasted_locks(part, started)).await };
        tokio::select! {
            biased;
            result = user_code => Ok(result),
            loss = lost => Err(Cancelled(loss.context("cancelled"))),
            cause = overdue => Err(Cancelled(cause)),
        }
    }

    /// A session's next owner must not have its work overwritten by ours.
    async fn all_lost(&self, part: &Part) -> Error {
        let holder = self.consumer.holder();
        let at_once = self.user_code.calls.cancel_on_lock_loss && holder != Holder::Deleted;
        if at_once || holder == Holder::SessionLock {
            let called = part.iter().filter(|turn| turn.is_uncalled());
            if let Some(loss) = join_all(called.map(|turn| turn.held.lost())).await.pop() {
                if !at_once {
                    sleep(WARNING_TIME).await;
                }
                return loss;
            }
        }
        pending().await
    }

    /// Ends a handler before an unsettled lock runs out, and another consumer does the same work.
    async fn outlasted_locks(&self, part: &Part, started: Instant) -> Error {
        let Some(cap) = self.consumer.settling.renewal_cap else {
            return pending().await;
        };
        let open = || part.iter().filter(|turn| turn.is_uncalled() && turn.is_ours());
        let is_lost =
            |turn: &Turn| turn.is_uncalled() && !turn.held.is_being_settled() && !turn.is_ours();
        sleep_until(later(started, cap)).await;
        // A handler that renews its lock by hand puts the end off.
        loop {
            match open().filter_map(|turn| turn.held.safe_until()).min() {
                Some(end) if Instant::now() + LAST_MOMENT < end => {
                    sleep_until(end - LAST_MOMENT).await
                }
                Some(_) => break,
                // One whose lock was lost before the cap would otherwise keep its slot for ever.
                None if part.iter().any(is_lost) => break,
                None => return pending().await,
            }
        }
        let text = format!("it did not finish within max_auto_lock_renew_duration ({cap:?})");
        let cause = Error::new(ErrorKind::Timeout, text);
        for turn in open() {
            turn.held.keep_renewing();
            turn.held.warn(cause.clone());
        }
        sleep(WARNING_TIME).await;
        cause
    }

    /// A message that waits for a tower service is handed back like one that waits for a slot.
    async fn waited_too_long(&self) {
        if self.consumer.holder() == Holder::Deleted {
            return pending().await;
        }
        // A probe that was handed back for the open circuit would come again at once, without end.
        let control = &self.consumer.control;
        let is_probe =
            control.status_where(|_| true).await.snapshot.state == HealthState::CircuitOpen;
        let stopped = control.status_where(|status| {
            status.snapshot.takes_no_work
                && !(is_probe && status.snapshot.state == HealthState::CircuitOpen)
        });
        let _ =
            Box::pin(timeout(self.consumer.settling.renewal_cap.unwrap_or(Duration::MAX), stopped))
                .await;
    }
}

pub(super) fn uncalled(part: &mut Part) -> impl Iterator<Item = &mut Turn> {
    part.iter_mut().filter(|turn| turn.is_uncalled())
}
