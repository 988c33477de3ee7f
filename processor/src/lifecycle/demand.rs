//! How many messages the intake may hold, and how many it should ask for.

use std::time::Duration;

use tokio::time::Instant;

use super::{Delivered, DesiredState, Lifecycle, circuit::Circuit, jobs::Progress};

/// What the rest of the lifecycle wants of the intake at this moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Whether to keep a link open.
    pub(super) running: bool,
    /// Whether to take new work: running, and not held back by an open circuit.
    pub(super) admitting: bool,
    /// Whether the circuit is open, so that only a few messages are wanted, and singly.
    pub(super) probing: bool,
    /// Whether a dependency wants no call for a while.
    pub(super) paused: bool,
    /// How many more jobs may start.
    pub(super) free_slots: usize,
    /// How many slots are kept by messages that wait in them.
    pub(super) slots_kept: usize,
    /// The most messages for one job.
    pub(super) job_size: usize,
    /// Credit is added until it and the waiting messages come to this. It is below the capacity while
    /// the broker or the tower service is busy, or when the prefetch window has narrowed.
    pub(super) credit_target: usize,
    /// Credit beyond this is drained, and then the messages beyond it are given back.
    pub(super) capacity: usize,
    /// Messages beyond this are given back at once, without waiting for the drain.
    pub(super) memory_limit: usize,
    /// Whether to find out if the entity has any untried message.
    pub(super) wonders_if_dry: bool,
    /// Whether a batch goes out as it is, however small.
    pub(super) flush: bool,
    /// Whether the drain deadline has passed, so that nothing more may start.
    pub(super) cut_off: bool,
}

/// The limits of [`Demand`] as the options and the prefetch window set them, for credit, waiting
/// messages and those in user code together.
struct Bounds {
    target: usize,
    capacity: usize,
    memory: usize,
}

impl<M: Delivered> Lifecycle<M> {
    pub(super) fn demand(&self) -> Demand {
        let (admitting, batch_size) = (self.is_admitting(), self.flow().batch_size());
        let probes = self.circuit.as_ref().and_then(Circuit::probes_left);
        let (bounds, probing) = (self.bounds(), probes.is_some());
        let in_work = self.jobs.totals.withholding + self.parking.in_slots();
        let free_slots = if self.is_paused() { 0 } else { self.free_slots() };
        let (free_slots, capacity) = match probes {
            // What is deleted already has to run, whatever the circuit says.
            Some(probes) if !self.flow().is_peek_lock => (free_slots, free_slots.min(probes)),
            Some(probes) => (free_slots.min(probes), self.free_slots().min(probes)),
            None => (free_slots, bounds.capacity.saturating_sub(in_work)),
        };
        let is_held_back = self.throttled_until.is_some() || self.is_paused();
        let capacity = if admitting { capacity.min(self.messages_left) } else { 0 };
        let target = capacity.min(bounds.target.saturating_sub(in_work)).min(self.service_demand());
        Demand {
            running: self.desired == DesiredState::Run,
            admitting,
            probing,
            paused: self.is_paused(),
            free_slots,
            slots_kept: self.slots_kept(),
            job_size: if probing { 1 } else { batch_size.min(self.messages_left.max(1)) },
            credit_target: if is_held_back { 0 } else { target },
            capacity,
            memory_limit: bounds.memory.saturating_sub(in_work),
            wonders_if_dry: self.wonders_if_dry(),
            flush: self.flush,
            cut_off: self.is_cut_off(),
        }
    }

    /// Notices handlers that have turned slow before they end, and tells when to look again.
    pub(super) fn watch_prefetched(&mut self, now: Instant) -> Option<Instant> {
        let filling = self.flow().batch.map_or(Duration::ZERO, |batch| batch.max_wait);
        let prefetch = self.prefetch.as_mut()?;
        let due = self.intake.waited_by(prefetch.longest_wait()?.saturating_add(filling))?;
        if due <= now {
            prefetch.give_up_window();
        }
        (now < due).then_some(due)
    }

    fn bounds(&self) -> Bounds {
        let flow = self.flow();
        let in_handlers = self.concurrency * flow.batch_size();
        let Some(prefetch) = &self.prefetch else {
            // Each session has a bound of its own.
            let bound = if flow.sessions().is_some() {
                usize::MAX
            } else {
                in_handlers + flow.prefetch_count()
            };
            return Bounds { target: bound, capacity: bound, memory: usize::MAX };
        };
        let with_unconfirmed = in_handlers + prefetch.most_beyond(in_handlers);
        let unsettled = with_unconfirmed.saturating_sub(self.jobs.totals.settling());
        Bounds {
            target: unsettled.min(in_handlers + prefetch.window()),
            capacity: in_handlers + prefetch.tolerated(),
            memory: in_handlers.saturating_add(prefetch.affordable()),
        }
    }

    /// How many more messages a tower service is likely to be ready for.
    fn service_demand(&self) -> usize {
        let wanted = self.service_window.saturating_mul(self.flow().batch_size());
        wanted.saturating_sub(self.jobs.totals.messages(Progress::Dispatched))
    }
}
