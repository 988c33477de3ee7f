//! What the lifecycle tells the health: its state, its counts, and whether it has stalled.

use tokio::time::Instant;

use super::{
    Action, Delivered, Lifecycle, Wish, prefetch::Prefetch, recovery::Connectivity, stall::Workload,
};
use crate::health::{HealthState, Vitals};

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn vitals(&self, now: Instant) -> Vitals {
        let options = self.options();
        let (state, cause) = match (self.wish, self.intake.connectivity()) {
            (Wish::Stop, _) => (HealthState::Stopped, None),
            (Wish::Close | Wish::CloseNow, _) => (HealthState::Closing, None),
            // No session is accepted while the circuit is open, so a fault could not clear.
            _ if options.sessions && self.is_circuit_open() => (HealthState::CircuitOpen, None),
            (_, Connectivity::Connecting) => (HealthState::Connecting, None),
            (_, Connectivity::Down { cause, .. }) => (HealthState::Recovering, Some(cause.clone())),
            _ if self.is_holding_back(now) => (HealthState::CircuitOpen, None),
            _ if self.throttled_until.is_some() => (HealthState::Throttled, None),
            _ => (HealthState::Running, None),
        };
        Vitals {
            state,
            cause,
            paused: self.wish != Wish::Run || self.is_circuit_open(),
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
        if self.wish != Wish::Run {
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
