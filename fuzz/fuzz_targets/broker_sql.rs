//! Any text is refused, or is a filter or an action that runs.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_broker::fuzzing::sql(bytes));
