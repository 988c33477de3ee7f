//! Outcomes, lock renewal, and the traits through which a processor sees its broker. No AMQP.
//!
//! This is an inner crate of `servicebus-processor`, which re-exports what its users need.

mod outcome;
mod source;

pub use outcome::{AbandonOptions, DeadLetterOptions, DeferOptions, Outcome};
pub use source::{
    Delivery, DeliveryId, Link, LinkEvent, OpenLink, ReceiveMode, SessionGrant, Settler, Source,
    Target,
};
