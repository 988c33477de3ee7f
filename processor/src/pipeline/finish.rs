//! The end of a job: it carries out what was decided about each message.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::{Error, clock};
use servicebus_settlement::{Decision, Ending, Holder, Outcome};
use servicebus_tracing_glue::ProcessSpan;

use super::{
    Held, Pipeline, copies,
    processing::Processing,
    settle::{Claim, closed_before_answer},
    user_code::UserCode,
};
use crate::{
    ErrorSource,
    lifecycle::{Event, Fate, JobId, Summary},
};

/// No calendar has trouble with this, and nobody waits for longer.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(super) struct Finish<'a> {
    pub(super) user_code: &'a UserCode,
    pub(super) job: JobId,
    /// Whether user code was cut off at the drain timeout.
    pub(super) cut_off: bool,
    pub(super) span: Option<&'a ProcessSpan>,
}

impl Finish<'_> {
    /// Sends every settlement, lets credit follow them at once, and then waits for the answers.
    pub(super) async fn run(&self, messages: Vec<Processing>) -> Summary<Held> {
        let mut removing = true;
        let mut answers = Vec::with_capacity(messages.len());
        for message in messages {
            let (removes, answer) = self.begin(message);
            removing &= removes;
            answers.push(answer);
        }
        let Self { job, cut_off, .. } = *self;
        self.pipeline().tell(Event::UserCodeEnded { job, removing, cut_off });
        match answers.len() {
            1 => answers.remove(0).await,
            _ => join_all(answers).await.into_iter().fold(Summary::new(Fate::Removed), add),
        }
    }

    fn pipeline(&self) -> &Pipeline {
        &self.user_code.pipeline
    }

    /// Tells whether the message is on its way out of the entity, and gives the wait for its end.
    fn begin(&self, mut message: Processing) -> (bool, impl Future<Output = Summary<Held>>) {
        let rules = &self.pipeline().rules;
        let decision = match message.decision.take() {
            // Only the cut-off ends a job while a handler runs or a retry waits.
            None | Some(Decision::RunAgain(_) | Decision::AbandonAfter(_)) => {
                rules.decide(Ending::CutOff)
            }
            Some(decision) => decision,
        };
        let claim = message.held.take_claim(decision != Decision::Leave);
        let (removing, sent) = match (&claim, &decision) {
            (Claim::Handler { removing, .. }, _) => (*removing, None),
            (Claim::Open, Decision::Settle(outcome)) => {
                // Boxed, it is not copied along with every future that holds it.
                let answer = Box::pin(message.held.settle(outcome.clone()));
                (outcome.removes(), Some((ErrorSource::of(outcome), answer)))
            }
            _ => (rules.holder == Holder::Deleted, None),
        };
        let ended = async move {
            let (source, result) = match (sent, claim, decision) {
                (Some((source, answer)), ..) => (source, answer.await),
                (_, Claim::Handler { answer, .. }, _) => {
                    let result = answer.await.unwrap_or_else(|_| Err(closed_before_answer()));
                    return self.settled(&result);
                }
                (_, _, Decision::Reschedule(delay)) => {
                    Box::pin(self.reschedule(&message.held, delay)).await
                }
                (_, _, Decision::SetAside) => {
                    let set_aside = vec![message.keep()];
                    return Summary { set_aside, ..Summary::new(Fate::Unsettled) };
                }
                _ => return self.left(&message.held),
            };
            if let Err(error) = &result {
                self.span.inspect(|span| span.fail(error.kind().as_str(), error));
                Box::pin(self.report(&message.held, source, error.clone())).await;
            }
            self.settled(&result)
        };
        (removing, ended)
    }

    /// The original is completed only once its copy is safe, so a crash may duplicate but never loses.
    async fn reschedule(
        &self,
        held: &Held,
        delay: Duration,
    ) -> (ErrorSource, Result<Outcome, Error>) {
        let Pipeline { schedule, entity_path, .. } = self.pipeline();
        let send_copy = async {
            let original = held.message.as_ref().map_err(Error::clone)?;
            let time = clock::after(delay.min(LONGEST_DELAY));
            schedule(copies::for_next_attempt(original, entity_path), time).await
        };
        let outcome = match send_copy.await {
            Ok(()) => Outcome::Complete,
            Err(error) => {
                self.report(held, ErrorSource::Abandon, error.context("scheduling the retry"))
                    .await;
                Outcome::abandon()
            }
        };
        (ErrorSource::of(&outcome), held.settle(outcome).await)
    }

    /// Past the drain timeout no more user code starts in a job, so the error takes the queue.
    async fn report(&self, held: &Held, source: ErrorSource, error: Error) {
        let (error, cut_off) = (held.error(source, Arc::new(error)), &self.pipeline().cut_off);
        match cut_off.is_cancelled() {
            true => self.pipeline().report(error),
            false => drop(cut_off.run_until_cancelled(self.user_code.report(error)).await),
        }
    }

    fn settled(&self, answer: &Result<Outcome, Error>) -> Summary<Held> {
        match answer {
            Ok(Outcome::Release) if !self.cut_off => {
                Summary { released: 1, ..Summary::new(Fate::Unsettled) }
            }
            Ok(Outcome::Release) => self.ended(Fate::Unsettled),
            Ok(Outcome::Abandon(_)) => self.ended(Fate::Returned),
            Ok(_) => self.ended(Fate::Removed),
            Err(_) => self.ended(Fate::Unconfirmed),
        }
    }

    fn left(&self, held: &Held) -> Summary<Held> {
        let (is_lost, fate) = match self.pipeline().rules.holder {
            Holder::Deleted => (held.message.is_err() || self.cut_off, Fate::Removed),
            _ if held.is_forfeit() => (true, Fate::Unconfirmed),
            _ => (false, Fate::Unsettled),
        };
        if is_lost {
            self.pipeline().counters.lost.raise();
        }
        self.ended(fate)
    }

    fn ended(&self, fate: Fate) -> Summary<Held> {
        Summary {
            finished: usize::from(!self.cut_off),
            cut_off: usize::from(self.cut_off),
            unconfirmed: usize::from(fate == Fate::Unconfirmed),
            ..Summary::new(fate)
        }
    }
}

fn add(mut sum: Summary<Held>, one: Summary<Held>) -> Summary<Held> {
    sum.fate = sum.fate.max(one.fate);
    sum.finished += one.finished;
    sum.cut_off += one.cut_off;
    sum.released += one.released;
    sum.unconfirmed += one.unconfirmed;
    sum.set_aside.extend(one.set_aside);
    sum
}
