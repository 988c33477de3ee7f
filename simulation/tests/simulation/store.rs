//! A database in memory, with an inbox and an outbox, that all of a lane's instances share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use servicebus_processor::unit_of_work::{
    Claim, Effects, Input, PendingState, Session, UnitOfWork, Work,
};
use servicebus_processor::{BoxError, Entity, Message};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::handler::number_of;
use crate::journal::{Ending, Run, now, record_in, tell};

const ROUND_TRIP: Duration = Duration::from_millis(4);

pub struct Database {
    lane: usize,
    /// Without either, the checks must fail.
    has_inbox: bool,
    has_states: bool,
    /// Of a hundred commits, so many fail. Half of those have taken effect.
    failures: u32,
    tables: Mutex<Tables>,
    unlocked: Notify,
}

/// Rows go by the input's original id.
#[derive(Default)]
struct Tables {
    /// The sequence number with which the input that was handled first arrived.
    inbox: BTreeMap<String, i64>,
    outbox: BTreeMap<String, Vec<(Entity, Message)>>,
    /// These go by the session's id.
    states: BTreeMap<String, PendingState>,
    /// The rows that open transactions have inserted, and their sessions.
    locked: BTreeSet<String>,
}

/// One processor's way to it.
pub struct Store {
    pub database: Arc<Database>,
    pub processor: usize,
}

pub struct Transaction {
    database: Arc<Database>,
    processor: usize,
    claimed: Vec<Input>,
    session: Option<String>,
    bookings: Mutex<Vec<usize>>,
}

fn key(input: &Input) -> String {
    input.original_message_id().unwrap().to_owned()
}

fn session_lock(session: &Session) -> String {
    format!("session {}", session.id)
}

fn commit_of(input: &Input) -> Vec<u8> {
    input.origin().0.to_be_bytes().into()
}

impl Database {
    pub fn new(lane: usize, has_inbox: bool, has_states: bool, failures: u32) -> Self {
        Self {
            lane,
            has_inbox,
            has_states,
            failures,
            tables: Mutex::default(),
            unlocked: Notify::new(),
        }
    }

    fn claim(&self, input: &Input) -> Claim {
        let (mut tables, key) = (self.tables.lock().unwrap(), key(input));
        match tables.inbox.get(&key).copied() {
            Some(origin) if origin == input.origin().0 => {
                Claim::Repeat(tables.outbox.get(&key).cloned().unwrap_or_default())
            }
            None if !self.has_inbox || tables.locked.insert(key) => Claim::First,
            _ => {
                let sequence = input.message().sequence_number();
                record_in(self.lane, |lane| lane.senders_duplicates.insert(sequence));
                Claim::Repeat(Vec::new())
            }
        }
    }

    async fn until_unlocked(&self, locks: &[String]) {
        while locks.iter().any(|lock| self.tables.lock().unwrap().locked.contains(lock)) {
            self.unlocked.notified().await;
        }
    }

    fn forget_state(&self, session: &Session, commit: &[u8]) {
        let states = &mut self.tables.lock().unwrap().states;
        if states.get(&session.id).is_some_and(|state| state.commit == commit) {
            states.remove(&session.id);
            record_in(self.lane, |lane| lane.pending_states.remove(&session.id));
        }
    }
}

#[async_trait]
impl UnitOfWork for Store {
    async fn begin(&self, inputs: &[Input]) -> Result<(Arc<dyn Work>, Vec<Claim>), BoxError> {
        let (database, processor) = (self.database.clone(), self.processor);
        sleep(ROUND_TRIP).await;
        let session = inputs[0].session().map(session_lock);
        database
            .until_unlocked(&Vec::from_iter(inputs.iter().map(key).chain(session.clone())))
            .await;
        database.tables.lock().unwrap().locked.extend(session.clone());
        let claims = Vec::from_iter(inputs.iter().map(|input| database.claim(input)));
        let mut claimed = Vec::new();
        for (input, claim) in inputs.iter().zip(&claims) {
            if let Claim::First = claim {
                // A duplicate takes the place of an original that died.
                let sequence = input.message().sequence_number();
                record_in(database.lane, |lane| lane.senders_duplicates.remove(&sequence));
                claimed.push(input.clone());
                continue;
            }
            // For the checks, a repeat is a run that succeeds at once.
            let run = Run::begin(processor, input.message(), inputs.len());
            tell!("processor {processor} finds #{} in the inbox", run.sequence);
            let run = Run { end: now(), result: Ending::Succeeded, ..run };
            record_in(database.lane, |lane| lane.runs.push(run));
        }
        let transaction =
            Transaction { database, processor, claimed, session, bookings: Mutex::default() };
        Ok((Arc::new(transaction), claims))
    }

    fn completed(&self, input: &Input) {
        // A kill can lose a deletion, and a state that stays must do no harm.
        if let Some(session) = input.session().filter(|_| fastrand::bool()) {
            self.database.forget_state(session, &commit_of(input));
        }
        let (mut tables, key) = (self.database.tables.lock().unwrap(), key(input));
        if tables.inbox.get(&key) == Some(&input.origin().0) {
            tables.outbox.remove(&key);
        }
    }

    async fn pending_state(&self, session: &Session) -> Result<Option<PendingState>, BoxError> {
        sleep(ROUND_TRIP).await;
        self.database.until_unlocked(&[session_lock(session)]).await;
        let states = &self.database.tables.lock().unwrap().states;
        Ok(states.get(&session.id).filter(|_| self.database.has_states).cloned())
    }

    async fn state_stored(&self, session: &Session, state: &PendingState) -> Result<(), BoxError> {
        sleep(ROUND_TRIP).await;
        self.database.forget_state(session, &state.commit);
        Ok(())
    }
}

impl Transaction {
    /// The handler's own write.
    pub fn book(&self, number: usize) {
        self.bookings.lock().unwrap().push(number);
    }

    fn apply(&self, effects: &[Effects]) {
        assert_eq!(effects.len(), self.claimed.len(), "each claimed input has its effects");
        let mut tables = self.database.tables.lock().unwrap();
        for (input, effects) in self.claimed.iter().zip(effects) {
            tell!("processor {} commits message {}", self.processor, number_of(input.message()));
            if self.database.has_inbox {
                tables.inbox.insert(key(input), input.origin().0);
                tables.outbox.insert(key(input), effects.sends.clone());
            }
            record_in(self.database.lane, |lane| {
                lane.commits.insert(input.message().sequence_number())
            });
            if let (Some(session), Some(state)) = (input.session(), effects.session_state.clone()) {
                let steps = serde_json::from_slice(state.as_ref().unwrap()).unwrap();
                record_in(self.database.lane, |lane| {
                    lane.pending_states.insert(session.id.clone(), steps)
                });
                tables
                    .states
                    .insert(session.id.clone(), PendingState { state, commit: commit_of(input) });
            }
        }
        let bookings = self.bookings.lock().unwrap();
        record_in(self.database.lane, |lane| lane.bookings.extend(bookings.iter()));
    }

    fn blame_the_commit(&self) {
        record_in(self.database.lane, |lane| {
            for input in &self.claimed {
                let ours = (self.processor, input.message().sequence_number());
                let run = lane.runs.iter_mut().rfind(|run| (run.processor, run.sequence) == ours);
                run.into_iter().for_each(|run| run.commit_failed = true);
            }
        });
    }
}

#[async_trait]
impl Work for Transaction {
    async fn commit(&self, effects: &[Effects]) -> Result<(), BoxError> {
        let fails = fastrand::u32(..100) < self.database.failures;
        sleep(ROUND_TRIP / 2).await;
        if !fails || fastrand::bool() {
            self.apply(effects);
        }
        sleep(ROUND_TRIP / 2).await;
        if fails {
            self.blame_the_commit();
            return Err("the commit was not answered".into());
        }
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let mut tables = self.database.tables.lock().unwrap();
        self.claimed.iter().for_each(|input| _ = tables.locked.remove(&key(input)));
        self.session.iter().for_each(|session| _ = tables.locked.remove(session));
        self.database.unlocked.notify_waiters();
    }
}
