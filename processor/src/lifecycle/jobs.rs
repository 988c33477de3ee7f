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
pub(super) struct Slot {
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

impl Slot {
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
    slots: BTreeMap<JobId, Slot>,
    last_id: JobId,
    /// How many messages are at each step of [`Progress`].
    messages: [usize; 4],
    in_user_code: usize,
    withholding: usize,
    fresh_probes: usize,
    retries: usize,
}

impl Jobs {
    pub(super) fn start(&mut self, slot: Slot) -> JobId {
        self.last_id += 1;
        self.slots.insert(self.last_id, slot);
        self.messages[slot.progress as usize] += slot.messages;
        self.in_user_code += 1;
        self.withholding += slot.withholding;
        self.fresh_probes += usize::from(slot.is_fresh_probe());
        self.retries += usize::from(slot.retries.is_some());
        self.last_id
    }

    pub(super) fn get(&self, job: JobId) -> Option<&Slot> {
        self.slots.get(&job)
    }

    /// Gives the slot as it was before.
    pub(super) fn reach(&mut self, job: JobId, progress: Progress) -> Option<Slot> {
        let slot = self.slots.get_mut(&job)?;
        let before = *slot;
        slot.progress = before.progress.max(progress);
        self.messages[before.progress as usize] -= slot.messages;
        self.messages[slot.progress as usize] += slot.messages;
        self.in_user_code -=
            usize::from(before.progress.is_user_code() && !progress.is_user_code());
        Some(before)
    }

    pub(super) fn withhold_at_most(&mut self, job: JobId, messages: usize) -> Option<LinkId> {
        let slot = self.slots.get_mut(&job)?;
        let freed = slot.withholding.saturating_sub(messages);
        slot.withholding -= freed;
        self.withholding -= freed;
        Some(slot.link)
    }

    pub(super) fn end(&mut self, job: JobId) -> Option<Slot> {
        let slot = self.slots.remove(&job)?;
        self.messages[slot.progress as usize] -= slot.messages;
        self.in_user_code -= usize::from(slot.progress.is_user_code());
        self.withholding -= slot.withholding;
        self.fresh_probes -= usize::from(slot.is_fresh_probe());
        self.retries -= usize::from(slot.retries.is_some());
        Some(slot)
    }

    pub(super) fn count(&self) -> usize {
        self.slots.len()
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
        self.slots.values().next().map(|slot| slot.started)
    }
}
