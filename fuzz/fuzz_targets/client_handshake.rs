//! The client survives any bytes from a broker before the connection is open.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_amqp_connection::fuzzing::handshake(bytes));
