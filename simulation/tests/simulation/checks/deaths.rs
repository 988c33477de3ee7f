//! No healthy message dies of a fault that is not its own, and no failed one expires unseen.
//!
//! The manual's limits are told from what one instance could see: its own runs.

use std::collections::BTreeSet;
use std::time::Duration;

use servicebus_broker::{Condition, EventKind};
use servicebus_simulation::Micros;

use super::Case;
use crate::behaviour::HOUR;
use crate::episode::{Effect, Kind};
use crate::journal::{DeadLetter, Ending, Run, micros, seconds};
use crate::plan::{ATTEMPTS, MAX_DELIVERIES, Retry};

/// So many messages that fail in a row are an outage.
const OUTAGE: usize = 5;
/// Twenty times the shortest whole back-off of the plan's policies.
const POLICY_GRACE: Duration = Duration::from_secs(40);
/// A message that could not outlive its longest back-off and another call may be given up.
const NEAR_EXPIRY: Duration = Duration::from_secs(150);

/// Whose fault it was that a run did not end its message.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Blame {
    Message,
    Dependency,
    Throttling,
    Neighbour,
    Broker,
}

pub fn healthy_messages_live(case: &Case<'_>) -> Vec<String> {
    let healthy =
        case.record.dead_letters.iter().filter(|it| case.lane.handler.is_healthy(it.number));
    let fault = |dead: &DeadLetter| {
        let cause = case.wrong_cause_of_death(dead)?;
        Some(format!(
            "{cause}: message {} (#{}) died as {:?}",
            dead.number, dead.sequence, dead.reason
        ))
    };
    healthy.filter_map(fault).collect()
}

/// A message that is held past its time to live expires when it goes back, and takes its session along.
pub fn failed_messages_do_not_expire(case: &Case<'_>) -> Vec<String> {
    if case.is_disturbed() {
        return Vec::new();
    }
    let fault = |(expired, sequence): (Micros, i64)| {
        let run = case.runs_of(sequence).last()?;
        let deadline = case.deadline_of(run.number)?;
        let returns = [EventKind::Abandoned, EventKind::Released];
        let returned = returns.iter().flat_map(|kind| case.times_of(*kind, sequence)).max();
        let delivered = case.times_of(EventKind::Delivered, sequence).max()?;
        let held_until = returned.filter(|returned| *returned >= delivered).unwrap_or(expired);
        let has_failed =
            !matches!(run.result, Ending::Succeeded | Ending::Skipped | Ending::Cancelled);
        (has_failed && held_until >= deadline).then(|| {
            format!(
                "#{sequence} failed at {} s, and expired at {} s",
                seconds(run.end),
                seconds(expired)
            )
        })
    };
    case.all(EventKind::Expired).filter_map(fault).collect()
}

/// When a later step's time to live ends, the broker expires all that wait in its session.
pub fn waiting_sessions_do_not_expire(case: &Case<'_>) -> Vec<String> {
    if case.is_disturbed() {
        return Vec::new();
    }
    let to_look = micros(case.lane.time_per_message(case.plan.network) * 2);
    let fault = |(expired, sequence): (Micros, i64)| {
        let session = case.session_of(sequence)?;
        let exits = [EventKind::Completed, EventKind::DeadLettered, EventKind::Expired];
        let is_there =
            |it| exits.iter().flat_map(|kind| case.times_of(*kind, it)).all(|at| at >= expired);
        let waits = |run: &&Run| {
            let is_over = |it: &Run| it.end < expired || it.start > expired;
            matches!(run.result, Ending::Failed | Ending::Outage | Ending::Throttled)
                && run.end + to_look < expired
                && case.session_of(run.sequence) == Some(session)
                && is_there(run.sequence)
                && case.runs_of(run.sequence).all(is_over)
        };
        let step = case.record.runs.iter().find(waits)?.sequence;
        Some(format!("#{sequence} expired at {} s, while #{step} waited", seconds(expired)))
    };
    case.all(EventKind::Expired).filter_map(fault).collect()
}

impl Case<'_> {
    fn wrong_cause_of_death(&self, dead: &DeadLetter) -> Option<String> {
        let died = self.times_of(EventKind::DeadLettered, dead.sequence).next()?;
        let is_near = |it| self.was_near_expiry(it, died);
        // A step makes way for a later one whose expiry would take the whole session along.
        let session = self.lane.session_of(dead.number);
        let mut later = (dead.number..self.lane.backlog + self.lane.trickle)
            .filter(|it| session.is_some() && self.lane.session_of(*it) == session);
        let kind = match dead.kind.as_deref() {
            // This kind stands in for the one that says why it was given up.
            Some("CommittedNotSent") if self.record.bookings.contains(&dead.number) => {
                let kinds = [("A time to live", "Expired"), ("Attempt", "RetriesExhausted")];
                let told = kinds.into_iter().find(|(why, _)| dead.description.starts_with(why));
                Some(told.map_or("CommittedNotSent", |(_, kind)| kind))
            }
            kind => kind,
        };
        let has_expired = kind == Some("Expired");
        if is_near(dead.number) || has_expired && later.any(is_near) {
            return None;
        }
        match (kind, self.lane.retry) {
            (None, _) => self.wrong_charge(dead.sequence),
            (Some("RetriesExhausted"), Some(retry)) if retry != Retry::Off => {
                self.wrong_end_of_policy(dead, died)
            }
            (Some(kind), _) => Some(format!("it was given up as {kind}")),
        }
    }

    /// Lost locks and cut-offs use up deliveries too, so one abandon too many is enough to kill.
    fn wrong_charge(&self, sequence: i64) -> Option<String> {
        let (mut has_charged, mut is_out_of_grace) = (BTreeSet::new(), false);
        let mut charges = self.events_of(EventKind::Abandoned, sequence);
        charges.find_map(|(time, event)| {
            let count = event.delivery_count()?.min(MAX_DELIVERIES);
            let runs = self.runs_of(sequence).filter(|run| run.delivery_count == count);
            let Some(run) = runs.filter(|run| run.end <= time).last() else {
                // Only a lock token is left to hand it back with, and a token cannot release.
                return (!self.is_disturbed()).then(|| "it was abandoned untried".to_owned());
            };
            let blame = self.blame(run);
            let is_first = has_charged.insert(run.processor);
            is_out_of_grace |= self.has_had_its_hour(run, time);
            let is_fair = match blame {
                _ if self.is_stopping(time) => true,
                Blame::Message => true,
                Blame::Dependency => {
                    is_first
                        || is_out_of_grace
                        || self.lane.retry.is_some()
                        || self.looks_bad(run, time)
                }
                Blame::Throttling | Blame::Neighbour | Blame::Broker => false,
            };
            (!is_fair).then(|| format!("{blame:?} cost it delivery {count} at {} s", seconds(time)))
        })
    }

    fn wrong_end_of_policy(&self, dead: &DeadLetter, died: Micros) -> Option<String> {
        let mut runs =
            self.record.runs.iter().filter(|run| run.number == dead.number && run.end <= died);
        let counts = |run: &&Run| matches!(self.blame(run), Blame::Message | Blame::Dependency);
        let attempts = runs.clone().filter(counts).count();
        let last = runs.rfind(|run| run.sequence == dead.sequence)?;
        if attempts < ATTEMPTS as usize {
            return Some(format!(
                "{:?} ended its policy after {attempts} attempts",
                self.blame(last)
            ));
        }
        let handler = &self.lane.handler;
        let fails_only_in_outages =
            handler.failures == 0 && handler.bad.is_empty() && !self.is_disturbed();
        let since = self.last_success(last.processor, died);
        let is_open = self.failing(last.processor, since, last.start).len() >= OUTAGE
            && self.runs_of(dead.sequence).all(|run| run.start > since);
        let is_in_grace = died < since + micros(POLICY_GRACE);
        (fails_only_in_outages && !self.lane.breaker && is_open && is_in_grace)
            .then(|| "its policy ended while the circuit should have been open".to_owned())
    }

    fn blame(&self, run: &Run) -> Blame {
        match run.result {
            _ if run.commit_failed => Blame::Message,
            Ending::Failed | Ending::FailedForGood | Ending::Cancelled => Blame::Message,
            Ending::Outage => Blame::Dependency,
            Ending::Throttled => Blame::Throttling,
            Ending::Unnamed | Ending::Skipped => Blame::Neighbour,
            Ending::Succeeded | Ending::Refused if self.may_be_locked_out(run) => Blame::Dependency,
            Ending::Succeeded | Ending::Refused => Blame::Broker,
        }
    }

    /// Whether its effects may have met a refusal that is an outage like any other.
    fn may_be_locked_out(&self, run: &Run) -> bool {
        let locks_out = |kind| match kind {
            Kind::Request(_, Effect::Refused(Condition::Unauthorized)) | Kind::DisableOutputs => {
                true
            }
            Kind::Fill => !self.lane.atomic,
            _ => false,
        };
        let next = self.runs_of(run.sequence).map(|it| it.start).find(|start| *start > run.start);
        self.happens(locks_out, run.start, next.unwrap_or(Micros::MAX))
    }

    /// Whether the instance could not tell this victim of an outage from a bad message at `time`.
    fn looks_bad(&self, run: &Run, time: Micros) -> bool {
        let here = self.runs_of(run.sequence).filter(|it| it.processor == run.processor);
        let failed_before = here.filter(|it| it.delivery_count < run.delivery_count).last();
        let since = self.last_success(run.processor, time);
        if failed_before.is_none_or(|before| since >= before.start) {
            return true;
        }
        let is_alone = self.failing(run.processor, since, run.start).len() < OUTAGE;
        self.lane.sessions.is_none() && is_alone && !self.untried_waits(run.start)
    }

    /// Whether nothing has succeeded on its instance for an hour, and no untried message is at stake.
    fn has_had_its_hour(&self, run: &Run, time: Micros) -> bool {
        let has_waited = |since| time >= since + micros(HOUR);
        has_waited(self.last_success(run.processor, time))
            && match self.lane.sessions {
                Some(_) => has_waited(self.turn_of(run.sequence)),
                None => !self.untried_waits(run.start),
            }
    }

    /// When the instance last learned, by `time`, that a message had succeeded. Its start if never.
    fn last_success(&self, processor: usize, time: Micros) -> Micros {
        let here = || self.record.runs.iter().filter(move |run| run.processor == processor);
        let learned = |run: &Run| {
            let completed = self.times_of(EventKind::Completed, run.sequence).next();
            let is_last = self.runs_of(run.sequence).all(|it| it.start <= run.start);
            let completed = completed.filter(|_| is_last);
            let answered = completed.map(|it| it + micros(self.plan.network.slowest_round_trip()));
            match self.lane.handler.has_effects() {
                true => answered,
                false => answered.or(Some(run.end)),
            }
        };
        let successes = here().filter(|run| run.result == Ending::Succeeded && run.end <= time);
        successes.filter_map(learned).max().unwrap_or(0).min(time)
    }

    /// The messages that failed on an instance within a time, for no known fault of their own.
    fn failing(&self, processor: usize, from: Micros, until: Micros) -> BTreeSet<usize> {
        let here = self.record.runs.iter().filter(|run| run.processor == processor);
        let failed = here.filter(|run| run.batch_size == 1 && self.blame(run) == Blame::Dependency);
        let (before, after): (Vec<_>, Vec<_>) = failed.partition(|run| run.start <= from);
        // One that had failed before the last success now fails through its own fault.
        let is_new =
            |run: &&Run| run.end < until && before.iter().all(|it| it.number != run.number);
        after.into_iter().filter(is_new).map(|run| run.number).collect()
    }

    /// When the step before it in its session left.
    fn turn_of(&self, sequence: i64) -> Micros {
        let session = self.session_of(sequence);
        let exits = [EventKind::Completed, EventKind::DeadLettered].map(|kind| self.all(kind));
        let earlier = exits
            .into_iter()
            .flatten()
            .filter(|(_, it)| *it < sequence && self.session_of(*it) == session);
        earlier.map(|(time, _)| time).max().unwrap_or(0)
    }

    /// Whether a message that nobody had received was there for the taking for a minute before `time`.
    fn untried_waits(&self, time: Micros) -> bool {
        let mut old = self.all(EventKind::Enqueued).filter(|(at, _)| at + 60_000_000 < time);
        let is_untried = |sequence| {
            let ends = [EventKind::Delivered, EventKind::Expired];
            ends.iter().flat_map(|kind| self.times_of(*kind, sequence)).all(|at| at > time)
        };
        !self.is_disturbed() && old.any(|(_, sequence)| is_untried(sequence))
    }

    /// A stop hands back what it holds, and has to abandon where it cannot release.
    fn is_stopping(&self, time: Micros) -> bool {
        self.happens(Kind::stops, time.saturating_sub(60_000_000), time)
    }

    /// Whether the broker's clock, which may have been stepped, has shown it near its end by `time`.
    fn was_near_expiry(&self, number: usize, time: Micros) -> bool {
        let Some((life, end)) = self.lane.life_of(number).zip(self.deadline_of(number)) else {
            return false;
        };
        let sent = end - micros(life);
        let shown = self.journal.episodes.iter().filter_map(|(kind, span)| {
            let (&Kind::ClockStep(step), begins, ends) = (kind, span.start, span.end) else {
                return None;
            };
            let by = micros(Duration::from_secs(step.unsigned_abs()));
            match step > 0 {
                true => (begins <= time && sent <= ends).then(|| time.min(ends) + by),
                false => (begins..=ends).contains(&sent).then(|| time + by),
            }
        });
        shown.fold(time, Micros::max) + micros(NEAR_EXPIRY) >= end
    }

    fn deadline_of(&self, number: usize) -> Option<Micros> {
        let life = self.lane.life_of(number)?;
        let id = number.to_string();
        let mut events = self.record.events.iter();
        let (enqueued, _) = events.find(|(_, event)| event.message_id() == Some(&id))?;
        Some(enqueued + micros(life))
    }
}
