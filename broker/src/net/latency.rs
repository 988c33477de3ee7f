//! Added latency: bytes take longer to arrive, and any number of them can be on the way.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// A line stops taking bytes at this many, as a TCP window would.
const LINE_CAPACITY: usize = 16 * 1024 * 1024;
const MAX_ROUND_TRIP: Duration = Duration::from_secs(3600);

type Alarm = (Instant, Arc<Notify>);

#[derive(Default)]
pub(crate) struct Latency {
    one_way_micros: AtomicU64,
    alarms: OnceLock<mpsc::Sender<Alarm>>,
}

impl Latency {
    pub fn set(&self, round_trip: Duration) {
        let one_way = round_trip.min(MAX_ROUND_TRIP) / 2;
        self.one_way_micros.store(one_way.as_micros() as u64, Ordering::Relaxed);
    }

    /// Tokio's timers round up to whole milliseconds, which would triple a round trip of one. A
    /// plain thread, which ends with the broker, is right to a tenth of that.
    fn wake_at(&self, time: Instant, task: &Arc<Notify>) -> bool {
        let alarms = self.alarms.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            let thread = std::thread::Builder::new().name("servicebus-latency".to_owned());
            if let Err(error) = thread.spawn(move || ring_alarms(receiver)) {
                tracing::error!(%error, "the broker cannot add latency");
            }
            sender
        });
        alarms.send((time, task.clone())).is_ok()
    }
}

fn ring_alarms(requests: mpsc::Receiver<Alarm>) {
    let mut alarms: BTreeMap<Instant, Vec<Arc<Notify>>> = BTreeMap::new();
    loop {
        let now = Instant::now();
        while let Some(due) = alarms.first_entry().filter(|alarm| *alarm.key() <= now) {
            due.remove().iter().for_each(|task| task.notify_one());
        }
        let wait = alarms.keys().next().map_or(MAX_ROUND_TRIP, |&time| time - now);
        match requests.recv_timeout(wait) {
            Ok((time, task)) => alarms.entry(time).or_default().push(task),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// The bytes that are on the way in one direction.
pub(super) struct DelayLine<'a> {
    latency: &'a Latency,
    /// Told when the first chunk is due.
    pub wake: Arc<Notify>,
    chunks: VecDeque<(Instant, Vec<u8>)>,
    size: usize,
    alarm: Option<Instant>,
}

impl<'a> DelayLine<'a> {
    pub fn new(latency: &'a Latency, wake: Arc<Notify>) -> Self {
        Self { latency, wake, chunks: VecDeque::new(), size: 0, alarm: None }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.size >= LINE_CAPACITY
    }

    /// Takes the bytes from `start` on out of `buffer`, if they have to wait.
    pub fn hold(&mut self, buffer: &mut Vec<u8>, start: usize) {
        let delay = self.latency.one_way_micros.load(Ordering::Relaxed);
        if buffer.len() > start && (delay > 0 || !self.is_empty()) {
            let chunk: Vec<u8> = buffer.drain(start..).collect();
            self.size += chunk.len();
            self.chunks.push_back((Instant::now() + Duration::from_micros(delay), chunk));
        }
    }

    /// Appends the bytes that have waited long enough to `buffer`.
    pub fn release(&mut self, buffer: &mut Vec<u8>) {
        while let Some((due, chunk)) = self.chunks.front() {
            let due = *due;
            if due > Instant::now()
                && (self.alarm.replace(due) == Some(due) || self.latency.wake_at(due, &self.wake))
            {
                return;
            }
            self.size -= chunk.len();
            buffer.extend_from_slice(chunk);
            self.chunks.pop_front();
        }
    }
}
