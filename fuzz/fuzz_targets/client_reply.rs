//! The client survives any reply to a request.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| servicebus_amqp_connection::fuzzing::reply(bytes));
