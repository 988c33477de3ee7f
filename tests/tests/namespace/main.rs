//! Tests that need no faults, and so can run against a real namespace.
//!
//! They use the one in `SERVICEBUS_TEST_CONNECTION_STRING`, or else the embedded broker.
//! `docs/connecting.md` lists the entities, which each test empties.

mod messages;
mod namespace;
mod processing;
mod sessions;
mod settling;
