//! What handlers sent and stored, against what became of their messages.

use std::collections::{BTreeMap, BTreeSet};

use servicebus_broker::{Condition, EventKind, Operation};
use servicebus_processor::ErrorSource;
use servicebus_simulation::Micros;

use super::{Case, fault_if};
use crate::episode::Kind;
use crate::journal::{Ending, Output};

/// One that died or expired may have been booked or not.
pub fn each_is_booked_once(case: &Case<'_>) -> Vec<String> {
    let Case { lane, record, .. } = case;
    let fault = |number: usize| {
        let booked = record.bookings.iter().filter(|it| **it == number).count();
        let is_dead = record.dead_letters.iter().any(|it| it.number == number);
        let least = usize::from(record.left_at_end == 0 && !is_dead && !case.may_expire(number));
        let allowed = least..=usize::from(lane.handler.is_healthy(number));
        (!allowed.contains(&booked)).then(|| format!("message {number} was booked {booked} times"))
    };
    let numbers = case.numbers(EventKind::Enqueued).into_keys();
    numbers.filter(|_| lane.has_store).filter_map(fault).collect()
}

impl Case<'_> {
    fn may_expire(&self, number: usize) -> bool {
        self.lane.life_of(number).is_some()
            || self.numbers(EventKind::Expired).contains_key(&number)
    }
}

pub fn outputs_follow_completions(case: &Case<'_>) -> Vec<String> {
    let Case { lane, record, .. } = case;
    if lane.deletes || record.left_at_end > 0 {
        return Vec::new();
    }
    let succeeded = record.runs.iter().filter(|run| run.result == Ending::Succeeded);
    let succeeded = match lane.has_store {
        true => BTreeSet::from_iter(record.bookings.iter().copied()),
        false => BTreeSet::from_iter(succeeded.map(|run| run.number)),
    };
    // A step of the embedded broker's clock moves enqueue times too, and ids are derived from those.
    let keeps_ids = !case.happens(|kind| matches!(kind, Kind::ClockStep(_)), 0, Micros::MAX);
    let mut faults = Vec::new();
    // A send whose answer was lost may have enqueued a number twice.
    for (number, enqueued) in case.numbers(EventKind::Enqueued) {
        let dead = record.dead_letters.iter().filter(|it| it.number == number).count();
        let completed = enqueued.saturating_sub(dead);
        let least = match () {
            () if case.may_expire(number) => 0,
            () if lane.has_store => usize::from(dead == 0),
            () => completed,
        };
        let most = match () {
            () if !succeeded.contains(&number) => 0,
            () if lane.has_store && lane.atomic => completed.min(1),
            () if lane.has_store && lane.detects_duplicates => 1,
            () if lane.atomic => completed,
            () if lane.detects_duplicates && keeps_ids => enqueued,
            () => usize::MAX,
        };
        let allowed = least..=most;
        for position in 0..lane.handler.sends {
            let outputs = record.outputs.iter().chain(&record.stranded);
            let sent = outputs.filter(|it| (it.number, it.position) == (number, position)).count();
            if !allowed.contains(&sent) {
                faults.push(format!(
                    "output {position} of message {number} left {sent} times, not {allowed:?}"
                ));
            }
        }
    }
    faults
}

/// A repeat may come late, so only the first arrival of each output counts.
fn first_arrivals<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a Output> {
    let mut seen = BTreeSet::new();
    case.record.outputs.iter().filter(move |it| seen.insert((it.sequence, it.position)))
}

pub fn a_sessions_outputs_are_in_order(case: &Case<'_>) -> Vec<String> {
    if case.lane.deletes {
        return Vec::new();
    }
    let completed = BTreeSet::from_iter(case.all(EventKind::Completed).map(|(_, it)| it));
    let mut latest = BTreeMap::new();
    let fault = |output: &Output| {
        let session = case.session_of(output.sequence)?;
        let before = latest.insert(session, output.sequence).filter(|it| *it > output.sequence)?;
        Some(format!(
            "in session {session}, an output of #{} came after one of #{before}",
            output.sequence
        ))
    };
    first_arrivals(case).filter(|it| completed.contains(&it.sequence)).filter_map(fault).collect()
}

pub fn one_handlers_outputs_are_in_order(case: &Case<'_>) -> Vec<String> {
    let Case { plan, lane, record, .. } = case;
    let keeps_order = |kind| {
        matches!(
            kind,
            Kind::Outage
                | Kind::Dependency(_)
                | Kind::RefuseOnce(Operation::Send, Condition::ServerBusy, _)
        )
    };
    let is_one_handler = lane.processors == 1 && lane.concurrency == 1 && lane.batch.is_none();
    if !is_one_handler
        || lane.sessions.is_some()
        || !plan.episodes.iter().all(|it| keeps_order(it.kind))
    {
        return Vec::new();
    }
    let call_of =
        |output: &Output| record.runs.iter().rposition(|run| run.sequence == output.sequence);
    let outputs = Vec::from_iter(first_arrivals(case));
    let swapped = outputs.windows(2).filter(|pair| call_of(pair[0]) > call_of(pair[1]));
    swapped
        .map(|pair| {
            format!("one of #{} came before one of #{}", pair[0].sequence, pair[1].sequence)
        })
        .collect()
}

/// What a transaction sent to a disabled entity lies in the transfer dead-letter queue.
pub fn stranded_outputs_are_reported(case: &Case<'_>) -> Vec<String> {
    let Case { plan, journal, record, .. } = case;
    let had_time = !case.happens(
        |kind| kind == Kind::DisableOutputs,
        journal.end.saturating_sub(150_000_000),
        journal.end,
    );
    let is_only_fault =
        plan.episodes.iter().all(|it| it.kind == Kind::DisableOutputs || it.kind.is_outage());
    let is_silent = record.errors.iter().all(|(source, _)| *source == ErrorSource::Handler);
    fault_if(!record.stranded.is_empty() && had_time && is_only_fault && is_silent, || {
        format!("{} are stranded, with no error", record.stranded.len())
    })
}

/// The broker has each step that was completed, or that a processor has dead-lettered as committed.
/// With the state that is pending in the database, the next holder finds every committed step.
pub fn state_follows_completions(case: &Case<'_>) -> Vec<String> {
    if case.lane.deletes {
        return Vec::new();
    }
    let record = &case.record;
    let fault = |(session, stored): (&String, &Vec<i64>)| {
        let completed = case.all(EventKind::Completed).map(|(_, sequence)| sequence);
        let dead = record.dead_letters.iter();
        let dead = dead.filter(|dead| dead.kind.as_deref() == Some("CommittedNotSent"));
        let is_step = |it: &i64| {
            case.session_of(*it) == Some(session) && !record.senders_duplicates.contains(it)
        };
        let mut done = Vec::from_iter(completed.chain(dead.map(|it| it.sequence)).filter(is_step));
        let has_all_done = done.iter().all(|step| stored.contains(step));
        let committed = record.commits.iter().copied().filter(is_step);
        done.extend(Vec::from_iter(committed.filter(|step| !done.contains(step))));
        done.sort_unstable();
        let found = record.pending_states.get(session).unwrap_or(stored);
        (!has_all_done || *found != done || !found.starts_with(stored)).then(|| {
            format!("session {session} did {done:?}, stored {stored:?}, and would find {found:?}")
        })
    };
    record.states.iter().filter_map(fault).collect()
}
