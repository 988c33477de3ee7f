//! The circuit breaker: its public settings, and its rules.

use std::{collections::VecDeque, time::Duration};

use servicebus_settlement::later;
use tokio::time::Instant;

const MAX_WINDOW: usize = 10_000;
/// The longest run of bad messages at the head of an entity that a round of probes gets past.
const MAX_PROBES_PER_ROUND: usize = 16;
/// How long failed probes stay locked while another message is awaited.
const NEXT_PROBE_PATIENCE: Duration = Duration::from_secs(1);

/// Pauses intake while handlers keep failing, so that an outage does not use up delivery counts.
///
/// After each pause one message is tried. If it succeeds, intake resumes; if not, it is handed back
/// with its delivery count unchanged. A [permanent](crate::Failure::permanent) failure is the
/// message's fault, and counts as a success.
///
/// ```
/// # use std::time::Duration;
/// # use servicebus_processor::CircuitBreaker;
/// let breaker = CircuitBreaker::new().open_after(3, 20).pause(Duration::from_secs(30));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CircuitBreaker {
    failures: usize,
    window: usize,
    pause: Duration,
}

impl CircuitBreaker {
    /// A breaker that opens when 5 of the last 10 handler calls failed, and probes every 10 s.
    pub fn new() -> Self {
        Self { failures: 5, window: 10, pause: Duration::from_secs(10) }
    }

    /// Opens when `failures` of the last `calls` handler calls failed.
    ///
    /// Keep `failures` below the entity's maximum delivery count: they may all be one message's.
    pub fn open_after(self, failures: usize, calls: usize) -> Self {
        Self { failures, window: calls, ..self }
    }

    /// How long intake pauses before each probe.
    pub fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    pub(crate) fn fault(&self) -> Option<&'static str> {
        if self.failures == 0 || self.failures > self.window || self.window > MAX_WINDOW {
            Some("circuit_breaker: open_after needs 1 <= failures <= calls <= 10,000")
        } else if self.pause.is_zero() {
            Some("circuit_breaker: pause must not be zero")
        } else {
            None
        }
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Circuit {
    Closed,
    Open {
        until: Instant,
    },
    /// A round tries up to `left` more messages, one after another.
    Probing {
        left: usize,
        until: Option<Instant>,
    },
}

#[derive(Debug)]
pub(super) struct Breaker {
    pub(super) circuit: Circuit,
    settings: CircuitBreaker,
    max_probes_per_round: usize,
    recent: VecDeque<bool>,
    recent_failures: usize,
    rounds: usize,
}

impl Breaker {
    /// A released probe returns to the head of the entity, and would be every round's probe. Where
    /// probes `are_set_aside`, each round therefore tries one message more than the last.
    pub(super) fn new(settings: CircuitBreaker, are_set_aside: bool) -> Self {
        Self {
            circuit: Circuit::Closed,
            settings,
            max_probes_per_round: if are_set_aside { MAX_PROBES_PER_ROUND } else { 1 },
            recent: VecDeque::new(),
            recent_failures: 0,
            rounds: 0,
        }
    }

    pub(super) fn probe_started(&mut self) {
        if let Circuit::Probing { until, .. } = &mut self.circuit {
            *until = None;
        }
    }

    /// A probe can end with no verdict, and earlier ones must not stay locked for that.
    pub(super) fn await_next_probe(&mut self, now: Instant) {
        if let Circuit::Probing { until, .. } = &mut self.circuit {
            *until = Some(now + NEXT_PROBE_PATIENCE);
        }
    }

    pub(super) fn attempted(&mut self, healthy: bool, probe: bool, now: Instant) {
        match self.circuit {
            Circuit::Closed => self.record(healthy, now),
            Circuit::Probing { .. } if healthy => self.circuit = Circuit::Closed,
            Circuit::Probing { left: 1, .. } if probe => self.open(now),
            Circuit::Probing { left, .. } if probe => {
                self.circuit = Circuit::Probing { left: left - 1, until: None };
            }
            Circuit::Probing { .. } | Circuit::Open { .. } => {}
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        if let Circuit::Open { .. } = self.circuit {
            self.rounds = self.max_probes_per_round.min(self.rounds + 1);
            self.circuit = Circuit::Probing { left: self.rounds, until: None };
        } else {
            self.open(now);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.circuit {
            Circuit::Closed => None,
            Circuit::Open { until } => Some(until),
            Circuit::Probing { until, .. } => until,
        }
    }

    fn record(&mut self, healthy: bool, now: Instant) {
        if self.recent.len() == self.settings.window && self.recent.pop_front() == Some(false) {
            self.recent_failures -= 1;
        }
        self.recent.push_back(healthy);
        self.recent_failures += usize::from(!healthy);
        if self.recent_failures >= self.settings.failures {
            self.recent.clear();
            (self.recent_failures, self.rounds) = (0, 0);
            self.open(now);
        }
    }

    fn open(&mut self, now: Instant) {
        self.circuit = Circuit::Open { until: later(now, self.settings.pause) };
    }
}
