//! End-to-end tests of servicebus-processor.

#[cfg(doctest)]
mod manual;
mod proxy;
mod waits;

pub use proxy::Proxy;
pub use waits::{next_within, within};
