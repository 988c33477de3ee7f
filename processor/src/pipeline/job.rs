//! The messages that have a slot, from dispatch until the broker has answered their settlements.

use std::{pin::pin, sync::Arc};

use futures::future::join_all;
use servicebus_message::ErrorKind;
use servicebus_settlement::{Ending, Holder};

use super::{
    Held,
    attempts::{self, Attempts},
    finish::Finish,
    processing::Processing,
    user_code::UserCode,
};
use crate::lifecycle::{Fate, Job, Summary};

pub(super) async fn run(user_code: Arc<UserCode>, job: Job<Held>) -> Summary<Held> {
    let (user_code, pipeline) = (&*user_code, &user_code.pipeline);
    let Job { id: job, messages, probe, parked } = job;
    if messages.iter().any(|held| held.lock_is_in_doubt()) {
        Box::pin(join_all(messages.iter().map(|held| held.verify_lock()))).await;
    }
    let messages: Vec<Processing> = messages.into_iter().map(Processing::admit).collect();
    let admitted = messages.iter().filter(|message| message.decision.is_none());
    let admitted = admitted.filter_map(|message| message.held.message.as_ref().ok());
    let span = match admitted.clone().next() {
        None => return Finish { user_code, job, probe, span: None }.run(messages).await,
        Some(only) if pipeline.options.batch.is_none() => pipeline.telemetry.process(only),
        Some(_) => pipeline.telemetry.process_batch(admitted),
    };
    // Futures are pinned here because, passed by value, each would be stored twice in the task.
    let processing =
        pin!(process(Attempts { user_code, job, probe, parked, span: &span }, messages));
    let summary = span.scope(pipeline.calling(processing)).await;
    span.end();
    summary
}

/// Makes attempts until no message is left to retry in place, and settles all.
async fn process(attempts: Attempts<'_>, mut messages: Vec<Processing>) -> Summary<Held> {
    let Attempts { user_code, job, probe, span, .. } = attempts;
    let (pipeline, finish) =
        (attempts.pipeline(), Finish { user_code, job, probe, span: Some(span) });
    let mut summary = Summary::new(Fate::Removed);
    while pipeline.cut_off.run_until_cancelled(pin!(attempts.run(&mut messages))).await.is_some()
        && let Some(due) = attempts::due(&messages)
    {
        messages.iter().filter(|it| it.delay().is_none()).for_each(|it| it.fail_span(span));
        // The rest of a batch does not wait for its failed messages.
        let decided = messages.extract_if(.., |message| message.delay().is_none()).collect();
        messages.iter().for_each(|message| message.held.keep_renewing());
        summary = summary.and(Box::pin(finish.settle(decided)).await);
        if pipeline.rules.holder == Holder::SessionLock && summary.fate != Fate::Removed {
            // An earlier message of the session may come again, so this one must not run before it.
            messages.iter_mut().for_each(|it| it.decide(Ending::Interrupted { parked: false }));
            break;
        }
        let wait = Box::pin(attempts.wait(&mut messages, due));
        pipeline.cut_off.run_until_cancelled(wait).await;
        if !messages.iter().any(Processing::is_to_run) {
            break;
        }
    }
    if messages.iter().any(Processing::is_cut_off) {
        span.fail(ErrorKind::Closed.as_str(), &"cut off at the drain timeout");
    }
    messages.iter().for_each(|message| message.fail_span(span));
    summary.and(finish.run(messages).await)
}
