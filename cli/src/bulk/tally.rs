//! What has become of the chosen messages, and the last line that says so.

use std::cell::{Cell, RefCell};

use super::BulkJob;
use super::survey::Survey;
use crate::terminal::{ProgressLine, messages, say};

/// How many refused messages and held sessions are named. The rest are only counted.
const MAX_MENTIONS: usize = 10;

/// Why a selected message is still there.
#[derive(Clone, Copy)]
pub enum LeftBehind {
    Refused,
    BehindRefused,
    Unreachable,
    InHeldSession,
    Deferred,
    NoLongerScheduled,
}

/// In the order of [`LeftBehind`].
const WHY_LEFT: [&str; 6] = [
    "refused",
    "behind a refused one in their session",
    "locked by another receiver, or gone",
    "in sessions that another receiver holds",
    "deferred",
    "no longer scheduled",
];

pub struct Tally {
    past: &'static str,
    route: String,
    chosen: usize,
    done: Cell<usize>,
    left: [Cell<usize>; WHY_LEFT.len()],
    /// The first fault that ended the work.
    fault: RefCell<Option<String>>,
    mentions: Cell<usize>,
    progress: ProgressLine,
}

impl Tally {
    pub fn new(job: &BulkJob, survey: &Survey) -> Self {
        let tally = Self {
            past: job.action.verbs().1,
            route: job.route(),
            chosen: survey.count(),
            done: Cell::new(0),
            left: Default::default(),
            fault: RefCell::new(None),
            mentions: Cell::new(0),
            progress: ProgressLine::new(),
        };
        tally.leave(LeftBehind::Deferred, survey.deferred);
        tally
    }

    pub fn with_progress_bar(self) -> Self {
        Self { progress: ProgressLine::bar(self.past, self.chosen), ..self }
    }

    pub fn advance(&self, count: usize) {
        self.done.update(|done| done + count);
        self.progress.advance(count);
    }

    pub fn mention(&self, line: String) {
        if self.mentions.replace(self.mentions.get() + 1) < MAX_MENTIONS {
            say(line);
        }
    }

    pub fn leave(&self, why: LeftBehind, count: usize) {
        self.left[why as usize].update(|left| left + count);
    }

    pub fn fail(&self, fault: String) {
        self.fault.borrow_mut().get_or_insert(fault);
    }

    pub fn has_failed(&self) -> bool {
        self.fault.borrow().is_some()
    }

    pub fn with_what_is_left(&self, line: String) -> String {
        let left = self.left.iter().map(Cell::get).zip(WHY_LEFT).filter(|(count, _)| *count > 0);
        left.fold(line, |line, (count, why)| format!("{line}; {count} left: {why}"))
    }

    /// It is an error if any selected message is still there, unless a signal is why.
    pub fn conclude(self) -> Result<String, String> {
        let (past, route, done) = (self.past, &self.route, self.done.get());
        let selected = self.chosen + self.left[LeftBehind::Deferred as usize].get();
        let left: usize = self.left.iter().map(Cell::get).sum();
        let partly = format!("{past} {done} of {} {route}", messages(selected));
        let partly = self.with_what_is_left(partly);
        match self.fault.take() {
            Some(fault) => Err(format!("{fault}; {partly}")),
            None if done == selected => Ok(format!("{past} {} {route}", messages(done))),
            None if done + left < selected => Ok(format!("interrupted: {partly}")),
            None => Err(partly),
        }
    }
}
