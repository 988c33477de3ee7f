//! The defaults, and what `build()` refuses.

use std::{collections::HashSet, time::Duration};

use servicebus_message::{BackOff, Entity, Error, ErrorKind};
use servicebus_settlement::{DurationSetting, Holder, ReceiveMode, Retry, Rules};

use super::{
    Batch, Calls, Config, Failures, Flow, Form, IntakeKind, Options, Prefetch, Sessions, Settling,
    Trigger,
};

/// Far above real use, and low enough that credit always fits in AMQP's counters.
const MAX_MESSAGES_HELD: usize = 1_000_000;
const MAX_SESSION_ID_CHARS: usize = 128;

const FIVE_IN_A_ROW: Trigger = Trigger {
    failures: 5,
    calls: 5,
    pauses: BackOff { first: Duration::from_millis(100), longest: Duration::from_secs(10) },
    backs_off: true,
};

/// What only code can say about a processor, and no settings file.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) entity: Entity,
    pub(crate) is_service_bus: bool,
    pub(crate) sessions: bool,
    pub(crate) atomic: bool,
    pub(crate) batch: Option<Batch>,
    pub(crate) has_service: bool,
    pub(crate) has_session_hooks: bool,
    pub(crate) has_unit_of_work: bool,
}

impl Config {
    pub(crate) fn new(options: &Options, shape: &Shape) -> Result<Self, Error> {
        let receive_mode = options.receive_mode.unwrap_or_default();
        let is_peek_lock = receive_mode == ReceiveMode::PeekLock;
        let settling = settling(options, shape, receive_mode)?;
        let retry_queue = retry_queue(options, shape, &settling.rules)?;
        let intake = intake(options, shape)?;
        let sessions = if let IntakeKind::Sessions(it) = &intake { it.max_concurrent } else { 1 };
        let concurrency = options.max_concurrent_calls.unwrap_or(sessions);
        let flow = Flow {
            intake,
            concurrency: count("max_concurrent_calls", concurrency, 1)?,
            prefetch: prefetch(options, is_peek_lock)?,
            batch: shape.batch,
            is_peek_lock,
            longest_wait: settling.renewal_cap.filter(|_| is_peek_lock),
            drain_timeout: duration(options.drain_timeout, 30),
            monitor_interval: interval("monitor_interval", options.monitor_interval, 10)?,
            idle_probe_interval: interval("idle_probe_interval", options.idle_probe_interval, 60)?,
            max_messages: options.max_messages,
            has_service: shape.has_service,
            failures: failures(options, &settling.rules)?,
        };
        refuse([("max_messages must not be zero", flow.max_messages == Some(0))])?;
        batch(&flow)?;
        let calls = calls(options, shape, &settling.rules)?;
        let config = Self { receive_mode, retry_queue, flow, calls, settling };
        if !shape.is_service_bus {
            config.fit_plain_amqp()?;
        }
        Ok(config)
    }

    fn fit_plain_amqp(&self) -> Result<(), Error> {
        let lacks = first([
            (
                "auto_prefetch: a plain AMQP broker confirms no settlement to time; use prefetch_count",
                matches!(self.flow.prefetch, Prefetch::Auto { .. }),
            ),
            (
                "session_processor: a plain AMQP broker has no sessions",
                self.flow.sessions().is_some(),
            ),
            (
                "retry: a plain AMQP broker cannot schedule; use RetryPolicy::in_place() or RetryPolicy::parked()",
                self.settling.rules.retry.reschedules(),
            ),
        ]);
        lacks.map_or(Ok(()), |what| Err(Error::new(ErrorKind::Unsupported, what)))
    }
}

fn settling(options: &Options, shape: &Shape, mode: ReceiveMode) -> Result<Settling, Error> {
    let rules = Rules {
        holder: Holder::of(mode, shape.sessions, shape.is_service_bus),
        auto_complete: options.auto_complete.unwrap_or(true),
        in_dead_letter_queue: shape.entity.is_dead_letter_queue(),
        retry: retry(options, shape)?,
    };
    let settlers = [("retry", options.retry.is_some()), ("unit_of_work", shape.has_unit_of_work)];
    if let Some(name) = first(settlers).filter(|_| !rules.auto_complete) {
        let text = format!("{name} settles messages, so it cannot go with disable_auto_complete");
        return Err(invalid(text));
    }
    let needs_lock = first(settlers).or(shape.atomic.then_some("atomic"));
    if let Some(name) = needs_lock.filter(|_| rules.holder == Holder::Deleted) {
        let text =
            format!("{name} needs a lock, so it cannot go with ReceiveMode::ReceiveAndDelete");
        return Err(invalid(text));
    }
    let cap = duration(options.max_auto_lock_renew_duration, 3600);
    Ok(Settling {
        rules,
        atomic: shape.atomic,
        has_unit_of_work: shape.has_unit_of_work,
        is_timed: is_on(options.auto_prefetch),
        renewal_cap: (!cap.is_zero()).then_some(cap),
    })
}

fn retry(options: &Options, shape: &Shape) -> Result<Retry, Error> {
    let (later, at_once) = (options.then_retry.iter().flatten(), is_on(options.abandon_at_once));
    let Some(settings) = options.retry else {
        refuse([("then_retry needs retry(..) for the first attempts", later.count() > 0)])?;
        return Ok(if at_once { Retry::AtOnce } else { Retry::BackOff });
    };
    refuse([("abandon_at_once cannot go with retry; choose one", at_once)])?;
    let policy = settings.try_into().map_err(|fault| invalid(fault).context("retry"))?;
    let retry = Retry::Policies([policy].into_iter().chain(later.copied()).collect());
    retry.fault().map_or(Ok(()), |fault| Err(invalid(fault)))?;
    let why_no_copy = first([
        ("the copy would lose its place in its session's order", shape.sessions),
        ("nothing can be sent to a dead-letter queue", shape.entity.is_dead_letter_queue()),
        (
            "without a retry_queue the topic would hand the copy to every subscription",
            shape.entity.subscription_name().is_some() && options.retry_queue.is_none(),
        ),
    ]);
    match why_no_copy.filter(|_| retry.reschedules()) {
        Some(why) => Err(invalid(format!(
            "retry: a rescheduled retry sends a copy, and {why}; use RetryPolicy::in_place() or RetryPolicy::parked()"
        ))),
        None => Ok(retry),
    }
}

fn retry_queue(options: &Options, shape: &Shape, rules: &Rules) -> Result<Option<Entity>, Error> {
    let Some(queue) = options.retry_queue.as_deref().map(Entity::from) else {
        return Ok(None);
    };
    refuse([
        (
            "retry_queue: a copy would lose its place in its session's order; use RetryPolicy::parked()",
            shape.sessions,
        ),
        (
            "retry_queue is for a subscription: a queue's copies wait in that queue",
            shape.entity.subscription_name().is_none() || rules.in_dead_letter_queue,
        ),
        (
            "retry_queue needs a lock, so it cannot go with ReceiveMode::ReceiveAndDelete",
            rules.holder == Holder::Deleted,
        ),
        (
            "retry_queue must name a queue",
            queue.subscription_name().is_some()
                || queue.is_dead_letter_queue()
                || queue.name().eq_ignore_ascii_case(shape.entity.name()),
        ),
    ])?;
    Ok(Some(queue))
}

fn failures(options: &Options, rules: &Rules) -> Result<Failures, Error> {
    let backs_off = settles(rules) && !matches!(rules.retry, Retry::AtOnce);
    let own_trigger = options.circuit_breaker.map(|breaker| breaker.trigger(backs_off));
    let own_trigger = own_trigger.transpose().map_err(invalid)?;
    Ok(Failures {
        max_parked: count("max_parked", options.max_parked.unwrap_or(1000), 1)?,
        trigger: own_trigger.or(backs_off.then_some(FIVE_IN_A_ROW)),
        grace: rules.retry.grace(),
        has_policy: options.retry.is_some(),
    })
}

fn intake(options: &Options, shape: &Shape) -> Result<IntakeKind, Error> {
    if !shape.sessions {
        let set = first([
            ("max_concurrent_sessions", options.max_concurrent_sessions.is_some()),
            ("session_idle_timeout", options.session_idle_timeout.is_some()),
            ("max_messages_per_session_turn", options.max_messages_per_session_turn.is_some()),
            ("session_ids", options.session_ids.is_some()),
            ("on_session_open or on_session_close", shape.has_session_hooks),
        ]);
        return match set {
            Some(name) => Err(invalid(format!("{name} needs client.session_processor(..)"))),
            None => Ok(IntakeKind::Plain { has_retry_queue: options.retry_queue.is_some() }),
        };
    }
    let (mut ids, mut seen) = (options.session_ids.clone(), HashSet::new());
    ids.iter_mut().for_each(|ids| ids.retain(|id| seen.insert(id.clone())));
    let unfit = |id: &String| !(1..=MAX_SESSION_ID_CHARS).contains(&id.chars().count());
    let max_messages_per_turn = options.max_messages_per_session_turn.unwrap_or(100);
    refuse([
        ("session_ids must name at least one session", ids.as_ref().is_some_and(Vec::is_empty)),
        ("session_ids: an id must have from 1 to 128 characters", seen.iter().any(unfit)),
        ("max_messages_per_session_turn must not be zero", max_messages_per_turn == 0),
        (
            "session_processor: a dead-letter queue has no sessions; use client.processor(..)",
            shape.entity.is_dead_letter_queue(),
        ),
    ])?;
    let max_concurrent = options.max_concurrent_sessions.unwrap_or(1);
    Ok(IntakeKind::Sessions(Sessions {
        max_concurrent: count("max_concurrent_sessions", max_concurrent, 1)?,
        idle_timeout: interval("session_idle_timeout", options.session_idle_timeout, 1)?,
        max_messages_per_turn,
        ids,
        has_hooks: shape.has_session_hooks,
    }))
}

fn prefetch(options: &Options, is_peek_lock: bool) -> Result<Prefetch, Error> {
    let fixed = count("prefetch_count", options.prefetch_count.unwrap_or(0), 0)?;
    if !is_on(options.auto_prefetch) {
        refuse([("max_prefetch_bytes needs auto_prefetch", options.max_prefetch_bytes.is_some())])?;
        return Ok(Prefetch::Count(fixed));
    }
    let max_bytes = options.max_prefetch_bytes.unwrap_or(64 << 20);
    refuse([
        ("max_prefetch_bytes must not be zero", max_bytes == 0),
        ("auto_prefetch cannot go with prefetch_count; choose one", fixed > 0),
        (
            "auto_prefetch times settlements, and ReceiveMode::ReceiveAndDelete has none; \
             use prefetch_count",
            !is_peek_lock,
        ),
    ])?;
    Ok(Prefetch::Auto { max_bytes })
}

fn batch(flow: &Flow) -> Result<(), Error> {
    let Some(Batch { max_messages, max_wait }) = flow.batch else {
        return Ok(());
    };
    count("process_batch: max_messages", max_messages, 1)?;
    let held = max_messages.saturating_mul(flow.concurrency);
    count("process_batch: max_messages times max_concurrent_calls", held, 1)?;
    refuse([(
        "process_batch: max_wait must be shorter than max_auto_lock_renew_duration, \
         after which a waiting message is released",
        flow.longest_wait.is_some_and(|longest| max_wait >= longest),
    )])
}

fn calls(options: &Options, shape: &Shape, rules: &Rules) -> Result<Calls, Error> {
    let timeout = options.handler_timeout.map(|timeout| timeout.0);
    let asks_to_split = is_on(options.split_failed_batches);
    refuse([
        ("handler_timeout must not be zero", timeout == Some(Duration::ZERO)),
        ("split_failed_batches needs process_batch", asks_to_split && shape.batch.is_none()),
    ])?;
    let splits = asks_to_split || settles(rules);
    Ok(Calls {
        timeout,
        // An open transaction would hold up the consumer that has the message by now.
        cancel_on_lock_loss: is_on(options.cancel_on_lock_loss) || shape.has_unit_of_work,
        form: shape.batch.map_or(Form::Single, |_| Form::Batch { splits }),
    })
}

/// Whether the processor settles by the handler's result.
fn settles(rules: &Rules) -> bool {
    rules.auto_complete && rules.holder != Holder::Deleted
}

fn is_on(switch: Option<bool>) -> bool {
    switch.unwrap_or(false)
}

fn count(name: &str, count: usize, least: usize) -> Result<usize, Error> {
    match (least..=MAX_MESSAGES_HELD).contains(&count) {
        true => Ok(count),
        false => {
            Err(invalid(format!("{name} must be from {least} to {MAX_MESSAGES_HELD}, not {count}")))
        }
    }
}

fn duration(setting: Option<DurationSetting>, default_seconds: u64) -> Duration {
    setting.map_or(Duration::from_secs(default_seconds), |setting| setting.0)
}

fn interval(
    name: &str,
    setting: Option<DurationSetting>,
    default_seconds: u64,
) -> Result<Duration, Error> {
    match duration(setting, default_seconds) {
        Duration::ZERO => Err(invalid(format!("{name} must not be zero"))),
        interval => Ok(interval),
    }
}

fn first<const N: usize>(cases: [(&str, bool); N]) -> Option<&str> {
    cases.into_iter().find_map(|(text, holds)| holds.then_some(text))
}

fn refuse<const N: usize>(cases: [(&str, bool); N]) -> Result<(), Error> {
    first(cases).map_or(Ok(()), |text| Err(invalid(text)))
}

pub(crate) fn invalid(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfiguration, text)
}
