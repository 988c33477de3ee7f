//! What `build()` refuses.

use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_settlement::{RetryPolicy, Source};

use crate::{
    CircuitBreaker,
    handler::{Handler, Layers},
    options::Options,
};

/// Far above real use, and low enough that credit always fits in AMQP's counters.
const MAX_MESSAGES_HELD: usize = 1_000_000;
const MAX_SESSION_ID_CHARS: usize = 128;
const HANDLER_METHODS: &str =
    "process_message, process_json, process_batch, process_json_batch, handler or service";

pub(super) fn one_handler(mut handlers: Vec<Handler>) -> Result<Handler, Error> {
    match (handlers.pop(), handlers.len()) {
        (Some(handler), 0) => Ok(handler),
        (Some(_), _) => Err(invalid(format!("a processor takes only one of {HANDLER_METHODS}"))),
        (None, _) => Err(invalid(format!("a processor needs a handler: call {HANDLER_METHODS}"))),
    }
}

pub(super) fn options(options: &Options, entity: &Entity) -> Result<(), Error> {
    counts(options)?;
    durations(options)?;
    prefetch(options)?;
    sessions(options, entity)?;
    retry_queue(options, entity)?;
    retry(options, entity)?;
    refuse(options.circuit_breaker.as_ref().and_then(CircuitBreaker::fault))?;
    refuse(
        (options.atomic && !options.is_peek_lock())
            .then_some("atomic needs a lock, so it cannot go with ReceiveMode::ReceiveAndDelete"),
    )?;
    let splits_nothing = options.split_failed_batches && options.batch.is_none();
    refuse(splits_nothing.then_some("split_failed_batches needs process_batch"))
}

pub(super) fn layers(handler: &Handler, layers: &Layers) -> Result<(), Error> {
    refuse(match handler {
        Handler::Batch(_) => (!layers.message.is_empty()).then_some(
            "layer: a layer wraps one message's handler; with process_batch, use batch_layer",
        ),
        _ => (!layers.batch.is_empty())
            .then_some("batch_layer needs process_batch; for single messages, use layer"),
    })
}

pub(super) fn broker(options: &Options, source: &dyn Source) -> Result<(), Error> {
    let what = match options.retry_tiers().any(RetryPolicy::is_rescheduled) {
        _ if source.is_service_bus() => return Ok(()),
        _ if options.auto_prefetch => {
            "auto_prefetch: a plain AMQP broker confirms no settlement to time; use prefetch_count"
        }
        _ if options.sessions => "session_processor: a plain AMQP broker has no sessions",
        true => {
            "retry: a plain AMQP broker cannot schedule; use RetryPolicy::in_place() or RetryPolicy::parked()"
        }
        false => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, what))
}

fn counts(options: &Options) -> Result<(), Error> {
    let counts = [
        ("max_concurrent_sessions", options.max_concurrent_sessions(), 1),
        ("max_concurrent_calls", options.max_concurrent_calls(), 1),
        ("prefetch_count", options.prefetch_count, 0),
        ("process_batch: max_messages", options.batch_size(), 1),
        ("max_parked", options.max_parked(), 1),
    ];
    for (name, count, least) in counts {
        if !(least..=MAX_MESSAGES_HELD).contains(&count) {
            return Err(invalid(format!(
                "{name} must be from {least} to {MAX_MESSAGES_HELD}, not {count}"
            )));
        }
    }
    if options.max_concurrent_calls().saturating_mul(options.batch_size()) > MAX_MESSAGES_HELD {
        return Err(invalid(format!(
            "process_batch: max_messages times max_concurrent_calls must be at most {MAX_MESSAGES_HELD}"
        )));
    }
    refuse_zero([
        ("max_messages", options.max_messages == Some(0)),
        ("max_messages_per_session_turn", options.max_messages_per_session_turn() == 0),
    ])
}

fn durations(options: &Options) -> Result<(), Error> {
    refuse_zero([
        ("monitor_interval", options.monitor_interval.is_zero()),
        ("idle_probe_interval", options.idle_probe_interval.is_zero()),
        ("session_idle_timeout", options.session_idle_timeout().is_zero()),
        ("handler_timeout", options.handler_timeout.is_some_and(|timeout| timeout.is_zero())),
    ])?;
    let cap = options.renewal_cap().filter(|_| options.is_peek_lock());
    let never_due = options.batch.zip(cap).is_some_and(|(batch, cap)| batch.max_wait >= cap);
    refuse(never_due.then_some(
        "process_batch: max_wait must be shorter than max_auto_lock_renew_duration, \
         after which a waiting message is released",
    ))
}

fn prefetch(options: &Options) -> Result<(), Error> {
    if !options.auto_prefetch {
        return refuse(
            options.max_prefetch_bytes.map(|_| "max_prefetch_bytes needs auto_prefetch"),
        );
    }
    refuse_zero([("max_prefetch_bytes", options.max_prefetch_bytes() == 0)])?;
    refuse(first([
        ("auto_prefetch cannot go with prefetch_count; choose one", options.prefetch_count > 0),
        (
            "auto_prefetch times settlements, and ReceiveMode::ReceiveAndDelete has none; \
             use prefetch_count",
            !options.is_peek_lock(),
        ),
    ]))
}

fn sessions(options: &Options, entity: &Entity) -> Result<(), Error> {
    if !options.sessions {
        let set = [
            ("max_concurrent_sessions", options.max_concurrent_sessions.is_some()),
            ("session_idle_timeout", options.session_idle_timeout.is_some()),
            ("max_messages_per_session_turn", options.max_messages_per_session_turn.is_some()),
            ("session_ids", options.session_ids.is_some()),
            ("on_session_open or on_session_close", options.session_hooks),
        ];
        return refuse(first(set).map(|name| format!("{name} needs client.session_processor(..)")));
    }
    let unfit = |id: &String| !(1..=MAX_SESSION_ID_CHARS).contains(&id.chars().count());
    let ids = options.session_ids.as_deref();
    refuse(first([
        ("session_ids must name at least one session", ids.is_some_and(<[_]>::is_empty)),
        (
            "session_ids: an id must have from 1 to 128 characters",
            ids.unwrap_or_default().iter().any(unfit),
        ),
        (
            "session_processor: a dead-letter queue has no sessions; use client.processor(..)",
            entity.is_dead_letter_queue(),
        ),
    ]))
}

fn retry(options: &Options, entity: &Entity) -> Result<(), Error> {
    if options.retry.is_none() {
        return refuse(first([
            ("max_parked needs retry(RetryPolicy::parked())", options.max_parked.is_some()),
            ("then_retry needs retry(..) for the first attempts", !options.later_tiers.is_empty()),
        ]));
    }
    refuse(options.retry_tiers().find_map(RetryPolicy::fault))?;
    let mut followed = options.retry_tiers().take(options.later_tiers.len());
    let is_unreachable = followed.any(RetryPolicy::is_forever);
    refuse(is_unreachable.then_some("then_retry: the policy before it goes on for ever"))?;
    refuse(first([
        (
            "retry settles messages, so it cannot go with disable_auto_complete",
            !options.auto_complete,
        ),
        (
            "retry needs a lock, so it cannot go with ReceiveMode::ReceiveAndDelete",
            !options.is_peek_lock(),
        ),
    ]))?;
    let reschedules = options.retry_tiers().any(RetryPolicy::is_rescheduled);
    let why_not = first([
        ("the copy would lose its place in its session's order", options.sessions),
        ("nothing can be sent to a dead-letter queue", entity.is_dead_letter_queue()),
        (
            "without a retry_queue the topic would hand the copy to every subscription",
            entity.subscription_name().is_some() && options.retry_queue.is_none(),
        ),
    ]);
    refuse(why_not.filter(|_| reschedules).map(|why| {
        format!("retry: a rescheduled retry sends a copy, and {why}; use RetryPolicy::in_place() or RetryPolicy::parked()")
    }))
}

fn retry_queue(options: &Options, entity: &Entity) -> Result<(), Error> {
    let Some(queue) = &options.retry_queue else {
        return Ok(());
    };
    refuse(first([
        (
            "retry_queue: a copy would lose its place in its session's order; use RetryPolicy::parked()",
            options.sessions,
        ),
        (
            "retry_queue is for a subscription: a queue's copies wait in that queue",
            entity.subscription_name().is_none(),
        ),
        (
            "retry_queue needs a policy that is RetryPolicy::rescheduled()",
            !options.retry_tiers().any(RetryPolicy::is_rescheduled),
        ),
        (
            "retry_queue must name a queue",
            queue.subscription_name().is_some()
                || queue.is_dead_letter_queue()
                || queue.name().eq_ignore_ascii_case(entity.name()),
        ),
    ]))
}

fn first<const N: usize>(cases: [(&str, bool); N]) -> Option<&str> {
    cases.into_iter().find_map(|(text, holds)| holds.then_some(text))
}

fn refuse_zero<const N: usize>(cases: [(&str, bool); N]) -> Result<(), Error> {
    refuse(first(cases).map(|name| format!("{name} must not be zero")))
}

fn refuse(fault: Option<impl Into<String>>) -> Result<(), Error> {
    fault.map_or(Ok(()), |text| Err(invalid(text)))
}

fn invalid(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfiguration, text)
}
