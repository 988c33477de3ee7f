//! Deleting what is no longer needed: outputs that were sent, and rows that have expired.

use std::{mem, sync::Arc, time::Duration};

use parking_lot::Mutex;
use servicebus_message::Error;
use tokio::{sync::Notify, time::sleep};

use crate::Driver;
use crate::inbox::{Identity, UNSENT};
use crate::store::{EXPIRY_LOCK, PATIENCE, Store, list};

const EXPIRY_PAUSE: Duration = Duration::from_secs(60);
const EXPIRY_BATCH: u64 = 5000;
/// A row outlives the retention by this, since the database's clock is not the broker's.
const CLOCK_MARGIN: Duration = Duration::from_secs(3600);
/// Outputs that wait for a dead letter's replay are kept for so many times the retention.
const OUTPUTS_RETENTIONS: u32 = 10;

/// For how long deletions gather, to share one statement.
const GATHERING: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const DELETE_BATCH: usize = 1000;
/// Past this, a row stays as it would after a crash.
const MAX_WAITING: usize = 100_000;

pub(crate) struct Upkeep<DB: Driver> {
    store: Arc<Store<DB>>,
    retention: Duration,
    /// The inputs that are completed, and whose outputs may still be stored.
    waiting: Mutex<Vec<Identity>>,
    has_waiting: Notify,
    /// Held while deletions are under way, so that a flush also waits for those.
    deleting: tokio::sync::Mutex<()>,
}

impl<DB: Driver> Upkeep<DB> {
    pub(crate) fn new(store: Arc<Store<DB>>, retention: Duration) -> Self {
        let (waiting, has_waiting, deleting) = Default::default();
        Self { store, retention, waiting, has_waiting, deleting }
    }

    pub(crate) async fn run(self: Arc<Self>) {
        tokio::select! {
            () = self.store.pool().close_event() => {}
            _ = async { tokio::join!(self.keep_deleting(), self.keep_expiring()) } => {}
        }
    }

    pub(crate) fn delete_soon(&self, completed: Identity) {
        self.queue([completed]);
    }

    /// Tells whether it could. What it could not delete goes on waiting.
    pub(crate) async fn delete_now(&self) -> bool {
        let _alone = self.deleting.lock().await;
        let completed = mem::take(&mut *self.waiting.lock());
        for (done, batch) in completed.chunks(DELETE_BATCH).enumerate() {
            if let Err(error) = self.delete(batch).await {
                tracing::warn!(%error, "cannot delete the outputs that were sent");
                self.queue(completed[done * DELETE_BATCH..].iter().copied());
                return false;
            }
        }
        true
    }

    fn queue(&self, completed: impl IntoIterator<Item = Identity>) {
        let mut waiting = self.waiting.lock();
        let room = MAX_WAITING.saturating_sub(waiting.len());
        waiting.extend(completed.into_iter().take(room));
        self.has_waiting.notify_one();
    }

    async fn keep_deleting(&self) {
        loop {
            self.has_waiting.notified().await;
            sleep(GATHERING).await;
            if !self.delete_now().await {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// The origin has to match: a sender's duplicate is completed without sending the outputs.
    async fn delete(&self, completed: &[Identity]) -> Result<(), Error> {
        let Store { sql, outputs, states, .. } = &*self.store;
        let sessions = list(completed.iter().filter_map(|input| Some(sql.blob(&input.session?))));
        let keys = list(completed.iter().map(|input| sql.blob(&input.key)));
        let origins = list(completed.iter().map(|input| sql.blob(&input.origin)));
        let mut transaction = self.store.begin().await?;
        let matching = format!("inbox_key IN ({keys}) AND origin IN ({origins})");
        transaction.run(format!("DELETE FROM {outputs} WHERE {matching}")).await?;
        if !sessions.is_empty() {
            let matching = format!("session IN ({sessions}) AND origin IN ({origins})");
            transaction.run(format!("DELETE FROM {states} WHERE {matching}")).await?;
        }
        transaction.commit().await
    }

    async fn keep_expiring(&self) {
        loop {
            match self.expire_some().await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "cannot delete the inbox's expired rows"),
            }
            sleep(EXPIRY_PAUSE).await;
        }
    }

    /// Tells whether more may have expired.
    async fn expire_some(&self) -> Result<bool, Error> {
        let Store { inbox, outputs, .. } = &*self.store;
        let Some(mut transaction) = self.store.begin_locked(EXPIRY_LOCK, PATIENCE).await? else {
            return Ok(false);
        };
        let end = self.store.ago(self.retention * OUTPUTS_RETENTIONS);
        let expired = format!(
            "DELETE FROM {outputs} WHERE inbox_key IN (SELECT inbox_key FROM {outputs} \
               WHERE at < {end} AND state <> {UNSENT} LIMIT {EXPIRY_BATCH})"
        );
        let left_over = transaction.run(expired).await?;
        let end = self.store.ago(self.retention + CLOCK_MARGIN);
        let expired = format!(
            "DELETE FROM {inbox} WHERE key IN (SELECT key FROM {inbox} i WHERE at < {end} \
               AND NOT EXISTS (SELECT 1 FROM {outputs} WHERE inbox_key = i.key) \
               ORDER BY at LIMIT {EXPIRY_BATCH})"
        );
        let forgotten = transaction.run(expired).await?;
        transaction.commit().await?;
        if left_over > 0 {
            tracing::info!(rows = left_over, "deleted outputs whose input never came again");
        }
        Ok(left_over.max(forgotten) == EXPIRY_BATCH)
    }
}
