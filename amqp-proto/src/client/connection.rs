//! The connection's own life, and all of its deadlines.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::event::Events;
use super::link::LinkEndpoint;
use super::negotiation::write_close;
use super::session::Sessions;
use super::{Cause, Event, LinkId};
use crate::frame::HEARTBEAT;

/// How long a detach or a close waits for the broker's reply.
pub const GRACE: Duration = Duration::from_secs(2);
/// Longer timeouts count as this, which can be added to any instant.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// How long the broker may take.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For an answer on a link that makes no progress.
    pub answer: Duration,
    /// Without sending a byte, or without taking what we have written.
    pub idle: Duration,
}

impl Timeouts {
    /// How much sooner than us the broker is asked to give up, so that its answer arrives in time.
    pub(super) fn margin(self) -> Duration {
        (self.answer / 2).min(Duration::from_secs(5))
    }

    /// How long the broker is given for a request, which is less than we wait for its answer.
    pub fn patience(self) -> Duration {
        self.answer - self.margin()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Begin(u16),
    LinkEndpoint(LinkId),
    /// The end of the wait for the broker's Close, or for ours to be written.
    Grace,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Opening,
    Open,
    /// We have sent Close, and still take what the broker sent before its own.
    Closing,
    Closed,
}

/// The client's end of a connection whose Open has been sent. See [the module](super).
pub struct Connection {
    pub(super) timeouts: Timeouts,
    pub(super) phase: Phase,
    cause: Option<Cause>,
    pub(super) sessions: Sessions,
    pub(super) links: FxHashMap<LinkId, LinkEndpoint>,
    pub(super) last_link: u64,
    pub(super) events: Events,
    pub(super) timers: BTreeSet<(Instant, Timer)>,
    /// Frames that are ready to go, in their order.
    pub(super) frames: Vec<u8>,
    /// The links that may have something new to write.
    pub(super) changed: Vec<LinkId>,
    /// The links that take turns at writing transfers.
    pub(super) transferring: VecDeque<LinkId>,
    /// How often the broker wants to hear from us.
    pub(super) heartbeat: Option<Duration>,
    pub(super) last_input: Instant,
    pub(super) last_output: Instant,
    /// Whether the last output is still on its way into the socket.
    pub(super) is_writing: bool,
}

impl Connection {
    /// A connection that awaits the broker's Open.
    pub fn new(timeouts: Timeouts, now: Instant) -> Self {
        let [answer, idle] = [timeouts.answer, timeouts.idle].map(|it| it.min(LONGEST_TIMEOUT));
        Self {
            timeouts: Timeouts { answer, idle },
            phase: Phase::Opening,
            cause: None,
            sessions: Sessions::default(),
            links: FxHashMap::default(),
            last_link: 0,
            events: Events::new(),
            timers: BTreeSet::new(),
            frames: Vec::new(),
            changed: Vec::new(),
            transferring: VecDeque::new(),
            heartbeat: None,
            last_input: now,
            last_output: now,
            is_writing: false,
        }
    }

    /// The next thing that has happened.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Why the connection is closing or has ended, once it is.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    /// Whether there is nothing left to read or to write, so that the socket can go.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.frames.is_empty() && !self.is_writing
    }

    /// Sends Close behind the settlements made so far. Links end at the reply, or after [`GRACE`].
    pub fn close(&mut self, cause: Cause, now: Instant) {
        if self.cause.is_none() {
            self.write_changes(now);
            self.send_close(now);
            (self.phase, self.cause) = (Phase::Closing, Some(cause));
        }
    }

    pub(super) fn take_close(&mut self, cause: Cause, now: Instant) {
        if self.cause.is_none() {
            self.send_close(now);
        }
        self.end_links(cause);
    }

    fn send_close(&mut self, now: Instant) {
        write_close(&mut self.frames);
        self.timers = [(now + GRACE, Timer::Grace)].into();
    }

    /// Ends all links at once, and writes nothing more. An earlier cause stands.
    pub fn abort(&mut self, cause: Cause) {
        self.end_links(cause);
        (self.frames, self.is_writing) = (Vec::new(), false);
    }

    fn end_links(&mut self, cause: Cause) {
        let cause = self.cause.get_or_insert(cause);
        self.phase = Phase::Closed;
        for (_, link) in self.links.drain() {
            link.end(cause.clone(), &mut self.events);
        }
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due. Calling it early does no harm.
    pub fn poll_timeout(&self) -> Instant {
        let timer = self.timers.first().map(|(due, _)| *due);
        let others = [timer, self.write_due(), self.heartbeat_due()];
        others.into_iter().flatten().fold(self.last_input + self.timeouts.idle, Instant::min)
    }

    fn write_due(&self) -> Option<Instant> {
        self.is_writing.then(|| self.last_output + self.timeouts.idle)
    }

    fn heartbeat_due(&self) -> Option<Instant> {
        let is_quiet = self.phase == Phase::Open && !self.is_writing && self.frames.is_empty();
        self.heartbeat.filter(|_| is_quiet).map(|interval| self.last_output + interval)
    }

    /// Acts on the deadlines that have passed.
    pub fn handle_timeout(&mut self, now: Instant) {
        let Timeouts { answer, idle } = self.timeouts;
        if self.write_due().is_some_and(|due| due <= now) {
            return self.abort(Cause::Silent("read nothing", idle));
        }
        if self.last_input + idle <= now {
            return self.abort(Cause::Silent("sent nothing", idle));
        }
        if self.heartbeat_due().is_some_and(|due| due <= now) {
            self.frames.extend(HEARTBEAT);
        }
        while let Some(&(due, timer)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.remove(&(due, timer));
            match timer {
                Timer::LinkEndpoint(id) => self.expire_link(id, now),
                Timer::Begin(_) => self.abort(Cause::Late("begin a session", answer)),
                Timer::Grace => self.abort(Cause::ConnectionClosed),
            }
        }
    }

    fn expire_link(&mut self, id: LinkId, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let (timeout, reported) = (self.timeouts.answer, self.events.len());
        link.timer = None;
        match link.expire(timeout, now, &mut self.events) {
            Err(cause) => self.fail_link(id, cause),
            Ok(next) => {
                if link.may_have_output() {
                    link.note_change(&mut self.changed);
                }
                // Each look goes through all of the link's waits, so they are not failed one by one.
                let rest = if self.events.len() > reported { timeout / 32 } else { Duration::ZERO };
                link.set_timer(next.map(|next| next.max(now + rest)), &mut self.timers);
            }
        }
    }
}

impl LinkEndpoint {
    pub(super) fn set_timer(
        &mut self,
        due: Option<Instant>,
        timers: &mut BTreeSet<(Instant, Timer)>,
    ) {
        if let Some(earlier) = std::mem::replace(&mut self.timer, due) {
            timers.remove(&(earlier, Timer::LinkEndpoint(self.id)));
        }
        timers.extend(due.map(|due| (due, Timer::LinkEndpoint(self.id))));
    }

    pub(super) fn note_change(&mut self, changed: &mut Vec<LinkId>) {
        if !std::mem::replace(&mut self.is_changed, true) {
            changed.push(self.id);
        }
    }
}
