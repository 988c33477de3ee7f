//! The sequence numbers that an entity held when a job began.
//!
//! They are found by searching, and not by the time, since the broker's clock is not ours.

use std::ops::RangeInclusive;

use futures::future::try_join_all;
use servicebus_message::partition::WITHIN_PARTITION;
use servicebus_processor::{Error, ReceivedMessage, Receiver};

use crate::peek::Pages;

/// How much farther the search for the last number looks each time that it finds one.
const GROWTH: i64 = 32;

#[derive(Clone)]
pub struct Extent {
    /// One for each partition that has messages, in rising order.
    ranges: Vec<RangeInclusive<i64>>,
    /// Whether the first message has a session id, as all have where sessions are required.
    pub may_have_sessions: bool,
}

impl Extent {
    pub async fn find(receiver: &Receiver) -> Result<Self, Error> {
        let (mut firsts, mut may_have_sessions, mut from) = (Vec::new(), false, Some(1));
        while let Some(start) = from
            && let Some(first) = first_from(receiver, start).await?
        {
            may_have_sessions |= first.session_id().is_some();
            firsts.push(first.sequence_number());
            from = (first.sequence_number() | WITHIN_PARTITION).checked_add(1);
        }
        let ranges = try_join_all(firsts.into_iter().map(|first| range(receiver, first))).await?;
        Ok(Self { ranges, may_have_sessions })
    }

    /// With one partition, messages are delivered in the order of their numbers.
    pub fn is_partitioned(&self) -> bool {
        self.ranges.iter().any(|range| *range.start() > WITHIN_PARTITION)
    }

    pub fn contains(&self, number: i64) -> bool {
        self.ranges.iter().any(|range| range.contains(&number))
    }

    /// Peeks at all that is still there.
    pub fn pages(&self, receiver: &Receiver) -> Pages {
        Pages::within(receiver, self.ranges.clone())
    }

    /// Peeks at all that has come since.
    pub fn pages_beyond(&self, receiver: &Receiver) -> Pages {
        let starts = [1].into_iter().chain(self.ranges.iter().map(|it| it.end().saturating_add(1)));
        let ends = self.ranges.iter().map(|it| it.start() - 1).chain([i64::MAX]);
        Pages::within(receiver, starts.zip(ends).map(|(start, end)| start..=end))
    }
}

async fn first_from(receiver: &Receiver, from: i64) -> Result<Option<ReceivedMessage>, Error> {
    Ok(Pages::new(receiver, from).next(1).await?.into_iter().flatten().next())
}

/// From `first` to the last number in its partition, found by ever longer steps and then by halving.
async fn range(receiver: &Receiver, first: i64) -> Result<RangeInclusive<i64>, Error> {
    let (mut last, mut at_most, mut step) = (first, first | WITHIN_PARTITION, 1);
    while last < at_most {
        let probe = last + step.min((at_most - last + 1) / 2);
        let found = first_from(receiver, probe).await?.map(|it| it.sequence_number());
        match found.filter(|number| *number <= last | WITHIN_PARTITION) {
            // What lies past `at_most` is new, but shows that all up to there may be in use.
            Some(number) => (last, step) = (number.min(at_most), step.saturating_mul(GROWTH)),
            None => at_most = probe - 1,
        }
    }
    Ok(first..=last)
}
