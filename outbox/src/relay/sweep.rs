//! Taking over the outputs that their input has not sent, because it died or expired first.

use std::time::Duration;

use servicebus_message::Error;

use super::table::{self, ROUND_BYTES};
use crate::inbox::{HELD, Mask, SWEPT, UNSENT};
use crate::store::{PATIENCE, SWEEP_LOCK, Store};
use crate::{Driver, stored};

/// By then the longest lock has run out, and an input that can come again has.
const LEFT_AFTER: Duration = Duration::from_secs(300);
const SWEEP_ROWS: usize = 100;

/// Gives the number of old rows that it may not take over, and that wait for a replay.
pub(super) async fn sweep<DB: Driver>(store: &Store<DB>) -> Result<u64, Error> {
    while sweep_some(store).await? {}
    let (outputs, old) = (&store.outputs, store.ago(LEFT_AFTER));
    let sql = format!("SELECT count(*) FROM {outputs} WHERE state = {HELD} AND at < {old}");
    let rows = store.begin().await?.fetch(sql).await?;
    Ok(rows.first().map_or(Ok(0), |row| row.number(0))?.unsigned_abs())
}

/// Copies outputs to the relay's table, and tells whether there were any.
///
/// Their rows stay. An input that does come again must not let its session's next step overtake a
/// copy that is waiting.
async fn sweep_some<DB: Driver>(store: &Store<DB>) -> Result<bool, Error> {
    let Some(mut transaction) = store.begin_locked(SWEEP_LOCK, PATIENCE).await? else {
        return Ok(false);
    };
    let (outputs, old) = (&store.outputs, store.ago(LEFT_AFTER));
    let sql = format!(
        "SELECT inbox_key, origin, mask, effects FROM ( \
           SELECT *, sum(length(effects)) OVER (ORDER BY at, place ROWS UNBOUNDED PRECEDING) \
             - length(effects) AS bytes \
           FROM (SELECT * FROM {outputs} WHERE state = {UNSENT} AND at < {old} \
                 ORDER BY at, place LIMIT {SWEEP_ROWS}) head \
         ) o WHERE bytes < {ROUND_BYTES} ORDER BY at, place"
    );
    let rows = transaction.fetch(sql).await?;
    let found_any = !rows.is_empty();
    for row in rows {
        let key = store.sql.blob(&row.bytes(0)?);
        let effects = Mask::from(row.bytes(2)?).apply(&row.bytes(1)?, row.bytes(3)?);
        let insertions = stored::decode(effects.into()).and_then(|effects| {
            let sends = effects.sends.into_iter();
            sends.map(|(to, message)| table::insertion(store, to, message)).collect()
        });
        let (insertions, state): (Vec<_>, _) = match insertions {
            Ok(insertions) => (insertions, SWEPT),
            Err(error) => {
                tracing::error!(%error, "a handler's outputs are held for a replay of its message");
                (Vec::new(), HELD)
            }
        };
        // No row changes if its input has been completed meanwhile.
        let change = format!("UPDATE {outputs} SET state = {state} WHERE inbox_key = {key}");
        if transaction.run(change).await? > 0 {
            for (sql, row) in insertions {
                transaction.insert(sql, row).await?;
            }
        }
    }
    transaction.commit().await?;
    Ok(found_any)
}
