//! The changes that a transaction can hold back, and make together or not at all.

use std::sync::Arc;

use bytes::Bytes;

use super::namespace::Namespace;
use super::routing::Shipment;
use super::store::Settlement;
use super::stored::{StoredMessage, Token};
use super::{EntityId, TransactionId};
use crate::condition::Refusal;

/// One change that a client asked for.
pub(crate) enum Work {
    Send(Shipment),
    Settle { entity: EntityId, token: Token, settlement: Settlement },
    CancelScheduled { entity: EntityId, numbers: Vec<i64> },
    SetSessionState { entity: EntityId, session: Arc<str>, state: Option<Bytes> },
}

impl Work {
    /// The entity that it is done in. Messages that are sent via another are committed there.
    pub fn entity(&self) -> EntityId {
        match *self {
            Self::Send(ref shipment) => shipment.via.unwrap_or(shipment.to),
            Self::Settle { entity, .. }
            | Self::CancelScheduled { entity, .. }
            | Self::SetSessionState { entity, .. } => entity,
        }
    }

    pub fn messages_sent(&self) -> usize {
        match self {
            Self::Send(shipment) => shipment.messages.len(),
            _ => 0,
        }
    }

    /// About how many bytes it takes to keep.
    pub fn size(&self) -> usize {
        let content: usize = match self {
            Self::Send(shipment) => shipment.messages.iter().map(|sent| sent.content.size()).sum(),
            Self::Settle { settlement, .. } => (settlement.changes.iter())
                .map(|change| change.name.len() + change.value.as_ref().map_or(0, Vec::len))
                .sum(),
            Self::CancelScheduled { numbers, .. } => size_of_val(&numbers[..]),
            Self::SetSessionState { state, .. } => state.as_ref().map_or(0, Bytes::len),
        };
        size_of::<Self>() + content
    }
}

impl Namespace {
    pub fn carry_out(&mut self, work: Work) -> Result<(), Refusal> {
        match work {
            Work::Send(shipment) => self.ship(shipment).map(drop),
            Work::Settle { entity, token, settlement } => {
                self.update(entity, |store, effects| store.settle(token, &settlement, effects))
            }
            Work::CancelScheduled { entity, numbers } => self.update(entity, |store, _| {
                for number in numbers {
                    if store.get(number).is_some_and(StoredMessage::is_scheduled) {
                        store.remove(number);
                    }
                }
                Ok(())
            }),
            Work::SetSessionState { entity, session, state } => {
                self.update(entity, |store, effects| {
                    store.set_session_state(&session, state, effects.now);
                    Ok(())
                })
            }
        }
    }

    /// Checks work, and keeps others off its message or session, so that it can't fail later.
    pub fn enlist(&mut self, work: &Work, transaction: TransactionId) -> Result<(), Refusal> {
        let store = &mut self.get_mut(work.entity())?.store;
        match work {
            Work::Settle { token, settlement, .. } => {
                store.enlist(*token, settlement, transaction)?
            }
            Work::SetSessionState { session, .. } => store.sessions.enlist(session),
            Work::Send(_) | Work::CancelScheduled { .. } => {}
        }
        Ok(())
    }

    /// Refuses enlisted work if an entity that it needs has been deleted since.
    pub fn check_commit(&self, work: &Work) -> Result<(), Refusal> {
        if let Work::Send(shipment) = work {
            self.get(shipment.to)?;
        }
        self.get(work.entity()).map(drop)
    }

    pub fn commit(&mut self, work: Work) {
        self.apply(work.entity(), |store, _| match &work {
            Work::Settle { token, .. } => _ = store.delist(*token),
            Work::SetSessionState { session, .. } => store.sessions.delist(session),
            Work::Send(_) | Work::CancelScheduled { .. } => {}
        });
        // `enlist` and `check_commit` have ruled out every refusal.
        let _ = self.carry_out(work);
    }

    /// A message stays locked, unless its lock ended while the transaction had it.
    pub fn roll_back(&mut self, work: Work) {
        self.apply(work.entity(), |store, effects| match &work {
            Work::Settle { token, .. } => {
                if let Some(why) = store.delist(*token) {
                    store.return_locked(token.sequence, why, effects);
                }
            }
            Work::SetSessionState { session, .. } => store.sessions.delist(session),
            Work::Send(_) | Work::CancelScheduled { .. } => {}
        });
    }
}
