//! Outcomes, lock renewal, and the traits through which a processor sees its broker. No AMQP.
//!
//! This is an inner crate of `servicebus-processor`, which re-exports what its users need.

mod confirm;
mod failure;
mod lock;
mod outcome;
mod retry;
mod source;
mod timing;
mod verdict;

pub use confirm::Fallback;
pub use failure::Failure;
pub use lock::{Lock, LockKeeper, Renew};
pub use outcome::{AbandonOptions, DeadLetterOptions, DeferOptions, Outcome};
pub use retry::RetryPolicy;
pub use source::{
    Delivery, DeliveryId, Link, LinkEvent, OpenLink, ReceiveMode, SessionGrant, Settler, Source,
    Target,
};
pub use timing::{back_off, later};
pub use verdict::{Rules, Verdict};
