//! The handle that users hold.

use std::{fmt, sync::Arc};

use servicebus_message::{BoxError, Entity, Error, ErrorKind, Message, clock, copies, names};
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::unit_of_work::{Claim, Input, PendingState, Session, UnitOfWork, Work};
use servicebus_processor::{MessageContext, ServiceBusClient, async_trait};
use sqlx::{Pool, Transaction};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::inbox::{self, Identity, OpenWork, Rules, states};
use crate::store::{PATIENCE, Store, within};
use crate::upkeep::Upkeep;
use crate::{Driver, HandlerTransaction, OutboxBuilder, Relay, relay};

/// An inbox and an outbox in one database. It is cheap to clone, and any number of processors of one
/// namespace may have it as their [`unit_of_work`](servicebus_processor::ProcessorBuilder::unit_of_work).
///
/// Each running handler holds one of the pool's connections. Handlers leave the last one free, and
/// wait their turn if the concurrency is greater than that allows.
///
/// A commit has to be durable: a failover to an asynchronous replica can undo one, and so can a
/// power cut under SQLite's `synchronous = NORMAL`.
pub struct Outbox<DB: Driver>(Arc<Inner<DB>>);

struct Inner<DB: Driver> {
    store: Arc<Store<DB>>,
    rules: Rules,
    upkeep: Arc<Upkeep<DB>>,
    /// Changes with each commit that may have left rows for a relay.
    commits: watch::Sender<()>,
    _upkeep_task: AbortOnDropHandle<()>,
}

impl<DB: Driver> Outbox<DB> {
    /// An outbox with the default settings. See [`OutboxBuilder::build`].
    pub async fn new(pool: Pool<DB>) -> Result<Self, Error> {
        Self::builder().build(pool).await
    }

    /// An outbox with settings of your own.
    pub fn builder() -> OutboxBuilder<DB> {
        OutboxBuilder::new()
    }

    pub(crate) fn start(store: Store<DB>, rules: Rules) -> Self {
        let store = Arc::new(store);
        let upkeep = Arc::new(Upkeep::new(store.clone(), rules.retention));
        let task = AbortOnDropHandle::new(tokio::spawn(upkeep.clone().run()));
        let commits = watch::Sender::new(());
        Self(Arc::new(Inner { store, rules, upkeep, commits, _upkeep_task: task }))
    }

    /// The handler's transaction, which holds its message's inbox row. It is committed if the handler
    /// succeeds, and rolled back otherwise.
    ///
    /// One caller has it at a time, and the messages of a batch share it. A statement that fails
    /// aborts it on PostgreSQL, even if the handler goes on. To get past an error, run the statement
    /// in a nested transaction, from sqlx's `begin`.
    pub async fn transaction(
        &self,
        context: &MessageContext,
    ) -> Result<HandlerTransaction<DB>, Error> {
        let work = context.work::<OpenWork<DB>>().filter(|work| work.is_in(&self.0.store));
        let text = "this handler has no transaction: its attempt has ended, or its processor was \
                    not given this outbox with `unit_of_work`";
        work.ok_or_else(|| Error::new(ErrorKind::NotAllowed, text))?.lend().await
    }

    /// Notes a message for the queue or topic `to`. A [`Relay`] sends it if, and only if,
    /// `transaction` commits. In a handler, use `context.send`.
    ///
    /// It gets its trace now, and an id unless you set one, and keeps both if it is sent again.
    /// A dead letter that goes home unchanged is a replay's copy.
    /// Messages of one session, or with one partition key, first arrive in the order of noting.
    /// Transactions that overlap have an order only if they lock something in common before this.
    pub async fn send(
        &self,
        transaction: &mut Transaction<'_, DB>,
        to: impl Into<Entity>,
        message: impl Into<Message>,
    ) -> Result<(), Error> {
        let to = to.into();
        to.check_destination()?;
        let mut message = copies::noted_for(message.into(), &to, || Some(clock::new_message_id()));
        if message.property(names::TRACEPARENT).is_none() {
            TraceContext::current().inject(&mut message);
        }
        let (sql, row) = relay::insertion(&self.0.store, to, message)?;
        within(PATIENCE, DB::insert(transaction, sql, row)).await
    }

    /// Commits `transaction`, and wakes this process's relay. After a plain commit a relay finds the
    /// messages within a second.
    ///
    /// As with a plain commit, PostgreSQL rolls back without an error if a statement has failed.
    pub async fn commit(&self, transaction: Transaction<'_, DB>) -> Result<(), Error> {
        within(PATIENCE, transaction.commit()).await?;
        self.0.commits.send_replace(());
        Ok(())
    }

    /// A relay that sends through `client`, for a [`Host`](servicebus_processor::Host) to run.
    pub fn relay(&self, client: &ServiceBusClient) -> Relay<DB> {
        Relay::new(self.clone(), client.clone())
    }

    pub(crate) fn store(&self) -> &Store<DB> {
        &self.0.store
    }

    pub(crate) fn commits(&self) -> &watch::Sender<()> {
        &self.0.commits
    }
}

#[async_trait]
impl<DB: Driver> UnitOfWork for Outbox<DB> {
    async fn begin(&self, inputs: &[Input]) -> Result<(Arc<dyn Work>, Vec<Claim>), BoxError> {
        let (work, claims) = inbox::begin(&self.0.store, &self.0.rules, inputs).await?;
        Ok((Arc::new(work), claims))
    }

    fn completed(&self, input: &Input) {
        if let Ok(identity) = Identity::of(input, &self.0.rules) {
            self.0.upkeep.delete_soon(identity);
        }
    }

    async fn pending_state(&self, session: &Session) -> Result<Option<PendingState>, BoxError> {
        states::pending(&self.0.store, &self.0.rules, session).await
    }

    async fn state_stored(&self, session: &Session, state: &PendingState) -> Result<(), BoxError> {
        states::forget(&self.0.store, session, &state.commit).await
    }

    async fn flush(&self) {
        self.0.upkeep.delete_now().await;
    }
}

impl<DB: Driver> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Driver> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("database", &DB::NAME).finish_non_exhaustive()
    }
}
