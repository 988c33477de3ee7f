//! Who gets the handler slots, and what follows a job.

use std::time::Duration;

use smallvec::smallvec;
use tokio::time::Instant;

use super::{
    Action, Concluding, Delivered, DesiredState, Fate, Job, JobEnd, JobId, JobKind, Lifecycle,
    LinkId, Messages,
    circuit::Circuit,
    intake::{Aftermath, Expiring, Order, earliest},
    jobs::{ActiveJob, Progress},
    parking::{Ticket, Wanted},
};
use crate::config::Prefetch;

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
        self.start_expiring(now);
        self.fill_slots(now);
        let parking_due = self.parking.deadline(now)?;
        earliest([Some(parking_due), self.precedence_end().filter(|end| now < *end)])
    }

    /// Lets credit follow the job's settlements, and under `auto_prefetch` frees its slot.
    pub(super) fn concluding(&mut self, id: JobId, concluding: Concluding, now: Instant) {
        let Concluding { succeeded, removing, staying, output, may_call_again, cut_off } =
            concluding;
        self.pause.called(id);
        // A failure is known at once, and a settlement's answer only a round trip later. So a few
        // failures among many successes would seem to come in a row.
        let is_counted = succeeded && self.settlements_pass;
        if is_counted {
            self.circuit.iter_mut().for_each(|circuit| circuit.succeeded(id));
        }
        let frees_slot = match self.flow().prefetch {
            _ if may_call_again => false,
            Prefetch::Count(_) => false,
            // With one handler, the sends of its next call could overtake these.
            Prefetch::Auto { .. } if output > 0 && self.concurrency == 1 => false,
            Prefetch::Auto { max_bytes } => self.jobs.totals.output + output <= max_bytes,
        };
        let link = self.jobs.change(id, |job| {
            if let Some(prefetch) = self.prefetch.as_mut().filter(|_| job.progress.is_user_code()) {
                prefetch.finished(job.messages, now - job.started, self.concurrency, now);
            }
            job.progress = if cut_off { Progress::CutOff } else { Progress::Settling };
            job.has_succeeded |= succeeded;
            job.is_counted |= is_counted;
            job.withholding = job.withholding.min(staying);
            if frees_slot {
                (job.has_slot, job.output) = (false, output);
            }
            job.link
        });
        if let Some(link) = link.filter(|_| removing) {
            self.intake.removing(link);
        }
    }

    pub(super) fn job_ended(&mut self, id: JobId, end: JobEnd<M>, now: Instant) {
        let Some(ActiveJob { link, tickets, started, has_succeeded, is_counted, .. }) =
            self.jobs.end(id)
        else {
            return;
        };
        self.pause.called(id);
        self.closing.iter_mut().for_each(|closing| closing.count_job(&end));
        if end.succeeded {
            self.circuit
                .iter_mut()
                .filter(|_| !is_counted)
                .for_each(|circuit| circuit.succeeded(id));
            self.succeeded(id);
        }
        if has_succeeded {
            self.settlements_pass = end.succeeded;
        }
        tickets.iter().for_each(|ticket| self.parking.job_ended(*ticket));
        let (mut order, mut parked, mut behind) = (Order::Kept, Vec::new(), Vec::new());
        for fate in end.fates {
            match fate {
                Fate::Removed(key) => key.into_iter().for_each(|key| self.records.forget(key)),
                Fate::Parked(message) => parked.push(*message),
                Fate::Behind(message) => behind.push(message),
                Fate::Returned => order = order.max(Order::Returned),
                Fate::Released | Fate::Left => order = order.max(Order::Unsettled),
                Fate::Unconfirmed => order = Order::Unconfirmed,
            }
        }
        self.messages_left = self.messages_left.saturating_add(behind.len());
        let step = parked.first().map(|parked| parked.message.sequence_number());
        let aftermath = Aftermath { order, succeeded: end.succeeded, parked: step, behind };
        self.intake.job_ended(link, aftermath, &mut self.shared);
        // The failed messages of a batch come due together, and so run together.
        let longest = parked.iter().map(|message| message.delay).max();
        for mut message in parked {
            if self.flow().failures.has_policy {
                message.delay = longest.unwrap_or_default();
            }
            let first_wait = if message.keeps_slot { started } else { now };
            let since = tickets.first().map_or(first_wait, |(since, _)| *since);
            self.parking.insert(link, message, since, now);
        }
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots().saturating_sub(self.jobs.totals.slots + self.slots_kept())
    }

    /// How many slots are kept by messages that wait in them.
    pub(super) fn slots_kept(&self) -> usize {
        self.parking.in_slots().div_ceil(self.parked_job_size())
    }

    fn slots(&self) -> usize {
        match self.flow().sessions() {
            _ if self.is_cut_off() => 0,
            // A parked session has no session slot, and must not add to those that run at once.
            Some(sessions) => self.concurrency.min(sessions.max_concurrent),
            None => self.concurrency,
        }
    }

    /// A session has one parked message at most, and a batch holds only one session.
    fn parked_job_size(&self) -> usize {
        self.flow().sessions().map_or(self.flow().batch_size(), |_| 1)
    }

    /// Gives the intake back the parked messages that will have no other attempt, and frees the
    /// slots of those that there is room for.
    fn tidy_parking(&mut self, now: Instant) {
        if self.parking.is_empty() {
            return;
        }
        for (link, message) in self.parking.sweep(self.desired != DesiredState::Run, now) {
            self.intake.take_back(link, message, &mut self.shared);
        }
        while let Some(link) = self.parking.admit(self.is_circuit_open()) {
            self.intake.parked(link);
        }
    }

    /// What is about to expire waits for no slot, pause or circuit.
    fn start_expiring(&mut self, now: Instant) {
        while let Some(due) = self.parking.take_expiring(now) {
            self.expire(due.link, due.message, Some(due.ticket));
        }
        while self.flow().sessions().is_some()
            && let Some(expiring) = self.intake.next_expiring(&self.demand(), &mut self.shared)
        {
            match expiring {
                Expiring::Untried(link, message) => self.expire(link, message, None),
                Expiring::Parked(link) => {
                    let due = self.parking.take_step(link);
                    due.into_iter().for_each(|it| self.expire(link, it.message, Some(it.ticket)));
                }
            }
        }
    }

    fn expire(&mut self, link: LinkId, message: M, ticket: Option<Ticket>) {
        let (job, tickets) = (ActiveJob::new(link, 1, self.shared.now), Vec::from_iter(ticket));
        let job = ActiveJob { has_slot: false, withholding: 0, tickets, ..job };
        self.start(job, smallvec![message], JobKind::Expiring);
    }

    /// Fresh and parked messages take turns.
    fn fill_slots(&mut self, now: Instant) {
        while match self.fresh_had_last_turn {
            true => self.start_parked(now).or_else(|| self.start_fresh(now)),
            false => self.start_fresh(now).or_else(|| self.start_parked(now)),
        }
        .is_some()
        {}
    }

    fn start_fresh(&mut self, now: Instant) -> Option<()> {
        let demand = Some(self.demand()).filter(|demand| demand.free_slots > 0)?;
        let (link, messages) = self.intake.next_job(&demand, &mut self.shared)?;
        if self.flow().max_messages.is_some() {
            self.messages_left = self.messages_left.saturating_sub(messages.len());
        }
        self.last_fresh_start = Some(now);
        self.start(ActiveJob::new(link, messages.len(), now), messages, JobKind::Fresh);
        Some(())
    }

    fn start_parked(&mut self, now: Instant) -> Option<()> {
        let wanted = self.parked_wanted(now)?;
        let size = if self.is_circuit_open() { 1 } else { self.parked_job_size() };
        let (mut job, mut messages, mut evidence) =
            (ActiveJob::new(0, 0, now), Messages::new(), Vec::new());
        while messages.len() < size
            && let Some(due) = self.parking.take(wanted, now)
        {
            (job.link, job.messages) = (due.link, job.messages + 1);
            // Parked messages are beyond the bound on credit, or each retry would cost a drain.
            if due.has_slot {
                (job.withholding, job.started) =
                    (job.withholding + 1, job.started.min(due.ticket.0));
            }
            job.tickets.push(due.ticket);
            messages.push(due.message);
            evidence.push(self.evidence(due.key));
        }
        let kind = JobKind::Parked { evidence, is_ending: wanted == Wanted::All };
        (!messages.is_empty()).then(|| self.start(job, messages, kind))
    }

    fn parked_wanted(&self, now: Instant) -> Option<Wanted> {
        // A slot that is kept may be borrowed. Otherwise messages that wait in place and never succeed
        // would starve the parked ones, whose success is what makes room for them.
        if self.parking.is_empty()
            || self.desired != DesiredState::Run
            || self.jobs.totals.slots >= self.slots()
        {
            return None;
        }
        let have_their_share = self.precedence_end().is_some_and(|end| now < end)
            && self.jobs.totals.retries >= self.slots().div_ceil(2);
        Some(if self.messages_left == 0 && !self.flow().failures.has_policy {
            Wanted::All
        } else if self.is_paused() || !self.circuit.as_ref().is_none_or(Circuit::admits_parked) {
            return None;
        } else if have_their_share {
            Wanted::InSlots
        } else {
            Wanted::Due
        })
    }

    fn start(&mut self, job: ActiveJob, messages: Messages<M>, kind: JobKind) {
        let id = self.records.tick();
        if job.has_slot {
            self.pause.started(id, self.shared.now);
            let was_parked = !job.tickets.is_empty();
            self.circuit.iter_mut().for_each(|circuit| circuit.started(was_parked));
            self.fresh_had_last_turn = !was_parked;
        }
        self.jobs.start(id, job);
        self.shared.actions.push(Action::Dispatch(Job { id, messages, kind }));
    }

    fn precedence_end(&self) -> Option<Instant> {
        self.last_fresh_start.map(|start| start + FRESH_PRECEDENCE)
    }
}
