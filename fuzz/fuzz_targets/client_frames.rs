//! The client survives any bytes from a broker.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_amqp_connection::fuzzing::frames(bytes));
