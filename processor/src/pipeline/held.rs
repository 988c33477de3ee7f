//! A delivered message with its lock, from its arrival until it is settled or let go.

use std::{
    future::pending,
    mem,
    ops::Deref,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::{Either, ready};
use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{
    AbandonOptions, Delivery, DeliveryId, Fallback, Lock, LockKeeper, Outcome, later,
};
use servicebus_tracing_glue::{Operation, Subject, TraceContext, in_current_trace};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use uuid::Uuid;

use super::{
    Channel, Pipeline,
    renewal::{Locked, Renewal},
};
use crate::{ErrorContext, ErrorSource, context::SharedError, lifecycle::Event};

/// How long a settlement is tried again when it comes after its handler, with no lock to bound it.
const LATE_SETTLEMENT_PATIENCE: Duration = Duration::from_secs(30);
const VERIFYING_PATIENCE: Duration = Duration::from_secs(2);

/// Clones are the same delivery.
#[derive(Clone)]
pub(crate) struct Held(Arc<State>);

pub(crate) struct State {
    pub(crate) channel: Arc<Channel>,
    pub(super) message: Result<ReceivedMessage, Error>,
    id: DeliveryId,
    token: Option<Uuid>,
    own_lock: Option<Lock<Renewal>>,
    claim: Mutex<Claim>,
    /// Why the handler's own settlement failed.
    refusal: Mutex<Option<(ErrorSource, Error)>>,
}

/// Who settles the message. It leaves `Open` once.
pub(super) enum Claim {
    Open,
    /// The handler does, on a task that outlives the handler's future.
    Handler {
        removing: bool,
        answer: JoinHandle<Result<Outcome, Error>>,
    },
    Taken,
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
        if let (Some(message), true) = (readable, pipeline.options.sessions) {
            keeper.observe(message);
        }
        let (channel, claim, refusal) =
            (Arc::clone(channel), Mutex::new(Claim::Open), Mutex::new(None));
        Self(Arc::new(State { channel, message, id, token, own_lock, claim, refusal }))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) async fn settle_for_handler(&self, outcome: Outcome) -> Result<(), Error> {
        let (reply, answer) = oneshot::channel();
        {
            let mut claim = self.claim.lock();
            if !self.pipeline().options.is_peek_lock() {
                let text = "the message needs no settlement: it was received and deleted";
                return Err(Error::new(ErrorKind::AlreadySettled, text));
            } else if !matches!(*claim, Claim::Open) {
                return Err(Error::new(
                    ErrorKind::AlreadySettled,
                    "the message is settled already",
                ));
            }
            let removing = removes(&outcome);
            let settling = in_current_trace(self.settle_and_reply(outcome, reply));
            *claim = Claim::Handler { removing, answer: tokio::spawn(settling) };
        }
        answer.await.unwrap_or_else(|_| Err(closed_before_answer()))
    }

    fn settle_and_reply(
        &self,
        outcome: Outcome,
        reply: oneshot::Sender<Result<(), Error>>,
    ) -> impl Future<Output = Result<Outcome, Error>> + use<> {
        let (held, source) = (self.clone(), ErrorSource::of(&outcome));
        let settling = self.settle(outcome);
        async move {
            let result = held.pipeline().ended.run_until_cancelled(settling).await;
            let result = result.unwrap_or_else(|| Err(closed_before_answer()));
            *held.refusal.lock() = result.clone().err().map(|error| (source, error));
            held.pipeline().progress.notify_waiters();
            if let Err(Err(unheard)) = reply.send(result.clone().map(drop)) {
                held.pipeline().report(held.error(source, Arc::new(unheard)));
            }
            result
        }
    }

    /// Sends the settlement now. The future gives the outcome that the broker confirmed.
    pub(super) fn settle(
        &self,
        outcome: Outcome,
    ) -> impl Future<Output = Result<Outcome, Error>> + use<> {
        let on_link = match self.loss() {
            Some(loss) => Either::Left(ready(Err(loss))),
            // Released, it could come back behind a later one. Closing the link returns it in order.
            None if outcome == Outcome::Release && self.pipeline().options.sessions => {
                Either::Left(ready(Ok(())))
            }
            None => {
                let cap = self.pipeline().options.max_auto_lock_renew_duration;
                self.own_lock.iter().for_each(|lock| lock.settling(cap));
                Either::Right(self.channel.link.settle(self.id, &outcome))
            }
        };
        let held = self.clone();
        async move {
            let operation = operation(&outcome);
            let confirmed = async {
                match on_link.await {
                    Ok(()) => Ok(outcome),
                    Err(error) => Box::pin(held.fall_back(outcome, error)).await,
                }
            };
            let subject = held.message.as_ref().map_or(Subject::Entity, Subject::Message);
            let result = held.pipeline().telemetry.observe(operation, subject, confirmed).await;
            held.account(&result);
            result
        }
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

    /// The source of a handler's error, which may only be passing on its settlement's refusal.
    pub(super) fn source_of(&self, error: &SharedError) -> ErrorSource {
        match (&*self.refusal.lock(), error.downcast_ref::<Error>()) {
            (Some((source, refusal)), Some(error)) if refusal.to_string() == error.to_string() => {
                *source
            }
            _ => ErrorSource::Handler,
        }
    }

    pub(super) fn is_claimed(&self) -> bool {
        !matches!(*self.claim.lock(), Claim::Open)
    }

    /// Gives the claim as it was. One that was open stays so unless the caller `settles`.
    pub(super) fn take_claim(&self, settles: bool) -> Claim {
        let mut claim = self.claim.lock();
        match *claim {
            Claim::Open if !settles => Claim::Open,
            _ => mem::replace(&mut claim, Claim::Taken),
        }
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

    /// Whether the lock may have gone unnoticed while the message waited: its renewals are failing,
    /// or its link broke, which can mean that the entity moved and forgot its locks.
    pub(super) fn lock_is_in_doubt(&self) -> bool {
        self.renewed_lock().is_some_and(|lock| self.channel.is_broken() || lock.is_overdue())
    }

    /// Asks the broker once whether the lock still holds.
    pub(super) async fn verify_lock(&self) {
        let _ = timeout(VERIFYING_PATIENCE, self.renew_lock()).await;
    }

    /// Whether another consumer may have the message by now.
    pub(super) fn is_forfeit(&self) -> bool {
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

    fn lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().or(self.channel.lock.as_ref())
    }

    fn renewed_lock(&self) -> Option<&Lock<Renewal>> {
        self.own_lock.as_ref().filter(|_| self.pipeline().options.renewal_cap().is_some())
    }

    async fn fall_back(&self, outcome: Outcome, link_error: Error) -> Result<Outcome, Error> {
        let pipeline = self.pipeline();
        let never_sent =
            matches!(link_error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported);
        if never_sent && pipeline.rules.link_holds_lock {
            // No lock would ever run out and count the delivery, so the message would never die.
            drop(self.channel.link.settle(self.id, &Outcome::Abandon(AbandonOptions::new())));
        }
        let fallback = Fallback {
            settler: &*self.channel.settler,
            token: self.token,
            in_session: pipeline.options.sessions,
            throttled: &|| pipeline.tell(Event::Throttled),
        };
        let lock_is_over = async {
            if let Some(lock) = self.lock() {
                lock.over().await;
            }
            if let Some(loss) = self.loss() {
                return loss;
            }
            sleep(LATE_SETTLEMENT_PATIENCE).await;
            Error::new(ErrorKind::Timeout, "the broker did not take the settlement in time")
        };
        fallback.take_over(outcome, link_error, lock_is_over).await
    }

    fn account(&self, result: &Result<Outcome, Error>) {
        let pipeline = self.pipeline();
        match result {
            Ok(outcome) => drop(pipeline.counters.of(outcome).raise()),
            Err(error)
                if matches!(error.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost) =>
            {
                pipeline.counters.lost.raise();
                let lock =
                    self.own_lock.as_ref().or(self.lock().filter(|_| pipeline.options.sessions));
                if lock.is_some_and(|lock| lock.lose(error.clone())) {
                    pipeline.telemetry.lock_lost();
                }
            }
            Err(_) => {}
        }
        self.own_lock.iter().for_each(Lock::end);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.own_lock.iter().for_each(Lock::end);
        self.channel.link.forget(self.id);
    }
}

/// Whether a message with this outcome is out of the way of those behind it.
pub(super) fn removes(outcome: &Outcome) -> bool {
    !matches!(outcome, Outcome::Abandon(_) | Outcome::Release)
}

fn operation(outcome: &Outcome) -> Operation {
    match outcome {
        Outcome::Complete => Operation::Complete,
        Outcome::Abandon(_) => Operation::Abandon,
        Outcome::Defer(_) => Operation::Defer,
        Outcome::DeadLetter(_) => Operation::DeadLetter,
        Outcome::Release => Operation::Release,
    }
}

pub(super) fn closed_before_answer() -> Error {
    Error::new(
        ErrorKind::OutcomeUnknown,
        "the processor closed before the broker answered the settlement",
    )
}
