//! The jobs, from dispatch until the broker has answered their settlements.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{JobId, LinkId, parking::GroupId};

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

#[derive(Clone, Copy, Debug)]
pub(super) struct ActiveJob {
    /// The link of the session that it holds up. It means nothing without sessions.
    pub(super) link: LinkId,
    pub(super) messages: usize,
    /// How many of them stand in the way of more credit.
    pub(super) withholding: usize,
    pub(super) probe: bool,
    /// The parked messages that it tries again, unless its messages are fresh.
    pub(super) retries: Option<GroupId>,
    pub(super) progress: Progress,
    pub(super) started: Instant,
}

impl ActiveJob {
    pub(super) fn new(link: LinkId, messages: usize, probe: bool, now: Instant) -> Self {
        let progress = Progress::Dispatched;
        Self { link, messages, withholding: messages, probe, retries: None, progress, started: now }
    }

    fn is_fresh_probe(&self) -> bool {
        self.probe && self.retries.is_none()
    }
}

#[derive(Debug, Default)]
pub(super) struct Jobs {
    active: BTreeMap<JobId, ActiveJob>,
    last_id: JobId,
    /// How many messages are at each step of [`Progress`].
    messages: [usize; 4],
    in_user_code: usize,
    withholding: usize,
    fresh_probes: usize,
    retries: usize,
}

impl Jobs {
    pub(super) fn start(&mut self, job: ActiveJob) -> JobId {
        self.last_id += 1;
        self.active.insert(self.last_id, job);
        self.messages[job.progress as usize] += job.messages;
        self.in_user_code += 1;
        self.withholding += job.withholding;
        self.fresh_probes += usize::from(job.is_fresh_probe());
        self.retries += usize::from(job.retries.is_some());
        self.last_id
    }

    pub(super) fn get(&self, id: JobId) -> Option<&ActiveJob> {
        self.active.get(&id)
    }

    /// Moves a job on, and gives it as it was before.
    pub(super) fn reach(&mut self, id: JobId, progress: Progress) -> Option<ActiveJob> {
        let job = self.active.get_mut(&id)?;
        let before = *job;
        job.progress = before.progress.max(progress);
        self.messages[before.progress as usize] -= job.messages;
        self.messages[job.progress as usize] += job.messages;
        self.in_user_code -=
            usize::from(before.progress.is_user_code() && !progress.is_user_code());
        Some(before)
    }

    pub(super) fn withhold_at_most(&mut self, id: JobId, messages: usize) -> Option<LinkId> {
        let job = self.active.get_mut(&id)?;
        let freed = job.withholding.saturating_sub(messages);
        job.withholding -= freed;
        self.withholding -= freed;
        Some(job.link)
    }

    pub(super) fn end(&mut self, id: JobId) -> Option<ActiveJob> {
        let job = self.active.remove(&id)?;
        self.messages[job.progress as usize] -= job.messages;
        self.in_user_code -= usize::from(job.progress.is_user_code());
        self.withholding -= job.withholding;
        self.fresh_probes -= usize::from(job.is_fresh_probe());
        self.retries -= usize::from(job.retries.is_some());
        Some(job)
    }

    pub(super) fn count(&self) -> usize {
        self.active.len()
    }

    pub(super) fn in_user_code(&self) -> usize {
        self.in_user_code
    }

    pub(super) fn retries(&self) -> usize {
        self.retries
    }

    pub(super) fn messages(&self, progress: Progress) -> usize {
        self.messages[progress as usize]
    }

    pub(super) fn messages_in_user_code(&self) -> usize {
        self.messages(Progress::Dispatched) + self.messages(Progress::Called)
    }

    pub(super) fn messages_settling(&self) -> usize {
        self.messages(Progress::Settling) + self.messages(Progress::CutOff)
    }

    pub(super) fn messages_withholding_credit(&self) -> usize {
        self.withholding
    }

    pub(super) fn has_fresh_probe(&self) -> bool {
        self.fresh_probes > 0
    }

    pub(super) fn oldest_start(&self) -> Option<Instant> {
        self.active.values().next().map(|job| job.started)
    }
}
