//! The processor through its public API, on a paused clock, against a broker that lives in memory.
//!
//! These are inside the crate only because a user cannot swap the broker out.

mod batches;
mod breaker;
mod builder;
mod clocks;
mod closing;
mod dispatch;
mod fake;
mod kit;
mod locks;
mod model;
mod recovery;
mod retries;
mod rig;
mod session_faults;
mod session_hooks;
mod sessions;
mod settlement;
mod stopping;
mod tower;
