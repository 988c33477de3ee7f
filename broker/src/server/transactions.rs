//! Open transactions: taking work into them, their limits, and their end.

use std::collections::BTreeMap;

use super::settle::Receipt;
use super::{Action, ConnectionId, LinkId, Server, TimerKey};
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};
use crate::entities::partitions::Partition;
use crate::entities::stored::Token;
use crate::entities::work::Work;
use crate::entities::{EntityId, TransactionId};
use crate::ledger::EventKind;

/// Counted from a transaction's first work.
const TIME_LIMIT: Millis = 120_000;
const MAX_MESSAGES: usize = 100;
const MAX_WAITING: usize = 10_000;
const MAX_OPEN: usize = 10_000;
/// What a connection's transactions may hold, on top of a few messages of the largest size.
const MAX_SIZE: usize = 256 * 1024 * 1024;

/// The transactions of one connection that have not been discharged.
#[derive(Default)]
pub(super) struct Transactions {
    by_number: BTreeMap<u64, OpenTransaction>,
    size: usize,
}

struct OpenTransaction {
    coordinator: LinkId,
    /// The queue or topic that its first work was in.
    entity: Option<EntityId>,
    partition: Option<Partition>,
    status: TransactionState,
    pending: Pending,
}

enum TransactionState {
    Active,
    /// Some of its work was refused, so it can only be rolled back. Java's SDK takes a refused
    /// send for a success, and learns of it only from the commit.
    Doomed(Refusal),
    /// It has been rolled back, and is kept to tell its client why.
    TimedOut,
}

/// What the end of a transaction has to deal with.
#[derive(Default)]
struct Pending {
    work: Vec<Work>,
    messages_sent: usize,
    size: usize,
    receipts: Vec<Receipt>,
    /// Second settlements of its messages.
    waiting: Vec<Action>,
    timer: Option<TimerKey>,
}

fn over_limit(text: String) -> Refusal {
    Condition::ResourceLimitExceeded.because(text)
}

fn timed_out(condition: Condition, id: TransactionId) -> Refusal {
    condition.because(format!(
        "No active Transaction was found for ID '{}'. The Transaction has timed out. The server \
         Transaction timeout is: 00:02:00.",
        id.number
    ))
}

fn undeclared() -> Refusal {
    Condition::TransactionUnknown
        .because("Transaction hasn't been declared yet, or has already been discharged.")
}

impl OpenTransaction {
    /// Holds the transaction to the first queue or topic that it works in, and to one partition.
    fn enter(&mut self, entity: EntityId, partitions: &[Partition]) -> Result<(), Refusal> {
        let is_own = |&partition: &Partition| *self.partition.get_or_insert(partition) == partition;
        match *self.entity.get_or_insert(entity) == entity && partitions.iter().all(is_own) {
            true => Ok(()),
            false => Err(Condition::NotAllowed
                .because("Local transactions cannot span multiple entities or partitions.")),
        }
    }
}

impl Server {
    pub(super) fn declare(
        &mut self,
        connection: ConnectionId,
        coordinator: LinkId,
    ) -> Result<TransactionId, Refusal> {
        let number = self.next_id();
        let open = &mut self.connection(connection)?.transactions.by_number;
        if open.len() >= MAX_OPEN {
            return Err(over_limit(format!("A connection may have {MAX_OPEN} open transactions.")));
        }
        let (status, pending) = (TransactionState::Active, Pending::default());
        open.insert(
            number,
            OpenTransaction { coordinator, entity: None, partition: None, status, pending },
        );
        self.traffic.open_transactions += 1;
        Ok(TransactionId { connection, number })
    }

    /// Does `work` now, or keeps it for the commit of the transaction that is given.
    pub(super) fn perform(
        &mut self,
        work: Work,
        transaction: Option<TransactionId>,
    ) -> Result<(), Refusal> {
        match transaction {
            Some(id) => self.enlist(id, work),
            None => self.namespace.carry_out(work),
        }
    }

    fn enlist(&mut self, id: TransactionId, work: Work) -> Result<(), Refusal> {
        let max_size = MAX_SIZE + 4 * self.settings.max_message_size;
        let all =
            &mut self.connections.get_mut(&id.connection).ok_or_else(undeclared)?.transactions;
        let transaction = all.by_number.get_mut(&id.number).ok_or_else(undeclared)?;
        if matches!(transaction.status, TransactionState::TimedOut) {
            return Err(timed_out(Condition::NotAllowed, id));
        }
        let partitions = self.namespace.partitions_of(&work)?;
        transaction.enter(self.namespace.top_level(work.entity())?, &partitions)?;
        let (pending, size) = (&mut transaction.pending, work.size());
        if pending.messages_sent + work.messages_sent() > MAX_MESSAGES {
            return Err(over_limit(format!(
                "Cannot send more than {MAX_MESSAGES} messages in a single transaction."
            )));
        }
        if all.size + size > max_size {
            return Err(over_limit(format!(
                "The open transactions of a connection may hold {max_size} bytes."
            )));
        }
        self.namespace.enlist(&work, id)?;
        all.size += size;
        pending.size += size;
        pending.messages_sent += work.messages_sent();
        pending.work.push(work);
        if pending.timer.is_none() {
            let timer = self.at(self.now() + TIME_LIMIT, move |server| server.time_out(id));
            self.transaction(id)?.pending.timer = Some(timer);
        }
        Ok(())
    }

    /// Keeps a transaction from committing if `result`, which is of its work, is a refusal.
    pub(super) fn doom_if_refused<T>(
        &mut self,
        transaction: Option<TransactionId>,
        result: &Result<T, Refusal>,
    ) {
        if let (Some(id), Err(refusal)) = (transaction, result)
            && let Ok(transaction) = self.transaction(id)
            && matches!(transaction.status, TransactionState::Active)
        {
            transaction.status = TransactionState::Doomed(refusal.clone());
        }
    }

    pub(super) fn settle_on_commit(&mut self, id: TransactionId, receipt: Receipt) {
        if let Ok(transaction) = self.transaction(id) {
            transaction.pending.receipts.push(receipt);
        }
    }

    /// Runs `settle` once no transaction holds any of the messages. .NET's SDK does not wait for a
    /// rollback, so the abandon that follows it can arrive first.
    pub(super) fn when_decided(
        &mut self,
        entity: EntityId,
        tokens: impl AsRef<[Token]> + Send + 'static,
        settle: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let holder = self.namespace.get(entity).ok().and_then(|found| {
            tokens.as_ref().iter().find_map(|&token| found.store.enlisted_in(token))
        });
        match holder.and_then(|id| self.transaction(id).ok()) {
            Some(OpenTransaction { pending, .. }) if pending.waiting.len() < MAX_WAITING => {
                pending
                    .waiting
                    .push(Box::new(move |server| server.when_decided(entity, tokens, settle)));
            }
            _ => settle(self),
        }
    }

    /// The queue or topic that a transaction works in, once it has begun to.
    pub(super) fn entity_of(&mut self, id: TransactionId) -> Option<EntityId> {
        self.transaction(id).ok()?.entity
    }

    /// Carries out all of a transaction's work, or else rolls it back.
    pub(super) fn commit(&mut self, id: TransactionId) -> Result<(), Refusal> {
        let connection = self.connections.get(&id.connection).ok_or_else(undeclared)?;
        let transaction =
            connection.transactions.by_number.get(&id.number).ok_or_else(undeclared)?;
        let rolled_back = |cause: &Refusal| {
            let (condition, text) = (cause.condition.as_str(), &cause.description);
            Condition::TransactionRollback
                .because(format!("The transaction was rolled back after {condition}: {text}"))
        };
        let result = match &transaction.status {
            TransactionState::Active => (transaction.pending.work.iter())
                .try_for_each(|work| self.namespace.check_commit(work))
                .map_err(|cause| rolled_back(&cause)),
            TransactionState::Doomed(cause) => Err(rolled_back(cause)),
            TransactionState::TimedOut => Err(timed_out(Condition::TransactionTimeout, id)),
        };
        self.discharge(id, result.is_ok())?;
        result
    }

    pub(super) fn roll_back(&mut self, id: TransactionId) -> Result<(), Refusal> {
        self.discharge(id, false)
    }

    /// Rolls back the transactions that were declared on a link which has ended.
    pub(super) fn roll_back_all(&mut self, connection: ConnectionId, coordinator: LinkId) {
        let Ok(open) = self.connection(connection) else {
            return;
        };
        let all = open.transactions.by_number.iter();
        let own = all.filter(|(_, transaction)| transaction.coordinator == coordinator);
        for number in own.map(|(&number, _)| number).collect::<Vec<_>>() {
            let _ = self.roll_back(TransactionId { connection, number });
        }
    }

    fn time_out(&mut self, id: TransactionId) {
        if let Ok(transaction) = self.transaction(id) {
            transaction.status = TransactionState::TimedOut;
            let (entity, pending) = (transaction.entity, std::mem::take(&mut transaction.pending));
            self.conclude(id.connection, entity, pending, false);
        }
    }

    fn discharge(&mut self, id: TransactionId, commits: bool) -> Result<(), Refusal> {
        let open = &mut self.connection(id.connection)?.transactions.by_number;
        let transaction = open.remove(&id.number).ok_or_else(undeclared)?;
        if !matches!(transaction.status, TransactionState::TimedOut) {
            self.conclude(id.connection, transaction.entity, transaction.pending, commits);
        }
        Ok(())
    }

    fn conclude(
        &mut self,
        connection: ConnectionId,
        entity: Option<EntityId>,
        pending: Pending,
        commits: bool,
    ) {
        self.cancel(pending.timer);
        if let Ok(connection) = self.connection(connection) {
            connection.transactions.size -= pending.size;
        }
        self.traffic.open_transactions -= 1;
        if let Some(Ok(entity)) = entity.map(|id| self.namespace.get(id)) {
            let kind = if commits { EventKind::Committed } else { EventKind::RolledBack };
            self.log(kind, Some(entity.store.path.clone()));
        }
        if commits {
            self.traffic.commits += 1;
            pending.work.into_iter().for_each(|work| self.namespace.commit(work));
            pending.receipts.into_iter().for_each(|receipt| self.send_receipt(receipt));
        } else {
            self.traffic.rollbacks += 1;
            pending.work.into_iter().for_each(|work| self.namespace.roll_back(work));
        }
        // Not at once, since this may be the middle of closing the links that they answer on.
        for settle in pending.waiting {
            self.at(self.now(), settle);
        }
    }

    fn transaction(&mut self, id: TransactionId) -> Result<&mut OpenTransaction, Refusal> {
        let connection = self.connections.get_mut(&id.connection).ok_or_else(undeclared)?;
        connection.transactions.by_number.get_mut(&id.number).ok_or_else(undeclared)
    }
}
