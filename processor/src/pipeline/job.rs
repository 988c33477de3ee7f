//! One call of the handler, from dispatch until the broker has answered its settlements.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::join_all;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{AbandonOptions, Outcome, Verdict};
use servicebus_tracing_glue::ProcessSpan;

use super::{
    Held, Pipeline,
    attempts::{Attempts, Conclusion},
    copies,
    held::{Claim, closed_before_answer, removes},
    user_code::UserCode,
};
use crate::{
    ErrorSource, MessageContext,
    lifecycle::{Event, Fate, Job, JobId, Summary},
};

/// No calendar has trouble with this, and nobody waits for longer.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A message in a job. However the job ends, renewal ends too, unless the message is set aside.
struct Processing {
    held: Held,
    stays_locked: bool,
}

impl Drop for Processing {
    fn drop(&mut self) {
        self.held.end_processing(self.stays_locked);
    }
}

/// What is done with a message once user code has ended.
enum Ending {
    Settle(Outcome),
    Reschedule(Duration),
    Leave,
    /// It stays locked, for the lifecycle to release.
    SetAside,
}

/// What came of an [`Ending`].
enum Ended {
    Confirmed(Outcome),
    Unconfirmed,
    Left,
    SetAside(Held),
}

pub(super) async fn run(user_code: Arc<UserCode>, job: Job<Held>) -> Summary<Held> {
    let pipeline = &user_code.pipeline;
    let messages: Vec<Processing> = job
        .messages
        .into_iter()
        .map(|held| Processing {
            held,
            stays_locked: false,
        })
        .collect();
    if messages
        .iter()
        .any(|message| message.held.lock_is_in_doubt())
    {
        Box::pin(join_all(
            messages.iter().map(|message| message.held.verify_lock()),
        ))
        .await;
    }
    let mut contexts: Vec<MessageContext> = messages
        .iter()
        .filter_map(|message| admit(&message.held))
        .collect();
    let span = match contexts.as_slice() {
        [] => {
            return finish(
                &user_code,
                job.id,
                messages,
                &Conclusion::Ran(None),
                &[],
                None,
            )
            .await;
        }
        [only] if pipeline.options.batch.is_none() => pipeline.telemetry.process(&only.message),
        batch => pipeline
            .telemetry
            .process_batch(batch.iter().map(MessageContext::message)),
    };
    let processing = pin!(async {
        let attempts = Attempts {
            user_code: &user_code,
            job: job.id,
            probe: job.probe,
            span: &span,
        };
        let conclusion = {
            // Passed by value, it would be stored twice in every job's task.
            let running = pin!(attempts.run(&mut contexts));
            pipeline.cut_off.run_until_cancelled(running).await
        };
        let conclusion = conclusion.unwrap_or_else(|| {
            span.fail(ErrorKind::Closed.as_str(), &"cut off at the drain timeout");
            Conclusion::CutOff
        });
        finish(
            &user_code,
            job.id,
            messages,
            &conclusion,
            &contexts,
            Some(&span),
        )
        .await
    });
    let summary = span.scope(pipeline.calling(processing)).await;
    span.end();
    summary
}

/// No handler starts on a message that cannot be read, or that is no longer ours.
fn admit(held: &Held) -> Option<MessageContext> {
    let pipeline = held.pipeline();
    let message = match &held.message {
        Ok(message) => message,
        Err(error) => {
            pipeline.report(held.error(ErrorSource::Receive, Arc::new(error.clone())));
            return None;
        }
    };
    let attempt = match pipeline.options.retry {
        Some(policy) if policy.is_rescheduled() => copies::attempt(message, &pipeline.entity_path),
        Some(_) => 1,
        None => message.delivery_count(),
    };
    (!held.is_forfeit()).then(|| MessageContext {
        held: held.clone(),
        message: message.clone(),
        attempt,
    })
}

/// Sends every settlement, lets credit follow them at once, and then waits for the answers.
async fn finish(
    user_code: &UserCode,
    job: JobId,
    messages: Vec<Processing>,
    conclusion: &Conclusion,
    last_attempt: &[MessageContext],
    span: Option<&ProcessSpan>,
) -> Summary<Held> {
    let pipeline = &user_code.pipeline;
    let mut last_attempt = last_attempt.iter().peekable();
    let mut removing = true;
    let mut answers: Vec<_> = (messages.into_iter())
        .map(|message| {
            let context = last_attempt.next_if(|context| context.held.is(&message.held));
            let ending = decide(
                &message.held,
                conclusion,
                context.map(MessageContext::attempt),
            );
            let (removes, answer) = begin(user_code, message, ending, span);
            removing &= removes;
            answer
        })
        .collect();
    let cut_off = matches!(conclusion, Conclusion::CutOff);
    pipeline.tell(Event::UserCodeEnded {
        job,
        removing,
        cut_off,
    });
    let mut summary = Summary::new(Fate::Removed);
    let mut count = |ended| tally(&mut summary, pipeline, conclusion, ended);
    match answers.len() {
        1 => count(answers.remove(0).await),
        _ => join_all(answers).await.into_iter().for_each(count),
    }
    summary
}

/// `attempt` is missing for a message that was not in the handler's last call.
fn decide(held: &Held, conclusion: &Conclusion, attempt: Option<u32>) -> Ending {
    let Pipeline { rules, options, .. } = &**held.pipeline();
    let verdict = match (&held.message, conclusion, attempt) {
        _ if !options.is_peek_lock() => Verdict::Leave,
        (Err(error), ..) => rules.judge_malformed(error),
        (_, _, None) => Verdict::Leave,
        (_, Conclusion::Ran(error), Some(attempt)) => {
            rules.judge(error.as_deref().map(|error| error as _), attempt)
        }
        (_, Conclusion::ProbeFailed, _) if options.sets_probes_aside() => return Ending::SetAside,
        (_, Conclusion::ProbeFailed | Conclusion::Interrupted, _) => {
            Verdict::Settle(Outcome::Release)
        }
        (_, Conclusion::CutOff, _) => Verdict::Settle(abandon()),
    };
    match verdict {
        Verdict::Settle(outcome) => Ending::Settle(outcome),
        Verdict::Reschedule(delay) => Ending::Reschedule(delay),
        Verdict::Leave => Ending::Leave,
        Verdict::RunAgain(_) | Verdict::AbandonAfter(_) => Ending::Settle(abandon()),
    }
}

/// Tells whether the message is on its way out of the entity, and gives the wait for that.
fn begin(
    user_code: &UserCode,
    mut message: Processing,
    ending: Ending,
    span: Option<&ProcessSpan>,
) -> (bool, impl Future<Output = Ended>) {
    let held = message.held.clone();
    let claim = held.take_claim(!matches!(ending, Ending::Leave));
    let (removing, on_its_way) = match (&claim, &ending) {
        (Claim::Handler { removing, .. }, _) => (*removing, None),
        (Claim::Open, Ending::Settle(outcome)) => (
            removes(outcome),
            // Boxed, it is not copied along with every future that holds it.
            Some((
                ErrorSource::of(outcome),
                Box::pin(held.settle(outcome.clone())),
            )),
        ),
        _ => (!held.pipeline().options.is_peek_lock(), None),
    };
    let answer = async move {
        let (source, result) = match (on_its_way, claim, ending) {
            (Some((source, answer)), ..) => (source, answer.await),
            (_, Claim::Handler { answer, .. }, _) => {
                let result = answer.await.unwrap_or_else(|_| Err(closed_before_answer()));
                return result.map_or(Ended::Unconfirmed, Ended::Confirmed);
            }
            (_, _, Ending::Reschedule(delay)) => {
                Box::pin(reschedule(user_code, &held, delay)).await
            }
            (_, _, Ending::SetAside) => {
                message.stays_locked = true;
                drop(message);
                return Ended::SetAside(held);
            }
            _ => return leave(&held),
        };
        drop(message);
        match result {
            Ok(outcome) => Ended::Confirmed(outcome),
            Err(error) => {
                span.inspect(|span| span.fail(error.kind().as_str(), &error));
                Box::pin(report(user_code, &held, source, error)).await;
                Ended::Unconfirmed
            }
        }
    };
    (removing, answer)
}

/// The original is completed only once its copy is safe, so a crash may duplicate but never loses.
async fn reschedule(
    user_code: &UserCode,
    held: &Held,
    delay: Duration,
) -> (ErrorSource, Result<Outcome, Error>) {
    let pipeline = held.pipeline();
    let send_copy = async {
        let copy = copies::for_next_attempt(
            held.message.as_ref().map_err(Error::clone)?,
            &pipeline.entity_path,
        );
        (pipeline.schedule)(copy, SystemTime::now() + delay.min(LONGEST_DELAY)).await
    };
    let outcome = match send_copy.await {
        Ok(()) => Outcome::Complete,
        Err(error) => {
            report(
                user_code,
                held,
                ErrorSource::Abandon,
                error.context("scheduling the retry"),
            )
            .await;
            abandon()
        }
    };
    (ErrorSource::of(&outcome), held.settle(outcome).await)
}

fn leave(held: &Held) -> Ended {
    let pipeline = held.pipeline();
    let is_lost = match pipeline.options.is_peek_lock() {
        true => held.is_forfeit(),
        false => held.message.is_err(),
    };
    if is_lost {
        pipeline.counters.lost.raise();
        return Ended::Unconfirmed;
    }
    Ended::Left
}

/// Past the drain timeout no more user code starts in a job, so the error takes the queue.
async fn report(user_code: &UserCode, held: &Held, source: ErrorSource, error: Error) {
    let pipeline = held.pipeline();
    let error = held.error(source, Arc::new(error));
    match pipeline.cut_off.is_cancelled() {
        true => pipeline.report(error),
        false => drop(
            pipeline
                .cut_off
                .run_until_cancelled(user_code.report(error))
                .await,
        ),
    }
}

fn tally(summary: &mut Summary<Held>, pipeline: &Pipeline, conclusion: &Conclusion, ended: Ended) {
    let peek_lock = pipeline.options.is_peek_lock();
    match (conclusion, &ended) {
        (Conclusion::CutOff, _) => summary.cut_off += 1,
        (_, Ended::Confirmed(Outcome::Release)) => summary.released += 1,
        (_, Ended::SetAside(_)) => {}
        _ => summary.finished += 1,
    }
    if !peek_lock && matches!(conclusion, Conclusion::CutOff) {
        pipeline.counters.lost.raise();
    }
    summary.unconfirmed += usize::from(peek_lock && matches!(ended, Ended::Unconfirmed));
    summary.fate = summary.fate.max(match ended {
        _ if !peek_lock => Fate::Removed,
        Ended::Confirmed(Outcome::Abandon(_)) => Fate::Returned,
        Ended::Confirmed(outcome) if removes(&outcome) => Fate::Removed,
        Ended::SetAside(held) => {
            summary.set_aside.push(held);
            Fate::Unsettled
        }
        _ => Fate::Unsettled,
    });
}

fn abandon() -> Outcome {
    Outcome::Abandon(AbandonOptions::new())
}
