//! The lock of a message or a session, and its renewal.

mod clock;
mod keeper;
mod lease;

use std::{
    future::pending,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout_at},
};

pub use keeper::LockKeeper;

use crate::later;
use clock::Now;
use keeper::{Key, Shared};
use lease::{Lease, Status, Step};

/// No lock runs out so soon, and most are asked about before this.
const RECENT: Duration = Duration::from_millis(500);

/// What a lock is on.
pub trait Renew: Send + Sync + 'static {
    /// Asks the broker once for an extension, and gives the new end by the broker's clock.
    fn renew(&self) -> impl Future<Output = Result<SystemTime, Error>> + Send;

    /// The kind of error that says this lock is lost.
    fn kind_of_loss(&self) -> ErrorKind;

    /// A renewal failed and will be tried again. `first` marks the first failure in a row.
    fn failed(&self, error: &Error, first: bool);

    /// The broker refused a renewal, or the lock ran out. This is called once at most.
    fn lost(&self, error: &Error);
}

/// A lock that is renewed until it is [ended](Self::end) or lost. Clones are the same lock.
pub struct Lock<R>(Arc<State<R>>);

struct State<R> {
    subject: R,
    lease: Mutex<Lease>,
    changed: Notify,
    key: Option<Key>,
    keeper: Weak<Shared<R>>,
}

impl<R> Clone for Lock<R> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<R: Renew> Lock<R> {
    fn new(subject: R, lease: Lease, key: Option<Key>, keeper: &Arc<Shared<R>>) -> Self {
        Self(Arc::new(State {
            subject,
            lease: Mutex::new(lease),
            changed: Notify::new(),
            key,
            keeper: Arc::downgrade(keeper),
        }))
    }

    /// What the lock is on.
    pub fn subject(&self) -> &R {
        &self.0.subject
    }

    /// Lets no renewal start after `cap`, or lifts that limit.
    pub fn renew_until(&self, cap: Option<Instant>) {
        self.0.lease.lock().cap = cap;
        self.0.changed.notify_waiters();
    }

    /// Notes that a settlement is on its way, which a renewal may cross.
    ///
    /// A settlement is tried for as long as the lock lasts, so a lock without a cap gets one.
    pub fn settling(&self, renew_for: Duration) {
        let mut lease = self.0.lease.lock();
        lease.cap.get_or_insert_with(|| later(Instant::now(), renew_for));
        if !lease.is_over() {
            lease.status = Status::Settling;
        }
    }

    /// Ends renewal. A lock that is not lost by now never counts as lost.
    pub fn end(&self) {
        self.finish(Status::Ended);
    }

    /// Marks the lock as lost, and tells whether that is news.
    pub fn lose(&self, error: Error) -> bool {
        self.finish(Status::Lost(error))
    }

    /// Why the lock is lost, if it is known to be.
    pub fn loss(&self) -> Option<Error> {
        match &self.0.lease.lock().status {
            Status::Lost(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Whether it has gone unrenewed for longer than the entity's other locks have lasted.
    ///
    /// That does not prove it lost, since the entity's lock duration may have been raised.
    pub fn is_overdue(&self) -> bool {
        let unconfirmed_for = self.0.lease.lock().confirmed.elapsed();
        unconfirmed_for >= RECENT
            && (self.0.keeper.upgrade())
                .is_some_and(|keeper| unconfirmed_for >= keeper.table.lock().clock.lock_at_most)
    }

    /// Waits for the loss of the lock. Once the lock has ended, it waits for ever.
    pub async fn lost(&self) -> Error {
        self.over().await;
        match self.loss() {
            Some(error) => error,
            None => pending().await,
        }
    }

    /// Renews now, whatever the schedule and the cap say.
    pub async fn renew(&self) -> Result<SystemTime, Error> {
        let result = self.0.subject.renew().await;
        match &result {
            Ok(locked_until) => self.renewed(*locked_until),
            Err(error) if is_loss(error) => self.refused(error),
            Err(_) => {}
        }
        result
    }

    /// Waits until the lock has ended or is lost.
    pub async fn over(&self) {
        loop {
            let changed = self.0.changed.notified();
            if self.0.lease.lock().is_over() {
                return;
            }
            changed.await;
        }
    }

    async fn keep(self) {
        loop {
            let changed = self.0.changed.notified();
            let step = self.0.lease.lock().step(Instant::now());
            match step {
                Step::WaitUntil(time) => tokio::select! {
                    () = sleep_until(time) => {}
                    () = changed => {}
                },
                Step::Renew(deadline) => tokio::select! {
                    biased;
                    () = self.over() => {}
                    () = self.try_renewal(deadline) => {}
                },
                Step::Expire => {
                    let text = "the lock ran out without being renewed";
                    self.announce_loss(&Error::new(self.0.subject.kind_of_loss(), text));
                }
                Step::Done => return,
            }
        }
    }

    async fn try_renewal(&self, deadline: Instant) {
        let error = match timeout_at(deadline, self.renew()).await {
            Ok(Ok(_)) => return,
            Ok(Err(error)) if is_loss(&error) => return,
            Ok(Err(error)) => error,
            Err(_) => Error::new(ErrorKind::Timeout, "a lock renewal was not answered in time"),
        };
        let first = self.0.lease.lock().failed(Instant::now());
        self.0.subject.failed(&error, first);
    }

    fn renewed(&self, locked_until: SystemTime) {
        if let Some(keeper) = self.0.keeper.upgrade() {
            let now = Now::read();
            let gap = keeper.table.lock().clock.next_gap(locked_until, now);
            self.0.lease.lock().renewed(gap, now.instant);
        }
    }

    fn refused(&self, error: &Error) {
        let mut lease = self.0.lease.lock();
        if matches!(lease.status, Status::Settling) {
            lease.stop_renewing();
        } else {
            drop(lease);
            self.announce_loss(error);
        }
    }

    fn announce_loss(&self, error: &Error) {
        if self.lose(error.clone()) {
            self.0.subject.lost(error);
        }
    }

    fn finish(&self, status: Status) -> bool {
        let mut lease = self.0.lease.lock();
        if lease.is_over() {
            return false;
        }
        lease.status = status;
        drop(lease);
        self.0.changed.notify_waiters();
        if let (Some(key), Some(keeper)) = (self.0.key, self.0.keeper.upgrade()) {
            keeper.table.lock().not_yet_due.remove(&key);
        }
        true
    }
}

fn is_loss(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost)
}
