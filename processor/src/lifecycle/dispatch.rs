//! Who gets the handler slots, and what follows a job.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Action, Delivered, DesiredState, Fate, Job, JobId, Lifecycle, Summary,
    breaker::{Breaker, Circuit},
    intake::{JobEnd, earliest},
    jobs::{ActiveJob, Progress},
    parking::DueGroup,
};

/// For so long after a fresh message got a slot, parked ones get only half of the slots. Failures
/// that are slow, such as timeouts, would otherwise take them all.
const FRESH_PRECEDENCE: Duration = Duration::from_secs(5);

impl<M: Delivered> Lifecycle<M> {
    /// Starts all jobs that can start, and tells when a parked message may next do so.
    pub(super) fn dispatch(&mut self, now: Instant) -> Option<Instant> {
        if self.flush {
            // The batch that was filling goes out first, so that parked messages do not join it.
            self.fill_slots(now);
            self.flush = false;
        }
        self.tidy_parking(now);
        self.fill_slots(now);
        let parking_due = self.parking.deadline(now)?;
        let ahead = |time: Option<Instant>| time.filter(|time| now < *time);
        earliest([Some(parking_due), ahead(self.parked_probe_due()), ahead(self.precedence_end())])
    }

    /// Credit follows all of a job's messages but those that are `parking`, which may find no room.
    pub(super) fn let_credit_follow(&mut self, job: JobId, removing: bool, parking: usize) {
        if let Some(link) = self.jobs.withhold_at_most(job, parking) {
            self.intake.user_code_ended(link, removing);
        }
    }

    pub(super) fn user_code_ended(&mut self, job: JobId, progress: Progress, now: Instant) {
        let was_running = self.jobs.reach(job, progress).filter(|job| job.progress.is_user_code());
        if let (Some(job), Some(prefetch)) = (was_running, &mut self.prefetch) {
            prefetch.finished(job.messages, now - job.started, self.concurrency, now);
        }
    }

    pub(super) fn job_ended(&mut self, job: JobId, summary: Summary<M>, now: Instant) {
        let Some(ActiveJob { link, probe, retries, .. }) = self.jobs.end(job) else {
            return;
        };
        self.closing.iter_mut().for_each(|closing| closing.count_job(&summary));
        let Summary { fate, succeeded, set_aside, behind, mut parked, .. } = summary;
        if succeeded {
            self.stall.end();
        }
        self.failed_probes.extend(set_aside);
        if let Some(breaker) = self.breaker.as_mut().filter(|_| probe) {
            breaker.probe_ended(retries.is_some(), now);
        }
        self.messages_left = self.messages_left.saturating_add(behind.len());
        // An earlier message of the session may come again, so this one must not run before it.
        let out_of_order = parked.take_if(|_| self.options().sessions && fate != Fate::Removed);
        let count = parked.as_ref().map_or(0, |parked| parked.messages.len());
        self.intake.job_ended(link, JobEnd { fate, behind, parked: count }, &mut self.shared);
        if let Some(parked) = out_of_order {
            self.intake.take_back(link, parked.messages, &mut self.shared);
        }
        if self.parking.job_ended(link, retries, parked, now) {
            self.intake.parked(link);
        }
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots().saturating_sub(self.slots_in_use() + self.parking.slots_kept())
    }

    fn slots(&self) -> usize {
        match self.options().sessions {
            _ if self.is_cut_off() => 0,
            // A parked session has no session slot, and must not add to those that run at once.
            true => self.concurrency.min(self.options().max_concurrent_sessions()),
            false => self.concurrency,
        }
    }

    fn slots_in_use(&self) -> usize {
        if self.options().auto_prefetch { self.jobs.in_user_code() } else { self.jobs.count() }
    }

    /// Gives the intake back the parked messages that will have no other attempt, and frees the
    /// slots of those that there is room for now.
    fn tidy_parking(&mut self, now: Instant) {
        if self.parking.is_empty() {
            return;
        }
        for (link, messages) in self.parking.sweep(self.desired != DesiredState::Run, now) {
            self.intake.take_back(link, messages, &mut self.shared);
        }
        while let Some(link) = self.parking.admit_overflow() {
            self.intake.parked(link);
        }
    }

    /// Fresh and parked messages take turns.
    fn fill_slots(&mut self, now: Instant) {
        loop {
            let next = match self.fresh_had_last_turn {
                true => self.next_parked(now).or_else(|| self.next_fresh(now)),
                false => self.next_fresh(now).or_else(|| self.next_parked(now)),
            };
            let Some((job, messages)) = next else {
                return;
            };
            self.start(job, messages);
        }
    }

    fn next_fresh(&mut self, now: Instant) -> Option<(ActiveJob, Vec<M>)> {
        let demand = Some(self.demand()).filter(|demand| demand.free_slots > 0)?;
        let (link, messages) = self.intake.next_job(&demand, &mut self.shared)?;
        if self.options().max_messages.is_some() {
            self.messages_left = self.messages_left.saturating_sub(messages.len());
        }
        self.last_fresh_start = Some(now);
        Some((ActiveJob::new(link, messages.len(), demand.probing, now), messages))
    }

    fn next_parked(&mut self, now: Instant) -> Option<(ActiveJob, Vec<M>)> {
        // A slot that is kept may be borrowed. Otherwise messages that wait in place and never succeed
        // would starve the parked ones, whose success is what makes room for them.
        if self.parking.is_empty()
            || self.desired != DesiredState::Run
            || self.slots_in_use() >= self.slots()
        {
            return None;
        }
        let probe = self.circuit() != Circuit::Closed;
        if probe && now < self.parked_probe_due()? {
            return None;
        }
        let has_its_share = self.precedence_end().is_some_and(|end| now < end)
            && self.jobs.retries() >= self.slots().div_ceil(2);
        let DueGroup { group, link, messages, in_place } =
            self.parking.take_due(has_its_share, now)?;
        // Parked messages are beyond the bound on credit, or each retry would cost a drain.
        let withholding = if in_place { messages.len() } else { 0 };
        let job = ActiveJob::new(link, messages.len(), probe, now);
        Some((ActiveJob { withholding, retries: Some(group), ..job }, messages))
    }

    fn start(&mut self, job: ActiveJob, messages: Vec<M>) {
        let (probe, parked) = (job.probe, job.retries.is_some());
        if let Some(breaker) = self.breaker.as_mut().filter(|_| probe) {
            breaker.probe_started(parked, job.started);
        }
        self.fresh_had_last_turn = !parked;
        let id = self.jobs.start(job);
        self.shared.actions.push(Action::Dispatch(Job { id, messages, probe, parked }));
    }

    fn precedence_end(&self) -> Option<Instant> {
        self.last_fresh_start.map(|start| start + FRESH_PRECEDENCE)
    }

    fn parked_probe_due(&self) -> Option<Instant> {
        self.breaker.as_ref().and_then(Breaker::parked_probe_due)
    }
}
