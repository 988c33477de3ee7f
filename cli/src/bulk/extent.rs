//! The sequence numbers that an entity held when a command began.
//!
//! They are found by searching, and not by the time, since the broker's clock is not ours.

use std::ops::RangeInclusive;

use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use servicebus_processor::{ReceivedMessage, Receiver};

use crate::peek::Pages;

/// The bits of a sequence number that count within its partition.
const WITHIN_PARTITION: i64 = (1 << 48) - 1;
/// How much farther the search for the last number looks each time that it finds one.
const GROWTH: i64 = 32;

#[derive(Clone)]
pub struct Extent {
    /// One for each partition that has messages.
    ranges: Vec<RangeInclusive<i64>>,
    /// Whether the first message has a session id, as all have where sessions are required.
    pub may_have_sessions: bool,
}

impl Extent {
    pub async fn find(receiver: &Receiver) -> Result<Self, String> {
        let (mut firsts, mut may_have_sessions, mut from) = (Vec::new(), false, Some(1));
        while let Some(start) = from
            && let Some(first) = first_from(receiver, start).await?
        {
            may_have_sessions |= first.session_id().is_some();
            firsts.push(first.sequence_number());
            from = (first.sequence_number() | WITHIN_PARTITION).checked_add(1);
        }
        let range = async |first| Ok::<_, String>(first..=last_after(receiver, first).await?);
        Ok(Self { ranges: try_join_all(firsts.into_iter().map(range)).await?, may_have_sessions })
    }

    /// With one partition, messages are delivered in the order of their numbers.
    pub fn is_partitioned(&self) -> bool {
        self.ranges.iter().any(|range| *range.start() > WITHIN_PARTITION)
    }

    pub fn contains(&self, number: i64) -> bool {
        self.ranges.iter().any(|range| range.contains(&number))
    }

    /// Peeks at all that is still there.
    pub fn pages<'a>(
        &'a self,
        receiver: &'a Receiver,
    ) -> impl Stream<Item = Result<Vec<ReceivedMessage>, String>> + 'a {
        stream::iter(&self.ranges).flat_map(|range| {
            let pages = Some(Pages::new(receiver, *range.start()));
            stream::try_unfold(pages, move |pages| async move {
                let Some(mut pages) = pages else {
                    return Ok(None);
                };
                let mut page = pages.next(usize::MAX).await?.unwrap_or_default();
                let has_more = page.last().is_some_and(|it| it.sequence_number() < *range.end());
                page.retain(|message| range.contains(&message.sequence_number()));
                Ok(Some((page, has_more.then_some(pages))))
            })
        })
    }
}

async fn first_from(receiver: &Receiver, from: i64) -> Result<Option<ReceivedMessage>, String> {
    let page = Pages::new(receiver, from).next(1).await?.unwrap_or_default();
    Ok(page.into_iter().find(|message| message.sequence_number() >= from))
}

/// The last number in the partition of `last`, by ever longer steps and then by halving.
async fn last_after(receiver: &Receiver, mut last: i64) -> Result<i64, String> {
    let (mut at_most, mut step) = (last | WITHIN_PARTITION, 1);
    while last < at_most {
        let probe = last + step.min((at_most - last + 1) / 2);
        let found = first_from(receiver, probe).await?.map(|it| it.sequence_number());
        match found.filter(|number| *number <= last | WITHIN_PARTITION) {
            // What lies past `at_most` is new, but shows that all up to there may be in use.
            Some(number) => (last, step) = (number.min(at_most), step.saturating_mul(GROWTH)),
            None => at_most = probe - 1,
        }
    }
    Ok(last)
}
