//! The credit of one link: granting it, draining it, and probing the link while it goes unused.

use std::time::Duration;

use servicebus_settlement::later;
use tokio::time::Instant;

use super::{Action, LinkId, intake::Step};

/// How long a drain may go without an answer or a delivery.
pub(crate) const DRAIN_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Flowing,
    Probing,
    Draining,
    /// The broker ignores the drain, so nobody knows how much credit it thinks it has.
    DrainIgnored,
}

#[derive(Debug)]
pub(super) struct Credit {
    pub(super) link: LinkId,
    outstanding: usize,
    status: Status,
    silent_since: Instant,
}

impl Credit {
    pub(super) fn new(link: LinkId, now: Instant) -> Self {
        Self { link, outstanding: 0, status: Status::Flowing, silent_since: now }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub(super) fn is_draining(&self) -> bool {
        self.status == Status::Draining
    }

    pub(super) fn is_drain_ignored(&self) -> bool {
        self.status == Status::DrainIgnored
    }

    pub(super) fn raise_to<M>(&mut self, target: usize, step: &mut Step<M>) {
        if target <= self.outstanding || !self.is_open() {
            return;
        }
        if self.outstanding == 0 {
            self.silent_since = step.now;
        }
        let more = u32::try_from(target - self.outstanding).unwrap_or(u32::MAX);
        self.outstanding += more as usize;
        step.actions.push(Action::Grant(self.link, more));
    }

    pub(super) fn withdraw<M>(&mut self, step: &mut Step<M>) {
        if self.outstanding > 0 && self.is_open() {
            self.status = Status::Draining;
            self.silent_since = step.now;
            step.actions.push(Action::Drain(self.link));
        }
    }

    pub(super) fn delivered(&mut self, now: Instant) {
        self.outstanding = self.outstanding.saturating_sub(1);
        self.silent_since = now;
    }

    pub(super) fn drained(&mut self) {
        self.outstanding = 0;
        self.status = Status::Flowing;
    }

    pub(super) fn probe_answered(&mut self, now: Instant) {
        if self.status == Status::Probing {
            self.status = Status::Flowing;
            self.silent_since = now;
        }
    }

    /// Acts on a silence that has lasted too long, and tells when to look again.
    pub(super) fn watch<M>(&mut self, step: &mut Step<M>) -> Option<Instant> {
        let (patience, next) = match self.status {
            Status::Draining => (DRAIN_PATIENCE, Status::DrainIgnored),
            Status::Flowing if self.outstanding > 0 => {
                (step.options.idle_probe_interval, Status::Probing)
            }
            _ => return None,
        };
        let deadline = later(self.silent_since, patience);
        if step.now < deadline {
            return Some(deadline);
        }
        self.status = next;
        if next == Status::Probing {
            step.actions.push(Action::Probe(self.link));
        }
        None
    }

    fn is_open(&self) -> bool {
        matches!(self.status, Status::Flowing | Status::Probing)
    }
}
