//! The credit of one link: granting it, draining it, and probing the link while it goes unused.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::later;
use tokio::time::Instant;

use super::{Action, LinkId, intake::Shared};

/// How long a drain may go without an answer or a delivery before it is late.
pub(crate) const DRAIN_PATIENCE: Duration = Duration::from_secs(3);
/// An answered probe shows that the broker knows the link, and not that it still acts on its credit.
/// So after this many in a row the credit is drained and granted anew.
const PROBES_BEFORE_A_DRAIN: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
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
    state: State,
    silent_since: Instant,
    /// When the probe that is still unanswered was sent.
    probed: Option<Instant>,
    /// How many have been sent since the last delivery or drain.
    probes: u32,
    /// When the credit last ran out, and how many deliveries have come since.
    unspent: (Instant, usize),
}

impl Credit {
    pub(super) fn new<M>(link: LinkId, shared: &Shared<M>) -> Self {
        Self {
            link,
            outstanding: 0,
            deletes: !shared.flow.is_peek_lock,
            state: State::Flowing,
            silent_since: shared.now,
            probed: None,
            probes: 0,
            unspent: (shared.now, 0),
        }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// Since when it has had credit and no delivery.
    pub(super) fn silent_since(&self) -> Instant {
        self.silent_since
    }

    pub(super) fn may_deliver(&self) -> bool {
        self.outstanding > 0 && !self.is_drain_ignored()
    }

    pub(super) fn is_flowing(&self) -> bool {
        self.state == State::Flowing
    }

    /// Whether a drain is still worth waiting for. A late one is not for locked messages, which
    /// come again.
    pub(super) fn is_draining(&self) -> bool {
        self.state == State::Draining || self.awaits_deleted()
    }

    /// Whether a drain may still bring messages that the broker has deleted.
    pub(super) fn awaits_deleted(&self) -> bool {
        let unanswered = matches!(self.state, State::Draining | State::DrainLate);
        unanswered && self.deletes && self.outstanding > 0
    }

    pub(super) fn is_drain_ignored(&self) -> bool {
        self.state == State::DrainIgnored
    }

    pub(super) fn raise_to<M>(&mut self, target: usize, shared: &mut Shared<M>) {
        if target <= self.outstanding || !self.is_flowing() {
            return;
        }
        if self.outstanding == 0 {
            (self.silent_since, self.unspent) = (shared.now, (shared.now, 0));
        }
        let more = u32::try_from(target - self.outstanding).unwrap_or(u32::MAX);
        self.outstanding += more as usize;
        shared.actions.push(Action::Grant(self.link, more));
    }

    pub(super) fn withdraw<M>(&mut self, shared: &mut Shared<M>) {
        if self.outstanding > 0 && self.is_flowing() {
            self.state = State::Draining;
            self.silent_since = shared.now;
            shared.actions.push(Action::Drain(self.link));
        }
    }

    /// Closes the link, which has failed if there is a `cause`.
    ///
    /// A broker that ends a link names a condition, and has sent its last message before that. After
    /// any other end, unused credit may have gone to deleted messages that never arrived.
    pub(super) fn close<M>(&self, cause: Option<&Error>, shared: &mut Shared<M>) {
        let orderly = cause.is_some_and(|cause| cause.condition().is_some());
        if self.deletes && self.outstanding > 0 && !orderly {
            let (messages, cause) = (self.outstanding, cause.cloned());
            shared.actions.push(Action::PossiblyLost { messages, cause });
        }
        shared.actions.push(Action::Close(self.link));
    }

    pub(super) fn delivered(&mut self, now: Instant) {
        self.outstanding = self.outstanding.saturating_sub(1);
        (self.silent_since, self.probes) = (now, 0);
        self.unspent.1 += 1;
    }

    pub(super) fn drained(&mut self) {
        (self.outstanding, self.probes) = (0, 0);
        self.state = State::Flowing;
    }

    pub(super) fn probe_answered(&mut self, now: Instant) {
        let silent_throughout = self.probed.take().is_some_and(|sent| self.silent_since < sent);
        match self.state {
            State::Flowing => self.silent_since = now,
            State::DrainLate if silent_throughout => self.state = State::DrainIgnored,
            _ => {}
        }
    }

    /// Acts on a silence that has lasted too long, and tells when to look again.
    pub(super) fn watch<M>(&mut self, shared: &mut Shared<M>) -> Option<Instant> {
        // Credit that the broker has lost leaves a busy link slow and never silent. It shows as credit
        // that never runs out, and a drain makes both ends count from nothing again.
        let (since, deliveries) = self.unspent;
        if deliveries > self.outstanding
            && later(since, shared.flow.idle_probe_interval) <= shared.now
        {
            self.withdraw(shared);
        }
        let timeout = match self.state {
            State::Draining => DRAIN_PATIENCE,
            _ if self.probed.is_some() => return None,
            State::DrainLate => shared.flow.drain_timeout.max(DRAIN_PATIENCE),
            State::Flowing if self.outstanding > 0 => shared.flow.idle_probe_interval,
            State::Flowing | State::DrainIgnored => return None,
        };
        let deadline = later(self.silent_since, timeout);
        if shared.now < deadline {
            return Some(deadline);
        }
        match self.state {
            State::Draining => self.state = State::DrainLate,
            State::Flowing if self.probes >= PROBES_BEFORE_A_DRAIN => self.withdraw(shared),
            _ => {
                (self.probed, self.probes) = (Some(shared.now), self.probes.saturating_add(1));
                shared.actions.push(Action::Probe(self.link));
            }
        }
        self.watch(shared)
    }
}
