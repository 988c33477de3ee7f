//! The coordinator node, which declares and discharges transactions.

use servicebus_amqp_proto::codec::Item;
use servicebus_amqp_proto::frame::{
    Composite, Declared, Discharge, Field as _, TransactionalState, code,
};

use super::faults::Interception;
use super::{ConnectionId, LinkId, Server};
use crate::condition::{Condition, Refusal};
use crate::entities::TransactionId;
use crate::entities::sections::Sections;
use crate::fault::Operation;

impl TransactionId {
    /// An id of another form than ours names the number 0, which no transaction has.
    fn from_wire(connection: ConnectionId, id: &[u8]) -> Self {
        Self { connection, number: id.try_into().map_or(0, u64::from_be_bytes) }
    }

    /// Splits a delivery state into the transaction that it names, if any, and its outcome.
    pub(super) fn split(
        connection: ConnectionId,
        state: Item<'_>,
    ) -> Result<(Option<Self>, Item<'_>), Refusal> {
        let Some((code::TRANSACTIONAL_STATE, fields)) = state.composite() else {
            return Ok((None, state));
        };
        let state = TransactionalState::from_list(fields)
            .ok_or_else(|| Condition::DecodeError.because("A transactional state has no id."))?;
        Ok((Some(Self::from_wire(connection, state.txn_id)), state.outcome))
    }

    /// The delivery state that gives an encoded outcome within this transaction.
    pub(super) fn wrap(self, outcome: &[u8]) -> Vec<u8> {
        let txn_id = &self.number.to_be_bytes();
        TransactionalState { txn_id, outcome: Item::first(outcome) }.to_bytes()
    }
}

impl Server {
    /// `delivery` is the id of the transfer to answer, unless it came settled.
    pub(super) fn on_control_message(
        &mut self,
        connection: ConnectionId,
        link: LinkId,
        delivery: Option<u32>,
        bytes: &[u8],
    ) {
        let body = Sections::read(bytes).map_or(Item::NULL, |sections| sections.value());
        let problem = match (delivery, body.composite(), Discharge::read(body)) {
            (None, ..) => Condition::NotAllowed.because("A control message must not be settled."),
            (Some(delivery), Some((code::DECLARE, fields)), _) => match fields.fields() {
                [global_id] if global_id.is_null() => {
                    return self.on_declare(connection, link, delivery);
                }
                _ => {
                    Condition::NotImplemented.because("Distributed transactions are not supported.")
                }
            },
            (Some(delivery), _, Some(discharge)) => {
                let id = TransactionId::from_wire(connection, discharge.txn_id);
                return self.on_discharge(id, !discharge.fail, link, delivery);
            }
            _ => Condition::DecodeError.because("A coordinator takes only declare and discharge."),
        };
        self.answer_transfer(link, delivery, None, Err(problem));
    }

    fn on_declare(&mut self, connection: ConnectionId, link: LinkId, delivery: u32) {
        self.usage.declares += 1;
        self.intercept(&[Operation::Declare], "", move |server, Interception { permit, reply }| {
            // A fault may have held this past the end of the link, and nothing would roll it back.
            if server.open_port(link).is_none() {
                return;
            }
            let result = permit.and_then(|()| server.declare(connection, link));
            server.reply(reply, move |server| match result {
                Ok(id) => {
                    let state = Declared { txn_id: &id.number.to_be_bytes() }.to_bytes();
                    if let Some(mut port) = server.open_port(link) {
                        port.send_disposition([delivery; 2], true, &state);
                    }
                }
                Err(refusal) => server.answer_transfer(link, Some(delivery), None, Err(refusal)),
            });
        });
    }

    fn on_discharge(&mut self, id: TransactionId, commits: bool, link: LinkId, delivery: u32) {
        self.usage.discharges += 1;
        let operations = match commits {
            true => &[Operation::Discharge, Operation::Commit][..],
            false => &[Operation::Discharge],
        };
        let entity = self.entity_of(id).and_then(|entity| self.namespace.get(entity).ok());
        let path = entity.map(|entity| entity.store.path.clone()).unwrap_or_default();
        self.intercept(operations, &path, move |server, Interception { permit, reply }| {
            // Clients take a refused discharge to mean that nothing was committed, or ever will be.
            let result = match permit {
                Ok(()) if commits => server.commit(id),
                _ => permit.and(server.roll_back(id)),
            };
            server.reply(reply, move |server| {
                server.answer_transfer(link, Some(delivery), None, result);
            });
        });
    }
}
