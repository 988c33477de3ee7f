//! The open transaction, from the claim to the commit.

use std::ops::{Deref, DerefMut};
use std::{fmt, sync::Arc, time::Duration};

use servicebus_message::{BoxError, Error, ErrorKind};
use servicebus_processor::unit_of_work::{Effects, Work};
use servicebus_processor::{Failure, async_trait};
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};
use tokio::time::timeout;

use super::{Identity, Mask, outage};
use crate::store::{Store, Transaction, code_of, list};
use crate::{Driver, stored};

/// The state of outputs that a relay sends if their input does not.
pub(crate) const UNSENT: &str = "'unsent'";
/// The state of outputs that only their input may send, since it was handled under `atomic()`.
pub(crate) const HELD: &str = "'held'";
/// The state of outputs that a relay has taken over.
pub(crate) const SWEPT: &str = "'swept'";

/// What the probe fails with on PostgreSQL: an aborted transaction, or one without the guard.
const PROBE_FAILURES: [&str; 2] = ["25P02", "34000"];

/// An input whose inbox row the transaction has inserted.
pub(super) struct Claimed {
    pub(super) identity: Identity,
    pub(super) is_atomic: bool,
}

pub(crate) struct OpenWork<DB: Driver> {
    store: Arc<Store<DB>>,
    transaction: Arc<Mutex<Option<Transaction<DB>>>>,
    mask: Mask,
    claimed: Vec<Claimed>,
    /// How long to wait for whoever has borrowed the transaction.
    patience: Duration,
}

impl<DB: Driver> OpenWork<DB> {
    pub(super) fn new(
        store: Arc<Store<DB>>,
        transaction: Option<Transaction<DB>>,
        mask: Mask,
        claimed: Vec<Claimed>,
        patience: Duration,
    ) -> Self {
        Self { store, transaction: Arc::new(Mutex::new(transaction)), mask, claimed, patience }
    }

    pub(crate) fn is_in(&self, store: &Arc<Store<DB>>) -> bool {
        Arc::ptr_eq(&self.store, store)
    }

    pub(crate) async fn lend(&self) -> Result<HandlerTransaction<DB>, Error> {
        let lent = OwnedMutexGuard::try_map(self.lock().await?, Option::as_mut);
        lent.map(HandlerTransaction).map_err(|_| has_ended())
    }

    async fn lock(&self) -> Result<OwnedMutexGuard<Option<Transaction<DB>>>, Error> {
        timeout(self.patience, self.transaction.clone().lock_owned()).await.map_err(|_| {
            let text = "the handler's transaction is still borrowed: drop what an earlier call of \
                        `transaction` gave";
            Error::new(ErrorKind::Timeout, text)
        })
    }

    /// The statements that store whatever effects there are.
    fn insertions(&self, effects: &[Effects]) -> Result<String, Error> {
        let Store { sql, outputs, states, .. } = &*self.store;
        let (mut size, mut rows, mut statements) = (0, Vec::new(), String::new());
        let mut seal = |row: &[u8], encoded: Vec<u8>| {
            size += encoded.len();
            stored::check_size(size)?;
            Ok::<_, Error>(format!("{}, {}", sql.mask(), sql.blob(&self.mask.apply(row, encoded))))
        };
        for (place, (claimed, effects)) in self.claimed.iter().zip(effects).enumerate() {
            let Identity { key, origin, session, .. } = &claimed.identity;
            if !effects.sends.is_empty() {
                let sealed = seal(origin, stored::encode(&effects.sends, None)?)?;
                let state = if claimed.is_atomic { HELD } else { UNSENT };
                let (key, origin) = (sql.blob(key), sql.blob(origin));
                rows.push(format!("({place}, {key}, {origin}, {state}, {sealed})"));
            }
            if let (Some(session), Some(state)) = (session, &effects.session_state) {
                let sealed = seal(session, stored::encode(&[], Some(state))?)?;
                let (session, origin) = (sql.blob(session), sql.blob(origin));
                statements = format!(
                    "INSERT INTO {states} (session, origin, mask, effects) \
                     VALUES ({session}, {origin}, {sealed}) ON CONFLICT (session) DO UPDATE \
                     SET origin = excluded.origin, mask = excluded.mask, effects = excluded.effects;"
                );
            }
        }
        if !rows.is_empty() {
            let columns = "place, inbox_key, origin, state, mask, effects";
            statements += &format!("INSERT INTO {outputs} ({columns}) VALUES {};", list(rows));
        }
        Ok(statements)
    }

    async fn is_rolled_back(&self) -> Result<bool, Error> {
        let Store { sql, inbox, .. } = &*self.store;
        let keys = list(self.claimed.iter().map(|claimed| sql.blob(&claimed.identity.key)));
        let known = format!("SELECT 1 FROM {inbox} WHERE key IN ({keys})");
        Ok(self.store.begin().await?.fetch(known).await?.is_empty())
    }
}

#[async_trait]
impl<DB: Driver> Work for OpenWork<DB> {
    async fn commit(&self, effects: &[Effects]) -> Result<(), BoxError> {
        if self.claimed.is_empty() {
            return Ok(());
        }
        let mut transaction = self.lock().await?.take().ok_or_else(has_ended)?;
        let (sql, insertion) = (&self.store.sql, self.insertions(effects));
        // A batch may fit once it is split.
        let insertion = insertion.map_err(|error| match self.claimed.len() {
            1 => BoxError::from(Failure::permanent(error)),
            _ => error.into(),
        })?;
        let statements = format!("{} {insertion} {}", sql.probe(), sql.commit());
        let Err(error) = transaction.run(statements).await else { return Ok(()) };
        drop(transaction);
        // A message's last attempt must not end on an outage, or on a commit that did take place.
        Err(match self.is_rolled_back().await {
            Ok(true) => explain(error).into(),
            Ok(false) | Err(_) => outage(explain(error)),
        })
    }
}

fn explain(error: Error) -> Error {
    match code_of(&error) {
        Some(code) if PROBE_FAILURES.contains(&&*code) => error.context(
            "the handler succeeded, but had ended its transaction or ignored a failed statement",
        ),
        _ => error.context("committing the handler's transaction"),
    }
}

fn has_ended() -> Error {
    Error::new(ErrorKind::AlreadySettled, "the handler's transaction has ended")
}

/// A handler's hold on its transaction, from [`Outbox::transaction`](crate::Outbox::transaction).
///
/// It dereferences to sqlx's connection, so run statements on `&mut *db`. Dropping it only hands
/// the transaction back.
pub struct HandlerTransaction<DB: Driver>(
    OwnedMappedMutexGuard<Option<Transaction<DB>>, Transaction<DB>>,
);

impl<DB: Driver> Deref for HandlerTransaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.0.inner
    }
}

impl<DB: Driver> DerefMut for HandlerTransaction<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.inner
    }
}

impl<DB: Driver> fmt::Debug for HandlerTransaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandlerTransaction").finish_non_exhaustive()
    }
}
