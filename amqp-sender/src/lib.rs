//! The send links of `servicebus-processor`, which re-exports what its users need.
//!
//! Each call is one attempt with a deadline. Retries are the caller's to decide.

mod batch;
mod sender;

pub use batch::{Batch, Encoded, Limits};
pub use sender::{AmqpSender, Stored};
