//! Noticing a processor that is busy and gets nothing done.

use std::time::Duration;

use servicebus_message::{Error, ErrorKind};
use tokio::time::Instant;

use super::MessageKey;

const STALL_AFTER: Duration = Duration::from_secs(60);
/// A processor with nothing to do for so long is idle. This outlasts a lock of the default length,
/// so that a message which keeps coming back that way is one stall.
const IDLE_AFTER: Duration = Duration::from_secs(90);

/// What the processor has in hand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Workload {
    None,
    /// Parked messages, or an open circuit.
    Waiting,
    Handlers,
}

/// Which messages have failed, and may come again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Failing {
    None,
    /// Only this one, which backs off towards its dead letter and holds up no other. On a quiet queue
    /// that takes minutes, and is no stall.
    One(MessageKey),
    Others,
}

/// The deliveries, accepts and attempts since a handler last succeeded.
struct Streak {
    first: Instant,
    last: Instant,
    failing: Failing,
    last_error: Option<(Error, Instant)>,
    cause: Option<Error>,
}

#[derive(Default)]
pub(super) struct Stall(Option<Streak>);

impl Stall {
    /// A message was delivered, a session accepted, or an attempt has failed.
    pub(super) fn activity(&mut self, failing: Failing, now: Instant) {
        let streak = self.0.get_or_insert(Streak {
            first: now,
            last: now,
            failing,
            last_error: None,
            cause: None,
        });
        streak.last = now;
        streak.failing = match (streak.failing, failing) {
            (Failing::None, only) | (only, Failing::None) => only,
            (before, now) if before == now => now,
            _ => Failing::Others,
        };
    }

    pub(super) fn reported(&mut self, error: Error, now: Instant) {
        if let Some(streak) = &mut self.0 {
            streak.last_error = Some((error, now));
            streak.cause = streak.cause.is_some().then(|| streak.explain());
        }
    }

    pub(super) fn end(&mut self) {
        self.0 = None;
    }

    pub(super) fn cause(&self) -> Option<&Error> {
        self.0.as_ref()?.cause.as_ref()
    }

    pub(super) fn last_error(&self) -> Option<&Error> {
        self.0.as_ref()?.last_error.as_ref().map(|(error, _)| error)
    }

    /// Tells when to look again.
    pub(super) fn advance(&mut self, workload: Workload, now: Instant) -> Option<Instant> {
        self.0.take_if(|streak| workload == Workload::None && now >= streak.last + IDLE_AFTER);
        let streak = self.0.as_mut()?;
        let due = streak.first + STALL_AFTER;
        // Handlers that are only slow are no stall. The age of the oldest one tells of them.
        let still_fails = streak.last_error.as_ref().is_some_and(|(_, at)| *at >= due);
        let spins = streak.last >= due
            && !matches!(streak.failing, Failing::One(_))
            && (still_fails || workload != Workload::Handlers);
        let is_held_up = streak.failing == Failing::Others && workload != Workload::None;
        if streak.cause.is_none() && (spins || is_held_up && now >= due) {
            streak.cause = Some(streak.explain());
        }
        match workload {
            Workload::None => Some(streak.last + IDLE_AFTER),
            _ => (is_held_up && now < due).then_some(due),
        }
    }
}

impl Streak {
    fn explain(&self) -> Error {
        let cause = self.last_error.clone().map(|(error, _)| error).unwrap_or_else(|| {
            let text = "sessions or messages keep coming, and go back before a handler gets them";
            Error::new(ErrorKind::Timeout, text)
        });
        cause.context(format_args!("no handler has succeeded for {STALL_AFTER:?} or more"))
    }
}
