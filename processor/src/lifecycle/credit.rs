//! The credit of one link: granting it, draining it, and probing the link while it goes unused.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::later;
use tokio::time::Instant;

use super::{Action, LinkId, intake::Step};

/// How long a drain may go without an answer or a delivery before it is late.
pub(crate) const DRAIN_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Flowing,
    Draining,
    /// The network is slow, a large message is on its way, or the broker is throttling.
    DrainLate,
    /// The drain went unanswered for the drain timeout, and then a probe was answered. Nobody knows
    /// how much credit the broker thinks it has.
    DrainIgnored,
}

#[derive(Debug)]
pub(super) struct Credit {
    pub(super) link: LinkId,
    outstanding: usize,
    /// Whether the broker deletes each message as it sends it.
    deletes: bool,
    status: Status,
    silent_since: Instant,
    /// When the probe that is still unanswered was sent.
    probed: Option<Instant>,
}

impl Credit {
    pub(super) fn new<M>(link: LinkId, step: &Step<M>) -> Self {
        Self {
            link,
            outstanding: 0,
            deletes: !step.options.is_peek_lock(),
            status: Status::Flowing,
            silent_since: step.now,
            probed: None,
        }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub(super) fn is_flowing(&self) -> bool {
        self.status == Status::Flowing
    }

    /// Whether a drain is still worth waiting for. A late one is not for locked messages, which
    /// come again.
    pub(super) fn is_draining(&self) -> bool {
        self.status == Status::Draining || self.awaits_deleted()
    }

    /// Whether a drain may still bring messages that the broker has deleted.
    pub(super) fn awaits_deleted(&self) -> bool {
        let unanswered = matches!(self.status, Status::Draining | Status::DrainLate);
        unanswered && self.deletes && self.outstanding > 0
    }

    pub(super) fn is_drain_ignored(&self) -> bool {
        self.status == Status::DrainIgnored
    }

    pub(super) fn raise_to<M>(&mut self, target: usize, step: &mut Step<M>) {
        if target <= self.outstanding || !self.is_flowing() {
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
        if self.outstanding > 0 && self.is_flowing() {
            self.status = Status::Draining;
            self.silent_since = step.now;
            step.actions.push(Action::Drain(self.link));
        }
    }

    /// Closes the link, which has failed if there is a `cause`.
    ///
    /// A broker that ends a link names a condition, and has sent its last message before that. After
    /// any other end, unused credit may have gone to deleted messages that never arrived.
    pub(super) fn close<M>(&self, cause: Option<&Error>, step: &mut Step<M>) {
        let orderly = cause.is_some_and(|cause| cause.condition().is_some());
        if self.deletes && self.outstanding > 0 && !orderly {
            let (messages, cause) = (self.outstanding, cause.cloned());
            step.actions.push(Action::PossiblyLost { messages, cause });
        }
        step.actions.push(Action::Close(self.link));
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
        let silent_throughout = self.probed.take().is_some_and(|sent| self.silent_since < sent);
        match self.status {
            Status::Flowing => self.silent_since = now,
            Status::DrainLate if silent_throughout => self.status = Status::DrainIgnored,
            _ => {}
        }
    }

    /// Acts on a silence that has lasted too long, and tells when to look again.
    pub(super) fn watch<M>(&mut self, step: &mut Step<M>) -> Option<Instant> {
        let patience = match self.status {
            Status::Draining => DRAIN_PATIENCE,
            _ if self.probed.is_some() => return None,
            Status::DrainLate => step.options.drain_timeout.max(DRAIN_PATIENCE),
            Status::Flowing if self.outstanding > 0 => step.options.idle_probe_interval,
            Status::Flowing | Status::DrainIgnored => return None,
        };
        let deadline = later(self.silent_since, patience);
        if step.now < deadline {
            return Some(deadline);
        }
        if self.status == Status::Draining {
            self.status = Status::DrainLate;
            return self.watch(step);
        }
        self.probed = Some(step.now);
        step.actions.push(Action::Probe(self.link));
        None
    }
}
