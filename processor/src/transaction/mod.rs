//! Transactions: by hand here, and a processor's in [`committer`].

mod committer;
mod in_flight;
mod spares;
mod steps;
mod transfers;

use std::fmt;

use bytes::Bytes;
use parking_lot::Mutex;
use servicebus_message::{Entity, Error, ErrorKind, Message, ReceivedMessage};
use servicebus_settlement::{
    AbandonOptions, DeadLetterOptions, DeferOptions, Outcome, ReceiveMode,
};

use crate::client::{ServiceBusClient, partitions::key_of_partition};
use crate::receive::{Receiver, lock_token};
use crate::send::Outgoing;

pub(crate) use committer::{Commit, Committer};
pub(crate) use steps::{Disposition, MAX_SENDS_IN_TRANSACTION, check_send_count};
use steps::{Steps, batches, explain_failed_commit, is_same_top_level, prepare};
pub(crate) use transfers::TransferWatch;

/// Sends, settlements and a session's state that take effect together, or not at all.
///
/// It is rolled back if it is dropped, and by the broker after two minutes. A rollback leaves its
/// messages locked, to be settled again. No step is retried, and after one has failed
/// the transaction can only be rolled back. Steps may run concurrently, which saves round trips.
///
/// ```
/// use std::time::Duration;
/// use servicebus_processor::{Error, Message, ServiceBusClient};
///
/// async fn bill(client: &ServiceBusClient) -> Result<(), Error> {
///     let receiver = client.transactional_receiver("orders");
///     for order in receiver.receive(1, Duration::from_secs(5)).await? {
///         let transaction = receiver.transaction().await?;
///         transaction.send("invoices", Message::from(&order)).await?;
///         transaction.complete(&order).await?;
///         transaction.commit().await?;
///     }
///     receiver.close().await;
///     Ok(())
/// }
/// ```
#[must_use = "a transaction is rolled back unless it is committed"]
pub struct Transaction {
    receiver: Receiver,
    steps: Steps,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    sends: usize,
    settled: Vec<ReceivedMessage>,
    /// Steps that began and have not succeeded: they are running, have failed, or were dropped.
    unfinished: usize,
    first_failure: Option<Error>,
}

impl ServiceBusClient {
    /// A [`receiver`](Self::receiver) on a connection of its own, whose
    /// [transactions](Receiver::transaction) can send to any queue or topic of the namespace.
    ///
    /// On a broker without transactions, its calls fail with [`Unsupported`](ErrorKind::Unsupported).
    pub fn transactional_receiver(&self, entity: impl Into<Entity>) -> Receiver {
        let entity = entity.into();
        match self.transactional(&entity) {
            Ok(client) => client.receiver(entity),
            Err(error) => Receiver::refusing(self, entity, error),
        }
    }
}

impl Receiver {
    /// Begins a transaction. It needs peek-lock, and the Standard or the Premium tier.
    ///
    /// It can send only to this receiver's own queue or topic, unless that is a
    /// [`transactional_receiver`](ServiceBusClient::transactional_receiver).
    pub async fn transaction(&self) -> Result<Transaction, Error> {
        let management = self.management()?;
        if self.0.mode != ReceiveMode::PeekLock {
            let text =
                "a transaction needs peek-lock: a message that was received and deleted is gone";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        let transaction = self.0.client.retry.run(|| management.declare()).await?;
        let steps = Steps::new(transaction, self.0.telemetry.clone());
        Ok(Transaction { receiver: self.clone(), steps, progress: Mutex::default() })
    }
}

impl Transaction {
    /// Sends a message to a queue or topic at the commit, or later if it is scheduled.
    ///
    /// A transaction takes up to 100. On a partitioned entity, settle first: the message is routed
    /// through the partition of the first message settled, or else of the latest received.
    pub async fn send(
        &self,
        to: impl Into<Entity>,
        message: impl Into<Message>,
    ) -> Result<(), Error> {
        self.step(self.send_now(to.into(), message.into())).await
    }

    /// Removes the message.
    pub async fn complete(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.settle(message, Outcome::Complete).await
    }

    /// Makes the message available again, and raises its delivery count.
    pub async fn abandon(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.abandon_with(message, AbandonOptions::new()).await
    }

    /// Abandons the message, and changes its properties.
    pub async fn abandon_with(
        &self,
        message: &ReceivedMessage,
        options: AbandonOptions,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::Abandon(options)).await
    }

    /// Sets the message aside, to be received only by its sequence number.
    pub async fn defer(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.defer_with(message, DeferOptions::new()).await
    }

    /// Defers the message, and changes its properties.
    pub async fn defer_with(
        &self,
        message: &ReceivedMessage,
        options: DeferOptions,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::Defer(options)).await
    }

    /// Moves the message to the dead-letter queue. A string is taken as the reason.
    pub async fn dead_letter(
        &self,
        message: &ReceivedMessage,
        options: impl Into<DeadLetterOptions>,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::DeadLetter(options.into())).await
    }

    /// Replaces the state of the session, in a transaction of a [`SessionReceiver`](crate::SessionReceiver).
    pub async fn set_session_state(&self, state: impl Into<Bytes>) -> Result<(), Error> {
        self.write_state(Some(state.into())).await
    }

    /// Removes the session's state.
    pub async fn clear_session_state(&self) -> Result<(), Error> {
        self.write_state(None).await
    }

    /// Lets every step take effect. After [`OutcomeUnknown`](ErrorKind::OutcomeUnknown), or if the
    /// future is dropped, either all have or none has. After any other error none has.
    pub async fn commit(self) -> Result<(), Error> {
        let Progress { settled, unfinished, first_failure, .. } = self.progress.into_inner();
        if unfinished > 0 {
            drop(self.steps.rollback().await);
            let dropped = || Error::new(ErrorKind::NotAllowed, "it was dropped before its answer");
            let cause = first_failure.unwrap_or_else(dropped);
            return Err(cause.context("the transaction was rolled back, because a step failed"));
        }
        self.steps.commit().await.map_err(explain_failed_commit)?;
        let tokens = settled.iter().filter_map(ReceivedMessage::lock_token);
        tokens.for_each(|token| self.receiver.forget(token));
        Ok(())
    }

    /// Undoes every step. Even if this fails, none takes effect.
    pub async fn rollback(self) -> Result<(), Error> {
        self.steps.rollback().await
    }

    async fn send_now(&self, to: Entity, message: Message) -> Result<(), Error> {
        let (via, inner) = (self.receiver.entity(), &self.receiver.0);
        if !inner.client.is_transactional() && !is_same_top_level(&to, via) {
            let text = format!(
                "a transaction of this receiver cannot reach {:?}, only {:?}; use client.transactional_receiver(..)",
                to.path(),
                via.name()
            );
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        let key = match self.progress.lock().settled.first() {
            Some(input) => key_of_partition(input).map(str::to_owned),
            None => inner.latest_key.lock().clone(),
        };
        {
            let sends = &mut self.progress.lock().sends;
            check_send_count(*sends + 1)?;
            *sends += 1;
        }
        let outgoing = vec![Outgoing { to, message, trace: None }];
        for message in prepare(&inner.senders, outgoing, via, key.as_deref())? {
            self.steps.send(&message, &batches(&message, true).await?).await?;
        }
        Ok(())
    }

    async fn settle(&self, message: &ReceivedMessage, outcome: Outcome) -> Result<(), Error> {
        self.step(self.settle_now(message, outcome)).await
    }

    async fn settle_now(&self, message: &ReceivedMessage, outcome: Outcome) -> Result<(), Error> {
        let token = lock_token(message)?;
        let (holder, on_link) = (self.receiver.holder_of(token), self.receiver.on_link(token));
        let disposition = Disposition { message: message.clone(), outcome, holder, on_link };
        let management = self.receiver.management()?;
        {
            let settled = &mut self.progress.lock().settled;
            if settled.iter().any(|it| it.lock_token() == message.lock_token()) {
                let text = "the message is settled already in this transaction";
                return Err(Error::new(ErrorKind::AlreadySettled, text));
            }
            settled.push(message.clone());
        }
        self.steps.settle(&disposition, &*management).await
    }

    async fn write_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        self.step(async {
            if !self.receiver.0.holds_session {
                let text =
                    "session state needs a transaction of the receiver that accept_session gave";
                return Err(Error::new(ErrorKind::NotAllowed, text));
            }
            self.steps.set_state(&*self.receiver.management()?, state).await
        })
        .await
    }

    /// Whether Azure refuses the commit after a refused step is unknown, so that is not left to it.
    async fn step(&self, step: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        self.progress.lock().unfinished += 1;
        let result = step.await;
        let mut progress = self.progress.lock();
        match &result {
            Ok(()) => progress.unfinished -= 1,
            Err(error) => _ = progress.first_failure.get_or_insert_with(|| error.clone()),
        }
        result
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entity = self.receiver.entity().path();
        f.debug_struct("Transaction").field("entity", &entity).finish_non_exhaustive()
    }
}
