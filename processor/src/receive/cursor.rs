//! Peeking on from where the last peek ended, in every partition.

use std::collections::HashMap;

use servicebus_message::{Error, ReceivedMessage};

use servicebus_message::partition::partition_of;

/// How far a receiver has peeked.
///
/// The broker goes through the partitions in the order of their numbers. So a single position would
/// miss every message that arrives later in a partition that it has passed.
#[derive(Clone)]
pub(super) struct PeekCursor {
    start: i64,
    /// Just past the message that was shown last.
    position: i64,
    /// The same for each partition.
    positions: HashMap<i64, i64>,
}

impl PeekCursor {
    pub(super) fn at(start: i64) -> Self {
        Self { start, position: start, positions: HashMap::new() }
    }

    pub(super) fn pass(&mut self, shown: &[ReceivedMessage]) {
        for number in shown.iter().map(ReceivedMessage::sequence_number) {
            self.position = number.saturating_add(1);
            self.positions.insert(partition_of(number), self.position);
        }
    }

    /// Up to `max` messages that it has not passed. `peek` takes a sequence number and a count.
    pub(super) async fn unseen<F>(
        &self,
        max: usize,
        peek: impl Fn(i64, usize) -> F,
    ) -> Result<Vec<ReceivedMessage>, Error>
    where
        F: Future<Output = Result<Vec<ReceivedMessage>, Error>>,
    {
        let mut may_wrap = partition_of(self.position) != partition_of(self.start);
        let (mut from, mut count) = (self.position, max);
        loop {
            from = self.skip_seen(from);
            let mut page = peek(from, count).await?;
            let last = page.last().map(ReceivedMessage::sequence_number);
            page.retain(|it| self.skip_seen(it.sequence_number()) == it.sequence_number());
            from = match last {
                _ if !page.is_empty() => return Ok(page),
                Some(seen) if seen >= from => seen,
                _ if std::mem::take(&mut may_wrap) => self.start,
                _ => return Ok(page),
            };
            // Each message that is peeked is billed, and from here on most have been seen.
            count = 1;
        }
    }

    fn skip_seen(&self, number: i64) -> i64 {
        self.positions.get(&partition_of(number)).map_or(number, |&next| number.max(next))
    }
}
