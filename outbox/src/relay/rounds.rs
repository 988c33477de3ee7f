//! One round: take a lock, read rows, send them, and write down what became of each.
//!
//! The lock ends with its transaction, so a relay that dies leaves nothing to recover.

use std::{collections::BTreeMap, time::Duration};

use servicebus_message::Error;
use tokio::time::Instant;

use super::Shared;
use super::table::{self, Pending, REFUSED};
use crate::Driver;
use crate::store::{PATIENCE, RETRY_LOCK, Store, Transaction};

/// A lane waits so long, once, for a slow destination, whose rows are then set aside. Each further
/// attempt gets as much again, so that a large message gets through a slow link in the end.
const FIRST_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(120);
const TIME_TO_RECORD: Duration = Duration::from_secs(5);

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
    // SQLite's lock would keep every handler waiting for the broker too.
    let transaction = (!store.sql.has_one_writer()).then_some(transaction);
    send(shared, transaction, lane, rows, behind).await.map(|_| true)
}

/// Lets the sessions go on that nothing holds up any more, and tells whether there were any.
pub(super) async fn release<DB: Driver>(store: &Store<DB>) -> Result<bool, Error> {
    let Some(mut transaction) = store.begin_locked(RETRY_LOCK, PATIENCE).await? else {
        return Ok(false);
    };
    let released = table::release(store, &mut transaction).await?;
    transaction.commit().await?;
    Ok(released > 0)
}

/// Takes the refused rows that are due, for at `most` so many destinations that are not `busy`.
///
/// They are put off for as long as their retry may take, so that no lock has to wait for a broker.
pub(super) async fn take_due<DB: Driver>(
    store: &Store<DB>,
    busy: &[String],
    most: usize,
) -> Result<BTreeMap<String, Vec<Pending>>, Error> {
    let mut due = BTreeMap::<_, Vec<_>>::new();
    let Some(mut transaction) = store.begin_locked(RETRY_LOCK, PATIENCE).await? else {
        return Ok(due);
    };
    for row in table::read_due(store, &mut transaction, busy).await? {
        let to = row.to.path();
        if due.len() < most || due.contains_key(&to) {
            due.entry(to).or_default().push(row);
        }
    }
    let put_off = |rows: &Vec<_>| table::put_off(store, rows, timeout(rows) + TIME_TO_RECORD);
    transaction.run(String::from_iter(due.values().map(put_off)) + store.sql.commit()).await?;
    Ok(due)
}

/// Tells whether one of the rows that [`take_due`] gave has gone on.
pub(super) async fn retry<DB: Driver>(
    shared: &Shared<DB>,
    rows: Vec<Pending>,
) -> Result<bool, Error> {
    Ok(send(shared, None, REFUSED, rows, Vec::new()).await? > 0)
}

fn timeout(rows: &[Pending]) -> Duration {
    let attempts = rows.iter().map(|row| row.attempts).max().unwrap_or_default();
    FIRST_TIMEOUT.saturating_mul(attempts.saturating_add(1)).min(LONGEST_TIMEOUT)
}

/// Gives the number of rows that were sent.
async fn send<DB: Driver>(
    shared: &Shared<DB>,
    transaction: Option<Transaction<DB>>,
    lane: i16,
    rows: Vec<Pending>,
    behind: Vec<i64>,
) -> Result<usize, Error> {
    let store = shared.outbox.store();
    shared.status.lock().in_flight += rows.len();
    let mut fates =
        shared.senders.send(&rows, Instant::now() + timeout(&rows), lane == REFUSED).await;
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
