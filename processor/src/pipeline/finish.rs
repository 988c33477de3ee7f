//! The end of a job: it carries out what was decided about each message.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use servicebus_message::Error;
use servicebus_settlement::{Decision, Ending, Holder, Outcome};
use servicebus_tracing_glue::ProcessSpan;

use super::{
    Held, Outgoing, Pipeline,
    bundle::{Bundle, BundleEnd},
    copies,
    processing::Processing,
    settle::Claim,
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
    pub(super) probe: bool,
    pub(super) span: Option<&'a ProcessSpan>,
}

impl Finish<'_> {
    /// Sends every settlement, lets credit follow them at once, and then waits for the answers.
    pub(super) async fn run(&self, messages: Vec<Processing>) -> Summary<Held> {
        let cut_off = messages.iter().any(Processing::is_cut_off);
        let parks = |message: &&Processing| matches!(message.decision, Some(Decision::Park(_)));
        let parking = messages.iter().filter(parks).count();
        let mut removing = true;
        let mut answers = Vec::with_capacity(messages.len());
        for message in messages {
            let (removes, answer) = self.begin(message);
            removing &= removes;
            answers.push(answer);
        }
        self.pipeline().tell(Event::UserCodeEnded { job: self.job, removing, parking, cut_off });
        match answers.len() {
            1 => answers.remove(0).await,
            _ => sum(answers).await,
        }
    }

    /// Settles a part of a batch, while the job goes on with the rest.
    pub(super) async fn settle(&self, messages: Vec<Processing>) -> Summary<Held> {
        sum(messages.into_iter().map(|message| self.begin(message).1).collect()).await
    }

    fn pipeline(&self) -> &Pipeline {
        &self.user_code.pipeline
    }

    /// Tells whether the message is on its way out of the entity, and gives the wait for its end.
    fn begin(&self, mut message: Processing) -> (bool, impl Future<Output = Summary<Held>>) {
        let (rules, cut_off) = (&self.pipeline().rules, message.is_cut_off());
        let decision = message.decision.take().filter(|_| !cut_off);
        let decision = decision.unwrap_or_else(|| rules.decide(Ending::CutOff));
        let stays_open =
            matches!(decision, Decision::Leave | Decision::Park(_) | Decision::StayBehind);
        let claim = message.held.take_claim(!stays_open);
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
                    return settled(&message, &answer.await, cut_off);
                }
                (_, _, Decision::Reschedule(delay)) => {
                    match Box::pin(self.reschedule(&message, delay)).await {
                        Some(answer) => answer,
                        None => return self.park(message, delay),
                    }
                }
                (_, _, Decision::SetAside) => {
                    let set_aside = vec![message.keep()];
                    return Summary { set_aside, ..Summary::new(Fate::Unsettled) };
                }
                (_, _, Decision::Park(delay)) => return self.park(message, delay),
                (_, _, Decision::StayBehind) => {
                    return Summary { behind: vec![message.keep()], ..Summary::new(Fate::Removed) };
                }
                _ => return self.left(&message, cut_off),
            };
            if let Err(error) = &result {
                self.span.inspect(|span| span.fail(error.kind().as_str(), error));
                Box::pin(self.report(&message.held, source, error.clone())).await;
            }
            settled(&message, &result, cut_off)
        };
        (removing, ended)
    }

    fn park(&self, message: Processing, delay: Duration) -> Summary<Held> {
        Summary { parked: message.park(delay, self.probe), ..Summary::new(Fate::Removed) }
    }

    /// The original is completed only once its copy is safe, so a crash may duplicate but never loses.
    ///
    /// Gives nothing if the copy could not be sent. The message then has to wait parked: an
    /// abandon would bring it straight back, until its deliveries are used up.
    async fn reschedule(
        &self,
        message: &Processing,
        delay: Duration,
    ) -> Option<(ErrorSource, Result<Outcome, Error>)> {
        let held = &message.held;
        let original = held.message.as_ref().ok()?;
        let copy =
            copies::for_attempt_after(message.attempt, original, &self.pipeline().entity_path);
        let time = held.broker_time().await + delay.min(LONGEST_DELAY);
        let Pipeline { companion, endpoint, .. } = self.pipeline();
        let to = companion.as_ref().unwrap_or(endpoint).entity.clone();
        let copy = Outgoing { to, message: copy.with_scheduled_enqueue_time(time), trace: None };
        let error = match Bundle::completing(held, vec![copy]).settle().await {
            BundleEnd::Settled(answer) => {
                return Some((ErrorSource::Complete, answer.map(|()| Outcome::Complete)));
            }
            BundleEnd::Unsettled(error) => error,
        };
        if held.loss().is_some() {
            return Some((ErrorSource::Abandon, held.settle(Outcome::abandon()).await));
        }
        self.report(held, ErrorSource::Abandon, error.context("scheduling the retry")).await;
        held.settling.lock().claim = Claim::Open;
        None
    }

    /// Past the drain timeout no more user code starts in a job, so the error takes the queue.
    async fn report(&self, held: &Held, source: ErrorSource, error: Error) {
        let (error, cut_off) = (held.error(source, Arc::new(error)), &self.pipeline().cut_off);
        match cut_off.is_cancelled() {
            true => self.pipeline().report(error),
            false => drop(cut_off.run_until_cancelled(self.user_code.report(error)).await),
        }
    }

    fn left(&self, message: &Processing, cut_off: bool) -> Summary<Held> {
        let (is_lost, fate) = match self.pipeline().rules.holder {
            Holder::Deleted => (message.held.message.is_err() || cut_off, Fate::Removed),
            _ if message.held.may_be_redelivered() => (true, Fate::Unconfirmed),
            _ => (false, Fate::Unsettled),
        };
        if is_lost {
            self.pipeline().counters.lost.raise();
        }
        ended(message, fate, cut_off)
    }
}

fn settled(message: &Processing, answer: &Result<Outcome, Error>, cut_off: bool) -> Summary<Held> {
    let fate = match answer {
        Ok(Outcome::Release) if !cut_off => {
            return Summary { released: 1, ..Summary::new(Fate::Unsettled) };
        }
        Ok(Outcome::Release) => Fate::Unsettled,
        Ok(Outcome::Abandon(_)) => Fate::Returned,
        Ok(_) => Fate::Removed,
        Err(_) => Fate::Unconfirmed,
    };
    ended(message, fate, cut_off)
}

fn ended(message: &Processing, fate: Fate, cut_off: bool) -> Summary<Held> {
    Summary {
        succeeded: message.succeeded && fate != Fate::Unconfirmed,
        finished: usize::from(!cut_off),
        cut_off: usize::from(cut_off),
        unconfirmed: usize::from(fate == Fate::Unconfirmed),
        ..Summary::new(fate)
    }
}

async fn sum(answers: Vec<impl Future<Output = Summary<Held>>>) -> Summary<Held> {
    join_all(answers).await.into_iter().fold(Summary::new(Fate::Removed), Summary::and)
}
