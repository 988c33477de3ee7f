//! What has become of a job's messages.

use std::collections::BTreeMap;
use std::fmt;

use servicebus_processor::Error;

use crate::text::messages;

/// How a job went. It displays as the sentence that says so.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// How many messages it was to take.
    pub selected: usize,
    /// How many it took.
    pub done: usize,
    /// Why others are still there. Those that it never got to are not among them.
    pub left: BTreeMap<LeftBehind, usize>,
    /// For a careful replay, how many of the copies have died again.
    pub came_back: Option<usize>,
    /// Why it ended.
    pub ending: Ending,
    pub(super) past: &'static str,
    pub(super) way: String,
}

/// Why a job ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// It took every selected message.
    Finished,
    /// Some are left, or came back dead.
    Incomplete,
    /// Its token was cancelled.
    Cancelled,
    /// It met a fault that the remaining messages would meet too.
    Failed(Error),
}

/// Why a selected message is still there. It displays as that reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeftBehind {
    /// The target refused its copy.
    Refused,
    /// It must not overtake one in its session whose copy was refused.
    BehindRefused,
    /// Another receiver has it locked, or has taken it.
    Unreachable,
    /// Another receiver holds its session.
    InHeldSession,
    /// It is deferred, and the selection did not ask for those.
    Deferred,
    /// It came due before it could be cancelled.
    NoLongerScheduled,
    /// A careful replay stopped before it.
    HeldBack,
    /// The counts of a partitioned entity include it, and no peek has shown it.
    Unseen,
    /// Its encoding is invalid, so it can be neither copied nor saved, and may be selected.
    Malformed,
}

impl fmt::Display for LeftBehind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "refused",
            Self::BehindRefused => "behind a refused one in their session",
            Self::Unreachable => "locked by another receiver, or gone",
            Self::InHeldSession => "in sessions that another receiver holds",
            Self::Deferred => "deferred",
            Self::NoLongerScheduled => "no longer scheduled",
            Self::HeldBack => "not tried",
            Self::Unseen => "counted by the broker, and shown by no peek",
            Self::Malformed => "malformed, which only a purge of everything without --save removes",
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { past, way, done, selected, .. } = self;
        match &self.ending {
            Ending::Failed(fault) => write!(f, "{fault}; ")?,
            Ending::Cancelled => f.write_str("interrupted: ")?,
            Ending::Finished | Ending::Incomplete => {}
        }
        match done == selected {
            true => write!(f, "{past} {} {way}", messages(*done))?,
            false => write!(f, "{past} {done} of {} {way}", messages(*selected))?,
        }
        if let Some(count) = self.came_back {
            write!(f, "; {count} came back dead")?;
        }
        self.left.iter().try_for_each(|(why, count)| write!(f, "; {count} left: {why}"))
    }
}
