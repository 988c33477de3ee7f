//! End-to-end tests of servicebus-processor.

#[cfg(doctest)]
mod manual;
