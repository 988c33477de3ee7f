//! End-to-end tests of servicebus-processor.

#[cfg(doctest)]
mod manual;
mod waits;

pub use waits::{next_within, within};
