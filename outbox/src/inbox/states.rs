//! A session's state on its way from the commit to the broker.

use servicebus_message::BoxError;
use servicebus_processor::unit_of_work::{PendingState, Session};

use super::{Mask, Rules, blame, identity::session_key, outage};
use crate::store::Store;
use crate::{Driver, stored};

pub(crate) async fn pending<DB: Driver>(
    store: &Store<DB>,
    rules: &Rules,
    session: &Session,
) -> Result<Option<PendingState>, BoxError> {
    let (Store { sql, states, .. }, session) = (store, session_key(session));
    let reading = async {
        let begin = sql.begin_work(&[], rules.claim_timeout, rules.idle_timeout);
        let begin = begin + &sql.lock_session(&session);
        let mut transaction = store.begin_work(begin, rules.claim_timeout).await?;
        let session = sql.blob(&session);
        let row = format!("SELECT origin, mask, effects FROM {states} WHERE session = {session}");
        transaction.fetch(row).await
    };
    let Some(row) = reading.await.map_err(blame)?.pop() else { return Ok(None) };
    let effects = Mask::from(row.bytes(1)?).apply(&session, row.bytes(2)?);
    let state = stored::decode(effects.into())?.session_state.flatten();
    Ok(Some(PendingState { state, commit: row.bytes(0)? }))
}

pub(crate) async fn forget<DB: Driver>(
    store: &Store<DB>,
    session: &Session,
    origin: &[u8],
) -> Result<(), BoxError> {
    let Store { sql, states, .. } = store;
    let (session, origin) = (sql.blob(&session_key(session)), sql.blob(origin));
    let deleting = async {
        let mut transaction = store.begin().await?;
        let matching = format!("session = {session} AND origin = {origin}");
        transaction.run(format!("DELETE FROM {states} WHERE {matching}")).await?;
        transaction.commit().await
    };
    deleting.await.map_err(outage)
}
