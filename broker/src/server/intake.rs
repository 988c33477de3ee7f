//! Transfers from clients: putting frames together, and taking in messages and batches.

use bytes::Bytes;
use servicebus_amqp_proto::frame::Transfer;

use super::connection::illegal;
use super::link::NodeKind;
use super::settle::encode_outcome;
use super::{ConnectionId, LinkId, Server};
use crate::condition::{Condition, Refusal};
use crate::entities::content::Content;
use crate::entities::routing::Shipment;
use crate::entities::sections::Sections;
use crate::entities::store::Outcome;
use crate::entities::work::Work;
use crate::entities::{EntityId, TransactionId};
use crate::fault::Operation;

pub(super) const SENDER_CREDIT: u32 = 1000;
const BATCH_FORMAT: u32 = 0x8001_3700;
const MAX_BATCH_SIZE: usize = 1024 * 1024;
const MAX_BATCH_COUNT: usize = 4500;
/// What a request may take beyond the messages or the session state in it.
const REQUEST_OVERHEAD: usize = 64 * 1024;

/// A delivery from a client, as far as it has come.
pub(super) struct PartialDelivery {
    delivery_id: u32,
    format: u32,
    settled: bool,
    transaction: Option<TransactionId>,
    /// Empty once the delivery is known to be too large.
    bytes: Vec<u8>,
    size: usize,
}

/// Where a sender's messages go, and how.
#[derive(Clone, Copy)]
pub(super) struct SendRoute {
    pub to: EntityId,
    pub via: Option<EntityId>,
    pub transaction: Option<TransactionId>,
}

impl PartialDelivery {
    pub fn held_bytes(&self) -> usize {
        self.bytes.len()
    }
}

fn too_large(size: usize, limit: usize) -> Refusal {
    Condition::MessageSizeExceeded.because(format!(
        "The received message (size: {size} bytes) exceeds the limit ({limit} bytes) currently \
         allowed on the link."
    ))
}

impl Server {
    pub(super) fn on_transfer(
        &mut self,
        connection: ConnectionId,
        channel: u16,
        transfer: Transfer,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let session = self.session(connection, channel)?;
        session.next_incoming_id = session.next_incoming_id.wrapping_add(1);
        let id = self.link_at(connection, channel, transfer.handle)?;
        let (transaction, _) = TransactionId::split(connection, transfer.state)?;
        let max_message_size = self.max_message_size_on(id);
        let Some(mut port) = self.open_port(id) else {
            return Ok(());
        };
        if port.link.peer_receives {
            return Err(illegal("A receiver sent a transfer."));
        }
        port.link.last_used = port.namespace.effects.now;
        let mut arrival = match port.link.arriving.take() {
            Some(arrival) => arrival,
            None => PartialDelivery {
                delivery_id: (transfer.delivery_id)
                    .ok_or_else(|| illegal("A delivery's first transfer has no id."))?,
                format: transfer.message_format.unwrap_or(0),
                settled: false,
                transaction: None,
                bytes: Vec::new(),
                size: 0,
            },
        };
        let limit = match port.link.node {
            NodeKind::Entity if arrival.format == BATCH_FORMAT => {
                max_message_size.min(MAX_BATCH_SIZE)
            }
            NodeKind::Entity => max_message_size,
            _ => max_message_size + REQUEST_OVERHEAD,
        };
        *port.held_bytes -= arrival.held_bytes();
        arrival.settled |= transfer.settled == Some(true);
        arrival.transaction = arrival.transaction.or(transaction);
        arrival.size = arrival.size.saturating_add(payload.len());
        match arrival.size <= limit {
            true => arrival.bytes.extend_from_slice(payload),
            false => arrival.bytes = Vec::new(),
        }
        if transfer.more && !transfer.aborted {
            *port.held_bytes += arrival.held_bytes();
            port.link.arriving = Some(arrival);
            return Ok(());
        }

        port.link.delivery_count = port.link.delivery_count.wrapping_add(1);
        port.link.credit -= 1;
        if port.link.credit <= SENDER_CREDIT / 2 {
            port.link.credit = SENDER_CREDIT;
            port.send_flow(false);
        }
        if !transfer.aborted {
            self.on_arrival(id, arrival, limit);
        }
        Ok(())
    }

    fn on_arrival(&mut self, id: LinkId, arrival: PartialDelivery, limit: usize) {
        let Some(link) = self.links.get(&id) else {
            return;
        };
        let answer_to = (!arrival.settled).then_some(arrival.delivery_id);
        let transaction = arrival.transaction;
        match (link.node, link.entity) {
            _ if arrival.size > limit => {
                let result = Err(too_large(arrival.size, limit));
                self.doom_if_refused(transaction, &result);
                self.answer_transfer(id, answer_to, transaction, result);
            }
            (NodeKind::Entity, Some(to)) => {
                let route = SendRoute { to, via: link.via, transaction };
                self.usage.sends += 1;
                self.intercept(&[Operation::Send], &link.path.clone(), move |server, verdict| {
                    let result = verdict.permit.and_then(|()| server.take_in(route, arrival));
                    server.doom_if_refused(transaction, &result);
                    server.reply(verdict.reply, move |server| {
                        server.answer_transfer(id, answer_to, transaction, result);
                    });
                });
            }
            (NodeKind::Coordinator, _) => {
                self.on_control_message(link.connection, id, answer_to, &arrival.bytes);
            }
            _ => {
                self.answer_transfer(id, answer_to, None, Ok(()));
                self.on_request(id, transaction, arrival.bytes);
            }
        }
    }

    /// A transfer that came settled can be refused only by detaching its link. Azure does the
    /// same to a sender that names an unknown transaction.
    pub(super) fn answer_transfer(
        &mut self,
        link: LinkId,
        answer_to: Option<u32>,
        transaction: Option<TransactionId>,
        result: Result<(), Refusal>,
    ) {
        let is_fatal = |refusal: &Refusal| {
            transaction.is_some() && refusal.condition == Condition::TransactionUnknown
        };
        match (answer_to, result) {
            (_, Err(refusal)) if answer_to.is_none() || is_fatal(&refusal) => {
                self.detach(link, refusal)
            }
            (Some(id), result) => {
                let state = encode_outcome(&result.map(|()| Outcome::Complete), transaction);
                if let Some(mut port) = self.open_port(link) {
                    port.send_disposition([id, id], true, &state);
                }
            }
            (None, _) => {}
        }
    }

    fn take_in(&mut self, route: SendRoute, arrival: PartialDelivery) -> Result<(), Refusal> {
        let messages = match arrival.format {
            0 => vec![arrival.bytes.into_boxed_slice().into()],
            // Each is copied, or the last one left would keep the whole batch in memory.
            BATCH_FORMAT => (Sections::read(&arrival.bytes)?.data())
                .take(MAX_BATCH_COUNT + 1)
                .map(Bytes::copy_from_slice)
                .collect(),
            format => {
                let text = format!("The message format {format:#x} is not supported.");
                return Err(Condition::NotImplemented.because(text));
            }
        };
        if !(1..=MAX_BATCH_COUNT).contains(&messages.len()) {
            let text = format!("A batch has to hold from 1 to {MAX_BATCH_COUNT} messages.");
            return Err(Condition::NotAllowed.because(text));
        }
        let shipment = self.read_shipment(route, messages)?;
        self.perform(Work::Send(shipment), route.transaction)
    }

    /// Charges for encoded messages, and checks them all.
    pub(super) fn read_shipment(
        &mut self,
        route: SendRoute,
        messages: Vec<Bytes>,
    ) -> Result<Shipment, Refusal> {
        self.charge(messages.len() as u64 * self.cost_of_message(route.to))?;
        messages.iter().for_each(|message| self.usage.bill_message(message.len()));
        let read =
            |bytes: Bytes| self.check_size(route.to, &bytes).and_then(|()| Content::read(bytes));
        let contents = messages.into_iter().map(read).collect::<Result<_, _>>()?;
        self.namespace.prepare(route.to, route.via, contents, self.skew)
    }

    /// Takes in a test's message. Those of a large backlog tend to be alike, so one whose body
    /// equals the last one's shares it.
    pub fn seed(&mut self, entity: EntityId, bytes: Bytes) -> Result<i64, Refusal> {
        self.check_size(entity, &bytes)?;
        let (head, body) = bytes.split_at(bytes.len() - Sections::read(&bytes)?.body.len());
        if self.last_seeded_body != body {
            self.last_seeded_body = Bytes::copy_from_slice(body);
        }
        let mut content = Content::read(Bytes::copy_from_slice(head))?;
        content.body = self.last_seeded_body.clone();
        self.namespace.send_one(entity, content, self.skew)
    }

    fn check_size(&self, entity: EntityId, message: &[u8]) -> Result<(), Refusal> {
        let limit = self.namespace.max_message_size(entity);
        match limit.unwrap_or(self.settings.max_message_size) {
            limit if message.len() > limit => Err(too_large(message.len(), limit)),
            _ => Ok(()),
        }
    }

    /// The largest message on a link, which is its entity's limit if that has one.
    pub(super) fn max_message_size_on(&self, link: LinkId) -> usize {
        // Most brokers have no such entity, and this is asked for every frame of a message.
        let link = self.namespace.largest_message.and_then(|_| self.links.get(&link));
        let own = link.and_then(|link| self.namespace.max_message_size(link.entity?));
        own.unwrap_or(self.settings.max_message_size)
    }
}
