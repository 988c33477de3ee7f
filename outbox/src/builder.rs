//! An outbox's settings.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use servicebus_message::{BoxError, Error, ErrorKind};
use servicebus_processor::unit_of_work::Input;
use sqlx::Pool;

use crate::{Driver, Outbox, inbox::Rules, schema, store::Store};

const DAY: Duration = Duration::from_secs(86_400);
/// A clock that is wrong by less than this then can't refuse every message as too old.
const MIN_RETENTION: Duration = Duration::from_secs(3600);
/// Ten times this still reaches back to a time that the databases can state.
const MAX_RETENTION: Duration = DAY.saturating_mul(36_500);

/// Settings for an [`Outbox`], from [`Outbox::builder`]. All instances should have the same.
#[must_use = "a builder does nothing until it is built"]
pub struct OutboxBuilder<DB> {
    schema: Option<String>,
    rules: Rules,
    driver: PhantomData<fn() -> DB>,
}

impl<DB: Driver> OutboxBuilder<DB> {
    pub(crate) fn new() -> Self {
        let rules = Rules {
            key: None,
            retention: 7 * DAY,
            accepts_old_messages: false,
            claim_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(300),
        };
        Self { schema: None, rules, driver: PhantomData }
    }

    /// For how long the inbox knows a message, from an hour to a century. The default is 7 days.
    ///
    /// An unknown message that was first enqueued before that may have been handled and forgotten,
    /// so it is dead-lettered as `TooOldForInbox`. Raising this brings no expired row back.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.rules.retention = retention;
        self
    }

    /// Handles messages that are older than the [retention](Self::retention), perhaps a second time.
    pub fn accept_old_messages(mut self) -> Self {
        self.rules.accepts_old_messages = true;
        self
    }

    /// Knows a message by what `key` gives, in place of its original id. Each queue or subscription
    /// still has keys of its own. An error dead-letters the message as `NoInboxKey`.
    ///
    /// It is not asked in a dead-letter queue, where each death is a message of its own.
    ///
    /// ```
    /// # fn with<DB: servicebus_outbox::Driver>(builder: servicebus_outbox::OutboxBuilder<DB>) {
    /// let builder = builder.key(|input| {
    ///     Ok(input.message().property("payment-id").ok_or("no payment id")?.to_string())
    /// });
    /// # }
    /// ```
    pub fn key(
        mut self,
        key: impl Fn(&Input) -> Result<String, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.rules.key = Some(Arc::new(key));
        self
    }

    /// How long a message waits for a handler that holds its key or its session, before that attempt
    /// fails. It also limits the wait in [`Outbox::transaction`]. The default is 30 s.
    pub fn claim_timeout(mut self, timeout: Duration) -> Self {
        self.rules.claim_timeout = timeout;
        self
    }

    /// The SQL that makes the tables, for a database's owner to run.
    ///
    /// The service's own role then needs only `SELECT`, `INSERT`, `UPDATE` and `DELETE` on them.
    pub fn sql(&self) -> Result<String, Error> {
        self.check()?;
        Ok(schema::script::<DB>(self.schema.as_deref()))
    }

    /// Makes the tables or brings them up to date, under a lock, and starts their upkeep.
    pub async fn build(self, pool: Pool<DB>) -> Result<Outbox<DB>, Error> {
        self.check()?;
        let store = Store::open(pool, self.schema.as_deref()).await?;
        let migrated = schema::migrate(&store).await;
        migrated.map_err(|error| error.context("making the outbox's tables"))?;
        Ok(Outbox::start(store, self.rules))
    }

    fn check(&self) -> Result<(), Error> {
        self.schema.as_deref().map_or(Ok(()), schema::check_name)?;
        let fault = if !(MIN_RETENTION..=MAX_RETENTION).contains(&self.rules.retention) {
            "the inbox's retention must be from an hour to a century"
        } else if self.rules.claim_timeout.is_zero() || self.rules.idle_timeout.is_zero() {
            "the outbox's timeouts must be more than zero"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidConfiguration, fault))
    }
}

#[cfg(feature = "postgres")]
impl OutboxBuilder<sqlx::Postgres> {
    /// Keeps the tables in this schema, which is made if it is missing. The name is taken as it is,
    /// capitals included. The default is the first schema of the search path.
    ///
    /// A relay sends all rows of its tables, so services and namespaces need a schema each.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.schema = Some(name.into());
        self
    }

    /// How long a handler may go without a statement before PostgreSQL ends its transaction, which
    /// frees the key that a frozen process holds. The default is 5 minutes.
    ///
    /// It applies unless the pool's connections have an `idle_in_transaction_session_timeout`.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.rules.idle_timeout = timeout;
        self
    }
}

impl<DB> fmt::Debug for OutboxBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutboxBuilder")
            .field("schema", &self.schema)
            .field("retention", &self.rules.retention)
            .finish_non_exhaustive()
    }
}
