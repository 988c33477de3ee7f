//! The network between a client and the broker: latency, jitter and limited bandwidth.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::alarms::Alarms;

/// A line stops taking bytes at this many, as a TCP window would.
const LINE_CAPACITY: usize = 16 * 1024 * 1024;
const MAX_DELAY: Duration = Duration::from_secs(3600);
/// On a slow line bytes arrive in slices of this much time, and it takes one slice ahead.
const SLICE: Duration = Duration::from_millis(10);
/// No slice is smaller than a packet.
const PACKET: usize = 1460;

/// What each connection's bytes meet, in each direction.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conditions {
    pub round_trip: Duration,
    pub jitter: Duration,
    pub bytes_per_second: Option<NonZeroU64>,
}

impl Conditions {
    fn are_ideal(&self) -> bool {
        self.round_trip.is_zero() && self.jitter.is_zero() && self.bytes_per_second.is_none()
    }

    fn one_way_delay(&self) -> Duration {
        let jitter = match self.jitter.min(MAX_DELAY) {
            Duration::ZERO => Duration::ZERO,
            most => most.mul_f64(fastrand::f64()),
        };
        (self.round_trip.min(MAX_DELAY) + jitter) / 2
    }

    fn slice_size(&self) -> usize {
        let size = |rate: NonZeroU64| (rate.get() as f64 * SLICE.as_secs_f64()) as usize;
        self.bytes_per_second.map_or(usize::MAX, size).max(PACKET)
    }

    fn time_to_send(&self, size: usize) -> Duration {
        let time = |rate: NonZeroU64| Duration::from_secs_f64(size as f64 / rate.get() as f64);
        self.bytes_per_second.map_or(Duration::ZERO, time)
    }
}

pub(crate) struct Network {
    pub conditions: Mutex<Conditions>,
    /// None where time is tokio's, which may be paused.
    alarms: Option<Alarms>,
}

impl Network {
    pub fn new(is_real_time: bool) -> Self {
        Self { conditions: Mutex::default(), alarms: is_real_time.then(Alarms::default) }
    }
}

/// The bytes that are on the way in one direction. They arrive in order.
pub(super) struct DelayLine<'a> {
    network: &'a Network,
    /// Ends a [`wait`](Self::wait).
    pub wake: Arc<Notify>,
    chunks: VecDeque<(Instant, Vec<u8>)>,
    size: usize,
    /// When a slow line takes bytes again.
    busy_until: Option<Instant>,
    /// When the last byte will have left the sender.
    sent_at: Instant,
    alarm: Option<Instant>,
}

impl<'a> DelayLine<'a> {
    pub fn new(network: &'a Network, wake: Arc<Notify>) -> Self {
        let (chunks, sent_at) = (VecDeque::new(), Instant::now());
        Self { network, wake, chunks, size: 0, busy_until: None, sent_at, alarm: None }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.size >= LINE_CAPACITY || self.busy_until.is_some()
    }

    /// Takes the bytes from `start` on out of `buffer`, if they have to wait.
    pub fn hold(&mut self, buffer: &mut Vec<u8>, start: usize) {
        let conditions = *self.network.conditions.lock();
        if buffer.len() == start || (conditions.are_ideal() && self.is_empty()) {
            return;
        }
        let (now, delay) = (Instant::now(), conditions.one_way_delay());
        for slice in buffer[start..].chunks(conditions.slice_size()) {
            self.sent_at = self.sent_at.max(now) + conditions.time_to_send(slice.len());
            self.size += slice.len();
            self.chunks.push_back((self.sent_at + delay, slice.to_vec()));
        }
        self.busy_until = (self.sent_at > now + SLICE).then(|| self.sent_at - SLICE);
        buffer.truncate(start);
    }

    /// Appends the bytes that have waited long enough to `buffer`.
    pub fn release(&mut self, buffer: &mut Vec<u8>) {
        if self.is_empty() {
            return;
        }
        let now = Instant::now();
        self.busy_until.take_if(|until| *until <= now);
        while let Some((_, chunk)) = self.chunks.pop_front_if(|(due, _)| *due <= now) {
            self.size -= chunk.len();
            buffer.extend_from_slice(&chunk);
        }
    }

    /// Waits until [`release`](Self::release) has something to do, or the line is woken.
    pub async fn wait(&mut self) {
        let due = self.chunks.front().map(|&(due, _)| due);
        match due.into_iter().chain(self.busy_until).min() {
            Some(time) if !self.set_alarm(time) => _ = timeout_at(time, self.wake.notified()).await,
            _ => self.wake.notified().await,
        }
    }

    fn set_alarm(&mut self, time: Instant) -> bool {
        let is_set = self.network.alarms.as_ref().is_some_and(|alarms| {
            self.alarm == Some(time) || alarms.wake_at(time.into_std(), &self.wake)
        });
        self.alarm = is_set.then_some(time);
        is_set
    }
}
