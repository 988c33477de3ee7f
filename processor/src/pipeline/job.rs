//! One call of the handler, from dispatch until the broker has answered its settlements.

use std::{pin::pin, sync::Arc};

use futures::future::join_all;
use servicebus_message::ErrorKind;

use super::{
    Held,
    attempts::{Attempts, Conclusion},
    copies,
    finish::{Finish, Processing},
    user_code::UserCode,
};
use crate::{
    ErrorSource, MessageContext,
    lifecycle::{Job, Summary},
};

pub(super) async fn run(user_code: Arc<UserCode>, job: Job<Held>) -> Summary<Held> {
    let (user_code, pipeline) = (&*user_code, &user_code.pipeline);
    let Job { id: job, messages, probe } = job;
    if messages.iter().any(|held| held.lock_is_in_doubt()) {
        Box::pin(join_all(messages.iter().map(|held| held.verify_lock()))).await;
    }
    let mut contexts: Vec<MessageContext> = messages.iter().filter_map(admit).collect();
    let messages: Vec<Processing> = messages.into_iter().map(Processing::new).collect();
    let span = match contexts.as_slice() {
        [] => {
            let finish = Finish { user_code, job, conclusion: Conclusion::Ran(None), span: None };
            return finish.run(messages, &[]).await;
        }
        [only] if pipeline.options.batch.is_none() => pipeline.telemetry.process(&only.message),
        batch => pipeline.telemetry.process_batch(batch.iter().map(MessageContext::message)),
    };
    // Futures are pinned here because, passed by value, each would be stored twice in the task.
    let processing = pin!(async {
        let attempts = Attempts { user_code, job, probe, span: &span };
        let conclusion =
            pipeline.cut_off.run_until_cancelled(pin!(attempts.run(&mut contexts))).await;
        let conclusion = conclusion.unwrap_or_else(|| {
            span.fail(ErrorKind::Closed.as_str(), &"cut off at the drain timeout");
            Conclusion::CutOff
        });
        Finish { user_code, job, conclusion, span: Some(&span) }.run(messages, &contexts).await
    });
    let summary = span.scope(pipeline.calling(processing)).await;
    span.end();
    summary
}

/// No handler starts on a message that cannot be read, or that is no longer ours.
fn admit(held: &Held) -> Option<MessageContext> {
    let pipeline = held.pipeline();
    let message = match &held.message {
        Ok(_) if held.is_forfeit() => return None,
        Ok(message) => message.clone(),
        Err(error) => {
            pipeline.report(held.error(ErrorSource::Receive, Arc::new(error.clone())));
            return None;
        }
    };
    let attempt = match pipeline.options.retry {
        Some(policy) if policy.is_rescheduled() => copies::attempt(&message, &pipeline.entity_path),
        Some(_) => 1,
        None => message.delivery_count(),
    };
    Some(MessageContext { held: held.clone(), message, attempt })
}
