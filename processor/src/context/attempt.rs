//! What a log line says about a failed attempt.

use std::{fmt, time::Duration};

use servicebus_settlement::{Decision, Outcome};

/// A batch's line names no more of its messages.
const MAX_NAMED: usize = 10;

/// A message's attempt that failed, and what was decided about it.
#[derive(Clone, Debug)]
pub(crate) struct Attempt {
    pub(crate) original_id: Option<String>,
    pub(crate) number: u32,
    pub(crate) next: Decision,
}

pub(super) fn describe(attempts: &[Attempt], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match attempts {
        [] => return Ok(()),
        [only] => return write!(f, " ({only})"),
        _ => {}
    }
    for (place, attempt) in attempts.iter().take(MAX_NAMED).enumerate() {
        let before = if place == 0 { " (" } else { "; " };
        write!(f, "{before}{:?}: {attempt}", attempt.original_id.as_deref().unwrap_or_default())?;
    }
    match attempts.len().saturating_sub(MAX_NAMED) {
        0 => f.write_str(")"),
        more => write!(f, "; and {more} more)"),
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {}, ", self.number)?;
        let (what, delay) = match &self.next {
            Decision::RunAgain(delay) => ("retry", delay),
            Decision::Park(delay) => ("parked for a retry", delay),
            Decision::Reschedule(delay) => ("rescheduled for a retry", delay),
            Decision::AbandonAfter(delay) => ("abandoned", delay),
            Decision::Settle(Outcome::DeadLetter(_)) => return f.write_str("dead-lettered"),
            Decision::Settle(Outcome::Abandon(_)) => return f.write_str("abandoned"),
            Decision::Settle(_) | Decision::SetAside | Decision::StayBehind => {
                return f.write_str("handed back");
            }
            Decision::Leave => return f.write_str("left as it is"),
        };
        match *delay < Duration::from_secs(1) {
            true => write!(f, "{what} in {} ms", delay.as_millis()),
            false => write!(f, "{what} in {:.0} s", delay.as_secs_f64()),
        }
    }
}
