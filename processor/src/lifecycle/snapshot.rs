//! What the lifecycle tells the health: its state, its counts, and whether it has stalled.

use tokio::time::Instant;

use super::{
    Action, Delivered, DesiredState, Lifecycle, prefetch::Prefetch, recovery::Connectivity,
    stall::Workload,
};
use crate::health::{HealthState, Snapshot};

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn snapshot(&self, now: Instant) -> Snapshot {
        let options = self.options();
        let (state, cause) = match (self.desired, self.intake.connectivity()) {
            (DesiredState::Stop, _) => (HealthState::Stopped, None),
            (DesiredState::Close | DesiredState::CloseNow, _) => (HealthState::Closing, None),
            // No session is accepted while the circuit is open, so a fault could not clear.
            _ if options.sessions && self.is_circuit_open() => (HealthState::CircuitOpen, None),
            (_, Connectivity::Connecting) => (HealthState::Connecting, None),
            (_, Connectivity::Down { cause, .. }) => (HealthState::Recovering, Some(cause.clone())),
            _ if self.is_holding_back(now) => (HealthState::CircuitOpen, None),
            _ if self.throttled_until.is_some() => (HealthState::Throttled, None),
            _ => (HealthState::Running, None),
        };
        Snapshot {
            state,
            cause,
            paused: self.desired != DesiredState::Run || self.is_circuit_open(),
            quiet: self.is_quiet(),
            prefetch: self.prefetch.as_ref().map_or(options.prefetch_count, Prefetch::window),
            stalled: self.stall.cause().cloned(),
            parked: self.parking.parked(),
            parking_full: self.parking.slots_kept() > 0,
            oldest_parked: self.parking.oldest(),
            in_handlers: self.jobs.messages_in_user_code() + self.parking.messages_in_place(),
            settling: self.jobs.messages_settling(),
            sessions: if options.sessions { self.intake.links() } else { 0 },
            oldest_start: self.jobs.oldest_start(),
        }
    }

    /// Reports a stall once, and tells when to look again.
    pub(super) fn watch_for_stall(&mut self, now: Instant) -> Option<Instant> {
        if self.desired != DesiredState::Run {
            self.stall.end();
        }
        let workload = match self.jobs.count() {
            0 if self.parking.is_empty() && !self.is_holding_back(now) => Workload::None,
            0 => Workload::Waiting,
            _ => Workload::Handlers,
        };
        let was_stalled = self.stall.cause().is_some();
        let due = self.stall.advance(workload, now);
        if let (false, Some(cause)) = (was_stalled, self.stall.cause()) {
            self.shared.actions.push(Action::Stalled(cause.clone()));
        }
        due
    }

    fn is_holding_back(&self, now: Instant) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| breaker.is_holding_back(now))
    }
}
