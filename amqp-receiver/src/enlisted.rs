//! Settlements and session state as parts of a transaction.
//!
//! The traits that a processor holds know no AMQP, so the types behind them are recovered here.

use std::any::Any;

use servicebus_amqp_connection::TransactionId;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{DeliveryId, Outcome, ReceiveLink, Settler};

use crate::Management;
use crate::link::AmqpReceiveLink;

/// [`ReceiveLink::settle`], in `transaction`. After a rollback the delivery can be settled again.
pub async fn settle(
    transaction: &TransactionId,
    link: &dyn ReceiveLink,
    id: DeliveryId,
    outcome: &Outcome,
) -> Result<(), Error> {
    let answer = own::<AmqpReceiveLink>(link)?.settle_in(Some(transaction), id, outcome);
    answer.await
}

/// The same settler, whose settlements and writes are part of `transaction`.
pub fn settler(transaction: &TransactionId, settler: &dyn Settler) -> Result<Management, Error> {
    Ok(own::<Management>(settler)?.within(transaction))
}

fn own<T: Any>(value: &dyn Any) -> Result<&T, Error> {
    let foreign = || Error::new(ErrorKind::Unsupported, "only an AMQP link joins a transaction");
    value.downcast_ref().ok_or_else(foreign)
}
