//! Tests of connection strings, and of a connection to a peer that each test scripts.
//!
//! The rules of the state machine inside it are tested in `amqp-proto`.

mod addresses;
mod lifetime;
mod peer;
mod recorded;
mod requests;
mod sending;
mod settling;
mod strings;
