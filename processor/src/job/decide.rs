//! The second step: it gathers what the rules need to know of each result, and reports the failures.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use servicebus_message::ErrorKind;
use servicebus_settlement::{Advice, Decision, Ending, Evidence, Failed, Next, Wait, later};
use servicebus_tracing_glue::FailedAttempt;
use tokio::time::Instant;

use super::{
    Job, Part,
    turn::{Stage, Turn},
};
use crate::{
    control::{Attempt, ErrorContext, SharedError},
    delivery::History,
    handler::error_type,
    lifecycle::{Event, FailedMessages},
    send::Outgoing,
};

/// What follows one message's failure.
struct Verdict {
    error: SharedError,
    attempt: Attempt,
    deadline: Option<Instant>,
    /// The copy, if it is rescheduled.
    copy: Option<Outgoing>,
}

impl Job<'_> {
    pub(super) async fn decide(&mut self, part: &mut Part) {
        for turn in part.iter_mut().filter(|turn| matches!(turn.stage, Stage::Succeeded)) {
            turn.decide(Ending::Succeeded);
        }
        if !part.iter().all(Turn::is_decided) {
            Box::pin(self.decide_failures(part)).await;
        }
    }

    /// A message takes its decision only after its report, since until then it can be cut off.
    async fn decide_failures(&mut self, part: &mut Part) {
        let beside_a_success =
            std::mem::take(&mut self.has_new_success) || part.iter().any(|it| it.has_succeeded);
        let deciding = async {
            let verdicts = self.verdicts(part, beside_a_success).await;
            // Side by side, so that a slow error handler does not hold a batch for the sum of its calls.
            join_all(reports(part, &verdicts).into_iter().map(|it| self.user_code.report(it)))
                .await;
            verdicts
        };
        let Some(verdicts) = self.consumer.control.cut_off.run_until_cancelled(deciding).await
        else {
            return self.cut_off(part);
        };
        for (turn, verdict) in failed_mut(part).zip(verdicts) {
            self.is_blocked |= verdict.attempt.in_outage;
            self.follow(turn, verdict);
        }
    }

    async fn verdicts(&self, part: &Part, beside_a_success: bool) -> Vec<Verdict> {
        // A permanent failure, a dependency's own word and a message that has had its grace need no
        // evidence, and give none.
        let is_evidence = |(turn, error): (&Turn, &SharedError)| {
            // A lost lock does not explain a failure, but a lost session ends its handler.
            let counts_though_lost = || {
                !turn.held.is_being_settled()
                    && !self.is_in_order()
                    && error_type(error) != ErrorKind::LockLost.as_str()
            };
            (turn.is_ours() || counts_though_lost())
                && !turn.is_out_of_grace()
                && !matches!(Advice::of(&**error), Some(Advice::Permanent | Advice::Throttled(_)))
        };
        let judged: Vec<bool> = failed(part).map(is_evidence).collect();
        let keys =
            failed(part).zip(&judged).filter(|(_, is)| **is).map(|((turn, _), _)| turn.held.key());
        let are_permanent =
            failed(part).all(|(_, error)| matches!(Advice::of(&**error), Some(Advice::Permanent)));
        let failures =
            FailedMessages { job: self.id, keys: keys.collect(), beside_a_success, are_permanent };
        let mut evidence = self.consumer.mailbox.judge(failures).await.into_iter();
        let verdicts = failed(part).zip(judged).map(|((turn, error), is_judged)| {
            let judged = is_judged.then(|| evidence.next()).flatten();
            let none = Evidence { is_out_of_grace: turn.is_out_of_grace(), ..Evidence::default() };
            self.verdict(turn, error, judged.unwrap_or(none))
        });
        join_all(Vec::from_iter(verdicts)).await
    }

    async fn verdict(&self, turn: &Turn, error: &SharedError, evidence: Evidence) -> Verdict {
        let (held, attempt) = (&turn.held, turn.attempt);
        self.consumer.control.counters.failed.raise();
        let (original_id, error_type) = (held.original_id(), error_type(error));
        self.span.iter().for_each(|span| {
            span.attempt_failed(&FailedAttempt { attempt, original_id, error_type, error })
        });
        if let Some(Advice::Throttled(wait)) = Advice::of(&**error) {
            self.consumer.mailbox.tell(Event::Paused(wait));
        }
        let time_left = held.time_left().await;
        let failed = Failed {
            error: &**error,
            attempt,
            delivery_count: turn.delivery_count(),
            time_left,
            evidence,
        };
        let decision = match turn.is_ours() {
            true => self.consumer.settling.rules.decide(Ending::Failed(failed)),
            false => Decision::Leave,
        };
        let decided_at = Instant::now();
        let copy = match decision {
            Decision::Reschedule(delay) => held.copy_for_retry(attempt, delay).await,
            _ => None,
        };
        let attempt = turn.attempt_before(decision, evidence);
        let deadline = time_left.map(|left| later(decided_at, left));
        Verdict { error: Arc::clone(error), attempt, deadline, copy }
    }

    fn follow(&mut self, turn: &mut Turn, verdict: Verdict) {
        let Verdict { error, attempt, deadline, copy } = verdict;
        let decision = if turn.is_ours() { attempt.next } else { Decision::Leave };
        let (next, is_in_place) = match decision {
            Decision::Wait(Wait { next, keeps_slot, .. }) => {
                (next, keeps_slot && next == Next::Attempt)
            }
            Decision::Reschedule(_) => (Next::Attempt, false),
            _ => (Next::Abandon, false),
        };
        if matches!(next, Next::Attempt | Next::Repeat) {
            self.consumer.control.counters.retried.raise();
        }
        self.span_goes_on |= is_in_place;
        self.span
            .iter()
            .filter(|_| !is_in_place)
            .for_each(|span| span.fail(error_type(&error), &error));
        turn.follow(decision);
        turn.effects.sends.extend(copy);
        turn.history = Some(Box::new(History {
            error,
            attempt: turn.attempt,
            next,
            deadline,
            is_committed: turn.is_committed,
            span: self.span.clone().filter(|_| is_in_place),
        }));
    }
}

fn failed(part: &Part) -> impl Iterator<Item = (&Turn, &SharedError)> {
    part.iter().filter_map(|turn| {
        if let Stage::Failed(error) = &turn.stage { Some((turn, error)) } else { None }
    })
}

fn failed_mut(part: &mut Part) -> impl Iterator<Item = &mut Turn> {
    part.iter_mut().filter(|turn| matches!(turn.stage, Stage::Failed(_)))
}

/// One for each error, which names its message if it has only one.
fn reports(part: &Part, verdicts: &[Verdict]) -> Vec<ErrorContext> {
    let address = |error: &SharedError| Arc::as_ptr(error).addr();
    let mut sharers: BTreeMap<usize, Vec<Attempt>> = BTreeMap::new();
    for verdict in verdicts {
        sharers.entry(address(&verdict.error)).or_default().push(verdict.attempt.clone());
    }
    let reports = failed(part).filter_map(|(Turn { held, .. }, error)| {
        let attempts = sharers.remove(&address(error))?;
        let report = held.error(held.source_of(error), Arc::clone(error));
        Some(match attempts.len() {
            1 => report.after(attempts),
            _ => report.about(None, held.link.session_id()).after(attempts),
        })
    });
    reports.collect()
}
