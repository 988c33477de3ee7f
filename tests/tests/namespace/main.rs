//! Tests that need no faults, and so can run against a real namespace.
//!
//! They use the one in `SERVICEBUS_TEST_CONNECTION_STRING`, or else the embedded broker.
//! With the Manage right each test makes and deletes entities of its own. Without it they take turns
//! to empty and use those that `docs/connecting.md` lists.

mod assumed;
mod entities;
mod messages;
mod namespace;
mod processing;
mod sessions;
mod settling;
