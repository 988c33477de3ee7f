//! The statements on the outbox table.
//!
//! A new row goes in one of sixteen lanes, by its destination and session, and a lane is sent in the
//! order of its ids. What is sent is deleted, so there is no cursor for a late commit to fall behind.
//! A row that can't be sent is set aside in one of two further lanes, where no round has to pass it.

use std::{collections::BTreeMap, time::Duration};

use servicebus_message::{Entity, Error, Message};

use super::sending::Fates;
use crate::digest::digest;
use crate::driver::{Driver, NewRow};
use crate::store::{Row, Store, Transaction, list};
use crate::stored;

const LANES: i16 = 16;
/// The lane of rows that wait for another attempt.
pub(super) const REFUSED: i16 = -1;
/// The lane of rows that wait for an earlier row of their session.
const BEHIND: i16 = -2;

const ROUND_ROWS: usize = 1000;
/// A round ends with the row that takes it past this.
pub(super) const ROUND_BYTES: usize = 4 << 20;
const RELEASE_ROWS: usize = 10_000;
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MAX_ERROR_CHARS: usize = 1000;

/// A row that is about to be sent.
pub(super) struct Pending {
    pub(super) id: i64,
    pub(super) session_hash: Option<i64>,
    pub(super) attempts: u32,
    pub(super) to: Entity,
    pub(super) message: Result<Message, Error>,
    pub(super) size: usize,
}

#[derive(Default)]
pub(super) struct Survey {
    /// Those that have rows to send.
    pub(super) lanes: Vec<i16>,
    pub(super) has_rows_set_aside: bool,
    pub(super) oldest_row: Option<Duration>,
    /// Why the oldest refused row was.
    pub(super) refusal: Option<String>,
}

/// The statement that adds a message, and its parameters.
pub(crate) fn insertion<DB: Driver>(
    store: &Store<DB>,
    to: Entity,
    message: Message,
) -> Result<(String, NewRow), Error> {
    let (destination, session) = (to.path(), message.session_id().or(message.partition_key()));
    let hash = digest(&[destination.to_lowercase().as_bytes(), session.unwrap_or("").as_bytes()]);
    let hash = i64::from_be_bytes(hash) & i64::MAX;
    let (lane, session_hash) = ((hash % i64::from(LANES)) as i16, session.map(|_| hash));
    let message = stored::encode(&[(to, message)], None)?;
    let columns = "lane, session_hash, destination, message";
    let sql = format!("INSERT INTO {} ({columns}) VALUES ($1, $2, $3, $4)", store.outbox);
    Ok((sql, NewRow { lane, session_hash, destination, message }))
}

pub(super) async fn survey<DB: Driver>(store: &Store<DB>) -> Result<Survey, Error> {
    let lanes = list((BEHIND..LANES).map(|lane| format!("({lane})")));
    let first = |column: &str, lane: &str| {
        format!("(SELECT {column} FROM {} WHERE lane = {lane} ORDER BY id LIMIT 1)", store.outbox)
    };
    let sql = format!(
        "WITH lanes (n) AS (VALUES {lanes}) SELECT n, {}, {} FROM lanes",
        first(&store.sql.age("at"), "n"),
        first("'row ' || id || ': ' || error", &REFUSED.to_string())
    );
    let mut survey = Survey::default();
    for row in store.begin().await?.fetch(sql).await? {
        let Some(millis) = row.optional_number(1)? else { continue };
        let age = Duration::from_millis(millis.try_into().unwrap_or_default());
        survey.oldest_row = survey.oldest_row.max(Some(age));
        survey.refusal = row.text(2)?;
        match row.number(0)? as i16 {
            REFUSED | BEHIND => survey.has_rows_set_aside = true,
            lane => survey.lanes.push(lane),
        }
    }
    Ok(survey)
}

/// The lane's first rows: those to send, and the ids of those whose session is held up.
pub(super) async fn read_lane<DB: Driver>(
    store: &Store<DB>,
    transaction: &mut Transaction<DB>,
    lane: i16,
) -> Result<(Vec<Pending>, Vec<i64>), Error> {
    let sql = round(store, &format!("lane = {lane} ORDER BY id"), &is_behind(store));
    let (mut rows, mut behind) = (Vec::new(), Vec::new());
    for row in transaction.fetch(sql).await? {
        match row.optional_number(5)? {
            Some(_) => behind.push(row.number(0)?),
            None => rows.push(pending(&row)?),
        }
    }
    rows.sort_by_key(|row| row.id);
    Ok((rows, behind))
}

/// 1 if an earlier row of the session of the row `o` is set aside, and otherwise `NULL`.
fn is_behind<DB: Driver>(store: &Store<DB>) -> String {
    format!(
        "CASE WHEN o.session_hash IS NOT NULL THEN ( \
           SELECT 1 FROM {} e WHERE e.session_hash = o.session_hash AND e.lane < 0 AND e.id < o.id \
           ORDER BY e.session_hash, e.lane, e.id LIMIT 1) END",
        store.outbox
    )
}

/// The refused rows that are due, but for those to the `busy` destinations.
pub(super) async fn read_due<DB: Driver>(
    store: &Store<DB>,
    transaction: &mut Transaction<DB>,
    busy: &[String],
) -> Result<Vec<Pending>, Error> {
    let now = store.sql.time(0.0);
    let others = busy.iter().map(|to| format!("AND destination <> {} ", store.sql.text(to)));
    let others = String::from_iter(others);
    let due = format!("lane = {REFUSED} AND not_before <= {now} {others}ORDER BY not_before");
    let rows = transaction.fetch(round(store, &due, "0")).await?;
    let mut rows = rows.iter().map(pending).collect::<Result<Vec<_>, _>>()?;
    rows.sort_by_key(|row| row.id);
    Ok(rows)
}

/// The statement that keeps refused `rows` from being due for a while.
pub(super) fn put_off<DB: Driver>(store: &Store<DB>, rows: &[Pending], by: Duration) -> String {
    let (time, ids) = (store.sql.time(by.as_secs_f64()), list(rows.iter().map(|row| row.id)));
    format!(
        "UPDATE {} SET not_before = {time} WHERE lane = {REFUSED} AND id IN ({ids});",
        store.outbox
    )
}

/// Selects the first rows that `which` finds, within a round's limits.
fn round<DB: Driver>(store: &Store<DB>, which: &str, last_column: &str) -> String {
    let columns = "id, session_hash, attempts, destination, message";
    format!(
        "SELECT {columns}, {last_column} FROM ( \
           SELECT {columns}, sum(length(message)) OVER (ORDER BY id) - length(message) AS bytes \
           FROM (SELECT {columns} FROM {} WHERE {which} LIMIT {ROUND_ROWS}) head \
         ) o WHERE bytes < {ROUND_BYTES}",
        store.outbox
    )
}

fn pending<DB: Driver>(row: &Row<DB>) -> Result<Pending, Error> {
    let bytes = row.bytes(4)?;
    let (size, effects) = (bytes.len(), stored::decode(bytes.into()));
    let message = effects.and_then(|effects| match <[_; 1]>::try_from(effects.sends) {
        Ok([(_, message)]) => Ok(message),
        Err(_) => Err(stored::unreadable("it does not hold one message")),
    });
    Ok(Pending {
        id: row.number(0)?,
        session_hash: row.optional_number(1)?,
        attempts: row.number(2)?.try_into().unwrap_or_default(),
        to: row.text(3)?.unwrap_or_default().into(),
        message,
        size,
    })
}

/// Writes down what became of a round's rows, and commits.
pub(super) async fn record<DB: Driver>(
    store: &Store<DB>,
    mut transaction: Transaction<DB>,
    lane: i16,
    fates: &Fates,
) -> Result<(), Error> {
    let Store { sql, outbox, .. } = store;
    let among = |ids: &[i64]| format!("lane = {lane} AND id IN ({})", list(ids));
    let mut statements = String::new();
    if !fates.sent.is_empty() {
        statements += &format!("DELETE FROM {outbox} WHERE {};", among(&fates.sent));
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for refused in &fates.refused {
        let pause = Duration::from_secs(1 << refused.attempts.min(8)).min(LONGEST_PAUSE);
        alike.entry((pause, printable(&refused.error))).or_default().push(refused.id);
    }
    for ((pause, error), ids) in alike {
        let (time, error, rows) = (sql.time(pause.as_secs_f64()), sql.text(&error), among(&ids));
        statements += &format!(
            "UPDATE {outbox} SET lane = {REFUSED}, attempts = attempts + 1, not_before = {time}, \
             error = {error} WHERE {rows};"
        );
    }
    if !fates.behind.is_empty() {
        // A session may have been released since the read. Were its rows set aside all the same, a
        // busy one would never catch up.
        let (rows, is_behind) = (among(&fates.behind), is_behind(store));
        statements +=
            &format!("UPDATE {outbox} AS o SET lane = {BEHIND} WHERE {rows} AND {is_behind} = 1;");
    }
    transaction.run(statements + sql.commit()).await.map(drop)
}

/// Text that a database takes, whatever its encoding.
fn printable(error: &Error) -> String {
    let plain = |it: char| if it.is_ascii_graphic() || it == ' ' { it } else { '?' };
    error.to_string().chars().take(MAX_ERROR_CHARS).map(plain).collect()
}

/// Moves the first rows whose session has no refused row back to their lanes, and counts them.
pub(super) async fn release<DB: Driver>(
    store: &Store<DB>,
    transaction: &mut Transaction<DB>,
) -> Result<u64, Error> {
    let outbox = &store.outbox;
    // SQLite uses a partial index only if the query repeats its condition, `lane < 0`.
    let sql = format!(
        "UPDATE {outbox} SET lane = session_hash % {LANES} WHERE lane = {BEHIND} AND id IN ( \
           SELECT id FROM {outbox} o WHERE lane = {BEHIND} AND NOT EXISTS ( \
             SELECT 1 FROM {outbox} r \
             WHERE r.session_hash = o.session_hash AND r.lane < 0 AND r.lane = {REFUSED}) \
           ORDER BY id LIMIT {RELEASE_ROWS})"
    );
    transaction.run(sql).await
}
