//! The receive links of `servicebus-processor`, which re-exports what its users need.
//!
//! This is `Source`, `ReceiveLink` and `Settler` over AMQP. Each call is one attempt with a deadline.

pub mod enlisted;
mod link;
mod management;
mod outcome;
mod rules;
mod source;

pub use management::Management;
pub use rules::AmqpRules;
pub use source::AmqpSource;
