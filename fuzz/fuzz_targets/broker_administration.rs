//! Any request to the administration API gets an answer that can be read.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::administration(bytes));
