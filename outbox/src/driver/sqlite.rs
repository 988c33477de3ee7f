//! SQLite. Each transaction takes the one write lock as it begins, and needs no other.

use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::{Result, Sqlite, SqliteConnection};

use super::{Dialect, Primitives, primitives};

impl Primitives for Sqlite {
    const MIGRATIONS: &'static [&'static str] = &[include_str!("../../sql/sqlite/1.sql")];

    fn dialect<'a>(
        _: &'a mut SqliteConnection,
        _: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Box<dyn Dialect>>> {
        Box::pin(async { Ok(Box::new(Sql) as _) })
    }

    primitives!();
}

struct Sql;

impl Dialect for Sql {
    fn qualifier(&self) -> &str {
        ""
    }

    fn has_one_writer(&self) -> bool {
        true
    }

    fn blob(&self, bytes: &[u8]) -> String {
        format!("X'{}'", hex::encode(bytes))
    }

    fn text(&self, text: &str) -> String {
        format!("CAST({} AS TEXT)", self.blob(text.as_bytes()))
    }

    fn time(&self, seconds: f64) -> String {
        format!("unixepoch('subsec') + {seconds:.3}")
    }

    fn age(&self, column: &str) -> String {
        format!("CAST((unixepoch('subsec') - {column}) * 1000 AS INTEGER)")
    }

    fn begin(&self, _: Duration) -> String {
        "BEGIN IMMEDIATE".into()
    }

    fn try_lock(&self, _: i16) -> String {
        "SELECT 1".into()
    }

    fn lock_session(&self, _: &[u8]) -> String {
        String::new()
    }

    fn find_tables(&self) -> [String; 2] {
        [String::new(), "SELECT 1 FROM sqlite_schema WHERE name = 'servicebus_version'".into()]
    }

    fn make_schema(&self) -> String {
        String::new()
    }

    /// `BEGIN` comes last, since sqlx would not roll back if a statement after it failed.
    fn begin_work(&self, mask: &[u8], _: Duration, _: Duration) -> String {
        format!(
            "CREATE TEMP TABLE IF NOT EXISTS servicebus_guard (id INTEGER PRIMARY KEY, mask BLOB, \
               broken REFERENCES servicebus_guard DEFERRABLE INITIALLY DEFERRED); \
             REPLACE INTO servicebus_guard VALUES (1, {}, NULL); BEGIN IMMEDIATE",
            self.blob(mask)
        )
    }

    /// A commit checks each deferred foreign key, and this one refers to no row.
    fn guard(&self) -> String {
        "UPDATE servicebus_guard SET broken = 0; SAVEPOINT servicebus_guard;".into()
    }

    fn probe(&self) -> &'static str {
        "RELEASE servicebus_guard; UPDATE servicebus_guard SET broken = NULL;"
    }

    fn mask(&self) -> &'static str {
        "(SELECT mask FROM servicebus_guard)"
    }

    fn commit(&self) -> &'static str {
        "COMMIT"
    }
}
