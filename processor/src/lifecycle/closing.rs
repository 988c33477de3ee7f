//! The stages of closing, each with a deadline, and the report of how it went.

use std::{fmt, time::Duration};

use servicebus_settlement::later;
use tokio::time::Instant;

/// With the time for the last errors to be reported, these make up the 5 s after the drain timeout.
const SETTLING_TIME: Duration = Duration::from_secs(3);
const DETACHING_TIME: Duration = Duration::from_secs(1);
pub(crate) const REPORTING_TIME: Duration = Duration::from_millis(500);

/// What became of the messages that a processor held when it began to close, or got afterwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReport {
    /// They were dispatched and processed to the end.
    pub finished: usize,
    /// They went back to the entity unprocessed, with their delivery counts unchanged.
    pub released: usize,
    /// Their handlers were still running at the drain timeout.
    pub cut_off: usize,
    /// They were received and deleted, and never processed to the end.
    pub lost: usize,
    /// The broker did not confirm their settlement or release, so they may be delivered again.
    pub unconfirmed: usize,
    /// In receive-and-delete mode, the unused credit of links that ended before their drain did. Up
    /// to so many messages may have been deleted without arriving.
    pub possibly_lost: usize,
}

impl CloseReport {
    /// Whether nothing was cut off, lost, possibly lost or left unconfirmed.
    pub fn is_clean(&self) -> bool {
        self.cut_off + self.lost + self.unconfirmed + self.possibly_lost == 0
    }
}

impl fmt::Display for CloseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { finished, released, cut_off, lost, unconfirmed, possibly_lost } = self;
        write!(
            f,
            "{finished} finished, {released} released, {cut_off} cut off, {lost} lost, \
             {unconfirmed} unconfirmed"
        )?;
        if *possibly_lost > 0 {
            write!(f, ", up to {possibly_lost} possibly lost")?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Accepted handlers run on.
    Draining,
    /// User code is cut off, and settlements may still be answered.
    Settling,
    /// Links are closed under whatever is left.
    Detaching,
    Closed,
}

#[derive(Debug)]
pub(super) struct Closing {
    pub(super) report: CloseReport,
    cut_off_at: Instant,
    finished: bool,
}

impl Closing {
    pub(super) fn new(drain_timeout: Duration, now: Instant) -> Self {
        let cut_off_at = later(now, drain_timeout);
        Self { report: CloseReport::default(), cut_off_at, finished: false }
    }

    pub(super) fn hurry(&mut self, now: Instant) {
        self.cut_off_at = self.cut_off_at.min(now);
    }

    pub(super) fn finish(&mut self) {
        self.finished = true;
    }

    /// The stage at `now`, and when it ends.
    pub(super) fn stage(&self, now: Instant) -> (Stage, Option<Instant>) {
        let stages = [
            (Stage::Draining, self.cut_off_at),
            (Stage::Settling, self.cut_off_at + SETTLING_TIME),
            (Stage::Detaching, self.cut_off_at + SETTLING_TIME + DETACHING_TIME),
        ];
        match stages.into_iter().find(|(_, end)| now < *end) {
            Some((stage, end)) if !self.finished => (stage, Some(end)),
            _ => (Stage::Closed, None),
        }
    }
}
