//! The messages that wait for a handler slot, or for their batch to fill. Both intakes use it.

use std::{collections::VecDeque, time::Duration};

use servicebus_settlement::later;
use tokio::time::Instant;

use super::{demand::Demand, intake::Shared};

struct Arrival<M> {
    time: Instant,
    /// Its place in the order of arrival, across all links.
    place: u64,
    message: M,
}

pub(super) struct WaitingLine<M>(VecDeque<Arrival<M>>);

impl<M> WaitingLine<M> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn first(&self) -> Option<&M> {
        self.0.front().map(|arrival| &arrival.message)
    }

    pub(super) fn push(&mut self, message: M, shared: &mut Shared<M>) {
        shared.arrivals += 1;
        self.0.push_back(Arrival { time: shared.now, place: shared.arrivals, message });
    }

    /// Puts messages that were dispatched before all those that wait. They have waited for a batch
    /// once, and do not do so again.
    pub(super) fn put_back(&mut self, messages: Vec<M>, shared: &mut Shared<M>) {
        if messages.is_empty() {
            return;
        }
        let max_wait = shared.flow.batch.map_or(Duration::ZERO, |batch| batch.max_wait);
        let time = shared.now.checked_sub(max_wait).unwrap_or(shared.now);
        shared.arrivals += 1;
        for message in messages.into_iter().rev() {
            self.0.push_front(Arrival { time, place: shared.arrivals, message });
        }
    }

    /// The place of the first message, if a job may start with it. A batch that is not full waits
    /// until it is due, as long as `more_may_come`.
    pub(super) fn ready(
        &self,
        more_may_come: bool,
        demand: &Demand,
        shared: &Shared<M>,
    ) -> Option<u64> {
        let is_filling =
            self.len() < demand.job_size && more_may_come && self.batch_due(shared).is_some();
        self.0.front().filter(|_| !is_filling).map(|arrival| arrival.place)
    }

    /// When a batch that is not full goes out anyway, if that is still ahead.
    pub(super) fn batch_due(&self, shared: &Shared<M>) -> Option<Instant> {
        self.waited_by(shared.flow.batch?.max_wait).filter(|due| shared.now < *due)
    }

    /// When the first message will have waited for `wait`.
    pub(super) fn waited_by(&self, wait: Duration) -> Option<Instant> {
        self.0.front().map(|arrival| later(arrival.time, wait))
    }

    pub(super) fn take_first(&mut self, count: usize) -> impl Iterator<Item = M> {
        self.0.drain(..count.min(self.len())).map(|arrival| arrival.message)
    }

    pub(super) fn take_beyond(&mut self, count: usize) -> impl Iterator<Item = M> {
        self.0.drain(count.min(self.len())..).map(|arrival| arrival.message)
    }
}
