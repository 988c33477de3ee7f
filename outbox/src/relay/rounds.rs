//! One round: take a lock, read rows, send them, and write down what became of each.
//!
//! The lock ends with its transaction, so a relay that dies leaves nothing to recover.

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

use super::Shared;
use super::table::{self, Pending, REFUSED};
use crate::Driver;
use crate::store::{PATIENCE, Transaction};

/// A lane waits so long for a slow destination, whose rows are then set aside. Each further
/// attempt gets as much again, so that a large message gets through a slow link in the end.
const FIRST_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Tells whether the lane had rows.
pub(super) async fn send_lane<DB: Driver>(shared: &Shared<DB>, lane: i16) -> Result<bool, Error> {
    let store = shared.outbox.store();
    let Some(mut transaction) = store.begin_locked(lane, FIRST_TIMEOUT + PATIENCE).await? else {
        return Ok(false);
    };
    let (rows, behind) = table::read_lane(store, &mut transaction, lane).await?;
    if rows.is_empty() && behind.is_empty() {
        return Ok(false);
    }
    send(shared, transaction, lane, rows, behind).await.map(|_| true)
}

/// First `releases` the sessions that nothing holds up any more. If there are none, it tries the
/// refused rows that are due. Tells whether a row has gone on.
pub(super) async fn retry<DB: Driver>(shared: &Shared<DB>, releases: bool) -> Result<bool, Error> {
    let store = shared.outbox.store();
    let idle = LONGEST_TIMEOUT + PATIENCE;
    if releases && let Some(mut transaction) = store.begin_locked(REFUSED, idle).await? {
        let released = table::release(store, &mut transaction).await?;
        transaction.commit().await?;
        if released > 0 {
            return Ok(true);
        }
    }
    let Some(mut transaction) = store.begin_locked(REFUSED, idle).await? else {
        return Ok(false);
    };
    let rows = table::read_due(store, &mut transaction).await?;
    Ok(!rows.is_empty() && send(shared, transaction, REFUSED, rows, Vec::new()).await? > 0)
}

/// Gives the number of rows that were sent.
async fn send<DB: Driver>(
    shared: &Shared<DB>,
    transaction: Transaction<DB>,
    lane: i16,
    rows: Vec<Pending>,
    behind: Vec<i64>,
) -> Result<usize, Error> {
    let store = shared.outbox.store();
    // SQLite's lock would keep every handler waiting for the broker too.
    let transaction = (!store.sql.has_one_writer()).then_some(transaction);
    let attempts = rows.iter().map(|row| row.attempts).max().unwrap_or_default();
    let timeout = FIRST_TIMEOUT.saturating_mul(attempts.saturating_add(1)).min(LONGEST_TIMEOUT);

    shared.status.lock().in_flight += rows.len();
    let mut fates = shared.senders.send(&rows, Instant::now() + timeout).await;
    fates.behind.extend(behind);
    let recording = async {
        let transaction = match transaction {
            Some(transaction) => transaction,
            None => store.begin().await?,
        };
        table::record(store, transaction, lane, &fates).await
    };
    let recorded = recording.await;
    if let Some(first) = fates.refused.first() {
        let (rows, error) = (fates.refused.len(), &first.error);
        tracing::warn!(rows, %error, "the relay could not send a message, and will try again");
    }
    let mut status = shared.status.lock();
    status.in_flight -= rows.len();
    status.sent += fates.sent.len() as u64;
    recorded.map(|()| fates.sent.len())
}
