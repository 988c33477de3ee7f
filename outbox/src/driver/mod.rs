//! What differs between the databases: how a statement is run, and a few words of SQL.

#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::{Database, Result};

/// A database that an [`Outbox`](crate::Outbox) can use: sqlx's `Postgres` or `Sqlite`.
///
/// For any other, implement [`UnitOfWork`](servicebus_processor::unit_of_work::UnitOfWork).
pub trait Driver: Primitives {}

impl<DB: Primitives> Driver for DB {}

/// The calls into sqlx, whose generic forms would need a page of bounds on every function.
pub trait Primitives: Database {
    /// The numbered SQL files, from version 1. `{schema}` stands before each table's name.
    const MIGRATIONS: &'static [&'static str];

    fn dialect<'a>(
        connection: &'a mut Self::Connection,
        schema: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Box<dyn Dialect>>>;

    /// Runs any number of statements in one round trip, and counts the rows that they affected.
    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<u64>>;

    fn fetch(
        connection: &mut Self::Connection,
        sql: String,
    ) -> BoxFuture<'_, Result<Vec<Self::Row>>>;

    /// Runs a statement that takes the fields of `row` as its parameters.
    fn insert(
        connection: &mut Self::Connection,
        sql: String,
        row: NewRow,
    ) -> BoxFuture<'_, Result<()>>;

    fn number(row: &Self::Row, column: usize) -> Result<Option<i64>>;

    fn text(row: &Self::Row, column: usize) -> Result<Option<String>>;

    fn bytes(row: &Self::Row, column: usize) -> Result<Vec<u8>>;
}

/// A message for the relay.
pub struct NewRow {
    pub lane: i16,
    pub session_hash: Option<i64>,
    pub destination: String,
    pub message: Vec<u8>,
}

/// SQL for one database. Values are written into the text, so that several statements can share a
/// round trip and none needs to be prepared, which not every PgBouncer allows.
pub trait Dialect: Send + Sync {
    /// What stands before a table's name.
    fn qualifier(&self) -> &str;

    /// Whether a transaction keeps all others from writing.
    fn has_one_writer(&self) -> bool;

    fn blob(&self, bytes: &[u8]) -> String;

    fn text(&self, text: &str) -> String;

    /// The time that is so many seconds from now, by the database's clock.
    fn time(&self, seconds: f64) -> String;

    /// The whole milliseconds since the time in `column`.
    fn age(&self, column: &str) -> String;

    /// Begins one of the outbox's own transactions, which may be `idle` for so long.
    fn begin(&self, idle: Duration) -> String;

    /// Gives a row if it could take the lock with this number, which lasts for the transaction.
    fn try_lock(&self, number: i16) -> String;

    /// Waits for the lock of the session with this key, which lasts for the transaction.
    fn lock_session(&self, key: &[u8]) -> String;

    /// Waits until nobody else is making the tables, and then gives a row if they exist.
    fn find_tables(&self) -> [String; 2];

    /// Makes the schema, if it is missing.
    fn make_schema(&self) -> String;

    /// Begins a handler's transaction, ready for its claim. The database notes `mask`.
    fn begin_work(&self, mask: &[u8], claim_timeout: Duration, idle: Duration) -> String;

    /// Follows the claim. From here to the [probe](Self::probe), a `COMMIT` fails.
    fn guard(&self) -> String;

    /// Fails unless the guarded transaction is still open, and no statement has aborted it.
    fn probe(&self) -> &'static str;

    /// The mask that the transaction began with.
    fn mask(&self) -> &'static str;

    /// Commits in the round trip of the statements before it. sqlx's rollback, which follows the
    /// drop, then does nothing.
    fn commit(&self) -> &'static str;
}

/// A name as SQL, whatever characters it has.
pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The methods of [`Primitives`] that read the same for every database.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
macro_rules! primitives {
    () => {
        fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, Result<u64>> {
            let running =
                sqlx::Executor::execute(connection, sqlx::raw_sql(sqlx::AssertSqlSafe(sql)));
            Box::pin(async { Ok(running.await?.rows_affected()) })
        }

        fn fetch(
            connection: &mut Self::Connection,
            sql: String,
        ) -> BoxFuture<'_, Result<Vec<Self::Row>>> {
            sqlx::Executor::fetch_all(connection, sqlx::raw_sql(sqlx::AssertSqlSafe(sql)))
        }

        fn insert(
            connection: &mut Self::Connection,
            sql: String,
            row: super::NewRow,
        ) -> BoxFuture<'_, Result<()>> {
            let query = sqlx::query(sqlx::AssertSqlSafe(sql)).bind(row.lane).bind(row.session_hash);
            let query = query.bind(row.destination).bind(row.message);
            Box::pin(async { query.execute(connection).await.map(drop) })
        }

        fn number(row: &Self::Row, column: usize) -> Result<Option<i64>> {
            sqlx::Row::try_get_unchecked(row, column)
        }

        fn text(row: &Self::Row, column: usize) -> Result<Option<String>> {
            sqlx::Row::try_get_unchecked(row, column)
        }

        fn bytes(row: &Self::Row, column: usize) -> Result<Vec<u8>> {
            Ok(sqlx::Row::try_get::<Option<_>, _>(row, column)?.unwrap_or_default())
        }
    };
}
#[cfg(any(feature = "postgres", feature = "sqlite"))]
use primitives;
