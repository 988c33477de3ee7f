//! The broker refuses a message, or can deliver it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::message(bytes));
