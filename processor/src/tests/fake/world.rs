//! The rules of the broker in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, SystemTime},
};

use futures::channel::mpsc::UnboundedSender;
use servicebus_message::{
    Error, ErrorKind, Message, ReceivedMessage,
    codec::{Section, Sections},
    names,
};
use servicebus_settlement::{Delivery, LinkEvent, Outcome, Target};
use tokio::time::Instant;
use uuid::Uuid;

pub struct Stored {
    pub message: Message,
    /// Deliveries that counted.
    pub charged: u32,
    pub enqueued: Instant,
    /// The delivery that has it locked.
    pub holder: Option<usize>,
}

pub struct Sent {
    pub text: String,
    pub link: usize,
    /// Whether the processor has it, and has neither settled nor dropped it.
    pub held: bool,
    pub settlements: usize,
    sequence: usize,
    until: Instant,
}

pub struct FakeLink {
    pub credit: u32,
    pub open: bool,
    pub draining: bool,
    pub session: Option<(String, Instant)>,
    /// The broker has forgotten it, and says nothing.
    pub silent: bool,
    wire: VecDeque<LinkEvent>,
    events: Option<UnboundedSender<LinkEvent>>,
}

/// Each queue of errors is used up one request at a time.
#[derive(Default)]
pub struct Faults {
    pub open: VecDeque<Error>,
    pub settle: VecDeque<Error>,
    pub renew: VecDeque<Error>,
    pub state: VecDeque<Error>,
    pub ignore_drains: bool,
    pub ignore_detaches: bool,
    pub ignore_renewals: bool,
    /// How long answers to attaches, settlements and detaches take.
    pub latency: Duration,
    /// Whether events stay on the wire until they are flushed.
    pub stalled: bool,
}

pub struct World {
    pub messages: BTreeMap<usize, Stored>,
    pub sent: Vec<Sent>,
    pub links: Vec<FakeLink>,
    pub calls: Vec<(Instant, String)>,
    pub dead_letters: Vec<servicebus_settlement::DeadLetterOptions>,
    pub faults: Faults,
    pub lock: Duration,
    /// How many seconds the broker's clock is ahead.
    pub skew: i64,
    pub deletes: bool,
    pub is_service_bus: bool,
    pub accept_patience: Duration,
    next_sequence: usize,
}

impl World {
    pub fn new() -> Self {
        Self {
            messages: BTreeMap::new(),
            sent: Vec::new(),
            links: Vec::new(),
            calls: Vec::new(),
            dead_letters: Vec::new(),
            faults: Faults::default(),
            lock: Duration::from_secs(60),
            skew: 0,
            deletes: false,
            is_service_bus: true,
            accept_patience: Duration::from_secs(60),
            next_sequence: 0,
        }
    }

    pub fn call(&mut self, call: impl Into<String>) {
        self.calls.push((Instant::now(), call.into()));
    }

    /// The wall clock is not paused, so the broker's time is given as an offset from it.
    pub fn wall(&self, at: Instant) -> SystemTime {
        let (now, skew) = (Instant::now(), Duration::from_secs(self.skew.unsigned_abs()));
        let time = SystemTime::now() + (at - now) - (now - at);
        if self.skew < 0 { time - skew } else { time + skew }
    }

    pub fn enqueue(&mut self, message: Message, delay: Duration) {
        self.next_sequence += 1;
        let stored = Stored { message, charged: 0, enqueued: Instant::now() + delay, holder: None };
        self.messages.insert(self.next_sequence, stored);
        self.pump();
    }

    /// Gives the session that `target` would get now: none for a plain link.
    pub fn grantable(&self, target: &Target) -> Result<Option<Option<String>>, Error> {
        let is_held = |id: &str| {
            self.links
                .iter()
                .any(|link| link.open && link.session.as_ref().is_some_and(|held| held.0 == id))
        };
        Ok(match target {
            Target::Messages => Some(None),
            Target::Session(id) if is_held(id) => {
                return Err(Error::new(ErrorKind::SessionCannotBeLocked, "held"));
            }
            Target::Session(id) => Some(Some(id.clone())),
            Target::NextSession => {
                let last_turn = |id: &&str| {
                    self.links
                        .iter()
                        .rposition(|link| link.session.as_ref().is_some_and(|held| held.0 == *id))
                };
                let ids = self.messages.values().filter_map(|stored| stored.message.session_id());
                ids.filter(|id| !is_held(id)).min_by_key(last_turn).map(|id| Some(id.to_owned()))
            }
        })
    }

    pub fn attach(&mut self, session: Option<String>, events: UnboundedSender<LinkEvent>) -> usize {
        let session = session.map(|id| (id, Instant::now() + self.lock));
        let (wire, events) = (VecDeque::new(), Some(events));
        self.links.push(FakeLink {
            credit: 0,
            open: true,
            draining: false,
            session,
            silent: false,
            wire,
            events,
        });
        self.links.len() - 1
    }

    /// A session's messages return with its link, charged only if its lock ran out.
    pub fn end_link(&mut self, link: usize, cause: Error) {
        if !std::mem::take(&mut self.links[link].open) {
            return;
        }
        self.links[link].credit = 0;
        if self.links[link].session.is_some() || !self.is_service_bus {
            for stored in self.messages.values_mut() {
                if stored.holder.take_if(|holder| self.sent[*holder].link == link).is_some() {
                    stored.charged += u32::from(cause.kind() == ErrorKind::SessionLockLost);
                }
            }
        }
        self.links[link].wire.push_back(LinkEvent::Ended(cause));
        self.pump();
    }

    pub fn drain(&mut self, link: usize) {
        let link = &mut self.links[link];
        link.draining = true;
        if !self.faults.ignore_drains && !link.silent && link.open {
            link.credit = 0;
            link.wire.push_back(LinkEvent::Drained);
        }
        self.pump();
    }

    pub fn settle(&mut self, delivery: usize, outcome: &Outcome) -> Result<(), Error> {
        self.faults.settle.pop_front().map_or(Ok(()), Err)?;
        let sequence = self.locked_by(delivery)?;
        let stored = self.messages.get_mut(&sequence).unwrap();
        stored.holder = None;
        match outcome {
            Outcome::Release => {}
            Outcome::Abandon(_) => stored.charged += 1,
            _ => drop(self.messages.remove(&sequence)),
        }
        if let Outcome::DeadLetter(options) = outcome {
            self.dead_letters.push(options.clone());
        }
        self.pump();
        Ok(())
    }

    pub fn renew(&mut self, delivery: usize) -> Result<SystemTime, Error> {
        self.faults.renew.pop_front().map_or(Ok(()), Err)?;
        self.locked_by(delivery)?;
        self.sent[delivery].until = Instant::now() + self.lock;
        Ok(self.wall(self.sent[delivery].until))
    }

    pub fn renew_session(&mut self, link: usize) -> Result<SystemTime, Error> {
        self.faults.renew.pop_front().map_or(Ok(()), Err)?;
        self.pump();
        let until = Instant::now() + self.lock;
        match &mut self.links[link] {
            FakeLink { open: true, session: Some(session), .. } => session.1 = until,
            _ => {
                return Err(Error::new(ErrorKind::SessionLockLost, "the session is gone"));
            }
        }
        Ok(self.wall(until))
    }

    /// Expires locks, uses credit, and unless the wire is stalled, passes events on.
    pub fn pump(&mut self) {
        let now = Instant::now();
        for stored in self.messages.values_mut() {
            let expired = |holder: &mut usize| {
                self.sent[*holder].until <= now
                    && self.links[self.sent[*holder].link].session.is_none()
            };
            stored.charged +=
                u32::from(self.is_service_bus && stored.holder.take_if(expired).is_some());
        }
        for link in 0..self.links.len() {
            if self.links[link].open
                && self.links[link].session.as_ref().is_some_and(|(_, until)| *until <= now)
            {
                self.end_link(
                    link,
                    Error::new(ErrorKind::SessionLockLost, "the session's lock ran out"),
                );
            }
            while self.deliver(link).is_some() {}
        }
        if !self.faults.stalled {
            (0..self.links.len()).for_each(|link| self.flush(link));
        }
    }

    pub fn flush(&mut self, link: usize) {
        let link = &mut self.links[link];
        while let Some(event) = link.wire.pop_front() {
            let Some(events) = link.events.clone() else {
                continue;
            };
            match &event {
                LinkEvent::Delivery(delivery) => {
                    self.sent[delivery.id as usize].held = !events.is_closed()
                }
                LinkEvent::Drained => link.draining = false,
                LinkEvent::Ended(_) => link.events = None,
            }
            let _ = events.unbounded_send(event);
        }
    }

    fn locked_by(&mut self, delivery: usize) -> Result<usize, Error> {
        self.pump();
        let sequence = self.sent[delivery].sequence;
        let holds =
            self.messages.get(&sequence).is_some_and(|stored| stored.holder == Some(delivery));
        holds.then_some(sequence).ok_or_else(|| Error::new(ErrorKind::LockLost, "the lock is gone"))
    }

    fn deliver(&mut self, link: usize) -> Option<()> {
        let (now, id, receiver) = (Instant::now(), self.sent.len(), &self.links[link]);
        let credit = receiver.credit.checked_sub(1).filter(|_| !receiver.silent)?;
        let session = receiver.session.as_ref().map(|(id, _)| id.as_str());
        let is_next = |stored: &Stored| {
            stored.holder.is_none()
                && stored.enqueued <= now
                && stored.message.session_id() == session
        };
        let (&sequence, stored) = self.messages.iter().find(|(_, stored)| is_next(stored))?;
        let (mut message, until) = (stored.message.clone(), now + self.lock);
        message.annotations_mut().insert(names::ENQUEUED_TIME, self.wall(stored.enqueued));
        message.annotations_mut().insert(names::LOCKED_UNTIL, self.wall(until));
        let text = message.body().text().unwrap().to_owned();
        // A header whose fifth field is the delivery count.
        let header =
            [&b"\x00\x53\x70\xc0\x0a\x05\x40\x40\x40\x40\x70"[..], &stored.charged.to_be_bytes()]
                .concat();
        let sections = Sections::split(message.encode().unwrap()).unwrap();
        let rest = &sections.bytes()[sections.raw(Section::Header).len()..];
        let encoded = [&header, &rest[..rest.len() - usize::from(text == "malformed")]].concat();
        let lock_token =
            (!self.deletes && self.is_service_bus).then_some(Uuid::from_u128(id as u128));
        let message = ReceivedMessage::delivered(encoded.into(), lock_token);
        match self.deletes {
            true => drop(self.messages.remove(&sequence)),
            false => self.messages.get_mut(&sequence)?.holder = Some(id),
        }
        self.sent.push(Sent { text, link, held: false, settlements: 0, sequence, until });
        self.links[link].credit = credit;
        self.links[link].wire.push_back(LinkEvent::Delivery(Delivery {
            id: id as u32,
            lock_token,
            message,
        }));
        Some(())
    }
}
