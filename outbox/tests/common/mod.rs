//! What holds on every database.

mod crashes;
mod inbox;
mod relay;
pub mod rig;
mod state;
mod upkeep;
