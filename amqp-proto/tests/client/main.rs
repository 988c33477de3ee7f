//! The client's state machine against a broker that each test scripts, with time as an argument.

mod attaching;
mod credit;
mod liveness;
mod requests;
mod rig;
mod sending;
mod settling;
mod transactions;
