//! The pool, the tables' names, and transactions whose every wait has a deadline.

use std::{sync::Arc, time::Duration};

use servicebus_message::{Error, ErrorKind};
use sqlx::{AssertSqlSafe, Pool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::driver::{Dialect, Driver, NewRow};

/// How long the database may take over one answer, beyond a claim's wait for its lock.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

// The locks that let one instance at a time do a job. Each lane is one too, by its number.
pub(crate) const RETRY_LOCK: i16 = -1;
pub(crate) const EXPIRY_LOCK: i16 = -100;
pub(crate) const SWEEP_LOCK: i16 = -101;
#[cfg(feature = "postgres")]
pub(crate) const MIGRATION_LOCK: i16 = i16::MIN;

pub(crate) struct Store<DB: Driver> {
    pool: Pool<DB>,
    pub(crate) sql: Box<dyn Dialect>,
    pub(crate) inbox: String,
    pub(crate) outputs: String,
    pub(crate) states: String,
    pub(crate) outbox: String,
    /// Handlers queue here, where a long wait is no failure, and not in the pool.
    turns: Arc<Semaphore>,
}

impl<DB: Driver> Store<DB> {
    pub(crate) async fn open(pool: Pool<DB>, schema: Option<&str>) -> Result<Self, Error> {
        let asking = async { DB::dialect(&mut *pool.acquire().await?, schema).await };
        let sql = within(PATIENCE, asking).await?;
        // One connection stays free, or handlers that each ask the pool for a second would deadlock.
        let spared = pool.options().get_max_connections().saturating_sub(1).max(1);
        let turns = if sql.has_one_writer() { 1 } else { spared as usize };
        let table = |name| format!("{}servicebus_{name}", sql.qualifier());
        Ok(Self {
            inbox: table("inbox"),
            outputs: table("outputs"),
            states: table("states"),
            outbox: table("outbox"),
            turns: Arc::new(Semaphore::new(turns)),
            pool,
            sql,
        })
    }

    pub(crate) fn pool(&self) -> &Pool<DB> {
        &self.pool
    }

    /// The time that lies so far back.
    pub(crate) fn ago(&self, age: Duration) -> String {
        self.sql.time(-age.as_secs_f64())
    }

    /// Begins a transaction of the outbox's own.
    pub(crate) async fn begin(&self) -> Result<Transaction<DB>, Error> {
        self.begin_idling(PATIENCE).await
    }

    /// The same, for one that waits for something else for up to `idle`.
    pub(crate) async fn begin_idling(&self, idle: Duration) -> Result<Transaction<DB>, Error> {
        let turn = if self.sql.has_one_writer() { self.turn().await } else { None };
        self.begin_with(self.sql.begin(idle), PATIENCE, turn).await
    }

    /// The same with the lock of this `number`, or `None` if another instance has that.
    pub(crate) async fn begin_locked(
        &self,
        number: i16,
        idle: Duration,
    ) -> Result<Option<Transaction<DB>>, Error> {
        let mut transaction = self.begin_idling(idle).await?;
        let rows = transaction.fetch(self.sql.try_lock(number)).await?;
        Ok((!rows.is_empty()).then_some(transaction))
    }

    /// Begins a handler's transaction with `statements`, which may wait for a lock for `wait`.
    pub(crate) async fn begin_work(
        &self,
        statements: String,
        wait: Duration,
    ) -> Result<Transaction<DB>, Error> {
        self.begin_with(statements, PATIENCE.saturating_add(wait), self.turn().await).await
    }

    async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.turns.clone().acquire_owned().await.ok()
    }

    async fn begin_with(
        &self,
        statements: String,
        patience: Duration,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<Transaction<DB>, Error> {
        let inner = within(patience, self.pool.begin_with(AssertSqlSafe(statements))).await?;
        Ok(Transaction { inner, patience, _turn: turn })
    }
}

/// Dropping it rolls it back.
pub(crate) struct Transaction<DB: Driver> {
    pub(crate) inner: sqlx::Transaction<'static, DB>,
    patience: Duration,
    _turn: Option<OwnedSemaphorePermit>,
}

impl<DB: Driver> Transaction<DB> {
    pub(crate) async fn run(&mut self, sql: String) -> Result<u64, Error> {
        within(self.patience, DB::run(&mut self.inner, sql)).await
    }

    pub(crate) async fn fetch(&mut self, sql: String) -> Result<Vec<Row<DB>>, Error> {
        let rows = within(self.patience, DB::fetch(&mut self.inner, sql)).await?;
        Ok(rows.into_iter().map(Row).collect())
    }

    pub(crate) async fn insert(&mut self, sql: String, row: NewRow) -> Result<(), Error> {
        within(self.patience, DB::insert(&mut self.inner, sql, row)).await
    }

    pub(crate) async fn commit(self) -> Result<(), Error> {
        within(self.patience, self.inner.commit()).await
    }
}

pub(crate) struct Row<DB: Driver>(DB::Row);

impl<DB: Driver> Row<DB> {
    pub(crate) fn number(&self, column: usize) -> Result<i64, Error> {
        self.optional_number(column).map(Option::unwrap_or_default)
    }

    pub(crate) fn optional_number(&self, column: usize) -> Result<Option<i64>, Error> {
        DB::number(&self.0, column).map_err(failed)
    }

    pub(crate) fn text(&self, column: usize) -> Result<Option<String>, Error> {
        DB::text(&self.0, column).map_err(failed)
    }

    /// `NULL` is empty.
    pub(crate) fn bytes(&self, column: usize) -> Result<Vec<u8>, Error> {
        DB::bytes(&self.0, column).map_err(failed)
    }
}

pub(crate) async fn within<T>(
    patience: Duration,
    call: impl Future<Output = sqlx::Result<T>>,
) -> Result<T, Error> {
    let silent =
        |_| Error::new(ErrorKind::Database, format!("the database gave no answer in {patience:?}"));
    timeout(patience, call).await.map_err(silent)?.map_err(failed)
}

fn failed(error: sqlx::Error) -> Error {
    let text = match &error {
        sqlx::Error::Database(refusal) => format!("the database says: {}", refusal.message()),
        sqlx::Error::PoolTimedOut => "the database cannot be reached, or its pool is in use".into(),
        other => other.to_string(),
    };
    Error::new(ErrorKind::Database, text).with_source(error)
}

/// The SQLSTATE, or SQLite's code, with which the database refused a statement.
pub(crate) fn code_of(error: &Error) -> Option<String> {
    let source = std::error::Error::source(error)?.downcast_ref::<sqlx::Error>()?;
    Some(source.as_database_error()?.code()?.into_owned())
}

pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
