//! Messages that an open transaction has settled.
//!
//! Such a message stays locked until the transaction ends. If its lock ends first, that is only
//! noted, and takes effect with a rollback.

use std::sync::Arc;

use super::TransactionId;
use super::store::{Settlement, Store};
use super::stored::Token;
use crate::condition::Refusal;
use crate::ledger::EventKind;

pub(super) struct Enlistment {
    transaction: TransactionId,
    session: Option<Arc<str>>,
    /// How the lock ended, if it has.
    pub lapse: Option<EventKind>,
}

impl Store {
    /// The open transaction that has settled the message which `token` locks.
    pub fn enlisted_in(&self, token: Token) -> Option<TransactionId> {
        let enlistment = self.enlisted.get(&token.sequence)?;
        self.locked_by(token).is_ok().then_some(enlistment.transaction)
    }

    pub(super) fn enlist(
        &mut self,
        token: Token,
        settlement: &Settlement,
        transaction: TransactionId,
    ) -> Result<(), Refusal> {
        let session = self.session_of(self.check_settlement(token, settlement)?).cloned();
        if let Some(id) = &session {
            self.sessions.enlist(id);
        }
        self.enlisted.insert(token.sequence, Enlistment { transaction, session, lapse: None });
        Ok(())
    }

    /// Takes a message out of its transaction, and tells how its lock ended if it has.
    pub(super) fn delist(&mut self, token: Token) -> Option<EventKind> {
        let enlistment = self.enlisted.remove(&token.sequence)?;
        if let Some(id) = &enlistment.session {
            self.sessions.delist(id);
        }
        enlistment.lapse
    }
}
