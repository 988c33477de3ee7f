//! A processor's transactions: its settlements with their sends and their session's state.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join_all, try_join_all};
use servicebus_amqp_receiver::Management;
use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_settlement::{Advice, Settler};
use servicebus_tracing_glue::EntityTelemetry;
use tokio::time::Instant;

use super::in_flight::InFlight;
use super::spares::Spares;
use super::steps::{Disposition, Steps, batches, check_send_count, explain_failed_commit, prepare};
use crate::client::partitions::key_of_partition;
use crate::send::{Outgoing, Prepared, Senders};

/// What takes effect together, or not at all.
pub(crate) struct Commit {
    pub(crate) sends: Vec<Outgoing>,
    /// The session's new state, if it is to change.
    pub(crate) state: Option<Option<Bytes>>,
    pub(crate) dispositions: Vec<Disposition>,
    pub(crate) settler: Arc<dyn Settler>,
}

pub(crate) struct Committer {
    entity: Entity,
    telemetry: EntityTelemetry,
    spares: Arc<Spares>,
    in_flight: InFlight,
    /// Whether the broker has ever declared a transaction.
    is_proven: AtomicBool,
}

impl Committer {
    pub(crate) fn new(
        entity: &Entity,
        management: Arc<Management>,
        telemetry: EntityTelemetry,
    ) -> Self {
        let (entity, spares) = (entity.clone(), Spares::new(management));
        Self {
            entity,
            telemetry,
            spares,
            in_flight: InFlight::default(),
            is_proven: AtomicBool::new(false),
        }
    }

    /// Fails if the broker has no transactions.
    pub(crate) async fn prove(&self) -> Result<(), Error> {
        if !self.is_proven.load(Relaxed) {
            self.spares.stock().await?;
            self.is_proven.store(true, Relaxed);
        }
        Ok(())
    }

    /// A transient fault starts the work again in a new transaction. The settlements are in it, and a
    /// lock token settles once, so no work can take effect twice.
    pub(crate) async fn commit(
        &self,
        senders: &Senders,
        mut commit: Commit,
        lost: BoxFuture<'_, Error>,
    ) -> Result<Instant, Error> {
        check_send_count(commit.sends.len())?;
        let lost = lost.shared();
        let _room = unless(lost.clone(), self.in_flight.enter(&commit.sends).map(Ok)).await?;
        let key = commit.dispositions.first().and_then(|first| key_of_partition(&first.message));
        let sends = prepare(senders, std::mem::take(&mut commit.sends), &self.entity, key)?;
        let (commit, sends, lost) = (&commit, &sends[..], &lost);
        let retry = &senders.client.retry;
        let run = |in_batches| {
            retry.run_paced(move || self.attempt(commit, sends, in_batches, lost.clone()))
        };
        let has_batches = sends.iter().any(|it| it.messages.len() > 1);
        let committed = match run(true).await {
            // A partitioned entity takes no batch whose messages have different keys.
            Err(error) if error.kind() == ErrorKind::NotAllowed && has_batches => run(false).await,
            committed => committed,
        };
        committed.map_err(|error| if sends.is_empty() { error } else { self.name_the_limit(error) })
    }

    pub(crate) fn clear(&self) {
        self.spares.clear();
    }

    async fn attempt(
        &self,
        commit: &Commit,
        sends: &[Prepared],
        in_batches: bool,
        lost: Shared<BoxFuture<'_, Error>>,
    ) -> Result<Instant, Error> {
        let steps = unless(lost, self.up_to_commit(commit, sends, in_batches)).await?;
        let sent = Instant::now();
        steps.commit().await.map(|()| sent).map_err(|error| match error.kind() {
            // It may still be on its way, and a second try would wait behind it.
            ErrorKind::OutcomeUnknown => explain_failed_commit(error).lasting(),
            _ => explain_failed_commit(error),
        })
    }

    /// Takes one round trip, once the links are attached and a transaction is declared ahead.
    async fn up_to_commit(
        &self,
        commit: &Commit,
        sends: &[Prepared],
        in_batches: bool,
    ) -> Result<Steps, Error> {
        // With every link attached, the messages leave in their order.
        let batches = try_join_all(sends.iter().map(|it| batches(it, in_batches))).await?;
        let (steps, settler) =
            (Steps::new(self.spares.take().await?, self.telemetry.clone()), &*commit.settler);
        let (settled, stored, sent) = tokio::join!(
            biased;
            join_all(commit.dispositions.iter().map(|it| steps.settle(it, settler))),
            join_all(commit.state.iter().map(|state| steps.set_state(settler, state.clone()))),
            join_all(sends.iter().zip(&batches).map(|(messages, batches)| steps.send(messages, batches))),
        );
        let errors = settled.into_iter().chain(stored).chain(sent).filter_map(Result::err);
        // One refusal can fail the steps behind it, and it is the one to tell of.
        let Some(error) = errors.min_by_key(Error::is_transient) else {
            return Ok(steps);
        };
        // A broker that has forgotten this transaction has forgotten those declared with it.
        if error.is_transient() && error.kind() != ErrorKind::Busy {
            self.spares.clear();
        }
        // A failure to roll back changes nothing: what is never committed never takes effect.
        drop(steps.rollback().await);
        Err(error)
    }

    /// The broker's own words do not say that the input's entity is meant.
    fn name_the_limit(&self, error: Error) -> Error {
        let via = self.entity.name();
        match error.kind() {
            ErrorKind::NotAllowed if error.to_string().contains("or partitions") => {
                Advice::Permanent.attach(error.context(format_args!(
                    "a transaction lies in one partition of {via:?}, so it can send there only with \
                     its input's session id or partition key"
                )))
            }
            ErrorKind::QuotaExceeded | ErrorKind::EntityDisabled => error.context(format_args!(
                "with atomic(), every send passes through {via:?}, which must have room and take sends"
            )),
            _ => error,
        }
    }
}

async fn unless<T>(
    lost: impl Future<Output = Error>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        loss = lost => Err(loss),
        result = work => result,
    }
}
