//! What the lifecycle tells the health: its state, its counts, and whether it has stalled.

use tokio::time::Instant;

use super::{
    Action, Delivered, DesiredState, Lifecycle, intake::earliest, prefetch::Prefetch,
    recovery::Connectivity, stall::Workload,
};
use crate::health::{HealthState, Snapshot};

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let stalled = self.stall.cause().cloned();
        let (state, cause) = match (self.desired, self.intake.connectivity()) {
            (DesiredState::Stop, _) => (HealthState::Stopped, None),
            (DesiredState::Close | DesiredState::CloseNow, _) => (HealthState::Closing, None),
            (_, Connectivity::Connecting) => (HealthState::Connecting, None),
            (_, Connectivity::Down { cause, .. }) => (HealthState::Recovering, Some(cause.clone())),
            _ if self.is_circuit_open() => {
                (HealthState::CircuitOpen, self.stall.last_error().cloned())
            }
            _ if stalled.is_some() => (HealthState::Stalled, stalled.clone()),
            _ if self.throttled_until.is_some() || self.is_paused() => {
                (HealthState::Throttled, None)
            }
            _ => (HealthState::Running, None),
        };
        let (flow, in_slot) = (self.flow(), self.parking.oldest_in_slot());
        let oldest_in_user_code = earliest([self.jobs.oldest_in_user_code(), in_slot]);
        Snapshot {
            state,
            cause: cause.or_else(|| self.undelivered.clone()),
            takes_no_work: !self.is_running() || self.is_circuit_open(),
            quiet: self.is_quiet(),
            prefetch: self.prefetch.as_ref().map_or(flow.prefetch_count(), Prefetch::window),
            stalled,
            parked: self.parking.parked(),
            parking_full: self.parking.is_overflowing(),
            oldest_parked: self.parking.oldest(),
            in_handlers: self.jobs.totals.in_user_code() + self.parking.in_slots(),
            settling: self.jobs.totals.settling(),
            sessions: flow.sessions().map_or(0, |_| self.intake.links()),
            oldest_start: earliest([self.jobs.oldest_start(), in_slot]),
            busy_since: oldest_in_user_code
                .filter(|_| !self.is_held_up())
                .map(|start| start.max(self.held_up_until)),
        }
    }

    /// Whether handlers may be waiting for the broker, or for a dependency that asked them to.
    pub(super) fn is_held_up(&self) -> bool {
        let is_away = matches!(self.intake.connectivity(), Connectivity::Down { .. });
        is_away || self.throttled_until.is_some() || self.is_paused()
    }

    /// Reports a stall once, and tells when to look again.
    pub(super) fn watch_for_stall(&mut self, now: Instant) -> Option<Instant> {
        if self.desired != DesiredState::Run {
            self.stall.end();
        }
        let workload = match self.jobs.count() {
            0 if self.parking.is_empty() && !self.is_circuit_open() => Workload::None,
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
}
