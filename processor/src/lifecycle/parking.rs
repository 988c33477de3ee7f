//! Failed messages that keep their locks while they wait, outside any job.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use servicebus_settlement::later;
use tokio::time::Instant;

use super::{Delivered, LinkId, MessageKey, Parked};
use crate::health::ParkedMessage;

/// How often to look for lost locks, when no link's failure gives a reason to.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 256 << 20;

/// Since when a message has been waiting, and a number that tells it from others.
pub(super) type Ticket = (Instant, u64);

/// Where a message waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// Without a slot.
    Parked,
    /// In its slot, until there is room to park.
    Overflow,
    /// In its slot, as was decided.
    Slot,
}

struct Entry<M> {
    link: LinkId,
    key: MessageKey,
    size: usize,
    /// Missing while a job has it.
    message: Option<M>,
    place: Place,
    due: Instant,
    expires: Option<Instant>,
    shown: Arc<ParkedMessage>,
}

/// A message on its way to a job.
pub(super) struct Due<M> {
    pub(super) ticket: Ticket,
    pub(super) link: LinkId,
    pub(super) key: MessageKey,
    pub(super) message: M,
    pub(super) has_slot: bool,
}

/// Which of the messages that wait may be taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    /// Those that are due and have a slot.
    InSlots,
    /// All that are due.
    Due,
    /// All.
    All,
}

pub(super) struct Parking<M> {
    entries: BTreeMap<Ticket, Entry<M>>,
    issued: u64,
    capacity: usize,
    /// The count and the bytes of those that are [`Place::Parked`], in a job or not.
    parked: usize,
    bytes: usize,
    /// For each [`Place`], those that wait there, by when they are due.
    lines: [BTreeSet<(Instant, Ticket)>; 3],
    expiries: BTreeSet<(Instant, Ticket)>,
    next_sweep: Instant,
}

impl<M: Delivered> Parking<M> {
    pub(super) fn new(capacity: usize, now: Instant) -> Self {
        let (entries, lines, expiries) = Default::default();
        Self { entries, issued: 0, capacity, parked: 0, bytes: 0, lines, expiries, next_sweep: now }
    }

    /// Takes a message in. It keeps its slot until [`admit`](Self::admit) frees that.
    pub(super) fn insert(&mut self, link: LinkId, parked: Parked<M>, since: Instant, now: Instant) {
        let Parked { message, key, delay, keeps_slot, expires, shown } = parked;
        if message.is_lost() {
            self.sweep_soon(now);
        }
        self.issued += 1;
        let entry = Entry {
            link,
            key,
            size: message.size(),
            message: Some(message),
            place: if keeps_slot { Place::Slot } else { Place::Overflow },
            due: later(now, delay),
            expires,
            shown: Arc::new(shown),
        };
        self.file((since, self.issued), entry);
    }

    /// Frees the slot of one message that there is room for, and names its link. In an `outage`
    /// the slots are needed for probes, so there only bytes limit the room.
    pub(super) fn admit(&mut self, outage: bool) -> Option<LinkId> {
        let [_, overflow, in_slots] = &self.lines;
        let &(_, ticket) = overflow.last().or(in_slots.last().filter(|_| outage))?;
        let fits = self.bytes + self.entries.get(&ticket)?.size <= MAX_BYTES;
        let entry =
            (fits && (outage || self.parked < self.capacity)).then(|| self.remove(ticket))??;
        let link = entry.link;
        self.file(ticket, Entry { place: Place::Parked, ..entry });
        Some(link)
    }

    /// Takes the most urgent of the messages that are `wanted`.
    pub(super) fn take(&mut self, wanted: Wanted, now: Instant) -> Option<Due<M>> {
        let lines = &self.lines[usize::from(wanted == Wanted::InSlots)..];
        let &(due, ticket) = lines.iter().filter_map(BTreeSet::first).min()?;
        (due <= now || wanted == Wanted::All).then(|| self.lend(ticket))?
    }

    /// Takes a message that is about to expire.
    pub(super) fn take_expiring(&mut self, now: Instant) -> Option<Due<M>> {
        let &(expires, ticket) = self.expiries.first()?;
        (expires <= now).then(|| self.lend(ticket))?
    }

    /// Takes the step of a session, unless a job has it.
    pub(super) fn take_step(&mut self, link: LinkId) -> Option<Due<M>> {
        let (&ticket, _) = self.entries.iter().find(|(_, entry)| entry.link == link)?;
        self.lend(ticket)
    }

    /// The entry stays until the message's job ends.
    fn lend(&mut self, ticket: Ticket) -> Option<Due<M>> {
        let mut entry = self.remove(ticket)?;
        let (link, key, has_slot) = (entry.link, entry.key, entry.place != Place::Parked);
        let message = entry.message.take();
        self.file(ticket, entry);
        Some(Due { ticket, link, key, message: message?, has_slot })
    }

    pub(super) fn job_ended(&mut self, ticket: Ticket) {
        self.remove(ticket);
    }

    pub(super) fn sweep_soon(&mut self, now: Instant) {
        self.next_sweep = now;
    }

    /// Takes out the waiting messages whose locks are lost, or else `all` that wait.
    pub(super) fn sweep(&mut self, all: bool, now: Instant) -> Vec<(LinkId, M)> {
        if !all && now < self.next_sweep {
            return Vec::new();
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        let leaves =
            |entry: &Entry<M>| entry.message.as_ref().is_some_and(|it| all || it.is_lost());
        let leaving = self.entries.iter().filter(|(_, entry)| leaves(entry));
        let tickets: Vec<Ticket> = leaving.map(|(ticket, _)| *ticket).collect();
        let entries = tickets.into_iter().filter_map(|ticket| self.remove(ticket));
        entries.filter_map(|entry| Some((entry.link, entry.message?))).collect()
    }

    /// When there is next something to do, other than for a message that is due already.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let firsts = self.lines.iter().chain([&self.expiries]).filter_map(BTreeSet::first);
        firsts
            .map(|&(due, _)| if now < due { due.min(self.next_sweep) } else { self.next_sweep })
            .min()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = MessageKey> {
        self.entries.values().map(|entry| entry.key)
    }

    pub(super) fn parked(&self) -> usize {
        self.parked
    }

    pub(super) fn has_room(&self) -> bool {
        self.parked < self.capacity && !self.is_overflowing()
    }

    /// One probe may go past the capacity, or a backlog behind bad messages would never be reached.
    pub(super) fn room_for_probes(&self) -> usize {
        if self.is_overflowing() { 0 } else { self.capacity.saturating_sub(self.parked).max(1) }
    }

    pub(super) fn is_overflowing(&self) -> bool {
        !self.lines[Place::Overflow as usize].is_empty()
    }

    /// How many messages wait in their slots.
    pub(super) fn in_slots(&self) -> usize {
        self.lines[Place::Overflow as usize].len() + self.lines[Place::Slot as usize].len()
    }

    /// Since when a message has kept its slot for a retry in place.
    pub(super) fn oldest_in_slot(&self) -> Option<Instant> {
        self.lines[Place::Slot as usize].iter().map(|(_, (since, _))| *since).min()
    }

    /// The message that has been parked for longest, and since when.
    pub(super) fn oldest(&self) -> Option<(Arc<ParkedMessage>, Instant)> {
        let (ticket, entry) = self.entries.iter().find(|(_, entry)| entry.place != Place::Slot)?;
        Some((Arc::clone(&entry.shown), ticket.0))
    }

    fn file(&mut self, ticket: Ticket, entry: Entry<M>) {
        if entry.message.is_some() {
            self.lines[entry.place as usize].insert((entry.due, ticket));
            self.expiries.extend(entry.expires.map(|expires| (expires, ticket)));
        }
        if entry.place == Place::Parked {
            (self.parked, self.bytes) = (self.parked + 1, self.bytes + entry.size);
        }
        self.entries.insert(ticket, entry);
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Entry<M>> {
        let entry = self.entries.remove(&ticket)?;
        self.lines[entry.place as usize].remove(&(entry.due, ticket));
        entry.expires.inspect(|&expires| _ = self.expiries.remove(&(expires, ticket)));
        if entry.place == Place::Parked {
            (self.parked, self.bytes) = (self.parked - 1, self.bytes - entry.size);
        }
        Some(entry)
    }
}
