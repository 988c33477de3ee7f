//! The broker survives any frames on an open connection.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::frames(bytes));
