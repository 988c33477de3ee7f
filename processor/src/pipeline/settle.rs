//! Settling a held message: who gets to, and what the broker answered.

use std::{mem, sync::Arc, time::Duration};

use futures::future::{Either, ready};
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Holder, Lock, Outcome, Retries, Settlement, was_never_sent};
use servicebus_tracing_glue::{Operation, Subject, in_current_trace};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::Held;
use crate::{ErrorSource, context::SharedError, lifecycle::Event};

/// How long a settlement is tried again when it comes after its handler, with no lock to bound it.
const LATE_SETTLEMENT_TIMEOUT: Duration = Duration::from_secs(30);

/// How far a message's settlement has come.
#[derive(Default)]
pub(super) struct Settling {
    claim: Claim,
    /// Why the handler's own settlement failed.
    refusal: Option<(ErrorSource, Error)>,
}

/// Who settles the message. It leaves `Open` once.
#[derive(Default)]
pub(super) enum Claim {
    #[default]
    Open,
    /// The handler does, on a task that outlives the handler's future.
    Handler {
        removing: bool,
        answer: JoinHandle<Result<Outcome, Error>>,
    },
    Taken,
}

impl Held {
    pub(super) fn is_claimed(&self) -> bool {
        !matches!(self.settling.lock().claim, Claim::Open)
    }

    /// Whether its handler has sent it back to the entity.
    pub(super) fn is_returning(&self) -> bool {
        matches!(self.settling.lock().claim, Claim::Handler { removing: false, .. })
    }

    /// Gives the claim as it was. One that was open stays so unless the caller `settles`.
    pub(super) fn take_claim(&self, settles: bool) -> Claim {
        match &mut self.settling.lock().claim {
            Claim::Open if !settles => Claim::Open,
            claim => mem::replace(claim, Claim::Taken),
        }
    }

    /// The source of a handler's error, which may only be passing on its settlement's refusal.
    pub(super) fn source_of(&self, error: &SharedError) -> ErrorSource {
        match (&self.settling.lock().refusal, error.downcast_ref::<Error>()) {
            (Some((source, refusal)), Some(error)) if refusal.is_clone_of(error) => *source,
            _ => ErrorSource::Handler,
        }
    }

    pub(crate) async fn settle_for_handler(&self, outcome: Outcome) -> Result<(), Error> {
        let (reply, answer) = oneshot::channel();
        {
            let claim = &mut self.settling.lock().claim;
            let already = |text| Err(Error::new(ErrorKind::AlreadySettled, text));
            if self.holder() == Holder::Deleted {
                return already("the message needs no settlement: it was received and deleted");
            } else if !matches!(claim, Claim::Open) {
                return already("the message is settled already");
            }
            let removing = outcome.removes();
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
            held.settling.lock().refusal = result.clone().err().map(|error| (source, error));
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
            None if outcome == Outcome::Release && self.holder() == Holder::SessionLock => {
                Either::Left(ready(Ok(())))
            }
            None => {
                let cap = self.pipeline().options.max_auto_lock_renew_duration;
                self.own_lock.iter().for_each(|lock| lock.settling(cap));
                Either::Right(self.channel.link.settle(self.id, &outcome))
            }
        };
        let (held, sent) = (self.clone(), Instant::now());
        async move {
            let operation = operation_of(&outcome);
            let confirmed = async {
                let answer = on_link.await;
                if answer.is_ok() {
                    held.pipeline().confirmed(sent);
                }
                held.confirm(outcome, answer).await
            };
            let subject = held.message.as_ref().map_or(Subject::Entity, Subject::Message);
            let result = held.pipeline().telemetry.observe(operation, subject, confirmed).await;
            held.account(&result);
            result
        }
    }

    fn holder(&self) -> Holder {
        self.pipeline().rules.holder
    }

    async fn confirm(
        &self,
        outcome: Outcome,
        on_link: Result<(), Error>,
    ) -> Result<Outcome, Error> {
        if self.holder().ends_with_link() && on_link.as_ref().is_err_and(was_never_sent) {
            // No lock would ever run out and count the delivery, so the message would never die.
            drop(self.channel.link.settle(self.id, &Outcome::abandon()));
        }
        let settlement = Settlement {
            holder: self.holder(),
            token: self.token,
            settler: &*self.channel.settler,
            retries: Retries::WHILE_LOCKED,
            // The delivery would be counted anyway once the lock ran out.
            may_abandon: true,
            throttled: &|| self.pipeline().tell(Event::Throttled),
        };
        settlement.confirm(outcome, Some(on_link), || self.out_of_time()).await
    }

    async fn out_of_time(&self) -> Error {
        if let Some(lock) = self.lock() {
            lock.over().await;
        }
        if let Some(loss) = self.loss() {
            return loss;
        }
        sleep(LATE_SETTLEMENT_TIMEOUT).await;
        Error::new(ErrorKind::Timeout, "the broker did not take the settlement in time")
    }

    fn account(&self, result: &Result<Outcome, Error>) {
        let pipeline = self.pipeline();
        match result {
            Ok(outcome) => drop(pipeline.counters.of(outcome).raise()),
            Err(error)
                if matches!(error.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost) =>
            {
                pipeline.counters.lost.raise();
                // One message's loss says nothing of the others that a link holds.
                let lock = self.lock().filter(|_| self.holder() != Holder::Link);
                if lock.is_some_and(|lock| lock.lose(error.clone())) {
                    pipeline.telemetry.lock_lost();
                }
            }
            Err(_) => {}
        }
        self.own_lock.iter().for_each(Lock::end);
    }
}

pub(crate) fn operation_of(outcome: &Outcome) -> Operation {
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
