//! The bounded queue, and its thread, between a client's operations and its metric publishers.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::{debug, warn};

use crate::{MetricCollection, MetricPublisher};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Closes when it is dropped, since no more metrics can come then.
pub(crate) struct PublisherQueue(Arc<Shared>);

struct Shared {
    namespace: Arc<str>,
    publishers: Vec<Arc<dyn MetricPublisher>>,
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<MetricCollection>,
    started: bool,
    /// How many [`KeepOpen`]s there are.
    producers: usize,
    /// Whether to close once there is no producer.
    closing: bool,
    closed: bool,
    dropped: u64,
    /// Each cause is logged by its own count, so that many drops for one don't hide another.
    dropped_by_cause: [u64; 3],
}

#[derive(Clone, Copy)]
enum DropCause {
    Closed,
    Full,
    NoThread,
}

impl DropCause {
    fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "the client is closed",
            Self::Full => "the publishers' queue is full",
            Self::NoThread => "the publishers' thread could not be started",
        }
    }
}

/// Work that may still make metrics, for which a closing client's publishers wait.
#[must_use = "it keeps the queue open only while it is held"]
pub struct KeepOpen(Arc<Shared>);

impl Drop for KeepOpen {
    fn drop(&mut self) {
        self.0.close_if_due(|state| state.producers -= 1);
    }
}

impl PublisherQueue {
    pub(crate) fn new(
        namespace: Arc<str>,
        publishers: Vec<Arc<dyn MetricPublisher>>,
        capacity: usize,
    ) -> Self {
        Self(Arc::new(Shared {
            namespace,
            publishers,
            capacity,
            state: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    pub(crate) fn submit(&self, metrics: MetricCollection) {
        let mut state = self.0.state.lock();
        let cause = if state.closed {
            DropCause::Closed
        } else if state.waiting.len() >= self.0.capacity {
            DropCause::Full
        } else if !state.started && !self.0.spawn("sb-metrics", Shared::publish_all) {
            DropCause::NoThread
        } else {
            state.started = true;
            state.waiting.push_back(metrics);
            drop(state);
            self.0.changed.notify_all();
            return;
        };
        state.dropped += 1;
        state.dropped_by_cause[cause as usize] += 1;
        let dropped = state.dropped_by_cause[cause as usize];
        drop(state);
        if dropped.is_power_of_two() {
            let namespace = &*self.0.namespace;
            warn!(namespace, dropped, "dropped a metric collection: {}", cause.as_str());
        }
    }

    pub(crate) fn keep_open(&self) -> KeepOpen {
        self.0.state.lock().producers += 1;
        KeepOpen(Arc::clone(&self.0))
    }

    pub(crate) fn close(&self) {
        self.0.close_if_due(|state| state.closing = true);
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.0.state.lock().dropped
    }
}

impl Drop for PublisherQueue {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn close_if_due(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if state.closed || !state.closing || state.producers > 0 {
            return;
        }
        state.closed = true;
        let draining = !state.waiting.is_empty();
        drop(state);
        self.changed.notify_all();
        // The publishers' thread can't keep the deadline itself: it may be stuck in a publisher.
        if draining && !self.spawn("sb-metrics-end", |shared| shared.discard_after(DRAIN_TIMEOUT)) {
            self.discard_after(Duration::ZERO);
        }
    }

    fn spawn(self: &Arc<Self>, name: &str, work: fn(&Self)) -> bool {
        let shared = Arc::clone(self);
        let thread = thread::Builder::new().name(name.to_owned());
        thread.spawn(move || work(&shared)).is_ok()
    }

    fn publish_all(&self) {
        let mut failures = vec![0_u64; self.publishers.len()];
        let mut published = 0_u64;
        while let Some(metrics) = self.next() {
            published += 1;
            for (index, publisher) in self.publishers.iter().enumerate() {
                let call = || publisher.publish(&metrics).map_err(|error| error.to_string());
                let error = match catch_unwind(AssertUnwindSafe(call)) {
                    Ok(Ok(())) => continue,
                    Ok(Err(error)) => error,
                    Err(_) => "it panicked".to_owned(),
                };
                failures[index] += 1;
                if failures[index].is_power_of_two() {
                    let (namespace, failures) = (&*self.namespace, failures[index]);
                    warn!(namespace, index, failures, "a metric publisher failed: {error}");
                }
            }
        }
        debug!(namespace = &*self.namespace, published, "metric publishing has ended");
    }

    fn next(&self) -> Option<MetricCollection> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.waiting.is_empty() && !state.closed);
        let next = state.waiting.pop_front();
        if state.closed && state.waiting.is_empty() {
            self.changed.notify_all();
        }
        next
    }

    fn discard_after(&self, timeout: Duration) {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| !state.waiting.is_empty(), timeout);
        let discarded = state.waiting.drain(..).count() as u64;
        state.dropped += discarded;
        drop(state);
        if discarded > 0 {
            let namespace = &*self.namespace;
            warn!(
                namespace,
                discarded,
                "discarded metric collections that were still queued {timeout:?} after close"
            );
        }
    }
}
