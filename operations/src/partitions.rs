//! Peeking in the order of sequence numbers, although partitions need not answer in that order.
//!
//! On a partitioned entity, Service Bus answers a peek from whichever partition is fastest, among
//! those that have a message at or above the number. So an answer from a later partition does not
//! show that the earlier ones have no more. Only asking again and again can make that likely.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use servicebus_message::partition::partition_of;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Receiver};

const ASKS_AT_ONCE: usize = 8;
/// If partitions are equally fast, one is missed so often in a row about once in 3,000 times.
const ASKS_FOR_EACH_PARTITION: usize = 8;
const MAX_ASKS: usize = 400;

/// Up to `count` of the messages with the lowest numbers from `from` on.
pub async fn peek_in_order(
    receiver: &Receiver,
    mut from: i64,
    count: usize,
) -> Result<Vec<ReceivedMessage>, Error> {
    let mut page = receiver.peek_from(from, count).await?;
    for _ in 0..MAX_ASKS {
        let Some(first) = head(&page).filter(|&first| partition_of(first) > partition_of(from))
        else {
            return Ok(page);
        };
        from = lowest_head(receiver, from, first).await?;
        if partition_of(from) < partition_of(first) {
            page = receiver.peek_from(from, count).await?;
        }
    }
    Err(Error::new(ErrorKind::Timeout, "one of its partitions hardly ever answers"))
}

/// The lowest number among the answers to many peeks, of which one has given `first`.
async fn lowest_head(receiver: &Receiver, from: i64, first: i64) -> Result<i64, Error> {
    let (mut lowest, mut answering, mut asks) = (first, BTreeSet::from([partition_of(first)]), 0);
    while partition_of(lowest) > partition_of(from)
        && asks < MAX_ASKS.min(ASKS_FOR_EACH_PARTITION * answering.len())
    {
        let pages = try_join_all((0..ASKS_AT_ONCE).map(|_| receiver.peek_from(from, 1))).await?;
        for first in pages.iter().filter_map(|page| head(page)) {
            answering.insert(partition_of(first));
            lowest = lowest.min(first);
        }
        asks += ASKS_AT_ONCE;
    }
    Ok(lowest)
}

fn head(page: &[ReceivedMessage]) -> Option<i64> {
    page.first().map(ReceivedMessage::sequence_number)
}
