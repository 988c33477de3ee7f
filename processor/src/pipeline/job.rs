//! One call of the handler, from dispatch until the broker has answered its settlements.

use std::{pin::pin, sync::Arc};

use futures::future::join_all;
use servicebus_message::ErrorKind;

use super::{
    Held, attempts::Attempts, finish::Finish, processing::Processing, user_code::UserCode,
};
use crate::lifecycle::{Job, Summary};

pub(super) async fn run(user_code: Arc<UserCode>, job: Job<Held>) -> Summary<Held> {
    let (user_code, pipeline) = (&*user_code, &user_code.pipeline);
    let Job { id: job, messages, probe } = job;
    if messages.iter().any(|held| held.lock_is_in_doubt()) {
        Box::pin(join_all(messages.iter().map(|held| held.verify_lock()))).await;
    }
    let mut messages: Vec<Processing> = messages.into_iter().map(Processing::admit).collect();
    let admitted = messages.iter().filter(|message| message.decision.is_none());
    let admitted = admitted.filter_map(|message| message.held.message.as_ref().ok());
    let span = match admitted.clone().next() {
        None => return Finish { user_code, job, cut_off: false, span: None }.run(messages).await,
        Some(only) if pipeline.options.batch.is_none() => pipeline.telemetry.process(only),
        Some(_) => pipeline.telemetry.process_batch(admitted),
    };
    // Futures are pinned here because, passed by value, each would be stored twice in the task.
    let processing = pin!(async {
        let attempts = Attempts { user_code, job, probe, span: &span };
        let ran = pipeline.cut_off.run_until_cancelled(pin!(attempts.run(&mut messages))).await;
        if ran.is_none() {
            span.fail(ErrorKind::Closed.as_str(), &"cut off at the drain timeout");
        }
        Finish { user_code, job, cut_off: ran.is_none(), span: Some(&span) }.run(messages).await
    });
    let summary = span.scope(pipeline.calling(processing)).await;
    span.end();
    summary
}
