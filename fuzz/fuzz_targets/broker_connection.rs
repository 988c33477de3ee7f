//! The broker survives any bytes on a new connection.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::connection(bytes));
