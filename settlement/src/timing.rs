use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;

/// The pause that a throttled namespace asks for.
pub const BUSY_REST: Duration = Duration::from_secs(2);
/// Stands in for longer waits, such as `Duration::MAX`, which no clock can add.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const MAX_DOUBLINGS: u32 = 64;

/// `now + wait`, without overflow.
pub fn later(now: Instant, wait: Duration) -> Instant {
    now + wait.min(FOR_EVER)
}

/// The wait after so many `failures` in a row: `first`, doubled each time, plus up to as much again
/// at random, and never more than `longest`.
pub fn back_off(first: Duration, longest: Duration, failures: u32) -> Duration {
    let longest = longest.min(FOR_EVER);
    let first = first.min(longest);
    let mut waits = ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(first.max(longest / 2))
        .with_jitter()
        .without_max_times()
        .build();
    let doublings = failures.saturating_sub(1).min(MAX_DOUBLINGS);
    waits.nth(doublings as usize).map_or(longest, |wait| wait.min(longest))
}
