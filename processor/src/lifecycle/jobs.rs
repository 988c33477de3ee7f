//! The jobs that hold a slot: from dispatch until the broker has answered their settlements.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{JobId, LinkId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    Dispatched,
    /// The tower service has been called for it.
    Called,
    Settling,
    /// Its user code was cut off, and its messages are being abandoned.
    CutOff,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) link: LinkId,
    pub(super) messages: usize,
    pub(super) probe: bool,
    pub(super) progress: Progress,
    pub(super) started: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Jobs {
    slots: BTreeMap<JobId, Slot>,
    last_id: JobId,
    /// How many messages are at each step of [`Progress`].
    messages: [usize; 4],
    probes: usize,
}

impl Jobs {
    pub(super) fn start(
        &mut self,
        link: LinkId,
        messages: usize,
        probe: bool,
        now: Instant,
    ) -> JobId {
        let progress = Progress::Dispatched;
        self.last_id += 1;
        self.slots.insert(self.last_id, Slot { link, messages, probe, progress, started: now });
        self.messages[progress as usize] += messages;
        self.probes += usize::from(probe);
        self.last_id
    }

    pub(super) fn get(&self, job: JobId) -> Option<&Slot> {
        self.slots.get(&job)
    }

    pub(super) fn reach(&mut self, job: JobId, progress: Progress) -> Option<&Slot> {
        let slot = self.slots.get_mut(&job)?;
        self.messages[slot.progress as usize] -= slot.messages;
        slot.progress = slot.progress.max(progress);
        self.messages[slot.progress as usize] += slot.messages;
        Some(slot)
    }

    pub(super) fn end(&mut self, job: JobId) -> Option<Slot> {
        let slot = self.slots.remove(&job)?;
        self.messages[slot.progress as usize] -= slot.messages;
        self.probes -= usize::from(slot.probe);
        Some(slot)
    }

    pub(super) fn count(&self) -> usize {
        self.slots.len()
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

    pub(super) fn has_probe(&self) -> bool {
        self.probes > 0
    }

    pub(super) fn oldest_start(&self) -> Option<Instant> {
        self.slots.values().next().map(|slot| slot.started)
    }
}
