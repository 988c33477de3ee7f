//! Who gets the handler slots, how much more the intake may take in, and what follows a job.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Action, Delivered, Fate, Job, JobId, Lifecycle, Summary, Wish,
    breaker::Circuit,
    intake::{Demand, Ended, Step, earliest},
    jobs::{Progress, Slot},
    parking::Retry,
};

/// For so long after a fresh message got a slot, parked ones get only half of the slots. Failures
/// that are slow, such as timeouts, would otherwise take them all.
const FRESH_PRECEDENCE: Duration = Duration::from_secs(5);

impl<M: Delivered> Lifecycle<M> {
    pub(super) fn demand(&self) -> Demand {
        let admitting = self.is_admitting();
        let probing = matches!(self.circuit(), Circuit::Probing { .. });
        let batch_size = self.options.batch_size();
        let (tolerated, wanted) = self.bounds();
        let held = self.jobs.messages_withholding_credit() + self.parking.messages_in_place();
        let (mut room, wanted) = (tolerated.saturating_sub(held), wanted.saturating_sub(held));
        let mut free_slots = self.free_slots();
        if probing {
            free_slots = free_slots.min(usize::from(!self.jobs.has_fresh_probe()));
            room = free_slots;
        }
        let room = if admitting { room.min(self.allowance) } else { 0 };
        let lookahead = self.lookahead.saturating_mul(batch_size);
        let lookahead = lookahead.saturating_sub(self.jobs.messages(Progress::Dispatched));
        Demand {
            running: self.wish == Wish::Run,
            admitting,
            probing,
            free_slots,
            slots_kept: self.parking.slots_kept(),
            job_size: if probing { 1 } else { batch_size.min(self.allowance.max(1)) },
            room,
            appetite: if self.throttled_until.is_some() {
                0
            } else {
                room.min(wanted).min(lookahead)
            },
            flush: self.flush,
            cut_off: self.cut_off,
        }
    }

    /// The most that credit, waiting messages and those in user code may add up to, and how far
    /// credit is raised towards that.
    fn bounds(&self) -> (usize, usize) {
        let in_handlers = self.concurrency * self.options.batch_size();
        let Some(prefetch) = &self.prefetch else {
            let bound = if self.options.sessions {
                usize::MAX
            } else {
                in_handlers + self.options.prefetch_count
            };
            return (bound, bound);
        };
        let in_all = in_handlers + prefetch.most_beyond(in_handlers);
        let unsettled = in_all.saturating_sub(self.jobs.messages_settling());
        (in_handlers + prefetch.tolerated(), unsettled.min(in_handlers + prefetch.window()))
    }

    /// Notices handlers that have turned slow before they end, and tells when to look again.
    pub(super) fn watch_prefetched(&mut self, now: Instant) -> Option<Instant> {
        let prefetch = self.prefetch.as_mut()?;
        let filling = self.options.batch.map_or(Duration::ZERO, |batch| batch.max_wait);
        let due = self.intake.waited_by(prefetch.longest_wait()?.saturating_add(filling))?;
        if due <= now {
            prefetch.give_up_window();
        }
        (now < due).then_some(due)
    }

    /// Fills the free slots, with fresh and parked messages by turns, and tells when a parked one
    /// may next start.
    pub(super) fn dispatch(&mut self, now: Instant) -> Option<Instant> {
        while match self.fresh_had_last_turn {
            true => self.start_retry(now) || self.start_fresh(now),
            false => self.start_fresh(now) || self.start_retry(now),
        } {}
        self.flush = false;
        let parking_due = self.parking.deadline(now)?;
        let probe_due = self.breaker.as_ref().and_then(|breaker| breaker.parked_probe_due());
        let ahead = |time: Option<Instant>| time.filter(|time| now < *time);
        earliest([Some(parking_due), ahead(probe_due), ahead(self.fresh_precedence_until)])
    }

    /// Gives the intake back the parked messages that will have no other attempt, and frees the
    /// slots of those that there is room for now.
    pub(super) fn tidy_parking(&mut self, now: Instant) {
        if self.parking.is_empty() {
            return;
        }
        for (link, messages) in self.parking.sweep(self.wish != Wish::Run, now) {
            self.intake.take_back(link, messages, step!(self, now));
        }
        while let Some(link) = self.parking.admit_overflow() {
            self.intake.parked(link);
        }
    }

    /// Credit follows all of a job's messages but those that are `parking`, which may find no room.
    pub(super) fn let_credit_follow(&mut self, job: JobId, removing: bool, parking: usize) {
        if let Some(link) = self.jobs.withhold_at_most(job, parking) {
            self.intake.user_code_ended(link, removing);
        }
    }

    pub(super) fn user_code_ended(&mut self, job: JobId, progress: Progress, now: Instant) {
        let was_running =
            self.jobs.reach(job, progress).filter(|before| before.progress.is_user_code());
        if let (Some(slot), Some(prefetch)) = (was_running, &mut self.prefetch) {
            prefetch.finished(slot.messages, now - slot.started, self.concurrency, now);
        }
    }

    pub(super) fn job_ended(&mut self, job: JobId, summary: Summary<M>, now: Instant) {
        let Some(slot) = self.jobs.end(job) else {
            return;
        };
        self.tally(|report| {
            report.finished += summary.finished;
            report.released += summary.released;
            report.cut_off += summary.cut_off;
            report.unconfirmed += summary.unconfirmed;
        });
        let Summary { fate, succeeded, set_aside, behind, mut parked, .. } = summary;
        if succeeded {
            self.stall.end();
        }
        self.failed_probes.extend(set_aside);
        if let Some(breaker) = self.breaker.as_mut().filter(|_| slot.probe) {
            breaker.probe_ended(slot.retries.is_some(), now);
        }
        self.allowance = self.allowance.saturating_add(behind.len());
        // An earlier message of the session may come again, so this one must not run before it.
        let out_of_order = parked.take_if(|_| self.options.sessions && fate != Fate::Removed);
        let count = parked.as_ref().map_or(0, |parked| parked.messages.len());
        self.intake.job_ended(slot.link, Ended { fate, behind, parked: count }, step!(self, now));
        if let Some(parked) = out_of_order {
            self.intake.take_back(slot.link, parked.messages, step!(self, now));
        }
        if self.parking.job_ended(slot.link, slot.retries, parked, now) {
            self.intake.parked(slot.link);
        }
    }

    /// A parked session has no session slot, and must not add to the sessions that run at once.
    fn slots(&self) -> usize {
        match self.options.sessions {
            _ if self.cut_off => 0,
            true => self.concurrency.min(self.options.max_concurrent_sessions()),
            false => self.concurrency,
        }
    }

    fn free_slots(&self) -> usize {
        self.slots().saturating_sub(self.slots_in_use() + self.parking.slots_kept())
    }

    fn slots_in_use(&self) -> usize {
        if self.options.auto_prefetch { self.jobs.in_user_code() } else { self.jobs.count() }
    }

    fn start_fresh(&mut self, now: Instant) -> bool {
        let demand @ Demand { free_slots: 1.., probing: probe, .. } = self.demand() else {
            return false;
        };
        let Some((link, messages)) = self.intake.next_job(&demand, step!(self, now)) else {
            return false;
        };
        if self.options.max_messages.is_some() {
            self.allowance = self.allowance.saturating_sub(messages.len());
        }
        self.fresh_precedence_until = Some(now + FRESH_PRECEDENCE);
        self.start(Slot::new(link, messages.len(), probe, now), messages)
    }

    fn start_retry(&mut self, now: Instant) -> bool {
        if self.parking.is_empty() || self.wish != Wish::Run {
            return false;
        }
        let probe = self.circuit() != Circuit::Closed;
        let probe_due = self.breaker.as_ref().and_then(|breaker| breaker.parked_probe_due());
        if probe && probe_due.is_none_or(|due| now < due) {
            return false;
        }
        let has_its_share = self.fresh_precedence_until.is_some_and(|until| now < until)
            && self.jobs.retries() >= self.slots().div_ceil(2);
        let may_start = [
            (true, self.slots_in_use() < self.slots()),
            (false, self.free_slots() > 0 && !has_its_share),
        ];
        let mut lines = may_start.into_iter().filter(|(_, may_start)| *may_start);
        let Some(Retry { group, link, messages, in_place }) =
            lines.find_map(|(in_place, _)| self.parking.take_due(in_place, now))
        else {
            return false;
        };
        // Parked messages are beyond the bound on credit, or each retry would cost a drain.
        let withholding = if in_place { messages.len() } else { 0 };
        let slot = Slot::new(link, messages.len(), probe, now);
        self.start(Slot { withholding, retries: Some(group), ..slot }, messages)
    }

    fn start(&mut self, slot: Slot, messages: Vec<M>) -> bool {
        let (probe, parked) = (slot.probe, slot.retries.is_some());
        if let Some(breaker) = self.breaker.as_mut().filter(|_| probe) {
            breaker.probe_started(parked, slot.started);
        }
        self.fresh_had_last_turn = !parked;
        let id = self.jobs.start(slot);
        self.actions.push(Action::Dispatch(Job { id, messages, probe, parked }));
        true
    }
}
