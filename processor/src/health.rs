//! What a processor says of itself.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use servicebus_message::Error;
use servicebus_settlement::Outcome;
use tokio::time::Instant;

/// What a processor is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HealthState {
    /// It has not been started, or has been stopped.
    #[default]
    Stopped,
    /// It has been started, and its first attempt to attach has not ended.
    Connecting,
    /// It is attached, and takes messages as slots come free.
    Running,
    /// It has no working link, and keeps trying. [`Health::cause`] says why.
    Recovering,
    /// The broker or a dependency said that it is busy, so intake is held back. Settlement and renewal go on.
    Throttled,
    /// Messages fail one after another, so it only probes, and charges none of them.
    CircuitOpen,
    /// It is attached, and gets nothing done. [`Health::stalled`] says why.
    Stalled,
    /// It waits for its accepted handlers, and takes no more messages.
    Closing,
    /// It has closed for good.
    Closed,
}

impl HealthState {
    pub(crate) const ALL: [Self; 9] = {
        use HealthState::*;
        [Stopped, Connecting, Running, Recovering, Throttled, CircuitOpen, Stalled, Closing, Closed]
    };

    /// What metrics and JSON call it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::Connecting => "connecting",
            Self::Running => "running",
            Self::Recovering => "recovering",
            Self::Throttled => "throttled",
            Self::CircuitOpen => "circuit_open",
            Self::Stalled => "stalled",
            Self::Closing => "closing",
            Self::Closed => "closed",
        }
    }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().replace('_', " "))
    }
}

/// A snapshot of a processor. Counts run from when it was built.
///
/// A settlement is counted only once the broker has confirmed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// What the processor is doing.
    pub state: HealthState,
    /// The last fault, while the state is [`Recovering`](HealthState::Recovering),
    /// [`CircuitOpen`](HealthState::CircuitOpen) or [`Stalled`](HealthState::Stalled). In any other
    /// state, it tells of outputs that an atomic processor has found in the transfer dead-letter queue.
    pub cause: Option<Error>,
    /// Why nothing gets done, once no handler has succeeded in 60 s of deliveries, accepts or attempts.
    ///
    /// It is the last error, and clears with the next success or after 90 s with nothing to do. One
    /// bad message that backs off on a quiet queue is no stall.
    pub stalled: Option<Error>,
    /// How many handlers may run at once.
    pub concurrency: usize,
    /// How many more messages it asks for: `prefetch_count`, or what `auto_prefetch` has come to.
    pub prefetch: usize,
    /// How many messages are in a handler, in the error handler, or waiting for a retry in place.
    pub in_handlers: usize,
    /// How many messages wait for the broker to answer their settlement.
    pub settling: usize,
    /// How many failed messages wait without a slot, or are being tried again from there.
    pub parked: usize,
    /// Whether `max_parked` is reached, so that failed messages wait in their slots.
    pub parking_full: bool,
    /// The message that has been parked for longest.
    pub oldest_parked: Option<ParkedMessage>,
    /// How many sessions are held, those of parked messages included.
    pub sessions: usize,
    /// How long ago the oldest handler started, of those that run or whose settlement is unanswered.
    pub oldest_handler: Option<Duration>,
    /// Deliveries that arrived.
    pub received: u64,
    /// Attempts that failed, one for each message, whatever followed.
    pub failed: u64,
    /// Failed attempts after which another was planned without a new delivery.
    pub retried: u64,
    /// Messages completed.
    pub completed: u64,
    /// Messages abandoned.
    pub abandoned: u64,
    /// Messages deferred.
    pub deferred: u64,
    /// Messages dead-lettered.
    pub dead_lettered: u64,
    /// Messages handed back with their delivery counts unchanged.
    pub released: u64,
    /// Messages whose lock was lost, or that were received and deleted and never processed to the end.
    pub lost: u64,
    /// Outages that have ended.
    pub reconnects: u64,
    /// For how long the oldest handler has held its slot, less any wait for the broker.
    pub(crate) longest_busy: Option<Duration>,
}

/// A message that waits for another attempt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParkedMessage {
    /// Its [original id](crate::MessageContext::original_message_id).
    pub message_id: Option<String>,
    /// The session that it holds up, if there is one.
    pub session_id: Option<String>,
    /// The number of the attempt that it waits for.
    pub next_attempt: u32,
    /// How long ago it was first parked.
    pub age: Duration,
    /// What its last attempt failed with, and the causes of that.
    pub last_error: Error,
}

impl Health {
    /// Whether the processor is attached: a readiness probe's answer.
    ///
    /// It stays true while handlers fail, since a third party's outage must not take a service out of
    /// its load balancer.
    pub fn is_ready(&self) -> bool {
        self.is_working() || matches!(self.state, HealthState::CircuitOpen | HealthState::Stalled)
    }

    /// Whether it is attached and gets work done, if only slowly: what to alert on.
    pub fn is_working(&self) -> bool {
        matches!(self.state, HealthState::Running | HealthState::Throttled)
    }

    pub(crate) fn new(snapshot: &Snapshot, counters: &Counters, concurrency: usize) -> Self {
        Self {
            state: snapshot.state,
            cause: snapshot.cause.clone(),
            stalled: snapshot.stalled.clone(),
            concurrency,
            prefetch: snapshot.prefetch,
            in_handlers: snapshot.in_handlers,
            settling: snapshot.settling,
            parked: snapshot.parked,
            parking_full: snapshot.parking_full,
            oldest_parked: (snapshot.oldest_parked.as_ref()).map(|(message, since)| {
                ParkedMessage { age: since.elapsed(), ..ParkedMessage::clone(message) }
            }),
            sessions: snapshot.sessions,
            oldest_handler: snapshot.oldest_start.map(|start| start.elapsed()),
            longest_busy: snapshot.busy_since.map(|start| start.elapsed()),
            received: counters.received.get(),
            failed: counters.failed.get(),
            retried: counters.retried.get(),
            completed: counters.completed.get(),
            abandoned: counters.abandoned.get(),
            deferred: counters.deferred.get(),
            dead_lettered: counters.dead_lettered.get(),
            released: counters.released.get(),
            lost: counters.lost.get(),
            reconnects: counters.reconnects.get(),
        }
    }
}

/// The state, and its cause if it has one.
impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => write!(f, "{}: {cause}", self.state),
            None => self.state.fmt(f),
        }
    }
}

/// The part of the health that the lifecycle knows.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) state: HealthState,
    pub(crate) cause: Option<Error>,
    /// Whether a stop, a close or the circuit breaker keeps it from taking messages.
    pub(crate) takes_no_work: bool,
    /// Whether no drain and no release waits for its answer.
    pub(crate) quiet: bool,
    pub(crate) prefetch: usize,
    pub(crate) stalled: Option<Error>,
    pub(crate) parked: usize,
    pub(crate) parking_full: bool,
    /// With the time at which it was first parked.
    pub(crate) oldest_parked: Option<(Arc<ParkedMessage>, Instant)>,
    pub(crate) in_handlers: usize,
    pub(crate) settling: usize,
    pub(crate) sessions: usize,
    pub(crate) oldest_start: Option<Instant>,
    pub(crate) busy_since: Option<Instant>,
}

impl Snapshot {
    /// What is worth waking a waiter for. The figures change with every message.
    pub(crate) fn headline(&self) -> impl PartialEq + use<> {
        (self.state, self.cause.as_ref().map(Error::kind), self.takes_no_work, self.quiet)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    /// Gives the new count.
    pub(crate) fn raise(&self) -> u64 {
        self.0.fetch_add(1, Relaxed) + 1
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) received: Counter,
    pub(crate) failed: Counter,
    pub(crate) retried: Counter,
    pub(crate) lost: Counter,
    pub(crate) reconnects: Counter,
    completed: Counter,
    abandoned: Counter,
    deferred: Counter,
    dead_lettered: Counter,
    released: Counter,
}

impl Counters {
    pub(crate) fn of(&self, outcome: &Outcome) -> &Counter {
        match outcome {
            Outcome::Complete => &self.completed,
            Outcome::Abandon(_) => &self.abandoned,
            Outcome::Defer(_) => &self.deferred,
            Outcome::DeadLetter(_) => &self.dead_lettered,
            Outcome::Release => &self.released,
        }
    }
}
