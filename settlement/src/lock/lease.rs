//! The rules of one lock.

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

const SHORTEST_PATIENCE: Duration = Duration::from_millis(200);
const LONGEST_FIRST_PATIENCE: Duration = Duration::from_secs(4);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const MAX_PATIENCE_DOUBLINGS: u32 = 3;

#[derive(Debug)]
pub(super) enum Status {
    Held,
    /// A settlement is on its way, so the broker's "lock lost" may only mean that it arrived.
    Settling,
    Ended,
    Lost(Error),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    WaitUntil(Instant),
    /// Renew, and wait for the answer until this time.
    Renew(Instant),
    Expire,
    Done,
}

#[derive(Debug)]
pub(super) struct Lease {
    pub(super) status: Status,
    /// No renewal starts after this.
    pub(super) cap: Option<Instant>,
    longest: Duration,
    gap: Duration,
    renew_at: Option<Instant>,
    /// When the broker last granted or extended it.
    pub(super) confirmed: Instant,
    /// By now the lock has run out for certain, unless it was renewed.
    expires: Instant,
    failures: u32,
}

impl Lease {
    /// A lock granted `now` that lasts `longest` at most. Without a `gap` it is never renewed.
    pub(super) fn new(longest: Duration, gap: Option<Duration>, now: Instant) -> Self {
        Self {
            status: Status::Held,
            cap: None,
            longest,
            gap: gap.unwrap_or_default(),
            renew_at: gap.map(|gap| now + gap),
            confirmed: now,
            expires: now + longest,
            failures: 0,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.status, Status::Ended | Status::Lost(_))
    }

    /// The first time at which there may be something to do.
    pub(super) fn due(&self) -> Instant {
        self.renew_at.map_or(self.expires, |at| at.min(self.expires))
    }

    pub(super) fn step(&self, now: Instant) -> Step {
        if self.is_over() {
            Step::Done
        } else if now >= self.expires {
            Step::Expire
        } else if now < self.due() {
            Step::WaitUntil(self.due())
        } else if self.cap.is_some_and(|cap| now >= cap) {
            Step::WaitUntil(self.expires)
        } else {
            Step::Renew(self.expires.min(now + self.patience()))
        }
    }

    pub(super) fn renewed(&mut self, gap: Duration, now: Instant) {
        self.confirmed = now;
        self.expires = now + self.longest;
        self.failures = 0;
        if self.renew_at.is_some() {
            self.gap = gap;
            self.renew_at = Some(now + gap);
        }
    }

    /// Plans another try, and tells whether this failure is the first in a row.
    pub(super) fn failed(&mut self, now: Instant) -> bool {
        self.failures += 1;
        let pause = (self.gap / 8).saturating_mul(self.failures);
        self.renew_at = Some(now + pause.min(LONGEST_RETRY_PAUSE));
        self.failures == 1
    }

    pub(super) fn stop_renewing(&mut self) {
        self.renew_at = None;
    }

    /// Short at first, so that a lost request leaves time for another; then longer, so that a slow
    /// network is not mistaken for one that loses every request.
    fn patience(&self) -> Duration {
        let first = (self.gap / 3).clamp(SHORTEST_PATIENCE, LONGEST_FIRST_PATIENCE);
        first * (1 << self.failures.min(MAX_PATIENCE_DOUBLINGS))
    }
}
