//! One settlement with nothing going with it, from the link to the broker's answer.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use servicebus_message::{Confirmation, Error, ErrorKind, Value, names};
use servicebus_settlement::{
    BUSY_REST, Holder, Lock, Outcome, Retries, Settlement, was_never_sent,
};
use servicebus_tracing_glue::Subject;
use tokio::time::{Instant, sleep};

use super::{Concluded, Held};
use crate::{lifecycle::Event, receive::operation_of};

/// How long a settlement is tried again when it comes after its handler, with no lock to bound it.
const LATE_SETTLEMENT_TIMEOUT: Duration = Duration::from_secs(30);

impl Held {
    /// Sends the settlement now.
    pub(super) fn settle(&self, outcome: Outcome) -> impl Future<Output = Concluded> + use<> {
        let consumer = self.consumer();
        let on_link = match self.loss() {
            Some(loss) => Confirmation::given(Err(loss)),
            // Released, it could come back behind a later one. Closing the link returns it in order.
            None if outcome == Outcome::Release && consumer.holder() == Holder::SessionLock => {
                Confirmation::given(Ok(()))
            }
            None => {
                self.mark_settling();
                self.link.receiver.settle(self.id, &outcome)
            }
        };
        let (held, sent) = (self.clone(), consumer.settling.is_timed.then(Instant::now));
        async move {
            let operation = operation_of(&outcome);
            let confirmed = async {
                match on_link.await {
                    Ok(()) => {
                        held.has_left_link.store(outcome != Outcome::Release, Relaxed);
                        held.confirmed(sent);
                        Ok(outcome)
                    }
                    Err(error) => Box::pin(held.settle_by_token(outcome, error)).await,
                }
            };
            let subject = held.message.as_ref().map_or(Subject::Entity, Subject::Message);
            let answer = held.consumer().telemetry.observe(operation, subject, confirmed).await;
            held.account(&answer);
            answer.map_or_else(Concluded::Unconfirmed, Concluded::Confirmed)
        }
    }

    pub(super) fn mark_settling(&self) {
        let cap = self.consumer().settling.renewal_cap.unwrap_or_default();
        self.own_lock.iter().for_each(|lock| lock.settling(cap));
    }

    /// The broker has just confirmed what was `sent` at that time.
    pub(super) fn confirmed(&self, sent: Option<Instant>) {
        if let Some(sent) = sent.filter(|_| self.consumer().settling.is_timed) {
            self.consumer().mailbox.tell(Event::Confirmed(sent.elapsed()));
        }
    }

    pub(super) fn account(&self, answer: &Result<Outcome, Error>) {
        let counters = &self.consumer().control.counters;
        match answer {
            Ok(outcome) => drop(counters.of(outcome).raise()),
            Err(error) if self.heed_loss(error) => drop(counters.lost.raise()),
            Err(_) => {}
        }
        if let Ok(Outcome::DeadLetter(options)) = answer {
            let kind = options.properties.get(names::FAILURE_KIND).and_then(Value::as_str);
            self.consumer().telemetry.dead_lettered(self.message.as_ref().ok(), kind);
        }
        self.own_lock.iter().for_each(Lock::end);
    }

    /// Takes the lock as lost if `error` says so, and tells whether it does.
    pub(super) fn heed_loss(&self, error: &Error) -> bool {
        let is_loss = matches!(error.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost);
        // One message's loss says nothing of the others that a link holds.
        let lock = self.lock().filter(|_| is_loss && self.consumer().holder() != Holder::Link);
        if lock.is_some_and(|lock| lock.lose(error.clone())) {
            self.consumer().telemetry.lock_lost();
        }
        is_loss
    }

    async fn settle_by_token(&self, outcome: Outcome, on_link: Error) -> Result<Outcome, Error> {
        let consumer = self.consumer();
        // Abandoned again and again, it would reach RabbitMQ's delivery limit and be dropped after all.
        let is_kept =
            matches!(outcome, Outcome::DeadLetter(_)) && on_link.kind() == ErrorKind::Unsupported;
        if consumer.holder().ends_with_link() && was_never_sent(&on_link) && !is_kept {
            // No lock would ever run out and count the delivery, so the message would never die.
            drop(self.link.receiver.settle(self.id, &Outcome::abandon()));
        }
        let settlement = Settlement {
            holder: consumer.holder(),
            token: self.token,
            settler: &*self.link.settler,
            retries: Retries::WHILE_LOCKED,
            // The delivery would be counted anyway once the lock ran out.
            may_abandon: true,
            throttled: &|| consumer.mailbox.tell(Event::Throttled(BUSY_REST)),
        };
        // A settlement that was refused in a transaction has ended the delivery, and left its lock.
        let is_off_link =
            on_link.kind() == ErrorKind::AlreadySettled && consumer.holder() == Holder::MessageLock;
        let on_link = (!is_off_link).then_some(Err(on_link));
        settlement.confirm(outcome, on_link, || self.out_of_time()).await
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
}
