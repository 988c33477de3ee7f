//! Most locks end before their first renewal, so until then a lock is only an entry in a table.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use servicebus_message::ReceivedMessage;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{
    Lock, Renew,
    clock::{BrokerClock, LONGEST_LOCK, Now},
    lease::Lease,
};

pub(super) type Key = (Instant, u64);

/// Tracks the locks of one entity, for as long as [`run`](Self::run) is polled.
pub struct LockKeeper<R> {
    shared: Arc<Shared<R>>,
    renews: bool,
}

pub(super) struct Shared<R> {
    pub(super) table: Mutex<Table<R>>,
    earlier_entry: Notify,
}

pub(super) struct Table<R> {
    pub(super) clock: BrokerClock,
    pub(super) not_yet_due: BTreeMap<Key, Lock<R>>,
    last_id: u64,
    wakes_at: Option<Instant>,
}

impl<R: Renew> LockKeeper<R> {
    /// Without `renews`, locks are only watched for their end.
    pub fn new(renews: bool) -> Self {
        let table = Table {
            clock: BrokerClock::new(),
            not_yet_due: BTreeMap::new(),
            last_id: 0,
            wakes_at: None,
        };
        let shared = Shared { table: Mutex::new(table), earlier_entry: Notify::new() };
        Self { shared: Arc::new(shared), renews }
    }

    /// Tracks the lock of a message that has just arrived, which may be one that cannot be read.
    pub fn track_message(&self, subject: R, message: Option<&ReceivedMessage>) -> Lock<R> {
        let enqueued = message.and_then(ReceivedMessage::enqueued_time);
        self.track(subject, enqueued, message.and_then(ReceivedMessage::locked_until))
    }

    /// Tracks the lock of a session that has just been accepted.
    pub fn track_session(&self, subject: R, locked_until: Option<SystemTime>) -> Lock<R> {
        self.track(subject, None, locked_until)
    }

    /// Learns about the broker's clock from a session's message, which has no lock of its own.
    pub fn observe(&self, message: &ReceivedMessage) {
        let clock = &mut self.shared.table.lock().clock;
        clock.observe(message.enqueued_time(), None, Now::read());
    }

    /// A lock that needs no renewal, and lasts until it is [lost](Lock::lose).
    pub fn untimed(&self, subject: R) -> Lock<R> {
        let lease = Lease::new(Duration::ZERO, None, Instant::now());
        Lock::new(subject, lease, None, &self.shared)
    }

    fn track(
        &self,
        subject: R,
        enqueued: Option<SystemTime>,
        locked_until: Option<SystemTime>,
    ) -> Lock<R> {
        let now = Now::read();
        let mut table = self.shared.table.lock();
        let longest = table.clock.observe(enqueued, locked_until, now);
        let gap = self.renews.then(|| table.clock.first_gap(locked_until, now));
        let lease = Lease::new(longest, gap, now.instant);
        let due = lease.due();
        table.last_id += 1;
        let key = (due, table.last_id);
        let lock = Lock::new(subject, lease, Some(key), &self.shared);
        table.not_yet_due.insert(key, lock.clone());
        if table.wakes_at.is_none_or(|at| due < at) {
            table.wakes_at = Some(due);
            self.shared.earlier_entry.notify_one();
        }
        lock
    }

    /// Gives each lock a task of its own once it is due. Dropping the future ends all renewal.
    pub fn run(&self) -> impl Future<Output = ()> + Send + use<R> {
        let shared = Arc::clone(&self.shared);
        async move {
            let mut renewals = JoinSet::new();
            loop {
                let now = Instant::now();
                let (due, wakes_at) = shared.table.lock().take_due(now);
                for lock in due.into_values() {
                    renewals.spawn(lock.keep());
                }
                tokio::select! {
                    () = sleep_until(wakes_at) => {}
                    () = shared.earlier_entry.notified() => {}
                    Some(_) = renewals.join_next() => {}
                }
            }
        }
    }
}

impl<R> Table<R> {
    fn take_due(&mut self, now: Instant) -> (BTreeMap<Key, Lock<R>>, Instant) {
        let rest = self.not_yet_due.split_off(&(now, u64::MAX));
        let due = std::mem::replace(&mut self.not_yet_due, rest);
        let next = self.not_yet_due.keys().next();
        let wakes_at = next.map_or(now + LONGEST_LOCK, |(due, _)| *due);
        self.wakes_at = Some(wakes_at);
        (due, wakes_at)
    }
}
