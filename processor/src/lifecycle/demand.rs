//! How many messages the intake may hold, and how many it should ask for.

use std::time::Duration;

use tokio::time::Instant;

use super::{Delivered, DesiredState, Lifecycle, breaker::Circuit, jobs::Progress};

/// What the rest of the lifecycle wants of the intake at this moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Whether to keep a link open.
    pub(super) running: bool,
    /// Whether to take new work: running, and not paused by the circuit breaker.
    pub(super) admitting: bool,
    /// Whether the circuit breaker wants one message at a time.
    pub(super) probing: bool,
    /// How many more jobs may start.
    pub(super) free_slots: usize,
    /// How many slots are kept by messages that found no room to park.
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
        let (admitting, batch_size) = (self.is_admitting(), self.options().batch_size());
        let probing = matches!(self.circuit(), Circuit::HalfOpen { .. });
        let bounds = self.bounds();
        let in_work = self.jobs.messages_withholding_credit() + self.parking.messages_in_place();
        let (free_slots, capacity) = if probing {
            let probes = self.free_slots().min(usize::from(!self.jobs.has_fresh_probe()));
            (probes, probes)
        } else {
            (self.free_slots(), bounds.capacity.saturating_sub(in_work))
        };
        let capacity = if admitting { capacity.min(self.messages_left) } else { 0 };
        let target = capacity.min(bounds.target.saturating_sub(in_work)).min(self.service_demand());
        Demand {
            running: self.desired == DesiredState::Run,
            admitting,
            probing,
            free_slots,
            slots_kept: self.parking.slots_kept(),
            job_size: if probing { 1 } else { batch_size.min(self.messages_left.max(1)) },
            credit_target: if self.throttled_until.is_some() { 0 } else { target },
            capacity,
            memory_limit: bounds.memory.saturating_sub(in_work),
            flush: self.flush,
            cut_off: self.is_cut_off(),
        }
    }

    /// Notices handlers that have turned slow before they end, and tells when to look again.
    pub(super) fn watch_prefetched(&mut self, now: Instant) -> Option<Instant> {
        let filling = self.options().batch.map_or(Duration::ZERO, |batch| batch.max_wait);
        let prefetch = self.prefetch.as_mut()?;
        let due = self.intake.waited_by(prefetch.longest_wait()?.saturating_add(filling))?;
        if due <= now {
            prefetch.give_up_window();
        }
        (now < due).then_some(due)
    }

    fn bounds(&self) -> Bounds {
        let options = self.options();
        let in_handlers = self.concurrency * options.batch_size();
        let Some(prefetch) = &self.prefetch else {
            // Each session has a bound of its own.
            let bound =
                if options.sessions { usize::MAX } else { in_handlers + options.prefetch_count };
            return Bounds { target: bound, capacity: bound, memory: usize::MAX };
        };
        let with_unconfirmed = in_handlers + prefetch.most_beyond(in_handlers);
        let unsettled = with_unconfirmed.saturating_sub(self.jobs.messages_settling());
        Bounds {
            target: unsettled.min(in_handlers + prefetch.window()),
            capacity: in_handlers + prefetch.tolerated(),
            memory: in_handlers.saturating_add(prefetch.affordable()),
        }
    }

    /// How many more messages a tower service is likely to be ready for.
    fn service_demand(&self) -> usize {
        let wanted = self.lookahead.saturating_mul(self.options().batch_size());
        wanted.saturating_sub(self.jobs.messages(Progress::Dispatched))
    }
}
