//! When an answer is overdue, and whether the link is to blame.
//!
//! A link answers roughly in order. So the time of a wait starts again whenever the link gets
//! through something ahead of it, and a long queue that moves is never timed out. Once a later
//! question has been answered, the wait has been passed over and runs out alone.

use std::time::{Duration, Instant};

/// One question that has been written.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    turn: u64,
    since: Instant,
}

pub(super) enum Verdict {
    Due(Instant),
    /// This answer is overdue, but the link lives.
    PassedOver,
    /// The link has been silent for the whole timeout.
    Silent,
}

#[derive(Default)]
pub(super) struct Waits {
    last_turn: u64,
    last_turn_answered: u64,
    last_progress: Option<Instant>,
    last_heard: Option<Instant>,
}

impl Waits {
    pub(super) fn start(&mut self, now: Instant) -> Wait {
        self.last_turn += 1;
        Wait { turn: self.last_turn, since: now }
    }

    pub(super) fn answered(&mut self, wait: Wait, now: Instant) {
        self.last_turn_answered = self.last_turn_answered.max(wait.turn);
        self.progressed(now);
    }

    /// Something has arrived that the answers have to queue behind.
    pub(super) fn progressed(&mut self, now: Instant) {
        self.last_progress = Some(now);
    }

    /// Something has arrived that shows no more than that the link lives.
    pub(super) fn heard(&mut self, now: Instant) {
        self.last_heard = Some(now);
    }

    /// `since`, or the last progress if that is later.
    pub(super) fn stalled_since(&self, since: Instant) -> Instant {
        self.last_progress.map_or(since, |progress| progress.max(since))
    }

    pub(super) fn judge(&self, wait: Wait, timeout: Duration, now: Instant) -> Verdict {
        let is_overtaken = wait.turn < self.last_turn_answered;
        let since = if is_overtaken { wait.since } else { self.stalled_since(wait.since) };
        if now < since + timeout {
            Verdict::Due(since + timeout)
        } else if is_overtaken || self.last_heard > Some(since) {
            Verdict::PassedOver
        } else {
            Verdict::Silent
        }
    }
}

pub(super) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
