//! What goes wrong in production, played against the embedded broker over real connections.
//!
//! The broker's clock is the real one, so locks are short here. The processor's own tests cover the
//! same rules at full length on a paused clock.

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
