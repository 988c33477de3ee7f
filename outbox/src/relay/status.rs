//! What a relay knows of itself and of its table.

use std::collections::BTreeMap;

use servicebus_message::{Error, ErrorKind};
use servicebus_processor::{HealthState, RelayHealth};
use tokio::time::Instant;

use super::table::Survey;

/// A job whose last failure is kept until that job next succeeds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    Survey,
    Round,
    Retry,
    Sweep,
}

#[derive(Default)]
pub(super) struct Status {
    /// Stopped, running, closing or closed.
    pub(super) state: HealthState,
    pub(super) sent: u64,
    /// Rows that have gone to the broker, and whose fate is not yet in the table.
    pub(super) in_flight: usize,
    pub(super) held_outputs: u64,
    survey: Option<(Survey, Instant)>,
    faults: BTreeMap<Job, Error>,
}

impl Status {
    pub(super) fn note<T>(&mut self, job: Job, result: Result<T, Error>) -> Option<T> {
        match &result {
            Ok(_) => _ = self.faults.remove(&job),
            Err(error) => {
                if self.faults.insert(job, error.clone()).is_none() {
                    tracing::warn!(%error, "the relay cannot use its database, and keeps trying");
                }
            }
        }
        result.ok()
    }

    pub(super) fn surveyed(&mut self, survey: Survey) {
        if survey.oldest_row.is_none() {
            self.faults.remove(&Job::Round);
        }
        if !survey.has_rows_set_aside {
            self.faults.remove(&Job::Retry);
        }
        self.survey = Some((survey, Instant::now()));
    }

    pub(super) fn has_rows_set_aside(&self) -> bool {
        self.survey.as_ref().is_some_and(|(survey, _)| survey.has_rows_set_aside)
    }

    pub(super) fn health(&self) -> RelayHealth {
        let mut health = RelayHealth::new("outbox");
        (health.state, health.sent, health.held_outputs) =
            (self.state, self.sent, self.held_outputs);
        let mut refusal = None;
        if let Some((survey, at)) = &self.survey {
            health.oldest_row = survey.oldest_row.map(|age| age + at.elapsed());
            refusal = survey.refusal.as_ref().map(|text| Error::new(ErrorKind::Broker, text));
        }
        if self.state == HealthState::Running {
            (health.state, health.cause) = match (self.faults.values().next(), refusal) {
                (Some(fault), _) => (HealthState::Recovering, Some(fault.clone())),
                (None, Some(refusal)) => (HealthState::Stalled, Some(refusal)),
                (None, None) => (HealthState::Running, None),
            };
        }
        health
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_shows_until_the_job_that_met_it_succeeds() {
        let mut status = Status { state: HealthState::Running, ..Status::default() };
        status.note::<()>(Job::Round, Err(Error::new(ErrorKind::Database, "down")));
        status.note(Job::Retry, Ok(()));
        assert_eq!(status.health().state, HealthState::Recovering);
        status.note(Job::Round, Ok(()));
        assert_eq!(status.health().state, HealthState::Running);
    }
}
