//! PostgreSQL. Every setting and lock ends with its transaction, as PgBouncer's pooling needs.

use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::{PgConnection, Postgres, Result};

use super::{Dialect, Primitives, primitives, quoted};
use crate::{digest::digest, store::MIGRATION_LOCK};

/// A queue's size changes faster than its statistics, so the planner is left only the indexes.
const BY_INDEX: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; \
    SET LOCAL enable_sort = off; SET LOCAL enable_hashjoin = off; \
    SET LOCAL enable_mergejoin = off; SET LOCAL jit = off;";

const SETTINGS: &str = "SELECT current_schema()::text, current_setting('lock_timeout'), \
    current_setting('idle_in_transaction_session_timeout'), \
    current_setting('synchronous_commit'), current_setting('bytea_output')";

impl Primitives for Postgres {
    const MIGRATIONS: &'static [&'static str] = &[include_str!("../../sql/postgres/1.sql")];

    fn dialect<'a>(
        connection: &'a mut PgConnection,
        schema: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Box<dyn Dialect>>> {
        Box::pin(async move {
            let rows = Self::fetch(connection, SETTINGS.into()).await?;
            let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
            let setting = |column| Self::text(row, column).map(Option::unwrap_or_default);
            let schema = schema.map(str::to_owned).or(Self::text(row, 0)?).ok_or_else(|| {
                sqlx::Error::Configuration("no schema in the search path exists".into())
            })?;
            let mut begin = "BEGIN ISOLATION LEVEL READ COMMITTED;".to_owned();
            if setting(3)? == "off" {
                // A commit that a crash undoes would leave outputs without their writes.
                begin += "SET LOCAL synchronous_commit = on;";
            }
            if setting(4)? != "hex" {
                begin += "SET LOCAL bytea_output = hex;";
            }
            Ok(Box::new(Sql {
                qualifier: quoted(&schema) + ".",
                lock_space: i32::from_be_bytes(digest(&[b"servicebus", schema.as_bytes()])),
                own_lock_timeout: setting(1)?,
                has_own_idle_timeout: setting(2)? != "0",
                schema,
                begin,
            }) as _)
        })
    }

    primitives!();
}

struct Sql {
    schema: String,
    qualifier: String,
    /// The first half of each advisory lock's key.
    lock_space: i32,
    /// What the pool's connections are set to, and a handler's statements go on to get.
    own_lock_timeout: String,
    has_own_idle_timeout: bool,
    begin: String,
}

fn set_timeout(name: &str, timeout: Duration) -> String {
    format!("SET LOCAL {name} = {};", timeout.as_millis().clamp(1, i32::MAX as u128))
}

fn set_idle_timeout(timeout: Duration) -> String {
    set_timeout("idle_in_transaction_session_timeout", timeout)
}

impl Dialect for Sql {
    fn qualifier(&self) -> &str {
        &self.qualifier
    }

    fn has_one_writer(&self) -> bool {
        false
    }

    /// Its place gives it its type. A cast would cost the server a look-up for each value.
    fn blob(&self, bytes: &[u8]) -> String {
        ["E'\\\\x", &hex::encode(bytes), "'"].concat()
    }

    fn text(&self, text: &str) -> String {
        format!("convert_from({}, 'UTF8')", self.blob(text.as_bytes()))
    }

    fn time(&self, seconds: f64) -> String {
        format!("statement_timestamp() + interval '{seconds:.3} seconds'")
    }

    fn age(&self, column: &str) -> String {
        format!("(extract(epoch FROM now() - {column}) * 1000)::bigint")
    }

    fn begin(&self, idle: Duration) -> String {
        format!("{} {BY_INDEX} {}", self.begin, set_idle_timeout(idle))
    }

    fn try_lock(&self, number: i16) -> String {
        format!("SELECT 1 WHERE pg_try_advisory_xact_lock({}, {number})", self.lock_space)
    }

    fn lock_session(&self, key: &[u8]) -> String {
        let number = i64::from_be_bytes(digest(&[self.schema.as_bytes(), key]));
        format!("SELECT pg_advisory_xact_lock('{number}'::bigint);")
    }

    fn find_tables(&self) -> [String; 2] {
        let schema = self.text(&self.schema);
        [
            format!("SELECT pg_advisory_xact_lock({}, {MIGRATION_LOCK})", self.lock_space),
            format!(
                "SELECT 1 FROM pg_catalog.pg_tables \
                 WHERE schemaname = {schema} AND tablename = 'servicebus_version'"
            ),
        ]
    }

    /// `IF NOT EXISTS` would ask for the right to make a schema even where there is one.
    fn make_schema(&self) -> String {
        format!(
            "SELECT set_config('servicebus.schema', {}, true); \
             DO $$ DECLARE wanted text := current_setting('servicebus.schema'); BEGIN \
               IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = wanted) THEN \
                 EXECUTE format('CREATE SCHEMA %I', wanted); \
               END IF; \
             END $$;",
            self.text(&self.schema)
        )
    }

    fn begin_work(&self, mask: &[u8], claim_timeout: Duration, idle: Duration) -> String {
        let idle = if self.has_own_idle_timeout { String::new() } else { set_idle_timeout(idle) };
        let (wait, mask) = (set_timeout("lock_timeout", claim_timeout), hex::encode(mask));
        format!("{} {idle} {wait} SET LOCAL servicebus.mask = '{mask}';", self.begin)
    }

    /// A commit evaluates each cursor that is `WITH HOLD`, and this one's query fails.
    fn guard(&self) -> String {
        format!(
            "SET LOCAL lock_timeout = '{}'; DECLARE servicebus_guard NO SCROLL CURSOR WITH HOLD \
             FOR SELECT current_setting('a handler must leave the commit to the outbox');",
            self.own_lock_timeout
        )
    }

    fn probe(&self) -> &'static str {
        "CLOSE servicebus_guard;"
    }

    fn mask(&self) -> &'static str {
        "decode(current_setting('servicebus.mask'), 'hex')"
    }

    /// The empty transaction's rollback travels with the ping that the pool sends anyway.
    fn commit(&self) -> &'static str {
        "COMMIT AND CHAIN"
    }
}
