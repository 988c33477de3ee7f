//! The rules of one lock.

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

use super::clock::{Grant, Left, Now};

/// The most locks that share a request. One that is lost fails them all, so this bounds the search.
pub(super) const MOST_SHARED: usize = 100;
/// The locks of a refused request are tried again in so many parts.
const PARTS: usize = 10;
const MARGIN: Duration = Duration::from_secs(10);
/// A clock that is off by almost a lock's length makes every lock look about to end.
const LEAST_GAP: Duration = Duration::from_millis(250);
const SHORTEST_RESEND: Duration = Duration::from_millis(200);
const LONGEST_FIRST_RESEND: Duration = Duration::from_secs(4);
const MAX_RESEND_DOUBLINGS: u32 = 3;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The pause between tries once the lock may have run out already.
const LATE_RETRY_PAUSE: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(super) enum Status {
    Held,
    /// A settlement is on its way, so the broker's "lock lost" may only mean that it arrived.
    Settling,
    Ended,
    Lost(Error),
}

/// Locks share a request only with those of the same class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    /// A settlement that overtakes a renewal fails the whole request, so these go apart.
    pub(super) is_settling: bool,
    pub(super) request_size: usize,
    /// Service Bus refuses a request that spans the partitions of an entity.
    pub(super) partition: i64,
}

impl Class {
    /// Whether locks that are not due yet may join its requests.
    pub(super) fn is_open(self) -> bool {
        !self.is_settling && self.request_size == MOST_SHARED
    }
}

#[derive(Debug)]
pub(super) struct Lease {
    pub(super) status: Status,
    /// No renewal starts after this, other than a check.
    pub(super) cap: Option<Instant>,
    pub(super) grant: Grant,
    pub(super) left: Left,
    /// Where the table has filed the lock.
    pub(super) filed_at: Option<Instant>,
    pub(super) partition: i64,
    renews: bool,
    renew_at: Instant,
    tries: Tries,
}

/// What has happened since the last grant.
#[derive(Debug, Default)]
struct Tries {
    /// Someone waits to hear whether the lock still holds.
    is_check: bool,
    awaits_answer: bool,
    unanswered: u32,
    failures: u32,
    /// Set after a refusal that may have been another lock's.
    request_size: Option<usize>,
}

impl Lease {
    /// Unless it `renews`, it is only watched for its end.
    #[inline]
    pub(super) fn new(grant: Grant, left: Left, renews: bool) -> Self {
        let mut lease = Self {
            status: Status::Held,
            cap: None,
            grant,
            left,
            filed_at: None,
            partition: 0,
            renews,
            renew_at: grant.heard.instant,
            tries: Tries::default(),
        };
        lease.granted(grant, left);
        lease
    }

    pub(super) fn granted(&mut self, grant: Grant, left: Left) {
        (self.grant, self.left, self.tries) = (grant, left, Tries::default());
        self.renew_at = grant.heard.instant + self.gap();
    }

    /// The broker's clock has been measured, which shows what the lock really has `left`.
    pub(super) fn reassess(&mut self, left: Left) {
        self.left = left;
        let Tries { is_check, unanswered, failures, request_size, .. } = self.tries;
        if !is_check && unanswered + failures == 0 && request_size.is_none() {
            self.renew_at = self.grant.heard.instant + self.gap();
        }
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.status, Status::Ended | Status::Lost(_))
    }

    /// By now the lock has run out for certain.
    pub(super) fn expires(&self) -> Instant {
        self.grant.heard.instant + self.grant.longest
    }

    /// Until now the lock holds for certain.
    pub(super) fn safe_until(&self) -> Instant {
        self.grant.heard.instant + self.left.surely
    }

    /// The monotonic clock stands still while a machine sleeps, so the wall clock is asked too.
    pub(super) fn looks_expired(&self, now: Now) -> bool {
        let Now { instant, wall } = self.grant.heard;
        let by_wall = now.wall.duration_since(wall).unwrap_or_default();
        (now.instant - instant).max(by_wall) >= self.left.probably
    }

    /// Whether it is due for renewal, or has run out, so soon after its grant.
    pub(super) fn needs_attention_within(&self, time: Duration) -> bool {
        self.gap().min(self.grant.longest) < time
    }

    /// When to ask the broker next, if at all.
    pub(super) fn next_try(&self, now: Instant) -> Option<Instant> {
        let at = self.renew_at.max(now);
        let is_allowed = self.renews && self.cap.is_none_or(|cap| at < cap);
        (is_allowed || self.tries.is_check).then_some(at)
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        !self.is_over() && self.next_try(now) == Some(now)
    }

    pub(super) fn class(&self) -> Class {
        Class {
            is_settling: matches!(self.status, Status::Settling),
            request_size: self.tries.request_size.unwrap_or(MOST_SHARED),
            partition: self.partition,
        }
    }

    pub(super) fn is_check(&self) -> bool {
        self.tries.is_check && !self.tries.awaits_answer
    }

    /// How early the lock may be renewed, to share a request that is leaving anyway.
    pub(super) fn leeway(&self) -> Duration {
        self.gap() / 2
    }

    /// Whether it can join a request of this `class` that is leaving `now`.
    pub(super) fn can_join(&self, class: Class, now: Instant, however_early: bool) -> bool {
        let is_near = |at| however_early || at <= now + self.leeway();
        self.class() == class
            && !self.tries.awaits_answer
            && self.next_try(now).is_some_and(is_near)
    }

    pub(super) fn check(&mut self, at: Instant) {
        if !self.tries.awaits_answer {
            self.renew_at = if self.renews { self.renew_at.min(at) } else { at };
        }
        self.tries.is_check = true;
    }

    pub(super) fn stop_checking(&mut self) {
        self.tries.is_check = false;
    }

    /// How long to wait for an answer before asking again. A late answer still counts.
    ///
    /// Short at first, so that a lost request leaves time for another; then longer, so that a slow
    /// network is not flooded.
    pub(super) fn resend_after(&self, round_trip: Duration) -> Duration {
        let first = (self.gap() / 3).max(round_trip * 3 / 2);
        first.clamp(SHORTEST_RESEND, LONGEST_FIRST_RESEND)
            * (1 << self.tries.unanswered.min(MAX_RESEND_DOUBLINGS))
    }

    pub(super) fn asked(&mut self, resend_at: Instant) {
        self.renew_at = resend_at;
        self.tries.awaits_answer = true;
        self.tries.unanswered += 1;
    }

    /// Plans another try, and tells whether this failure is the first in a row.
    pub(super) fn failed(&mut self, now: Instant) -> bool {
        self.tries.failures += 1;
        let pause = match now < self.safe_until() {
            true => (self.gap() / 8).saturating_mul(self.tries.failures).min(LONGEST_RETRY_PAUSE),
            false => LATE_RETRY_PAUSE,
        };
        self.answered(now + pause);
        self.tries.failures == 1
    }

    /// A request for so many `locks` was refused, and the broker does not say because of which.
    pub(super) fn refused_among(&mut self, locks: usize, now: Instant) {
        self.tries.request_size = Some((locks / PARTS).max(1));
        self.answered(now);
    }

    /// Whether a settlement is on its way, and no renewal shows that it has not arrived.
    pub(super) fn may_be_settled(&self) -> bool {
        matches!(self.status, Status::Settling) && !self.renews
    }

    pub(super) fn stop_renewing(&mut self) {
        (self.renews, self.tries) = (false, Tries::default());
    }

    fn answered(&mut self, next_try: Instant) {
        (self.tries.awaits_answer, self.tries.unanswered) = (false, 0);
        self.renew_at = next_try;
    }

    /// The time from a grant to its renewal.
    fn gap(&self) -> Duration {
        let left = self.left.surely;
        (left - MARGIN.min(left / 2)).max(LEAST_GAP.min(self.grant.longest / 2))
    }
}
