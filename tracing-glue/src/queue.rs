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
    closed: bool,
    dropped: u64,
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
        let reason = if state.closed {
            "the client is closed"
        } else if state.waiting.len() >= self.0.capacity {
            "the publishers' queue is full"
        } else if !state.started && !self.spawn("sb-metrics", Shared::publish_all) {
            "the publishers' thread could not be started"
        } else {
            state.started = true;
            state.waiting.push_back(metrics);
            drop(state);
            self.0.changed.notify_all();
            return;
        };
        state.dropped += 1;
        let dropped = state.dropped;
        drop(state);
        if dropped.is_power_of_two() {
            let namespace = &*self.0.namespace;
            warn!(namespace, dropped, "dropped a metric collection: {reason}");
        }
    }

    pub(crate) fn close(&self) {
        let mut state = self.0.state.lock();
        let draining = !state.closed && !state.waiting.is_empty();
        state.closed = true;
        drop(state);
        self.0.changed.notify_all();
        // The publishers' thread can't keep the deadline itself: it may be stuck in a publisher.
        if draining && !self.spawn("sb-metrics-end", |shared| shared.discard_after(DRAIN_TIMEOUT)) {
            self.0.discard_after(Duration::ZERO);
        }
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.0.state.lock().dropped
    }

    fn spawn(&self, name: &str, work: fn(&Shared)) -> bool {
        let shared = Arc::clone(&self.0);
        let thread = thread::Builder::new().name(name.to_owned());
        thread.spawn(move || work(&shared)).is_ok()
    }
}

impl Drop for PublisherQueue {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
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
                discarded, "discarded metric collections that were still queued after close"
            );
        }
    }
}
