//! A delivered message with its lock, from its arrival until it is settled or let go.

use std::{
    future::pending,
    ops::Deref,
    sync::{Arc, Weak, atomic::AtomicBool},
    time::SystemTime,
};

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{Delivery, DeliveryId, Holder, Lock, Next, Now, Outcome, later};
use servicebus_tracing_glue::{ProcessSpan, TraceContext};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Consumer, Link,
    by_hand::SettledBy,
    effects::Notes,
    renewal::{Locked, Renewal},
};
use crate::{
    control::{ErrorContext, ErrorSource, SharedError},
    lifecycle::Delivered,
};

/// Clones are the same delivery.
#[derive(Clone)]
pub(crate) struct Held(pub(super) Arc<State>);

pub(crate) struct State {
    pub(crate) link: Arc<Link>,
    pub(crate) message: Result<ReceivedMessage, Error>,
    pub(super) id: DeliveryId,
    pub(super) token: Option<Uuid>,
    pub(super) own_lock: Option<Lock<Renewal>>,
    pub(super) progress: Mutex<Progress>,
    /// Whether its link has had the answer to its settlement, and so keeps nothing for it.
    pub(super) has_left_link: AtomicBool,
}

/// All that changes about a delivery.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) settled_by: SettledBy,
    pub(super) notes: Notes,
    /// The message before it in the current call, if that is of a session's batch.
    pub(super) earlier: Weak<State>,
    /// Why its settlement failed, or what went with it.
    pub(super) refusal: Option<(ErrorSource, Error)>,
    history: Option<Box<History>>,
}

/// What a failed message keeps while it waits.
pub(crate) struct History {
    pub(crate) error: SharedError,
    /// The number of the attempt that failed.
    pub(crate) attempt: u32,
    pub(crate) next: Next,
    /// It must not wait beyond this, or it would expire.
    pub(crate) deadline: Option<Instant>,
    /// Whether its unit of work has been committed.
    pub(crate) is_committed: bool,
    /// Retries in place share one span.
    pub(crate) span: Option<ProcessSpan>,
}

impl Deref for Held {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl Held {
    /// Renewal starts here, since a message spends its lock while it waits for a slot.
    pub(crate) fn new(
        link: &Arc<Link>,
        Delivery { id, lock_token: token, message }: Delivery,
        now: Now,
    ) -> Self {
        let (consumer, readable) = (&link.consumer, message.as_ref().ok());
        consumer.control.counters.received.raise();
        let own_lock = token.filter(|_| link.lock.is_none()).map(|token| {
            let locked = Locked::Message { token, message: readable.cloned() };
            consumer.keeper.track_message(
                Renewal::new(consumer, &link.settler, locked),
                readable,
                now,
            )
        });
        let (link, progress) = (Arc::clone(link), Mutex::default());
        Self(Arc::new(State {
            link,
            message,
            id,
            token,
            own_lock,
            progress,
            has_left_link: AtomicBool::new(false),
        }))
    }
}

impl Delivered for Held {
    fn is_lost(&self) -> bool {
        self.loss().is_some()
    }

    fn size(&self) -> usize {
        self.message.as_ref().map_or(0, ReceivedMessage::encoded_size)
    }

    fn sequence_number(&self) -> i64 {
        self.message.as_ref().map_or(0, ReceivedMessage::sequence_number)
    }
}

impl State {
    pub(crate) fn consumer(&self) -> &Consumer {
        &self.link.consumer
    }

    pub(crate) fn error(&self, source: ErrorSource, error: SharedError) -> ErrorContext {
        let context = ErrorContext::new(&self.consumer().control, source, error);
        context.about(self.message.as_ref().ok(), self.link.session_id())
    }

    pub(crate) fn take_history(&self) -> Option<Box<History>> {
        self.progress.lock().history.take()
    }

    pub(crate) fn keep_history(&self, history: Box<History>) {
        self.progress.lock().history = Some(history);
    }

    pub(crate) fn loss(&self) -> Option<Error> {
        self.lock()?.loss()
    }

    pub(crate) async fn lost(&self) -> Error {
        match self.lock() {
            Some(lock) => lock.lost().await,
            None => pending().await,
        }
    }

    /// Until when the lock holds for certain, if it is one that can run out.
    pub(crate) fn safe_until(&self) -> Option<Instant> {
        let runs_out =
            matches!(self.consumer().holder(), Holder::MessageLock | Holder::SessionLock);
        self.lock().filter(|_| runs_out).map(Lock::safe_until)
    }

    pub(crate) async fn renew_lock(&self) -> Result<SystemTime, Error> {
        let Some(lock) = self.lock() else {
            let text = "the message has no lock: it was received and deleted";
            return Err(Error::new(ErrorKind::AlreadySettled, text));
        };
        match lock.loss() {
            Some(loss) => Err(loss),
            None => lock.renew().await,
        }
    }

    /// Whether the lock may have gone unnoticed while the message waited: its end seems to have
    /// passed, or its link broke, which can mean that the entity moved and forgot its locks.
    pub(crate) fn lock_is_in_doubt(&self, now: Now) -> bool {
        let is_unproven = |lock: &Lock<Renewal>| {
            lock.is_overdue(now.instant)
                || self.link.broke_at().is_some_and(|at| !lock.is_renewed_since(at))
        };
        !self.is_deleted() && self.lock().is_some_and(|lock| lock.looks_expired(now))
            || self.renewed_lock().is_some_and(is_unproven)
    }

    /// Asks the broker whether a lock that is in doubt still holds.
    pub(crate) async fn verify_lock(&self) {
        if let Some(lock) = self.lock().filter(|_| self.lock_is_in_doubt(Now::read())) {
            self.consumer().control.cut_off.run_until_cancelled(lock.check()).await;
        }
    }

    /// Whether another consumer may have the message by now.
    pub(crate) fn may_be_redelivered(&self, now: Instant) -> bool {
        self.is_lost_lock() || self.renewed_lock().is_some_and(|lock| lock.is_overdue(now))
    }

    /// A handler starts, and with it the time for which the lock is renewed.
    pub(crate) fn start_attempt(
        &self,
        message: &ReceivedMessage,
        trace: &TraceContext,
        now: Instant,
    ) {
        if let Some(lock) = self.lock() {
            lock.subject().set_use(Some((message.clone(), trace.clone())));
            lock.renew_until(self.consumer().settling.renewal_cap.map(|cap| later(now, cap)));
        }
    }

    /// Lifts the cap on renewal, for a wait that has an end of its own.
    pub(crate) fn keep_renewing(&self) {
        if let Some(lock) = self.lock() {
            lock.renew_until(None);
        }
    }

    /// Ends the renewal of the message's own lock. A session's goes on while the session is held.
    pub(crate) fn end_processing(&self, stays_locked: bool) {
        if let Some(lock) = self.lock() {
            lock.subject().set_use(None);
            match self.own_lock.is_some() && !stays_locked {
                true => lock.end(),
                false => lock.renew_until(None),
            }
        }
    }

    pub(crate) fn discard(&self) {
        let counters = &self.consumer().control.counters;
        match self.is_deleted() {
            true => counters.lost.raise(),
            false => counters.of(&Outcome::Release).raise(),
        };
    }

    pub(super) fn lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().or(self.link.lock.as_ref())
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.consumer().holder() == Holder::Deleted
    }

    fn is_lost_lock(&self) -> bool {
        !self.is_deleted() && self.loss().is_some()
    }

    fn renewed_lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().filter(|_| self.consumer().settling.renewal_cap.is_some())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.own_lock.iter().for_each(Lock::end);
        if !*self.has_left_link.get_mut() {
            self.link.receiver.forget(self.id);
        }
    }
}
