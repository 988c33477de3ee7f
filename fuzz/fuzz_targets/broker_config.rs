//! Any file is refused, or describes entities.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::config(bytes));
