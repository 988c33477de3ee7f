//! What the broker counts and records for tests to read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use crate::clock::Clock;

/// How many messages an entity holds now, by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Waiting for a receiver.
    pub available: usize,
    /// Delivered and not yet settled.
    pub locked: usize,
    /// Set aside, to be received by sequence number.
    pub deferred: usize,
    /// Waiting for their scheduled time.
    pub scheduled: usize,
    /// In the entity's dead-letter queue.
    pub dead_lettered: usize,
    /// In its transfer dead-letter queue: sent via it, or forwarded by it, and not taken.
    pub transfer_dead_lettered: usize,
}

/// Running totals for one entity, since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ledger {
    /// Messages that became available.
    pub enqueued: u64,
    /// Messages dropped by duplicate detection.
    pub duplicates: u64,
    /// Deliveries, repeats included.
    pub delivered: u64,
    /// Messages that a receiver completed.
    pub completed: u64,
    /// Deliveries that a receiver abandoned.
    pub abandoned: u64,
    /// Deliveries given back uncharged: released, or returned with their session.
    pub released: u64,
    /// Deliveries that a receiver deferred.
    pub deferred: u64,
    /// Messages dead-lettered, by a receiver or by the broker.
    pub dead_lettered: u64,
    /// Messages that outlived their time to live.
    pub expired: u64,
    /// Settlements that failed, through a lost lock or an injected fault.
    pub settlements_refused: u64,
    /// Message locks renewed.
    pub renewals: u64,
    /// Message and session renewals that failed, through a lost lock or an injected fault.
    pub renewals_refused: u64,
    /// Deliveries whose lock, or whose session's lock, ran out or was voided.
    pub locks_lost: u64,
    /// Session locks granted.
    pub sessions_accepted: u64,
    /// Session locks renewed.
    pub session_renewals: u64,
    /// Session locks that ran out or were voided.
    pub sessions_lost: u64,
    /// Sessions locked now.
    pub sessions_held: u64,
    /// Receive links attached now.
    pub receivers: u64,
    /// Drains that were answered.
    pub drains: u64,
    /// Unused credit on all receive links now.
    pub credit: u64,
    /// All the credit that receivers have added.
    pub credit_granted: u64,
    /// The most unused credit at one time.
    pub peak_credit: u64,
    /// The most locked messages at one time.
    pub peak_locked: u64,
    /// The most unused credit plus locked messages at one time: all that receivers had claimed.
    pub peak_claimed: u64,
}

/// Running totals for connections, links and tokens, over the whole broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Connections that reached the broker, refused ones included.
    pub connections: u64,
    /// Connections turned away.
    pub connections_refused: u64,
    /// Connections open now.
    pub open_connections: u64,
    /// Attaches of send and receive links, refused and unanswered ones included.
    pub attaches: u64,
    /// Attaches of send and receive links that were refused.
    pub attaches_refused: u64,
    /// Links of every kind that clients hold now, `$cbs` and `$management` included.
    pub open_links: u64,
    /// Tokens accepted.
    pub tokens_accepted: u64,
    /// Tokens refused.
    pub tokens_refused: u64,
    /// Requests to `$management`.
    pub requests: u64,
    /// Transactions that have been declared and have not ended.
    pub open_transactions: u64,
    /// Transactions committed.
    pub commits: u64,
    /// Transactions rolled back: on request, by a failed commit, by their time limit or with
    /// their link.
    pub rollbacks: u64,
    /// Events that fell out of the log because it was full.
    pub events_dropped: u64,
}

/// One thing that happened in the broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub(crate) time: SystemTime,
    pub(crate) kind: EventKind,
    pub(crate) entity: Option<Arc<str>>,
    pub(crate) session_id: Option<Arc<str>>,
    pub(crate) message: Option<EventMessage>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EventMessage {
    pub id: Arc<str>,
    pub sequence_number: i64,
    pub delivery_count: u32,
}

impl Event {
    /// When it took effect, by this machine's clock and without any injected skew. An answer to
    /// the client leaves after this time.
    pub fn time(&self) -> SystemTime {
        self.time
    }

    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// The path of the entity concerned.
    pub fn entity(&self) -> Option<&str> {
        self.entity.as_deref()
    }

    /// The session concerned.
    pub fn session_id(&self) -> Option<&str> {
        self.session_id.as_deref()
    }

    /// The id of the message concerned, as text.
    pub fn message_id(&self) -> Option<&str> {
        self.message.as_ref().map(|message| &*message.id)
    }

    /// The sequence number of the message concerned.
    pub fn sequence_number(&self) -> Option<i64> {
        self.message.as_ref().map(|message| message.sequence_number)
    }

    /// Which delivery of the message this concerns: 1 for the first.
    pub fn delivery_count(&self) -> Option<u32> {
        self.message.as_ref().map(|message| message.delivery_count)
    }
}

/// The kinds of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// A message became available.
    Enqueued,
    /// A message was sent to a receiver.
    Delivered,
    /// A receiver completed a message.
    Completed,
    /// A receiver abandoned a message.
    Abandoned,
    /// A message was given back uncharged: released, or returned with its session.
    Released,
    /// A receiver deferred a message.
    Deferred,
    /// A receiver or the broker dead-lettered a message.
    DeadLettered,
    /// A message outlived its time to live.
    Expired,
    /// A message's lock was renewed.
    LockRenewed,
    /// A message's lock, or its session's, ran out or was voided.
    LockLost,
    /// A session was locked for a receiver.
    SessionAccepted,
    /// A session's lock was renewed.
    SessionRenewed,
    /// A receiver gave up its session.
    SessionReleased,
    /// A session's lock ran out or was voided.
    SessionLost,
    /// A client connected.
    Connected,
    /// A connection was turned away.
    ConnectionRefused,
    /// A connection ended.
    Disconnected,
    /// A send or receive link was attached.
    Attached,
    /// The attach of a send or receive link was refused.
    AttachRefused,
    /// A send or receive link ended.
    Detached,
    /// A transaction was committed in this queue or topic. The events of its work follow.
    Committed,
    /// A transaction that had work in this queue or topic was rolled back.
    RolledBack,
}

impl Ledger {
    pub(crate) fn count(&mut self, kind: EventKind) {
        let total = match kind {
            EventKind::Enqueued => &mut self.enqueued,
            EventKind::Delivered => &mut self.delivered,
            EventKind::Completed => &mut self.completed,
            EventKind::Abandoned => &mut self.abandoned,
            EventKind::Released => &mut self.released,
            EventKind::Deferred => &mut self.deferred,
            EventKind::DeadLettered => &mut self.dead_lettered,
            EventKind::Expired => &mut self.expired,
            EventKind::LockRenewed => &mut self.renewals,
            EventKind::LockLost => &mut self.locks_lost,
            EventKind::SessionAccepted => &mut self.sessions_accepted,
            EventKind::SessionRenewed => &mut self.session_renewals,
            EventKind::SessionLost => &mut self.sessions_lost,
            _ => return,
        };
        *total += 1;
    }

    pub(crate) fn note_peaks(&mut self, locked: usize) {
        let locked = locked as u64;
        self.peak_credit = self.peak_credit.max(self.credit);
        self.peak_locked = self.peak_locked.max(locked);
        self.peak_claimed = self.peak_claimed.max(self.credit + locked);
    }
}

/// The most recent events, oldest first.
pub(crate) struct EventLog {
    pub events: VecDeque<Event>,
    pub dropped: u64,
    capacity: usize,
    clock: Clock,
}

impl EventLog {
    pub fn new(capacity: usize, clock: Clock) -> Self {
        Self { events: VecDeque::new(), dropped: 0, capacity, clock }
    }

    /// Records an event, to which `describe` adds the details only if it will be kept.
    pub fn record(&mut self, kind: EventKind, describe: impl FnOnce(&mut Event)) {
        if self.events.len() == self.capacity {
            self.dropped += 1;
            if self.events.pop_front().is_none() {
                return;
            }
        }
        let mut event = Event {
            time: self.clock.outside(),
            kind,
            entity: None,
            session_id: None,
            message: None,
        };
        describe(&mut event);
        self.events.push_back(event);
    }
}
