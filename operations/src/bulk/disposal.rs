//! Saving locked messages, sending their copies, and only then completing them.

use std::iter::repeat_n;
use std::ops::ControlFlow;

use futures::future::join_all;
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{Entity, Error, Message, ReceivedMessage, Sender};

use super::job::{Action, Job};
use super::outcome::LeftBehind;
use super::plan::Run;
use super::taker::LockHolder;
use crate::send;
use crate::text::{explained, messages};

/// Takes `chosen` at the job's pace. It breaks where `source` should take no more.
pub async fn dispose_of(
    run: &Run<'_>,
    source: &mut LockHolder<'_>,
    mut chosen: &[ReceivedMessage],
) -> Result<ControlFlow<()>, Error> {
    while !chosen.is_empty() {
        if run.watch.as_ref().is_some_and(|watch| watch.room() == 0) {
            run.await_copies().await;
            if run.tally.has_ended() {
                run.tally.leave(LeftBehind::HeldBack, source.untried);
            }
        }
        let (step, rest) = chosen.split_at(chosen.len().min(run.step()));
        if run.unless_ending(run.context.await_turn(step.len())).await.is_none() {
            return Ok(ControlFlow::Break(()));
        }
        chosen = rest;
        source.untried = source.untried.saturating_sub(step.len());
        run.context.save(step).await?;
        let Some(target) = &run.context.target else {
            complete(run, source, step.iter().collect()).await?;
            continue;
        };
        if replace(run, source, &target.sender, step).await?.is_break() {
            run.tally.leave(LeftBehind::BehindRefused, source.untried);
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// It breaks if a copy was refused, and the session's later messages must not overtake it.
async fn replace(
    run: &Run<'_>,
    source: &mut LockHolder<'_>,
    sender: &Sender,
    originals: &[ReceivedMessage],
) -> Result<ControlFlow<()>, Error> {
    let job = &run.context.job;
    let copies: Vec<_> = originals.iter().map(|it| copy_of(it, job, sender.entity())).collect();
    let results = match source.is_session {
        false => send::send_each(sender, &copies).await,
        true => match send::send_in_order(sender, &copies).await {
            Ok(()) => vec![Ok(()); copies.len()],
            Err(stop) => repeat_n(Ok(()), stop.sent).chain([Err(stop.error)]).collect(),
        },
    };
    let (mut sent, mut refused) = (Vec::new(), Vec::new());
    for ((original, copy), result) in originals.iter().zip(&copies).zip(&results) {
        match result {
            Ok(()) => {
                run.watch.iter().for_each(|watch| watch.add(original, copy));
                sent.push(original);
            }
            Err(error) => refused.push((original.sequence_number(), error)),
        }
    }
    complete(run, source, sent).await?;

    let noun = if job.source.is_dead_letter_queue() { "dead letter" } else { "message" };
    for (number, error) in refused {
        let refusal = format!("cannot send {noun} {number}: {}", send::cause(error));
        if !send::blames_the_message(error) {
            return Err(Error::new(error.kind(), refusal));
        }
        run.tally.mention(refusal);
        run.tally.leave(LeftBehind::Refused, 1);
        if source.is_session {
            source.untried += originals.len() - results.len();
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

fn copy_of(original: &ReceivedMessage, job: &Job, to: &Entity) -> Message {
    let mut copy = match job.action {
        Action::Move { .. } => original.copy_for_move(&job.source, to),
        _ => original.copy_for_replay(&job.source, to),
    };
    if let Some(body) = job.mended_body() {
        copy = copy.with_body(body.clone());
    }
    if let Some(trace) = TraceContext::extract(original) {
        trace.inject(&mut copy);
    }
    copy
}

async fn complete(
    run: &Run<'_>,
    source: &mut LockHolder<'_>,
    done: Vec<&ReceivedMessage>,
) -> Result<(), Error> {
    let answers = join_all(done.iter().map(|message| source.receiver.complete(message))).await;
    for message in &done {
        source.held.remove(&message.sequence_number());
    }
    let failures: Vec<Error> = answers.into_iter().filter_map(Result::err).collect();
    let is_copied = run.context.target.is_some();
    run.tally.advance(done.len() - if is_copied { 0 } else { failures.len() });
    let Some(first) = failures.first() else {
        return Ok(());
    };
    let (count, entity, cause) =
        (messages(failures.len()), &run.context.job.source, explained(first));
    let text = match is_copied {
        true => format!("sent {count} that may also still be in {entity}: {cause}"),
        false => format!("{count} may still be in {entity}: {cause}"),
    };
    Err(Error::new(first.kind(), text))
}
