//! The end of a job: what becomes of each of its messages once user code has ended.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::join_all;
use servicebus_message::Error;
use servicebus_settlement::{AbandonOptions, Outcome, Verdict};
use servicebus_tracing_glue::ProcessSpan;

use super::{
    Held, Pipeline,
    attempts::Conclusion,
    copies,
    held::{Claim, closed_before_answer, removes},
    user_code::UserCode,
};
use crate::{
    ErrorSource, MessageContext,
    lifecycle::{Event, Fate, JobId, Summary},
};

/// No calendar has trouble with this, and nobody waits for longer.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A message in a job. However the job ends, renewal ends too, unless the message is set aside.
pub(super) struct Processing {
    held: Held,
    stays_locked: bool,
}

impl Processing {
    pub(super) fn new(held: Held) -> Self {
        Self { held, stays_locked: false }
    }

    fn set_aside(mut self) -> Held {
        self.stays_locked = true;
        self.held.clone()
    }
}

impl Drop for Processing {
    fn drop(&mut self) {
        self.held.end_processing(self.stays_locked);
    }
}

/// What is to be done with a message, unless its handler has settled it.
enum Plan {
    Settle(Outcome),
    Reschedule(Duration),
    Leave,
    /// It stays locked, for the lifecycle to release.
    SetAside,
}

/// What came of a message.
enum Ended {
    Confirmed(Outcome),
    Unconfirmed,
    Left,
    SetAside(Held),
}

pub(super) struct Finish<'a> {
    pub(super) user_code: &'a UserCode,
    pub(super) job: JobId,
    pub(super) conclusion: Conclusion,
    pub(super) span: Option<&'a ProcessSpan>,
}

impl Finish<'_> {
    /// Sends every settlement, lets credit follow them at once, and then waits for the answers.
    ///
    /// `last_attempt` has those of `messages` that the handler last ran on, in the same order.
    pub(super) async fn run(
        &self,
        messages: Vec<Processing>,
        last_attempt: &[MessageContext],
    ) -> Summary<Held> {
        let mut last_attempt = last_attempt.iter().peekable();
        let mut removing = true;
        let mut answers = Vec::with_capacity(messages.len());
        for message in messages {
            let context = last_attempt.next_if(|context| context.held.is(&message.held));
            let plan = self.plan(&message.held, context.map(MessageContext::attempt));
            let (removes, answer) = self.begin(message, plan);
            removing &= removes;
            answers.push(answer);
        }
        let (job, cut_off) = (self.job, matches!(self.conclusion, Conclusion::CutOff));
        self.pipeline().tell(Event::UserCodeEnded { job, removing, cut_off });
        let mut summary = Summary::new(Fate::Removed);
        let mut count = |ended| self.tally(&mut summary, ended);
        match answers.len() {
            1 => count(answers.remove(0).await),
            _ => join_all(answers).await.into_iter().for_each(count),
        }
        summary
    }

    fn pipeline(&self) -> &Pipeline {
        &self.user_code.pipeline
    }

    /// `attempt` is missing for a message that was not in the handler's last call.
    fn plan(&self, held: &Held, attempt: Option<u32>) -> Plan {
        let Pipeline { rules, options, .. } = self.pipeline();
        let verdict = match (&held.message, &self.conclusion, attempt) {
            _ if !options.is_peek_lock() => Verdict::Leave,
            (Err(error), ..) => rules.judge_malformed(error),
            (_, _, None) => Verdict::Leave,
            (_, Conclusion::Ran(error), Some(attempt)) => {
                rules.judge(error.as_deref().map(|error| error as _), attempt)
            }
            (_, Conclusion::ProbeFailed, _) if options.sets_probes_aside() => {
                return Plan::SetAside;
            }
            (_, Conclusion::ProbeFailed | Conclusion::Interrupted, _) => {
                Verdict::Settle(Outcome::Release)
            }
            (_, Conclusion::CutOff, _) => Verdict::Settle(abandon()),
        };
        match verdict {
            Verdict::Settle(outcome) => Plan::Settle(outcome),
            Verdict::Reschedule(delay) => Plan::Reschedule(delay),
            Verdict::Leave => Plan::Leave,
            Verdict::RunAgain(_) | Verdict::AbandonAfter(_) => Plan::Settle(abandon()),
        }
    }

    /// Tells whether the message is on its way out of the entity, and gives the wait for its end.
    fn begin(&self, message: Processing, plan: Plan) -> (bool, impl Future<Output = Ended>) {
        let claim = message.held.take_claim(!matches!(plan, Plan::Leave));
        let (removing, sent) = match (&claim, &plan) {
            (Claim::Handler { removing, .. }, _) => (*removing, None),
            (Claim::Open, Plan::Settle(outcome)) => {
                // Boxed, it is not copied along with every future that holds it.
                let answer = Box::pin(message.held.settle(outcome.clone()));
                (removes(outcome), Some((ErrorSource::of(outcome), answer)))
            }
            _ => (!self.pipeline().options.is_peek_lock(), None),
        };
        let ended = async move {
            let (source, result) = match (sent, claim, plan) {
                (Some((source, answer)), ..) => (source, answer.await),
                (_, Claim::Handler { answer, .. }, _) => {
                    let result = answer.await.unwrap_or_else(|_| Err(closed_before_answer()));
                    return result.map_or(Ended::Unconfirmed, Ended::Confirmed);
                }
                (_, _, Plan::Reschedule(delay)) => {
                    Box::pin(self.reschedule(&message.held, delay)).await
                }
                (_, _, Plan::SetAside) => return Ended::SetAside(message.set_aside()),
                _ => return self.leave(&message.held),
            };
            match result {
                Ok(outcome) => Ended::Confirmed(outcome),
                Err(error) => {
                    self.span.inspect(|span| span.fail(error.kind().as_str(), &error));
                    Box::pin(self.report(&message.held, source, error)).await;
                    Ended::Unconfirmed
                }
            }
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
            let time = SystemTime::now() + delay.min(LONGEST_DELAY);
            schedule(copies::for_next_attempt(original, entity_path), time).await
        };
        let outcome = match send_copy.await {
            Ok(()) => Outcome::Complete,
            Err(error) => {
                self.report(held, ErrorSource::Abandon, error.context("scheduling the retry"))
                    .await;
                abandon()
            }
        };
        (ErrorSource::of(&outcome), held.settle(outcome).await)
    }

    fn leave(&self, held: &Held) -> Ended {
        let is_lost = match self.pipeline().options.is_peek_lock() {
            true => held.is_forfeit(),
            false => held.message.is_err() || matches!(self.conclusion, Conclusion::CutOff),
        };
        if is_lost {
            self.pipeline().counters.lost.raise();
            return Ended::Unconfirmed;
        }
        Ended::Left
    }

    /// Past the drain timeout no more user code starts in a job, so the error takes the queue.
    async fn report(&self, held: &Held, source: ErrorSource, error: Error) {
        let (error, cut_off) = (held.error(source, Arc::new(error)), &self.pipeline().cut_off);
        match cut_off.is_cancelled() {
            true => self.pipeline().report(error),
            false => drop(cut_off.run_until_cancelled(self.user_code.report(error)).await),
        }
    }

    fn tally(&self, summary: &mut Summary<Held>, ended: Ended) {
        match (&self.conclusion, &ended) {
            (Conclusion::CutOff, _) => summary.cut_off += 1,
            (_, Ended::Confirmed(Outcome::Release)) => summary.released += 1,
            (_, Ended::SetAside(_)) => {}
            _ => summary.finished += 1,
        }
        let fate = match ended {
            _ if !self.pipeline().options.is_peek_lock() => Fate::Removed,
            Ended::Confirmed(Outcome::Abandon(_)) => Fate::Returned,
            Ended::Confirmed(Outcome::Release) | Ended::Left => Fate::Unsettled,
            Ended::Confirmed(_) => Fate::Removed,
            Ended::Unconfirmed => Fate::Unconfirmed,
            Ended::SetAside(held) => {
                summary.set_aside.push(held);
                Fate::Unsettled
            }
        };
        summary.unconfirmed += usize::from(fate == Fate::Unconfirmed);
        summary.fate = summary.fate.max(fate);
    }
}

fn abandon() -> Outcome {
    Outcome::Abandon(AbandonOptions::new())
}
