//! Transactions in any order take effect whole or not at all.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::transactions(bytes));
