//! The last step: it carries out what was decided, and gives each message its fate.

use std::{mem, slice, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{Either, OptionFuture, join_all},
};
use servicebus_message::Error;
use servicebus_settlement::{Decision, Holder, Next, Outcome, Wait};
use tokio::time::Instant;

use super::{
    Job, Part,
    batch::Member,
    turn::{Stage, Turn},
};
use crate::{
    control::{ErrorContext, ErrorSource},
    delivery::{Concluded, Held, conclude},
    health::ParkedMessage,
    lifecycle::{Concluding, Event, Fate, Messages, Parked},
};

impl Job<'_> {
    /// Sends every settlement, lets credit follow them at once, and then waits for the answers. It
    /// leaves in `part` the messages whose settlement was not applied.
    pub(super) async fn conclude(&mut self, part: &mut Part) {
        for turn in part.iter_mut() {
            let is_left_to_us = match turn.outcome() {
                Some(_) => turn.held.reserve(),
                None => turn.held.answer_by_hand().is_none(),
            };
            if !is_left_to_us {
                turn.follow(Decision::Leave);
            }
        }
        let (concluding, mut errors) = (self.concluding(part), Vec::new());
        if let [only] = &mut part[..] {
            let answer = begin_settling(slice::from_mut(only));
            self.tell_if_last(concluding);
            let concluded = answer.await;
            self.record(part, concluded, &mut errors);
        } else {
            *part = Box::pin(self.conclude_batch(mem::take(part), concluding, &mut errors)).await;
        }
        if part.iter().any(|turn| turn.is_committed) {
            Box::pin(self.store_state(part)).await;
        }
        if !errors.is_empty() {
            Box::pin(join_all(errors.into_iter().map(|error| self.report(error)))).await;
        }
    }

    /// A session's completions are one transaction, so that none can overtake another.
    async fn conclude_batch(
        &mut self,
        part: Part,
        concluding: Concluding,
        errors: &mut Vec<ErrorContext>,
    ) -> Part {
        let is_joint =
            |turn: &Turn| self.is_in_order() && turn.outcome() == Some(&Outcome::Complete);
        let (joint, apart): (Part, Part) = part.into_iter().partition(is_joint);
        let apart = apart.into_iter().map(|turn| Part::from_iter([turn]));
        let mut groups: Vec<Part> =
            [joint].into_iter().filter(|it| !it.is_empty()).chain(apart).collect();
        let answers: Vec<_> = groups.iter_mut().map(|group| begin_settling(group)).collect();
        self.tell_if_last(concluding);
        let answers = join_all(answers).await;
        groups.iter_mut().zip(answers).for_each(|(group, it)| self.record(group, it, errors));
        groups.into_iter().flatten().collect()
    }

    fn concluding(&self, part: &Part) -> Concluding {
        let rules = &self.consumer.settling.rules;
        let removes = |turn: &Turn| match turn.outcome() {
            _ if turn.held.is_returning() => false,
            Some(outcome) => outcome.removes(),
            None => turn.held.is_being_settled() || rules.holder == Holder::Deleted,
        };
        let may_stay = |turn: &&Turn| match turn.stage {
            Stage::Decided(Decision::Wait(_)) => true,
            _ => !turn.effects.is_empty() && rules.retry.keeps_slots(),
        };
        Concluding {
            succeeded: part.iter().any(|turn| turn.has_succeeded),
            removing: !self.is_blocked && part.iter().all(removes),
            staying: part.iter().filter(may_stay).count(),
            output: part.iter().map(|turn| turn.effects.size()).sum(),
            may_call_again: self.is_in_order() && part.len() > 1,
            cut_off: part.iter().any(|turn| turn.is_cut_off),
        }
    }

    fn tell_if_last(&self, mut concluding: Concluding) {
        if self.later.is_empty() {
            let waits = |fate: &&Fate<Held>| matches!(fate, Fate::Parked(_) | Fate::Behind(_));
            concluding.staying += self.end.fates.iter().filter(waits).count();
            self.consumer.mailbox.tell(Event::Concluding(self.id, concluding));
        }
    }

    /// Gives the messages that were settled together their fates, or leaves them as not applied.
    fn record(
        &mut self,
        group: &mut Part,
        concluded: Option<Concluded>,
        errors: &mut Vec<ErrorContext>,
    ) {
        let automatic = group.first().and_then(|turn| Some((&turn.held, turn.outcome()?)));
        match (&concluded, automatic) {
            (Some(Concluded::NotApplied { error, culprit }), Some(_)) => {
                return self.not_applied(group, error.clone(), *culprit, errors);
            }
            (Some(Concluded::Unconfirmed(error)), Some((held, outcome))) => {
                self.span.iter().for_each(|span| span.fail(error.kind().as_str(), error));
                errors.push(held.error(ErrorSource::of(outcome), Arc::new(error.clone())));
            }
            _ => {}
        }
        for turn in group.drain(..) {
            self.end.cut_off += usize::from(turn.is_cut_off);
            let has_succeeded = turn.has_succeeded;
            let fate = match &concluded {
                Some(Concluded::Confirmed(Outcome::Abandon(_))) => Fate::Returned,
                Some(Concluded::Confirmed(Outcome::Release)) if !turn.is_cut_off => Fate::Released,
                Some(Concluded::Confirmed(Outcome::Release)) => Fate::Left,
                Some(Concluded::Confirmed(_)) => self.removed(&turn),
                Some(Concluded::Unconfirmed(_)) => Fate::Unconfirmed,
                Some(Concluded::NotApplied { .. }) | None => self.unsettled(turn),
            };
            let is_success = has_succeeded && matches!(fate, Fate::Removed(_) | Fate::Left);
            self.end.succeeded |= is_success;
            self.has_new_success |= is_success;
            self.is_blocked |= self.is_in_order() && !matches!(fate, Fate::Removed(_));
            self.end.fates.push(fate);
        }
    }

    fn not_applied(
        &self,
        group: &mut Part,
        error: Error,
        culprit: Option<usize>,
        errors: &mut Vec<ErrorContext>,
    ) {
        for turn in group.iter_mut() {
            turn.held.reopen(ErrorSource::Complete, &error);
            turn.has_succeeded = false;
            if let Stage::Decided(Decision::Reschedule(delay)) = turn.stage {
                // An abandon would bring it straight back, until its deliveries are used up.
                let error = Arc::new(error.clone().context("scheduling the retry"));
                errors.push(turn.held.error(ErrorSource::Abandon, error));
                let wait = Decision::Wait(Wait::parked(delay, Next::Attempt));
                turn.follow(if turn.is_ours() { wait } else { Decision::Leave });
                return;
            }
            turn.stage = Stage::Succeeded;
        }
        let is_shared = culprit.is_none() && group.len() > 1;
        let failed = culprit.map_or(0..group.len(), |culprit| culprit..culprit + 1);
        let sets_state = group.iter().any(|turn| turn.effects.state.is_some());
        group[failed].iter_mut().for_each(Turn::forget_result);
        self.fail(group, Arc::new(error), is_shared);
        // The state was for all of them, so the earlier ones have to set it again.
        let succeeded = group.iter_mut().filter(|turn| matches!(turn.stage, Stage::Succeeded));
        succeeded.filter(|_| sets_state).for_each(Turn::forget_result);
    }

    fn removed(&self, turn: &Turn) -> Fate<Held> {
        if let (Some(store), true) = (&self.user_code.unit_of_work, turn.has_succeeded) {
            turn.input().iter().for_each(|input| store.completed(input));
        }
        let is_rescheduled = matches!(turn.stage, Stage::Decided(Decision::Reschedule(_)));
        let may_have_failed =
            turn.history.is_some() || turn.attempt > 1 || turn.delivery_count() > 1;
        Fate::Removed((may_have_failed && !is_rescheduled).then(|| turn.held.key()))
    }

    fn unsettled(&self, turn: Turn) -> Fate<Held> {
        let (is_lost, fate) = match turn.stage {
            Stage::Decided(Decision::Wait(wait)) => return park(turn, wait),
            Stage::Decided(Decision::StayBehind) => return Fate::Behind(turn.keep()),
            _ if self.consumer.holder() == Holder::Deleted => {
                (turn.held.message.is_err() || turn.is_cut_off, Fate::Removed(None))
            }
            _ if turn.held.may_be_redelivered(Instant::now()) => (true, Fate::Unconfirmed),
            _ => (false, Fate::Left),
        };
        if is_lost {
            self.consumer.control.counters.lost.raise();
        }
        fate
    }

    /// Past the drain timeout no more user code starts in a job, so the error takes the queue.
    async fn report(&self, error: ErrorContext) {
        let control = &self.consumer.control;
        match control.cut_off.is_cancelled() {
            true => control.report(error),
            false => drop(control.cut_off.run_until_cancelled(self.user_code.report(error)).await),
        }
    }
}

impl Turn {
    /// The settlement that the processor is to send. A rescheduled original is completed only once
    /// its copy is safe, so a crash may duplicate but never loses.
    fn outcome(&self) -> Option<&Outcome> {
        match &self.stage {
            Stage::Decided(Decision::Settle(outcome)) => Some(outcome),
            Stage::Decided(Decision::Reschedule(_)) => Some(&Outcome::Complete),
            _ => None,
        }
    }
}

/// Begins the settlement of messages that share it, and gives its answer, or that of the handler's own.
fn begin_settling(group: &mut [Turn]) -> impl Future<Output = Option<Concluded>> + use<> {
    let Some(outcome) = group.first().and_then(Turn::outcome).cloned() else {
        return Either::Left(OptionFuture::from(
            group.first().and_then(|turn| turn.held.answer_by_hand()),
        ));
    };
    // The state stays too, to show that it was set if the settlement is not applied.
    let mut messages = Messages::new();
    group
        .iter_mut()
        .for_each(|turn| messages.push((turn.held.clone(), turn.effects.take_keeping_state())));
    Either::Right(conclude(messages, outcome).map(Some))
}

fn park(turn: Turn, Wait { delay, keeps_slot, next }: Wait) -> Fate<Held> {
    let (held, Some(history)) = (&turn.held, &turn.history) else {
        return Fate::Left;
    };
    let shown = ParkedMessage {
        message_id: held.original_id().map(str::to_owned),
        session_id: held.link.session_id().map(str::to_owned),
        next_attempt: turn.attempt.saturating_add((next != Next::Repeat).into()),
        age: Duration::ZERO,
        last_error: held
            .error(held.source_of(&history.error), Arc::clone(&history.error))
            .summary(),
    };
    let (key, expires) = (held.key(), history.deadline);
    Fate::Parked(Box::new(Parked { message: turn.keep(), key, delay, keeps_slot, expires, shown }))
}
