//! When to renew, given that the broker states a lock's end by a clock that may not be ours.

use std::time::{Duration, SystemTime};

use servicebus_message::clock;
use tokio::time::Instant;

/// No Service Bus lock is longer.
pub(super) const LONGEST_LOCK: Duration = Duration::from_secs(300);
/// No Service Bus lock is shorter than 5 s, so this gap is safe whatever the clocks say.
const CAUTIOUS_GAP: Duration = Duration::from_secs(3);
const MARGIN: Duration = Duration::from_secs(10);
const TOLERANCE: Duration = Duration::from_secs(1);
/// An old message can make a wrong clock look right, so a disagreement is remembered.
const DISTRUST: Duration = Duration::from_secs(600);
/// A backlog that drains passes through every age, the one that hides a wrong clock included. So
/// after old messages, fresh ones are believed only once they have kept coming for so long.
const PROBATION: Duration = Duration::from_secs(10);
/// A clock that is off by almost a lock's length makes every lock look about to end.
const LEAST_REPEAT_GAP: Duration = Duration::from_millis(250);
const LEAST_GAP: Duration = Duration::from_millis(20);

/// One moment on both local clocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Now {
    pub(super) instant: Instant,
    pub(super) wall: SystemTime,
}

impl Now {
    pub(super) fn read() -> Self {
        Self { instant: Instant::now(), wall: clock::now() }
    }
}

/// What an entity's messages have shown of the broker's clock and of its locks' length.
#[derive(Debug)]
pub(super) struct BrokerClock {
    agrees: bool,
    distrusted_until: Option<Instant>,
    arrivals: Arrivals,
    pub(super) lock_at_most: Duration,
}

/// How the latest messages have looked by the local clock.
#[derive(Clone, Copy, Debug)]
enum Arrivals {
    NoneOld,
    Old,
    FreshSince(Instant),
}

impl BrokerClock {
    pub(super) fn new() -> Self {
        Self {
            agrees: false,
            distrusted_until: None,
            arrivals: Arrivals::NoneOld,
            lock_at_most: LONGEST_LOCK,
        }
    }

    /// Learns from a message that has just arrived, and gives the longest that its lock can be.
    pub(super) fn observe(
        &mut self,
        enqueued: Option<SystemTime>,
        locked_until: Option<SystemTime>,
        now: Now,
    ) -> Duration {
        let Some(enqueued) = enqueued else {
            return LONGEST_LOCK;
        };
        if enqueued > now.wall + TOLERANCE {
            self.distrust(now);
        } else if enqueued + TOLERANCE < now.wall {
            self.arrivals = Arrivals::Old;
        } else {
            self.looks_fresh(now.instant);
        }
        let span = locked_until.and_then(|end| end.duration_since(enqueued).ok());
        let longest = span.filter(|span| !span.is_zero()).unwrap_or(LONGEST_LOCK);
        self.lock_at_most = self.lock_at_most.min(longest);
        longest.min(LONGEST_LOCK)
    }

    /// How long to wait before the first renewal of a lock that ends at `locked_until`.
    pub(super) fn first_gap(&mut self, locked_until: Option<SystemTime>, now: Now) -> Duration {
        let apparent = locked_until.and_then(|end| end.duration_since(now.wall).ok());
        if locked_until.is_some() && apparent.is_none_or(|left| left > LONGEST_LOCK + TOLERANCE) {
            self.distrust(now);
        }
        let left = apparent.map_or(self.lock_at_most, |left| left.min(self.lock_at_most));
        let gap = if self.agrees && apparent.is_some() {
            left - MARGIN.min(left / 2)
        } else {
            CAUTIOUS_GAP.min(left / 2)
        };
        gap.max(LEAST_GAP)
    }

    /// How long to wait after a renewal that moved the lock's end to `locked_until`.
    pub(super) fn next_gap(&mut self, locked_until: SystemTime, now: Now) -> Duration {
        let least = LEAST_REPEAT_GAP.min(self.lock_at_most / 2);
        self.first_gap(Some(locked_until), now).max(least)
    }

    fn looks_fresh(&mut self, now: Instant) {
        match self.arrivals {
            Arrivals::Old => self.arrivals = Arrivals::FreshSince(now),
            Arrivals::FreshSince(since) if now < since + PROBATION => {}
            _ => self.agrees = self.distrusted_until.is_none_or(|until| until <= now),
        }
    }

    fn distrust(&mut self, now: Now) {
        self.agrees = false;
        self.distrusted_until = Some(now.instant + DISTRUST);
    }
}
