//! A delivered message with its lock, from its arrival until it is settled or let go.

use std::{future::pending, ops::Deref, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind, ReceivedMessage, clock};
use servicebus_settlement::{Delivery, DeliveryId, Lock, LockKeeper, Outcome, later};
use servicebus_tracing_glue::TraceContext;
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Channel, Pipeline,
    processing::History,
    renewal::{Locked, Renewal},
    settle::Settling,
};
use crate::{ErrorContext, ErrorSource, context::SharedError};

/// Clones are the same delivery.
#[derive(Clone)]
pub(crate) struct Held(Arc<State>);

pub(crate) struct State {
    pub(crate) channel: Arc<Channel>,
    pub(super) message: Result<ReceivedMessage, Error>,
    pub(super) id: DeliveryId,
    pub(super) token: Option<Uuid>,
    pub(super) own_lock: Option<Lock<Renewal>>,
    pub(super) settling: Mutex<Settling>,
    pub(super) history: Mutex<History>,
}

impl Deref for Held {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl Held {
    /// Renewal starts here, since a message spends its lock while it waits for a slot.
    pub(super) fn new(
        channel: &Arc<Channel>,
        delivery: Delivery,
        keeper: &LockKeeper<Renewal>,
    ) -> Self {
        let Delivery { id, lock_token: token, message } = delivery;
        let pipeline = &channel.pipeline;
        pipeline.counters.received.raise();
        let readable = message.as_ref().ok();
        let own_lock = token.filter(|_| channel.lock.is_none()).map(|token| {
            let locked = Locked::Message { token, message: readable.cloned() };
            keeper.track_message(Renewal::new(pipeline, &channel.settler, locked), readable)
        });
        let (channel, settling) = (Arc::clone(channel), Mutex::default());
        let history = Mutex::default();
        Self(Arc::new(State { channel, message, id, token, own_lock, settling, history }))
    }
}

impl State {
    pub(super) fn pipeline(&self) -> &Arc<Pipeline> {
        &self.channel.pipeline
    }

    pub(super) fn error(&self, source: ErrorSource, error: SharedError) -> ErrorContext {
        let context = ErrorContext::shared(self.pipeline(), source, error);
        context.about(self.message.as_ref().ok(), self.channel.session_id())
    }

    pub(super) fn loss(&self) -> Option<Error> {
        self.lock()?.loss()
    }

    pub(crate) async fn lost(&self) -> Error {
        match self.lock() {
            Some(lock) => lock.lost().await,
            None => pending().await,
        }
    }

    pub(crate) async fn renew_lock(&self) -> Result<SystemTime, Error> {
        let Some(lock) = self.lock() else {
            return Err(Error::new(
                ErrorKind::AlreadySettled,
                "the message has no lock: it was received and deleted",
            ));
        };
        match lock.loss() {
            Some(loss) => Err(loss),
            None => lock.renew().await,
        }
    }

    /// Whether the lock may have gone unnoticed while the message waited: its end seems to have
    /// passed, or its link broke, which can mean that the entity moved and forgot its locks.
    pub(super) fn lock_is_in_doubt(&self) -> bool {
        let is_unproven = |lock: &Lock<Renewal>| {
            lock.is_overdue()
                || self.channel.broke_at().is_some_and(|at| !lock.is_renewed_since(at))
        };
        self.pipeline().options.is_peek_lock() && self.lock().is_some_and(Lock::looks_expired)
            || self.renewed_lock().is_some_and(is_unproven)
    }

    /// Asks the broker whether a lock that is in doubt still holds.
    pub(super) async fn verify_lock(&self) {
        if let Some(lock) = self.lock().filter(|_| self.lock_is_in_doubt()) {
            self.pipeline().cut_off.run_until_cancelled(lock.check()).await;
        }
    }

    /// The time by the broker's clock, which is the one that schedules go by.
    pub(super) async fn broker_time(&self) -> SystemTime {
        match self.lock() {
            Some(lock) => lock.broker_time().await,
            None => clock::now(),
        }
    }

    /// Whether another consumer may have the message by now.
    pub(super) fn may_be_redelivered(&self) -> bool {
        let is_lost = self.loss().is_some() && self.pipeline().options.is_peek_lock();
        is_lost || self.renewed_lock().is_some_and(Lock::is_overdue)
    }

    /// A handler starts, and with it the time for which the lock is renewed.
    pub(super) fn start_attempt(&self, message: &ReceivedMessage, trace: &TraceContext) {
        if let Some(lock) = self.lock() {
            lock.subject().set_use(Some((message.clone(), trace.clone())));
            lock.renew_until(
                self.pipeline().options.renewal_cap().map(|cap| later(Instant::now(), cap)),
            );
        }
    }

    /// Lifts the cap on renewal, for a wait that has an end of its own.
    pub(super) fn keep_renewing(&self) {
        if let Some(lock) = self.lock() {
            lock.renew_until(None);
        }
    }

    /// Ends the renewal of the message's own lock. A session's goes on while the session is held.
    pub(super) fn end_processing(&self, stays_locked: bool) {
        if let Some(lock) = self.lock() {
            lock.subject().set_use(None);
            match self.own_lock.is_some() && !stays_locked {
                true => lock.end(),
                false => lock.renew_until(None),
            }
        }
    }

    pub(super) fn discard(&self) {
        let counters = &self.pipeline().counters;
        match self.pipeline().options.is_peek_lock() {
            true => counters.of(&Outcome::Release).raise(),
            false => counters.lost.raise(),
        };
    }

    pub(super) fn lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().or(self.channel.lock.as_ref())
    }

    fn renewed_lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().filter(|_| self.pipeline().options.renewal_cap().is_some())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.own_lock.iter().for_each(Lock::end);
        self.channel.link.forget(self.id);
    }
}
