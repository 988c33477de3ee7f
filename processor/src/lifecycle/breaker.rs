//! The circuit breaker: its public settings, and its rules.

use std::{collections::VecDeque, time::Duration};

use serde::Deserialize;
use servicebus_settlement::{DurationSetting, later};
use tokio::time::Instant;

use super::intake::earliest;

const MAX_WINDOW: usize = 10_000;
/// The longest run of bad messages at the head of an entity that a round of probes gets past.
const MAX_PROBES_PER_ROUND: usize = 16;
/// How long a round waits for a fresh message, on top of what the network has been seen to take.
const PROBE_WAIT: Duration = Duration::from_secs(1);

/// Pauses intake while handlers keep failing, so that an outage does not use up delivery counts.
///
/// After each pause one message is tried. If it succeeds, intake resumes; if not, it is handed back
/// with its delivery count unchanged. A [permanent](crate::Failure::permanent) failure is the
/// message's fault, and counts as a success. The further attempts of a
/// [parked](crate::RetryPolicy::parked) message do not count.
///
/// ```
/// # use std::time::Duration;
/// # use servicebus_processor::CircuitBreaker;
/// let breaker = CircuitBreaker::new().open_after(3, 20).pause(Duration::from_secs(30));
/// ```
///
/// In settings it is a table with any of `failures`, `calls` and `pause`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a circuit breaker: a table, which may be empty")]
#[must_use]
pub struct CircuitBreaker {
    failures: usize,
    #[serde(rename = "calls")]
    window: usize,
    #[serde(deserialize_with = "DurationSetting::read")]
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
    HalfOpen {
        left: usize,
        until: Option<Instant>,
    },
}

/// How the current round of probes has gone.
#[derive(Clone, Copy, Debug)]
struct Round {
    started: Instant,
    /// How long its first fresh message took to come.
    first_wait: Option<Duration>,
    /// Missing while a parked message is the probe.
    parked_probe_due: Option<Instant>,
    parked_probe_failed: bool,
}

#[derive(Debug)]
pub(super) struct Breaker {
    pub(super) circuit: Circuit,
    settings: CircuitBreaker,
    max_probes_per_round: usize,
    recent: VecDeque<bool>,
    recent_failures: usize,
    rounds: usize,
    round: Option<Round>,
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
            round: None,
        }
    }

    pub(super) fn probe_started(&mut self, parked: bool, now: Instant) {
        match (&mut self.circuit, &mut self.round) {
            (_, Some(round)) if parked => round.parked_probe_due = None,
            (Circuit::HalfOpen { until, .. }, Some(round)) => {
                *until = None;
                round.first_wait.get_or_insert(now - round.started);
            }
            _ => {}
        }
    }

    /// A probe can end with no verdict, and earlier ones must not stay locked for that.
    pub(super) fn probe_ended(&mut self, parked: bool, now: Instant) {
        let pause = self.settings.pause;
        match (&mut self.circuit, &mut self.round) {
            (_, Some(round)) if parked => round.parked_probe_due = Some(later(now, pause)),
            (Circuit::HalfOpen { until, .. }, Some(round)) => {
                let network = round.first_wait.unwrap_or_default().saturating_mul(2).min(pause);
                *until = Some(later(now + PROBE_WAIT, network));
            }
            _ => {}
        }
    }

    /// When a parked message may be the probe, which is only while no fresh one has come.
    pub(super) fn parked_probe_due(&self) -> Option<Instant> {
        self.round.filter(|round| round.first_wait.is_none())?.parked_probe_due
    }

    /// Whether it keeps messages from handlers. Once a pause is over and none comes, it does not.
    pub(super) fn is_holding_back(&self, now: Instant) -> bool {
        self.circuit != Circuit::Closed && self.idle_from().is_none_or(|idle| now < idle)
    }

    /// When its state next changes, if nothing happens.
    pub(super) fn next_change(&self, now: Instant) -> Option<Instant> {
        earliest([self.deadline(), self.idle_from().filter(|idle| now < *idle)])
    }

    /// From when a round counts as having nothing to try.
    fn idle_from(&self) -> Option<Instant> {
        let round =
            self.round.filter(|round| round.first_wait.is_none() && !round.parked_probe_failed)?;
        Some(round.started + PROBE_WAIT)
    }

    /// A `parked` message may well be a poison message, so its failure neither opens the circuit nor
    /// ends a round: a fresh message can still close it at any time.
    pub(super) fn attempted(&mut self, healthy: bool, probe: bool, parked: bool, now: Instant) {
        match self.circuit {
            _ if parked && !probe => {}
            Circuit::HalfOpen { .. } if healthy => {
                (self.circuit, self.round) = (Circuit::Closed, None)
            }
            _ if parked => self.round.iter_mut().for_each(|round| round.parked_probe_failed = true),
            Circuit::Closed => self.record(healthy, now),
            Circuit::HalfOpen { left: 1, .. } if probe => self.open(now),
            Circuit::HalfOpen { left, .. } if probe => {
                self.circuit = Circuit::HalfOpen { left: left - 1, until: None };
            }
            Circuit::HalfOpen { .. } | Circuit::Open { .. } => {}
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        if let Circuit::Open { .. } = self.circuit {
            self.rounds = self.max_probes_per_round.min(self.rounds + 1);
            self.circuit = Circuit::HalfOpen { left: self.rounds, until: None };
            let parked_probe_due = Some(now + PROBE_WAIT);
            self.round = Some(Round {
                started: now,
                first_wait: None,
                parked_probe_due,
                parked_probe_failed: false,
            });
        } else {
            self.open(now);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self.circuit {
            Circuit::Closed => None,
            Circuit::Open { until } => Some(until),
            Circuit::HalfOpen { until, .. } => until,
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
        self.round = None;
        self.circuit = Circuit::Open { until: later(now, self.settings.pause) };
    }
}
