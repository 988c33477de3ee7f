//! The whole stack on the test bus: in virtual time, on default timeouts, and far from its broker.

mod bus;
mod links;
mod partitions;
mod receiving;
mod renewal;
mod rig;
mod sessions;
mod slow;
mod throttling;
