//! What the tests on the bus share.

pub use std::time::Duration;

pub use servicebus_broker::Broker;
pub use servicebus_processor::testing::TestBus;
pub use servicebus_processor::{ErrorKind, Message};
pub use tokio::time::sleep;

pub const HOUR: Duration = secs(3600);
pub const DAY: Duration = secs(24 * 3600);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}
