//! Administration against the broker.

mod ensure;
mod operations;
mod rig;
mod rule_manager;
