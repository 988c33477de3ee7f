//! A handler's transaction: the claim that opens it, and the commit that stores the outputs.

mod claims;
mod identity;
mod mask;
pub(crate) mod states;
mod work;

use std::{collections::HashSet, sync::Arc, time::Duration};

use servicebus_message::{BoxError, Error};
use servicebus_processor::Failure;
use servicebus_processor::unit_of_work::{Claim, Input};

use self::claims::{Candidates, Findings, Known};
use crate::Driver;
use crate::store::{Store, Transaction, code_of, list};

pub(crate) use identity::Identity;
pub(crate) use mask::Mask;
pub use work::HandlerTransaction;
pub(crate) use work::{HELD, OpenWork, SWEPT, UNSENT};

const UNIQUE_VIOLATION: &str = "23505";
const LOCK_NOT_AVAILABLE: &str = "55P03";
/// How long intake pauses after the database has failed a claim or a commit.
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);

type KeyFn = dyn Fn(&Input) -> Result<String, BoxError> + Send + Sync;

pub(crate) struct Rules {
    pub(crate) key: Option<Arc<KeyFn>>,
    pub(crate) retention: Duration,
    pub(crate) accepts_old_messages: bool,
    pub(crate) claim_timeout: Duration,
    pub(crate) idle_timeout: Duration,
}

pub(crate) async fn begin<DB: Driver>(
    store: &Arc<Store<DB>>,
    rules: &Rules,
    inputs: &[Input],
) -> Result<(OpenWork<DB>, Vec<Claim>), BoxError> {
    let candidates = Candidates::new(inputs, rules);
    let (transaction, mask, findings) = claim(store, rules, &candidates).await.map_err(blame)?;
    let (claims, firsts) = candidates.judge(findings);
    // Only a handler needs the connection.
    let transaction = (!firsts.is_empty()).then_some(transaction);
    Ok((OpenWork::new(store.clone(), transaction, mask, firsts, rules.claim_timeout), claims))
}

/// A claim that fails is the database's fault, and costs the message no attempt. The exception is
/// a wait for this very key or session, which must not hold up other messages.
fn blame(error: Error) -> BoxError {
    match code_of(&error).as_deref() {
        Some(LOCK_NOT_AVAILABLE) => error
            .context("another handler has this message's key or session in its transaction")
            .into(),
        _ => outage(error),
    }
}

fn outage(error: Error) -> BoxError {
    Failure::throttled(error, OUTAGE_PAUSE).into()
}

async fn claim<DB: Driver>(
    store: &Store<DB>,
    rules: &Rules,
    candidates: &Candidates,
) -> Result<(Transaction<DB>, Mask, Findings), Error> {
    let (sql, wait) = (&store.sql, rules.claim_timeout);
    let lock = candidates.session().map(|session| sql.lock_session(&session)).unwrap_or_default();
    let begin = |mask: &Mask| sql.begin_work(mask.as_bytes(), wait, rules.idle_timeout) + &lock;
    let wanted = candidates.to_claim();
    let rows = list(wanted.iter().map(|it| format!("({}, {})", sql.blob(&it.key), it.body_hash)));
    let insert = format!("INSERT INTO {} (key, body_hash) VALUES {rows}", store.inbox);

    // Nearly all messages are new. sqlx gives no rows from the statements that begin a transaction,
    // so in the one round trip a known key can only show as an error.
    if !sql.has_one_writer() && candidates.may_all_be_new() {
        let mask = Mask::new();
        match store.begin_work(format!("{} {insert}; {}", begin(&mask), sql.guard()), wait).await {
            Ok(transaction) => {
                let claimed = wanted.iter().map(|it| it.key.to_vec()).collect();
                return Ok((transaction, mask, Findings { claimed, ..Findings::default() }));
            }
            Err(error) if code_of(&error).as_deref() == Some(UNIQUE_VIOLATION) => {}
            Err(error) => return Err(error),
        }
    }

    let (mask, mut findings) = (Mask::new(), Findings::default());
    let mut transaction = store.begin_work(begin(&mask), wait).await?;
    if !wanted.is_empty() {
        let rows = transaction.fetch(insert + " ON CONFLICT DO NOTHING RETURNING key").await?;
        findings.claimed =
            rows.iter().map(|row| row.bytes(0)).collect::<Result<HashSet<_>, _>>()?;
    }
    let others = candidates.keys().filter(|key| !findings.claimed.contains(*key));
    let others = list(others.map(|key| sql.blob(key)));
    if !others.is_empty() {
        // The statement that waited for another transaction can't see its rows, but this one does.
        let known = format!(
            "SELECT key, body_hash, origin, mask, effects FROM {} \
             LEFT JOIN {} ON inbox_key = key WHERE key IN ({others})",
            store.inbox, store.outputs
        );
        for row in transaction.fetch(known).await? {
            let (body_hash, origin) = (row.number(1)?, row.bytes(2)?);
            let effects = Mask::from(row.bytes(3)?).apply(&origin, row.bytes(4)?).into();
            findings.known.insert(row.bytes(0)?, Known { body_hash, origin, effects });
        }
    }
    transaction.run(sql.guard()).await?;
    Ok((transaction, mask, findings))
}
