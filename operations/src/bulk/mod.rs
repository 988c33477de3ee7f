//! The jobs that take many messages out of an entity: replay, move, purge and cancel.
//!
//! A [`Job`] first makes a [`Plan`] by peeking, which chooses messages by their sequence numbers
//! among those that the entity held at the start. Only running the plan receives, and it takes only
//! those. A copy that comes back has a new number, so it can't keep a job going.

mod cancel;
mod careful;
mod disposal;
mod extent;
mod job;
mod malformed;
mod outcome;
mod plan;
mod renewer;
mod save;
mod survey;
mod taker;
mod tally;
mod target;

pub use job::{Action, Job};
pub use outcome::{Ending, LeftBehind, Outcome};
pub use plan::Plan;

/// The most messages that are kept locked only to get past them.
const MAX_HELD: usize = 10_000;
