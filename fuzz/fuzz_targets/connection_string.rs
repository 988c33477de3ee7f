//! Any text is refused, or is a connection string or an AMQP URL.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_amqp_connection::fuzzing::connection_string(
    bytes
));
