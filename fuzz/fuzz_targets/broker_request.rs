//! The broker survives any management request.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::request(bytes));
