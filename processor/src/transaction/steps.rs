//! The steps of one transaction, with their spans, for processors and receivers alike.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use servicebus_amqp_connection::{Batch, Transaction as AmqpTransaction};
use servicebus_amqp_receiver::enlisted;
use servicebus_message::{Entity, Error, ErrorKind, ReceivedMessage, names};
use servicebus_settlement::{DeliveryId, Holder, Outcome, ReceiveLink, Settler};
use servicebus_tracing_glue::{EntityTelemetry, Operation, Subject};

use crate::receive::operation_of;
use crate::send::{Outgoing, Prepared, Senders, partition_key};

/// The limit of Service Bus. It has been seen to hang on the rollback of a transaction that passed it.
pub(crate) const MAX_SENDS_IN_TRANSACTION: usize = 100;

pub(crate) fn check_send_count(count: usize) -> Result<(), Error> {
    if count <= MAX_SENDS_IN_TRANSACTION {
        return Ok(());
    }
    let text = format!(
        "a transaction can send {MAX_SENDS_IN_TRANSACTION} messages, and this one has {count}"
    );
    Err(Error::new(ErrorKind::QuotaExceeded, text))
}

/// A transaction lies in one partition of `via`, so each message takes the `key` of that.
pub(super) fn prepare(
    senders: &Senders,
    mut messages: Vec<Outgoing>,
    via: &Entity,
    key: Option<&str>,
) -> Result<Vec<Prepared>, Error> {
    for Outgoing { to, message, .. } in &mut messages {
        match key {
            Some(key) if !is_same_top_level(to, via) => {
                message.annotations_mut().insert(names::VIA_PARTITION_KEY, key);
            }
            Some(key) if partition_key(message).is_none() => {
                *message = mem::take(message).with_partition_key(key)
            }
            _ => {}
        }
    }
    senders.by_destination(messages).map(|(sender, all)| Prepared::new(&sender, all)).collect()
}

/// Attaches the link, which is what tells the limits. A throttled namespace lets a batch through
/// whole, where it would refuse the last of a burst of single sends each time.
pub(super) async fn batches(prepared: &Prepared, together: bool) -> Result<Vec<Batch>, Error> {
    let Prepared { sender, messages, .. } = prepared;
    let splitting = async { sender.amqp()?.limits().await?.split(messages.clone()) };
    let batches = splitting.await.map_err(|error| sender.name_in(not_committed(error)))?;
    Ok(if together { batches } else { batches.iter().flat_map(Batch::singles).collect() })
}

/// The settlement of one message in a transaction.
pub(crate) struct Disposition {
    pub(crate) message: ReceivedMessage,
    pub(crate) outcome: Outcome,
    pub(crate) holder: Holder,
    /// Missing if the message came by no link, or that is gone.
    pub(crate) on_link: Option<(Arc<dyn ReceiveLink>, DeliveryId)>,
}

/// Whether one transaction can touch both without going through one to reach the other.
pub(super) fn is_same_top_level(one: &Entity, other: &Entity) -> bool {
    one.name().eq_ignore_ascii_case(other.name())
}

/// An open transaction. No step is tried twice: a second try would wait behind the first.
pub(super) struct Steps {
    transaction: AmqpTransaction,
    telemetry: EntityTelemetry,
}

impl Steps {
    pub(super) fn new(transaction: AmqpTransaction, telemetry: EntityTelemetry) -> Self {
        Self { transaction, telemetry }
    }

    pub(super) async fn send(&self, messages: &Prepared, batches: &[Batch]) -> Result<(), Error> {
        let (sender, amqp) = (&messages.sender, messages.sender.amqp()?);
        let sends =
            join_all(batches.iter().map(|batch| amqp.send_batch_in(self.transaction.id(), batch)));
        let sending = async { sends.await.into_iter().collect() };
        let sent = sender.observe(Operation::Send, &messages.stamps, sending).await;
        sent.map_err(|error| sender.name_in(not_committed(error)))
    }

    pub(super) async fn set_state(
        &self,
        settler: &dyn Settler,
        state: Option<Bytes>,
    ) -> Result<(), Error> {
        let settler = enlisted::settler(self.transaction.id(), settler)?;
        let (operation, writing) = (Operation::SetSessionState, settler.set_session_state(state));
        self.telemetry.observe(operation, Subject::Entity, writing).await.map_err(not_committed)
    }

    /// Settles on the message's link, or by lock token if that no longer has the message.
    pub(super) async fn settle(
        &self,
        disposition: &Disposition,
        settler: &dyn Settler,
    ) -> Result<(), Error> {
        let (Disposition { message, outcome, holder, on_link }, id) =
            (disposition, self.transaction.id());
        let settling = async {
            if let Some((link, delivery)) = on_link {
                match enlisted::settle(id, &**link, *delivery, outcome).await {
                    Err(error) if error.kind() == ErrorKind::AlreadySettled => {}
                    Err(error) if error.kind() == ErrorKind::Connection => {
                        if holder.ends_with_link() {
                            return Err(
                                holder.loss(format!("the lock ended with its link: {error}"))
                            );
                        }
                    }
                    answer => return answer,
                }
            }
            let token =
                message.lock_token().ok_or_else(|| holder.loss("the message has no lock"))?;
            enlisted::settler(id, settler)?.settle(token, outcome).await
        };
        let settled =
            self.telemetry.observe(operation_of(outcome), Subject::Message(message), settling);
        settled.await.map_err(not_committed)
    }

    pub(super) async fn commit(self) -> Result<(), Error> {
        let committing = self.transaction.commit();
        self.telemetry.observe(Operation::Commit, Subject::Entity, committing).await
    }

    pub(super) async fn rollback(self) -> Result<(), Error> {
        let rolling_back = self.transaction.rollback();
        self.telemetry.observe(Operation::Rollback, Subject::Entity, rolling_back).await
    }
}

/// Only some refusals of a commit say that nothing took effect. Microsoft's SDK doubts them all.
pub(super) fn explain_failed_commit(error: Error) -> Error {
    const IN_DOUBT: &str = "the transaction took effect wholly or not at all";
    let is_certain = |condition: &str| condition.starts_with("amqp:transaction:");
    match error.kind() {
        ErrorKind::OutcomeUnknown => error.context(IN_DOUBT),
        kind if kind == ErrorKind::Busy || error.condition().is_none_or(is_certain) => {
            error.context("the transaction was rolled back")
        }
        _ => {
            Error::new(ErrorKind::OutcomeUnknown, format!("{IN_DOUBT}: {error}")).with_source(error)
        }
    }
}

/// A step that went unanswered leaves no doubt, since its transaction is never committed.
fn not_committed(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutcomeUnknown => {
            let text = format!("a step of the transaction went unanswered: {error}");
            Error::new(ErrorKind::Connection, text).with_source(error)
        }
        _ => error,
    }
}
