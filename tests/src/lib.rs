//! End-to-end tests of servicebus-processor.
