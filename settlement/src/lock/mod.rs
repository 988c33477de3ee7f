//! The lock of a message or a session, and its renewal.
//!
//! A lock is renewed 10 s before its end by the broker's clock, and locks that are nearly due share
//! the request. That clock is measured with one request, when a lock is first held for half a second
//! and whenever locks look longer or shorter than they did. Until then, a lock is taken to be as
//! short as Service Bus allows.

mod clock;
mod keeper;
mod lease;
mod table;

use std::{
    future::pending,
    ops::Range,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use parking_lot::{Mutex, MutexGuard};
use servicebus_message::{Error, ErrorKind};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

pub use clock::{Now, longest_lock};
pub use keeper::LockKeeper;

use crate::later;
use keeper::Shared;
use lease::{Lease, Status};

/// No lock runs out so soon, and most are asked about before this.
const RECENT: Duration = Duration::from_millis(500);
/// How long a message waits to hear whether its lock holds, or what the broker's time is.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// What a lock is on.
pub trait Renew: Send + Sync + 'static {
    /// Asks the broker once to extend all these locks, and gives their new ends by its clock.
    ///
    /// There is at least one, and more only if they [share requests](Self::shares_requests).
    fn renew(locks: &[&Self]) -> impl Future<Output = Result<Vec<SystemTime>, Error>> + Send;

    /// Whether one request can renew this lock and others of its entity.
    fn shares_requests(&self) -> bool;

    /// Asks the broker once for its time. See [`Settler::broker_time`](crate::Settler::broker_time).
    fn broker_time(&self) -> impl Future<Output = Result<Option<Range<SystemTime>>, Error>> + Send;

    /// The kind of error that says this lock is lost.
    fn kind_of_loss(&self) -> ErrorKind;

    /// A renewal failed and will be tried again. `first` marks the first failure in a row.
    fn failed(&self, error: &Error, first: bool);

    /// Renewal did not get to run until so long after it was due.
    fn late(&self, by: Duration);

    /// The broker refused a renewal, or the lock ran out. This is called once at most.
    fn lost(&self, error: &Error);
}

/// A lock that is renewed until it is [ended](Self::end) or lost. Clones are the same lock.
pub struct Lock<R>(Arc<State<R>>);

struct State<R> {
    subject: R,
    id: u64,
    lease: Mutex<Lease>,
    /// Notified when the lock is renewed, ended or lost.
    changed: Notify,
    keeper: Weak<Shared<R>>,
}

impl<R> Clone for Lock<R> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<R: Renew> Lock<R> {
    #[inline(always)]
    fn new(subject: R, lease: Lease, id: u64, keeper: Option<&Arc<Shared<R>>>) -> Self {
        Self(Arc::new(State {
            subject,
            id,
            lease: Mutex::new(lease),
            changed: Notify::new(),
            keeper: keeper.map_or_else(Weak::new, Arc::downgrade),
        }))
    }

    /// What the lock is on.
    pub fn subject(&self) -> &R {
        &self.0.subject
    }

    /// Lets no renewal start after `cap`, or lifts that limit.
    pub fn renew_until(&self, cap: Option<Instant>) {
        let earlier = std::mem::replace(&mut self.lease().cap, cap);
        // Only a cap that is raised can make the lock due sooner.
        if let Some(keeper) = earlier.and_then(|_| self.0.keeper.upgrade()) {
            keeper.with_table(|table| table.update(self, Instant::now(), |_| ()));
        }
    }

    /// Notes that a settlement is on its way, which a renewal may cross.
    ///
    /// A settlement is tried for as long as the lock lasts, so a lock without a cap gets one.
    pub fn settling(&self, renew_for: Duration) {
        let mut lease = self.lease();
        lease.cap.get_or_insert_with(|| later(Instant::now(), renew_for));
        if !lease.is_over() {
            lease.status = Status::Settling;
        }
    }

    /// Notes that the settlement was rolled back, so that the lock counts again.
    pub fn rolled_back(&self) {
        let mut lease = self.lease();
        if matches!(lease.status, Status::Settling) {
            lease.status = Status::Held;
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
        match &self.lease().status {
            Status::Lost(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Whether it has gone unrenewed for longer than the entity's other locks have lasted.
    ///
    /// That does not prove it lost, since the entity's lock duration may have been raised.
    pub fn is_overdue(&self, now: Instant) -> bool {
        let heard = self.lease().grant.heard.instant;
        now >= heard + RECENT
            && self.0.keeper.upgrade().is_some_and(|keeper| {
                now - heard >= keeper.with_table(|table| table.clock.lock_at_most)
            })
    }

    /// Whether its end has passed by our best guess at the broker's clock, as after a suspension.
    pub fn looks_expired(&self, now: Now) -> bool {
        self.lease().looks_expired(now)
    }

    /// Whether the broker has granted a renewal that was asked for at `time` or later.
    pub fn is_renewed_since(&self, time: Instant) -> bool {
        self.lease().grant.asked.is_some_and(|asked| asked >= time)
    }

    /// Has the lock renewed soon, whatever the cap says, and waits a while to hear if it holds.
    pub async fn check(&self) {
        let Some(keeper) = self.0.keeper.upgrade() else {
            return;
        };
        let before = self.lease().grant.asked;
        keeper.with_table(|table| table.check(self, Instant::now()));
        let answered = self.wait_until(|lease| lease.is_over() || lease.grant.asked != before);
        let _ = timeout(ANSWER_TIMEOUT, answered).await;
        self.lease().stop_checking();
    }

    /// The time by the broker's clock, which is measured first if it has to be.
    pub async fn broker_time(&self) -> SystemTime {
        let Some(keeper) = self.0.keeper.upgrade() else {
            return Now::read().wall;
        };
        let _ = timeout(ANSWER_TIMEOUT, keeper.measure(self.clone())).await;
        let grant = self.lease().grant;
        keeper.with_table(|table| table.clock.time(&grant, Now::read()))
    }

    /// Waits for the loss of the lock. Once the lock has ended, it waits for ever.
    pub async fn lost(&self) -> Error {
        self.over().await;
        match self.loss() {
            Some(error) => error,
            None => pending().await,
        }
    }

    /// Until when the lock holds for certain, even if it is not renewed again.
    pub fn safe_until(&self) -> Instant {
        self.lease().safe_until()
    }

    /// Renews now, in a request of its own, whatever the schedule and the cap say.
    pub async fn renew(&self) -> Result<SystemTime, Error> {
        let asked = Instant::now();
        let ends = R::renew(&[self.subject()]).await.inspect_err(|error| {
            if is_loss(error) {
                self.refused(error);
            }
        })?;
        let end = ends.first().copied().ok_or_else(|| {
            Error::new(ErrorKind::InvalidEncoding, "the broker did not give the lock's new end")
        })?;
        self.renewed(end, asked, Now::read());
        Ok(end)
    }

    /// Waits until the lock has ended or is lost.
    pub async fn over(&self) {
        self.wait_until(Lease::is_over).await;
    }

    async fn wait_until(&self, condition: impl Fn(&Lease) -> bool) {
        loop {
            let changed = self.0.changed.notified();
            if condition(&self.lease()) {
                return;
            }
            changed.await;
        }
    }

    fn id(&self) -> u64 {
        self.0.id
    }

    fn lease(&self) -> MutexGuard<'_, Lease> {
        self.0.lease.lock()
    }

    fn renewed(&self, end: SystemTime, asked: Instant, now: Now) {
        if let Some(keeper) = self.0.keeper.upgrade() {
            keeper.with_table(|table| table.renewed(self, end, asked, now));
            self.0.changed.notify_waiters();
        }
    }

    fn refused(&self, error: &Error) {
        let mut lease = self.lease();
        if matches!(lease.status, Status::Settling) {
            lease.stop_renewing();
        } else {
            drop(lease);
            self.announce_loss(error);
        }
    }

    fn expire(&self) {
        let text = "the lock ran out without being renewed";
        let loss = Error::new(self.0.subject.kind_of_loss(), text);
        // The settlement tells what became of such a message, which it may well have removed.
        if self.lease().may_be_settled() {
            self.lose(loss);
        } else {
            self.announce_loss(&loss);
        }
    }

    fn announce_loss(&self, error: &Error) {
        if self.lose(error.clone()) {
            self.0.subject.lost(error);
        }
    }

    fn finish(&self, status: Status) -> bool {
        let mut lease = self.lease();
        if lease.is_over() {
            return false;
        }
        lease.status = status;
        let is_filed = lease.filed_at.is_some();
        drop(lease);
        self.0.changed.notify_waiters();
        if is_filed && let Some(keeper) = self.0.keeper.upgrade() {
            keeper.with_table(|table| table.remove(self));
        }
        true
    }
}

fn is_loss(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost)
}
