//! The pause that a dependency asks for. One call then goes first, so that a dependency which still
//! refuses is not met by every handler at once.

use std::time::Duration;

use servicebus_settlement::later;
use tokio::time::Instant;

use super::JobId;

/// A refusal comes quickly, so the other handlers wait no longer than this for a slow first call.
const LONGEST_LEAD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Pause {
    None,
    Asked {
        until: Instant,
        lead: Duration,
    },
    /// The next job goes first.
    Over {
        lead: Duration,
    },
    Trying {
        job: JobId,
        until: Instant,
    },
}

impl Pause {
    pub(super) fn ask(&mut self, wait: Duration, now: Instant) {
        let earlier = if let Self::Asked { until, .. } = *self { until } else { now };
        *self = Self::Asked { until: earlier.max(later(now, wait)), lead: wait.min(LONGEST_LEAD) };
    }

    /// Until when no job may start.
    pub(super) fn end(self) -> Option<Instant> {
        match self {
            Self::Asked { until, .. } | Self::Trying { until, .. } => Some(until),
            Self::None | Self::Over { .. } => None,
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        match *self {
            Self::Asked { until, lead } if until <= now => *self = Self::Over { lead },
            Self::Trying { until, .. } if until <= now => *self = Self::None,
            _ => {}
        }
    }

    pub(super) fn started(&mut self, job: JobId, now: Instant) {
        if let Self::Over { lead } = *self {
            *self = Self::Trying { job, until: now + lead };
        }
    }

    /// The job's handler has ended. Had it been refused, it would have asked for a pause by now.
    pub(super) fn called(&mut self, id: JobId) {
        if matches!(*self, Self::Trying { job, .. } if job == id) {
            *self = Self::None;
        }
    }
}
