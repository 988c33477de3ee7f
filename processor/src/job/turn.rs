//! One message in a job, and how far it has come.

use std::{sync::Arc, time::Duration};

use servicebus_message::{Error, ErrorKind, names};
use servicebus_settlement::{Decision, Ending, Evidence, Failed, Failure, Holder, Next, Outcome};
use tokio::time::Instant;

use super::batch::{Mark, Member};
use crate::{
    control::{Attempt, ErrorSource, SharedError},
    delivery::{Effects, Held, History},
    lifecycle::JobKind,
};

pub(super) enum Stage {
    Uncalled,
    Succeeded,
    Failed(SharedError),
    /// Its call failed, and nothing says because of which message.
    FailedTogether,
    Decided(Decision),
}

/// However its job ends, the renewal of its lock ends too, unless it is [kept](Self::keep).
pub(super) struct Turn {
    pub(super) held: Held,
    /// The number of its attempt, from 1.
    pub(super) attempt: u32,
    pub(super) stage: Stage,
    pub(super) effects: Effects,
    /// Its last failure, in this job or before.
    pub(super) history: Option<Box<History>>,
    pub(super) has_succeeded: bool,
    /// Whether its unit of work has been committed.
    pub(super) is_committed: bool,
    pub(super) is_cut_off: bool,
    stays_locked: bool,
}

impl Turn {
    /// No handler starts on a message that cannot be read, is no longer ours, or is another's copy.
    pub(super) fn admit(held: Held, kind: &JobKind, position: usize, now: Instant) -> Self {
        let history = held.take_history();
        let attempt = match (&history, &held.message) {
            (Some(history), _) => {
                history.attempt.saturating_add((history.next == Next::Attempt).into())
            }
            (None, message) => message.as_ref().map_or(0, |message| held.first_attempt(message)),
        };
        let mut turn = Self {
            is_committed: history.as_ref().is_some_and(|history| history.is_committed),
            held: held.clone(),
            attempt,
            stage: Stage::Uncalled,
            effects: Effects::default(),
            history,
            has_succeeded: false,
            is_cut_off: false,
            stays_locked: false,
        };
        let report = |error| {
            held.consumer().control.report(held.error(ErrorSource::Receive, Arc::new(error)))
        };
        match (&held.message, kind) {
            (Err(error), _) => {
                report(error.clone());
                turn.decide(Ending::Malformed(error));
            }
            _ if !turn.is_ours_at(now) => turn.stage = Stage::Decided(Decision::Leave),
            (Ok(message), _) if let Err(error) = held.check_owner(message) => {
                report(error.clone());
                let error = &Failure::permanent(error).with_reason("Unroutable");
                let (attempt, delivery_count, time_left, evidence) = Default::default();
                turn.decide(Ending::Failed(Failed {
                    error,
                    attempt,
                    delivery_count,
                    time_left,
                    evidence,
                }));
            }
            (Ok(_), JobKind::Parked { evidence, is_ending }) => {
                turn.resume(evidence.get(position).copied().unwrap_or_default(), *is_ending);
            }
            (Ok(_), JobKind::Expiring) => turn.expire(),
            (Ok(_), JobKind::Fresh) => {}
        }
        turn
    }

    /// Its wait is over, and what follows may not be another call.
    fn resume(&mut self, evidence: Evidence, is_ending: bool) {
        let Some(History { error, attempt, next, .. }) = self.history.as_deref() else {
            return;
        };
        let (attempt, delivery_count) = (*attempt, self.delivery_count());
        let failed = Failed { error: &**error, attempt, delivery_count, time_left: None, evidence };
        let rules = &self.held.consumer().settling.rules;
        rules.after_wait(&failed, *next, is_ending).into_iter().for_each(|it| self.follow(it));
    }

    /// It can wait no longer, for its next attempt or for its first.
    fn expire(&mut self) {
        let (error, attempt): (SharedError, _) = match self.history.as_deref() {
            Some(history) => (Arc::clone(&history.error), history.attempt),
            None => {
                let text = "an earlier step of its session failed, and no handler could start";
                (Arc::new(Error::new(ErrorKind::Timeout, text)), 0)
            }
        };
        let (delivery_count, evidence) = (self.delivery_count(), Evidence::default());
        let time_left = Some(Duration::ZERO);
        let failed = Failed { error: &*error, attempt, delivery_count, time_left, evidence };
        let decision = self.held.consumer().settling.rules.expire(&failed);
        let attempt =
            Attempt { number: attempt, ..self.attempt_before(decision.clone(), evidence) };
        let report = self.held.error(self.held.source_of(&error), error);
        self.held.consumer().control.report(report.after(vec![attempt]));
        self.follow(decision);
    }

    pub(super) fn is_uncalled(&self) -> bool {
        matches!(self.stage, Stage::Uncalled)
    }

    pub(super) fn is_decided(&self) -> bool {
        matches!(self.stage, Stage::Decided(_))
    }

    /// Whether its handler has not settled it, and no other consumer may have it.
    pub(super) fn is_ours(&self) -> bool {
        self.is_ours_at(Instant::now())
    }

    pub(super) fn is_ours_at(&self, now: Instant) -> bool {
        !self.held.is_being_settled() && !self.held.may_be_redelivered(now)
    }

    pub(super) fn delivery_count(&self) -> u32 {
        self.held.message.as_ref().map_or(0, |message| message.delivery_count())
    }

    /// Whether its grace ended in an earlier delivery. A copy that kept the mark counts from 1 again.
    pub(super) fn is_out_of_grace(&self) -> bool {
        let message = self.held.message.as_ref().ok();
        let ended = message.and_then(|it| it.property(names::FAILURE_GRACE_ENDED)?.as_i64());
        ended.is_some_and(|delivery| delivery < i64::from(self.delivery_count()))
    }

    pub(super) fn decide(&mut self, ending: Ending<'_>) {
        self.has_succeeded = matches!(ending, Ending::Succeeded);
        self.follow(self.held.consumer().settling.rules.decide(ending));
    }

    /// Only a completion sends what was noted.
    pub(super) fn follow(&mut self, decision: Decision) {
        if !matches!(decision, Decision::Settle(Outcome::Complete)) {
            self.effects = Effects::default();
        }
        self.stage = Stage::Decided(match decision {
            Decision::Settle(outcome) if self.is_committed => {
                Decision::Settle(self.as_committed(outcome))
            }
            decision => decision,
        });
    }

    /// Says on the message that the database has changed. Any abandon may be its last.
    fn as_committed(&self, outcome: Outcome) -> Outcome {
        let (name, kind) = (names::FAILURE_KIND, "CommittedNotSent");
        match outcome {
            Outcome::DeadLetter(options) => Outcome::DeadLetter(options.with_property(name, kind)),
            Outcome::Abandon(options) if self.held.consumer().holder().takes_properties() => {
                Outcome::Abandon(options.with_property(name, kind))
            }
            outcome => outcome,
        }
    }

    /// Drops its result, since it has to wait for an earlier message or for the circuit.
    pub(super) fn stay_behind(&mut self) {
        if !self.held.is_being_settled() {
            self.follow(if self.is_ours() { Decision::StayBehind } else { Decision::Leave });
        }
    }

    /// What a log line says of its failed attempt.
    pub(super) fn attempt_before(&self, next: Decision, evidence: Evidence) -> Attempt {
        Attempt {
            original_id: self.held.original_id().map(str::to_owned),
            number: self.attempt,
            next,
            in_outage: evidence.is_circuit_open,
            is_deleted: self.held.consumer().holder() == Holder::Deleted,
        }
    }

    /// Takes the message out of its job, still locked.
    pub(super) fn keep(mut self) -> Held {
        self.stays_locked = true;
        self.history.take().into_iter().for_each(|history| self.held.keep_history(history));
        self.held.clone()
    }
}

impl Member for Turn {
    fn mark(&self) -> Mark {
        match self.stage {
            _ if self.held.is_returning() => Mark::InTheWay,
            _ if self.held.is_being_settled() => Mark::Gone,
            Stage::Uncalled => Mark::Uncalled,
            Stage::Succeeded => Mark::Succeeded {
                sends: self.effects.sends.len(),
                sets_state: self.effects.state.is_some(),
            },
            Stage::FailedTogether => Mark::FailedTogether,
            Stage::Decided(Decision::Leave | Decision::StayBehind) => Mark::Gone,
            Stage::Failed(_) | Stage::Decided(_) => Mark::InTheWay,
        }
    }

    fn forget_result(&mut self) {
        if !self.is_decided() && !self.held.is_being_settled() {
            (self.stage, self.effects) = (Stage::Uncalled, Effects::default());
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.held.end_processing(self.stays_locked);
    }
}
