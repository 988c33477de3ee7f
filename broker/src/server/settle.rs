//! Settlements that come as dispositions, and the answers to them.

use std::collections::{BTreeMap, VecDeque};

use servicebus_amqp_proto::codec::{Item, encoded};
use servicebus_amqp_proto::frame::{Composite, Disposition, Modified, Rejected, Role, code};

use super::connection::check_encoding;
use super::faults::Interception;
use super::{ConnectionId, LinkId, Server};
use crate::condition::{Condition, Refusal};
use crate::entities::content::PropertyChange;
use crate::entities::namespace::Namespace;
use crate::entities::store::{Outcome, Settlement};
use crate::entities::stored::Token;
use crate::entities::work::Work;
use crate::entities::{EntityId, TransactionId};
use crate::fault::Operation;

const FIRST_SWEEP: usize = 65_536;
const COMMITS_REMEMBERED: usize = 1024;

/// The deliveries of one AMQP session that the peer has not settled, by delivery id.
#[derive(Default)]
pub(super) struct Unsettled {
    deliveries: BTreeMap<u32, UnsettledDelivery>,
    /// How many were left by the last sweep, and a link that lost some to it.
    last_sweep: Option<(usize, LinkId)>,
    /// The latest that commits have settled. The peer may settle one again before it hears of that.
    committed: VecDeque<(u32, LinkId)>,
}

#[derive(Clone, Copy)]
struct UnsettledDelivery {
    link: LinkId,
    entity: EntityId,
    token: Token,
}

/// A delivery that was settled in a transaction, and that the broker settles if that commits.
pub(super) struct Receipt {
    link: LinkId,
    delivery_id: u32,
    state: Vec<u8>,
}

/// What a disposition asks for.
#[derive(Clone)]
struct Instruction {
    settlement: Result<Settlement, Refusal>,
    transaction: Option<TransactionId>,
    wants_answer: bool,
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
        self.deliveries.insert(id, UnsettledDelivery { link, entity, token });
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

    /// The deliveries in a range of ids, which may wrap around or be written backwards.
    fn find(&self, first: u32, last: u32) -> Vec<(u32, UnsettledDelivery)> {
        let is_backwards = (last.wrapping_sub(first) as i32) < 0;
        let (first, last) = if is_backwards { (last, first) } else { (first, last) };
        let find = |ids| self.deliveries.range(ids).map(|(&id, &delivery)| (id, delivery));
        match first <= last {
            true => find(first..=last).collect(),
            false => find(first..=u32::MAX).chain(find(0..=last)).collect(),
        }
    }

    /// The link to answer on for a delivery that is no longer listed, if it may have had a lock.
    fn former_link(&self, id: u32) -> Option<LinkId> {
        let committed = self.committed.iter().find(|&&(other, _)| other == id);
        committed.map(|&(_, link)| link).or(self.last_sweep.map(|(_, link)| link))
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
            let text = format!("The delivery state {kind:#x} is not supported.");
            return Some(Err(Condition::NotImplemented.because(text)));
        }
    };
    let changes = PropertyChange::from_map(changes);
    Some(Ok(Settlement { outcome, changes }))
}

/// Success is the kind of outcome that was asked for; failure is `rejected` with an error.
///
/// In a transaction only success is wrapped, since Java's SDK looks at the outer type alone.
pub(super) fn encode_outcome(
    result: &Result<Outcome, Refusal>,
    transaction: Option<TransactionId>,
) -> Vec<u8> {
    let bare = |code: u8| encoded(|writer| _ = writer.descriptor(code).raw(&[0x45]));
    let outcome = match result {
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
    };
    match transaction {
        Some(transaction) if result.is_ok() => transaction.wrap(&outcome),
        _ => outcome,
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
        let (transaction, outcome) = TransactionId::split(connection, disposition.state)?;
        let unsettled = &mut self.session(connection, channel)?.unsettled;
        let settlement = read_settlement(outcome);
        if disposition.role == Role::Sender || (settlement.is_none() && !settled) {
            return Ok(());
        }
        let deliveries = unsettled.find(first, last);
        // After a rollback the peer settles the same delivery again.
        if settled || transaction.is_none() {
            deliveries.iter().for_each(|(id, _)| _ = unsettled.deliveries.remove(id));
        }
        let Some(settlement) = settlement else {
            return Ok(());
        };
        let instruction = Instruction { settlement, transaction, wants_answer: !settled };
        if deliveries.is_empty()
            && let Some(link) = unsettled.former_link(first)
        {
            self.settle_again(link, [first, last], instruction);
        } else {
            for (id, delivery) in deliveries {
                self.settle_delivery(id, delivery, instruction.clone());
            }
        }
        Ok(())
    }

    /// Java's SDK releases what it settled in a transaction when it closes, and waits for that.
    fn settle_again(&mut self, link: LinkId, ids: [u32; 2], instruction: Instruction) {
        let Some(mut port) = self.open_port(link) else {
            return;
        };
        let result = match (instruction.settlement, instruction.transaction) {
            (Ok(Settlement { outcome: Outcome::Release, .. }), None) => Ok(Outcome::Release),
            _ if port.link.session_id.is_some() => Err(Refusal::session_lock_lost()),
            _ => Err(Refusal::message_lock_lost()),
        };
        if instruction.wants_answer {
            port.send_disposition(ids, true, &encode_outcome(&result, None));
        }
        self.doom_if_refused(instruction.transaction, &result);
    }

    fn settle_delivery(&mut self, id: u32, delivery: UnsettledDelivery, instruction: Instruction) {
        let Some(link) = self.links.get_mut(&delivery.link) else {
            return;
        };
        link.last_used = self.namespace.effects.now;
        let path = link.path.clone();
        self.usage.settlements += 1;
        self.usage.billed_operations += 1;
        let operations = [Operation::Settle, Operation::SettleOnLink];
        self.intercept(&operations, &path, move |server, verdict| {
            server.when_decided(delivery.entity, [delivery.token], move |server| {
                server.follow(id, delivery, instruction, verdict);
            });
        });
    }

    fn follow(
        &mut self,
        id: u32,
        delivery: UnsettledDelivery,
        instruction: Instruction,
        verdict: Interception,
    ) {
        let UnsettledDelivery { link, entity, token } = delivery;
        let Instruction { settlement, transaction, wants_answer } = instruction;
        let result = verdict.permit.and(settlement).and_then(|settlement| {
            let outcome = settlement.outcome;
            self.perform(Work::Settle { entity, token, settlement }, transaction).map(|()| outcome)
        });
        self.doom_if_refused(transaction, &result);
        if result.is_err() {
            self.namespace.apply(entity, |store, _| store.ledger.settlements_refused += 1);
        }
        if !wants_answer {
            return;
        }
        let state = encode_outcome(&result, transaction);
        let awaited = transaction.filter(|_| result.is_ok());
        if let Some(transaction) = awaited {
            self.settle_on_commit(
                transaction,
                Receipt { link, delivery_id: id, state: state.clone() },
            );
        }
        self.reply(verdict.reply, move |server| {
            if let Some(mut port) = server.open_port(link) {
                port.send_disposition([id, id], awaited.is_none(), &state);
            }
        });
    }

    pub(super) fn send_receipt(&mut self, Receipt { link, delivery_id, state }: Receipt) {
        let Some(mut port) = self.open_port(link) else {
            return;
        };
        let Unsettled { deliveries, committed, .. } = &mut port.session.unsettled;
        // If it is gone, a second settlement waits, and the peer would take this for its answer.
        if deliveries.remove(&delivery_id).is_some() {
            committed.truncate(COMMITS_REMEMBERED - 1);
            committed.push_front((delivery_id, link));
            port.send_disposition([delivery_id; 2], true, &state);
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
