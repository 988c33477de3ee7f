//! The jobs, from dispatch until the broker has answered their settlements.

use std::{cell::Cell, collections::VecDeque};

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::{JobId, LinkId, parking::Ticket};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    Dispatched,
    /// The tower service has been called for it.
    Called,
    Settling,
    /// Its user code was cut off, and its messages are being abandoned.
    CutOff,
}

impl Progress {
    pub(super) fn is_user_code(self) -> bool {
        self < Self::Settling
    }
}

#[derive(Debug)]
pub(super) struct ActiveJob {
    /// The link of the session that it holds up. It means nothing without sessions.
    pub(super) link: LinkId,
    pub(super) messages: usize,
    /// How many of them stand in the way of more credit.
    pub(super) withholding: usize,
    pub(super) has_slot: bool,
    /// The bytes that it is still sending, after it gave up its slot.
    pub(super) output: usize,
    /// Those of the parked messages that it tries again. Fresh ones have none.
    pub(super) tickets: Vec<Ticket>,
    pub(super) progress: Progress,
    /// Whether its handler has succeeded, and whether the circuit has been told.
    pub(super) has_succeeded: bool,
    pub(super) is_counted: bool,
    /// For how many answers of the broker its handler waits.
    pub(super) awaits_broker: u32,
    /// When it started, or for a retry in place, when the first attempt did.
    pub(super) started: Instant,
}

impl ActiveJob {
    pub(super) fn new(link: LinkId, messages: usize, now: Instant) -> Self {
        Self {
            link,
            messages,
            withholding: messages,
            has_slot: true,
            output: 0,
            tickets: Vec::new(),
            progress: Progress::Dispatched,
            has_succeeded: false,
            is_counted: false,
            awaits_broker: 0,
            started: now,
        }
    }
}

/// Sums over all jobs.
#[derive(Debug, Default)]
pub(super) struct Totals {
    /// How many messages are at each step of [`Progress`].
    messages: [usize; 4],
    pub(super) withholding: usize,
    pub(super) slots: usize,
    pub(super) output: usize,
    pub(super) retries: usize,
}

impl Totals {
    pub(super) fn messages(&self, progress: Progress) -> usize {
        self.messages[progress as usize]
    }

    pub(super) fn in_user_code(&self) -> usize {
        self.messages(Progress::Dispatched) + self.messages(Progress::Called)
    }

    pub(super) fn settling(&self) -> usize {
        self.messages(Progress::Settling) + self.messages(Progress::CutOff)
    }

    fn count(&mut self, job: &ActiveJob, apply: impl Fn(&mut usize, usize)) {
        apply(&mut self.messages[job.progress as usize], job.messages);
        apply(&mut self.withholding, job.withholding);
        apply(&mut self.slots, job.has_slot.into());
        apply(&mut self.output, job.output);
        apply(&mut self.retries, usize::from(!job.tickets.is_empty()));
    }
}

#[derive(Debug, Default)]
pub(super) struct Jobs {
    active: FxHashMap<JobId, ActiveJob>,
    /// The oldest first. Some behind it may have ended.
    order: VecDeque<JobId>,
    /// The user code of all older jobs has ended. Thousands of them may be settling, and a search
    /// need not pass those again.
    user_code_from: Cell<JobId>,
    pub(super) totals: Totals,
}

impl Jobs {
    pub(super) fn start(&mut self, id: JobId, job: ActiveJob) {
        self.totals.count(&job, |total, part| *total += part);
        self.active.insert(id, job);
        self.order.push_back(id);
    }

    pub(super) fn change<T>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut ActiveJob) -> T,
    ) -> Option<T> {
        let job = self.active.get_mut(&id)?;
        self.totals.count(job, |total, part| *total -= part);
        let result = change(job);
        self.totals.count(job, |total, part| *total += part);
        Some(result)
    }

    pub(super) fn resume_user_code(&mut self, id: JobId) {
        self.change(id, |job| {
            if job.progress == Progress::Settling {
                job.progress = Progress::Called;
            }
        });
        self.user_code_from.update(|from| from.min(id));
    }

    pub(super) fn end(&mut self, id: JobId) -> Option<ActiveJob> {
        let job = self.active.remove(&id)?;
        self.totals.count(&job, |total, part| *total -= part);
        while self.order.pop_front_if(|id| !self.active.contains_key(id)).is_some() {}
        if self.order.len() > 2 * self.active.len() {
            self.order.retain(|id| self.active.contains_key(id));
        }
        Some(job)
    }

    pub(super) fn count(&self) -> usize {
        self.active.len()
    }

    pub(super) fn oldest_start(&self) -> Option<Instant> {
        self.order.iter().find_map(|id| self.active.get(id)).map(|job| job.started)
    }

    /// The same for the jobs whose user code has not ended, and does not wait for the broker.
    pub(super) fn oldest_in_user_code(&self) -> Option<Instant> {
        if self.totals.in_user_code() == 0 {
            return None;
        }
        let passed = self.order.partition_point(|id| *id < self.user_code_from.get());
        let jobs = self.order.range(passed..).filter_map(|id| Some((*id, self.active.get(id)?)));
        let mut jobs = jobs.filter(|(_, job)| job.progress.is_user_code()).peekable();
        self.user_code_from.set(jobs.peek()?.0);
        jobs.find(|(_, job)| job.awaits_broker == 0).map(|(_, job)| job.started)
    }
}
