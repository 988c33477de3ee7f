//! AMQP 1.0 with no I/O and no clock.
//!
//! This is an inner crate of `servicebus-processor`. The client and the embedded broker share its
//! [`codec`] and its [`frame`]s. The `client` feature adds the client's connection, as a state
//! machine.

#[cfg(feature = "client")]
pub mod client;
pub mod codec;
pub mod frame;
pub mod time;
mod value;

pub use value::Value;
