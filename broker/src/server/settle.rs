//! Settlements that come as dispositions, and the answers to them.

use std::collections::BTreeMap;

use servicebus_amqp_proto::codec::{Item, encoded};
use servicebus_amqp_proto::frame::{Composite, Disposition, Modified, Rejected, Role, code};

use super::connection::check_encoding;
use super::{ConnectionId, LinkId, Server};
use crate::condition::{Condition, Refusal};
use crate::entities::EntityId;
use crate::entities::content::PropertyChange;
use crate::entities::namespace::Namespace;
use crate::entities::store::{Outcome, Settlement, Token};
use crate::fault::Operation;

const FIRST_SWEEP: usize = 65_536;

/// The deliveries of one AMQP session that the peer has not settled, by delivery id.
#[derive(Default)]
pub(super) struct Unsettled {
    deliveries: BTreeMap<u32, Delivery>,
    /// How many were left by the last sweep, and a link that lost some to it.
    last_sweep: Option<(usize, LinkId)>,
}

#[derive(Clone, Copy)]
struct Delivery {
    link: LinkId,
    entity: EntityId,
    token: Token,
}

impl Unsettled {
    /// Notes a delivery. A peer that never settles would make the list grow for ever, so those
    /// whose locks are gone are swept out whenever it has doubled.
    pub fn add(
        &mut self,
        id: u32,
        link: LinkId,
        entity: EntityId,
        token: Token,
        namespace: &Namespace,
    ) {
        self.deliveries.insert(id, Delivery { link, entity, token });
        let kept = self.last_sweep.map_or(0, |(kept, _)| kept);
        if self.deliveries.len() >= FIRST_SWEEP.max(2 * kept) {
            self.deliveries.retain(|_, delivery| {
                let entity = namespace.get(delivery.entity);
                entity.is_ok_and(|entity| entity.store.locked_by(delivery.token).is_ok())
            });
            self.last_sweep = Some((self.deliveries.len(), link));
        }
    }

    pub fn forget_link(&mut self, link: LinkId) {
        self.deliveries.retain(|_, delivery| delivery.link != link);
    }

    /// Removes the deliveries in a range of ids, which may wrap around or be written backwards.
    fn take(&mut self, first: u32, last: u32) -> Vec<(u32, Delivery)> {
        let is_backwards = (last.wrapping_sub(first) as i32) < 0;
        let (first, last) = if is_backwards { (last, first) } else { (first, last) };
        let mut take = |ids| self.deliveries.extract_if(ids, |_, _| true).collect::<Vec<_>>();
        match first <= last {
            true => take(first..=last),
            false => [take(first..=u32::MAX), take(0..=last)].concat(),
        }
    }
}

/// What a delivery state asks for. None if it is not an outcome.
fn read_settlement(state: Item<'_>) -> Option<Result<Settlement, Refusal>> {
    let (kind, fields) = state.composite()?;
    let (outcome, changes) = match kind {
        code::RECEIVED => return None,
        code::ACCEPTED => (Outcome::Complete, Item::NULL),
        code::RELEASED => (Outcome::Release, Item::NULL),
        code::MODIFIED => {
            let modified = Modified::from_list(fields)?;
            let defers = modified.undeliverable_here == Some(true);
            (if defers { Outcome::Defer } else { Outcome::Abandon }, modified.message_annotations)
        }
        code::REJECTED => {
            let error = Rejected::from_list(fields)?.error;
            (Outcome::DeadLetter, error.unwrap_or_default().info)
        }
        _ => {
            let text = "The embedded broker does not support transactions.";
            return Some(Err(Condition::NotImplemented.because(text)));
        }
    };
    let changes = PropertyChange::from_map(changes);
    Some(Ok(Settlement { outcome, changes }))
}

/// Success is the kind of outcome that was asked for; failure is `rejected` with an error.
fn encode_outcome(result: &Result<Outcome, Refusal>) -> Vec<u8> {
    let bare = |code: u8| encoded(|writer| _ = writer.descriptor(code).raw(&[0x45]));
    match result {
        Ok(Outcome::Complete) => bare(code::ACCEPTED),
        Ok(Outcome::Release) => bare(code::RELEASED),
        Ok(outcome @ (Outcome::Abandon | Outcome::Defer)) => {
            let undeliverable_here = Some(*outcome == Outcome::Defer);
            Modified { delivery_failed: Some(false), undeliverable_here, ..Modified::default() }
                .to_bytes()
        }
        Ok(Outcome::DeadLetter) | Err(_) => {
            Rejected { error: result.as_ref().err().map(Refusal::on_wire) }.to_bytes()
        }
    }
}

impl Server {
    pub(super) fn on_disposition(
        &mut self,
        connection: ConnectionId,
        channel: u16,
        disposition: Disposition,
    ) -> Result<(), Refusal> {
        let Disposition { first, settled, .. } = disposition;
        let last = disposition.last.unwrap_or(first);
        check_encoding(disposition.state)?;
        let unsettled = &mut self.session(connection, channel)?.unsettled;
        let settlement = read_settlement(disposition.state);
        if disposition.role == Role::Sender || (settlement.is_none() && !settled) {
            return Ok(());
        }
        let deliveries = unsettled.take(first, last);
        let Some(settlement) = settlement else {
            return Ok(());
        };
        if let Some((_, link)) = unsettled.last_sweep
            && deliveries.is_empty()
            && !settled
        {
            self.answer_settlement(link, [first, last], Err(Refusal::message_lock_lost()));
        }
        for (id, delivery) in deliveries {
            self.settle_delivery((!settled).then_some(id), delivery, settlement.clone());
        }
        Ok(())
    }

    /// `answer_to` is the delivery's id if the peer waits for an answer.
    fn settle_delivery(
        &mut self,
        answer_to: Option<u32>,
        delivery: Delivery,
        settlement: Result<Settlement, Refusal>,
    ) {
        let Some(link) = self.links.get_mut(&delivery.link) else {
            return;
        };
        link.last_used = self.namespace.effects.now;
        let path = link.path.clone();
        self.usage.settlements += 1;
        self.usage.billed_operations += 1;
        let operations = [Operation::Settle, Operation::SettleOnLink];
        self.intercept(&operations, &path, move |server, verdict| {
            let result = server.namespace.update(delivery.entity, |store, effects| {
                let result = verdict.permit.and(settlement).and_then(|settlement| {
                    store.settle(delivery.token, &settlement, effects)?;
                    Ok(settlement.outcome)
                });
                store.ledger.settlements_refused += u64::from(result.is_err());
                result
            });
            if let Some(id) = answer_to {
                server.reply(verdict.reply, move |server| {
                    server.answer_settlement(delivery.link, [id, id], result);
                });
            }
        });
    }

    pub(super) fn answer_settlement(
        &mut self,
        link: LinkId,
        ids: [u32; 2],
        result: Result<Outcome, Refusal>,
    ) {
        if let Some(mut port) = self.open_port(link) {
            port.send_disposition(ids, &encode_outcome(&result));
        }
    }

    /// Voids the plain locks on an AMQP session's deliveries. Session locks end with their links.
    pub(super) fn void_unsettled(&mut self, connection: ConnectionId, channel: u16) {
        let Ok(session) = self.session(connection, channel) else {
            return;
        };
        for delivery in std::mem::take(&mut session.unsettled.deliveries).into_values() {
            self.namespace.apply(delivery.entity, |store, effects| {
                if !store.options.requires_session {
                    store.void(delivery.token, effects);
                }
            });
        }
    }
}
