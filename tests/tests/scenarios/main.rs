//! What goes wrong in production, played against the embedded broker.
//!
//! A test that waits for time to pass runs on one thread, where its rig is the test bus. One on
//! several threads gets real sockets and the real clock, so that races have their chance.

mod closing;
mod dispatch;
mod locks;
mod outage;
mod recovery;
mod rig;
mod session_faults;
mod session_order;
mod sessions;
mod settlement;
mod stand;
