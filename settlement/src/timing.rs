use std::time::Duration;

use tokio::time::Instant;

/// The pause that a throttled namespace asks for.
pub const BUSY_REST: Duration = Duration::from_secs(2);
/// A call that costs the message nothing is repeated no sooner, or it would be a busy loop.
pub(crate) const SHORTEST_REPEAT: Duration = Duration::from_millis(100);
/// Stands in for longer waits, such as `Duration::MAX`, which no clock can add.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// `now + wait`, without overflow.
pub fn later(now: Instant, wait: Duration) -> Instant {
    now + wait.min(FOR_EVER)
}
