//! One transaction, from its declaration to its discharge.

use std::sync::Arc;

use servicebus_amqp_proto::client::{Answer, OutgoingDelivery, declare, discharge};
use servicebus_message::{Error, ErrorKind};

use crate::errors::caused_by;
use crate::link::{LinkHandle, TransactionId};
use crate::slot::Live;

/// An open transaction. It is rolled back if it is dropped.
///
/// A discharge goes ahead of queued messages, so await the answers to the work before a commit.
pub struct Transaction {
    id: TransactionId,
    is_discharged: bool,
}

impl Transaction {
    pub(crate) async fn declare(coordinator: Arc<LinkHandle>) -> Result<Self, Error> {
        let request = OutgoingDelivery::plain(declare());
        match coordinator.exchange(coordinator.engine.new_ticket(), request).await {
            Ok(Answer::Declared(bytes)) => {
                Ok(Self { id: TransactionId { bytes, coordinator }, is_discharged: false })
            }
            Ok(_) => Err(Error::new(ErrorKind::Broker, "the broker gave the transaction no id")),
            // A transaction that nobody knows of holds no work, so nothing is in doubt.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                Err(caused_by(error, ErrorKind::Connection, "the broker began no transaction"))
            }
            Err(error) => Err(error),
        }
    }

    /// What makes an operation part of it.
    pub fn id(&self) -> &TransactionId {
        &self.id
    }

    /// Whether its link still lives. The broker rolls it back when that is lost.
    pub fn is_live(&self) -> bool {
        self.id.coordinator.is_live()
    }

    /// Queues the commit now. After any error but `OutcomeUnknown`, nothing has taken effect.
    ///
    /// A rollback follows a commit that goes unanswered. It is too late if the commit has arrived,
    /// and otherwise frees the messages, which the broker would hold until its time limit.
    pub fn commit(mut self) -> impl Future<Output = Result<(), Error>> + use<> {
        let answer = self.discharge(false);
        async move {
            let answer = answer.await;
            if answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown) {
                drop(self.discharge(true));
            }
            answer
        }
    }

    /// Queues the rollback now. Its messages stay locked, and can be settled again.
    pub fn rollback(mut self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.discharge(true)
    }

    fn discharge(&mut self, fail: bool) -> impl Future<Output = Result<(), Error>> + use<> {
        self.is_discharged = true;
        let TransactionId { bytes, coordinator } = &self.id;
        let request = OutgoingDelivery::plain(discharge(bytes, fail));
        let answer = coordinator.post(coordinator.engine.new_ticket(), request);
        async move { answer.await.map(drop) }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.is_discharged {
            drop(self.discharge(true));
        }
    }
}
