//! Failed messages that keep their locks while they wait for another attempt, outside any job.
//!
//! The messages that one job leaves here stay together, as a group, until all are settled.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use servicebus_settlement::later;
use tokio::time::Instant;

use super::{Delivered, LinkId, Parked};
use crate::ParkedMessage;

/// How often to look for lost locks, when no link's failure gives a reason to.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Ids rise, so the least is the oldest group's.
pub(super) type GroupId = u64;

struct Group<M> {
    link: LinkId,
    size: usize,
    /// Empty while a job has them.
    messages: Vec<M>,
    since: Instant,
    due: Instant,
    first: Arc<ParkedMessage>,
    /// Whether it found no room, and so keeps its handler slot and its session slot.
    in_place: bool,
}

/// A group on its way to a job.
pub(super) struct DueGroup<M> {
    pub(super) group: GroupId,
    pub(super) link: LinkId,
    pub(super) messages: Vec<M>,
    pub(super) in_place: bool,
}

pub(super) struct Parking<M> {
    groups: BTreeMap<GroupId, Group<M>>,
    last_id: GroupId,
    capacity: usize,
    /// The messages of the groups that found room, in a job or not.
    parked: usize,
    /// The groups that wait without a slot, by when they are due.
    schedule: BTreeSet<(Instant, GroupId)>,
    /// The groups that wait in their slots, likewise.
    overflow: BTreeSet<(Instant, GroupId)>,
    overflow_messages: usize,
    next_sweep: Instant,
}

impl<M: Delivered> Parking<M> {
    pub(super) fn new(capacity: usize, now: Instant) -> Self {
        Self {
            groups: BTreeMap::new(),
            last_id: 0,
            capacity,
            parked: 0,
            schedule: BTreeSet::new(),
            overflow: BTreeSet::new(),
            overflow_messages: 0,
            next_sweep: now,
        }
    }

    /// Ends the group that a job `retried`, and takes in what the job has `parked`, in its stead.
    /// Tells whether that found room.
    pub(super) fn job_ended(
        &mut self,
        link: LinkId,
        retried: Option<GroupId>,
        parked: Option<Parked<M>>,
        now: Instant,
    ) -> bool {
        let since = retried.and_then(|id| self.remove(id)).map_or(now, |group| group.since);
        let Some(Parked { messages, delay, first }) = parked else {
            return false;
        };
        let id = retried.unwrap_or_else(|| {
            self.last_id += 1;
            self.last_id
        });
        if messages.iter().all(M::is_lost) {
            self.sweep_soon(now);
        }
        let (size, due, first) = (messages.len(), later(now, delay), Arc::new(first));
        self.insert(id, Group { link, size, messages, since, due, first, in_place: false })
    }

    /// Parks a group that waits in place, if there is room by now, and names its link.
    pub(super) fn admit_overflow(&mut self) -> Option<LinkId> {
        let &(_, id) = self.overflow.last()?;
        let Group { link, size, .. } = *self.groups.get(&id)?;
        let group = self.has_room(size).then(|| self.remove(id))??;
        self.insert(id, group);
        Some(link)
    }

    /// Takes the group that has been due for longest, of all or of those that wait in place.
    pub(super) fn take_due(&mut self, only_in_place: bool, now: Instant) -> Option<DueGroup<M>> {
        let firsts = [self.overflow.first(), self.schedule.first().filter(|_| !only_in_place)];
        let &(due, id) = firsts.into_iter().flatten().min().filter(|(due, _)| *due <= now)?;
        let group = self.groups.get_mut(&id)?;
        if group.in_place {
            self.overflow.remove(&(due, id));
            self.overflow_messages -= group.size;
        } else {
            self.schedule.remove(&(due, id));
        }
        let messages = mem::take(&mut group.messages);
        Some(DueGroup { group: id, link: group.link, messages, in_place: group.in_place })
    }

    pub(super) fn sweep_soon(&mut self, now: Instant) {
        self.next_sweep = now;
    }

    /// Takes out the waiting groups whose locks are lost, or else `all` that wait.
    pub(super) fn sweep(&mut self, all: bool, now: Instant) -> Vec<(LinkId, Vec<M>)> {
        if !all && now < self.next_sweep {
            return Vec::new();
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        let leaves =
            |messages: &[M]| !messages.is_empty() && (all || messages.iter().all(M::is_lost));
        let leaving = self.groups.iter().filter(|(_, group)| leaves(&group.messages));
        let ids: Vec<GroupId> = leaving.map(|(id, _)| *id).collect();
        let groups = ids.into_iter().filter_map(|id| self.remove(id));
        groups.map(|group| (group.link, group.messages)).collect()
    }

    /// When there is next something to do, other than for a group that is due already.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let firsts = [self.schedule.first(), self.overflow.first()].into_iter().flatten();
        firsts
            .map(|&(due, _)| if now < due { due.min(self.next_sweep) } else { self.next_sweep })
            .min()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn parked(&self) -> usize {
        self.parked
    }

    /// How many slots are kept by groups that wait in place.
    pub(super) fn slots_kept(&self) -> usize {
        self.overflow.len()
    }

    pub(super) fn messages_in_place(&self) -> usize {
        self.overflow_messages
    }

    /// The first message of the oldest group, and since when it is parked.
    pub(super) fn oldest(&self) -> Option<(Arc<ParkedMessage>, Instant)> {
        self.groups.values().next().map(|group| (Arc::clone(&group.first), group.since))
    }

    fn has_room(&self, messages: usize) -> bool {
        self.parked + messages <= self.capacity
    }

    fn insert(&mut self, id: GroupId, mut group: Group<M>) -> bool {
        let has_room = self.has_room(group.size);
        let (line, count) = match has_room {
            true => (&mut self.schedule, &mut self.parked),
            false => (&mut self.overflow, &mut self.overflow_messages),
        };
        line.insert((group.due, id));
        *count += group.size;
        group.in_place = !has_room;
        self.groups.insert(id, group);
        has_room
    }

    fn remove(&mut self, id: GroupId) -> Option<Group<M>> {
        let group = self.groups.remove(&id)?;
        if !group.in_place {
            self.schedule.remove(&(group.due, id));
            self.parked -= group.size;
        } else if self.overflow.remove(&(group.due, id)) {
            self.overflow_messages -= group.size;
        }
        Some(group)
    }
}
