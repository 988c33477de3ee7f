//! A processor's options, as a settings file or the environment gives them.

use serde::Deserialize;
use servicebus_settlement::{DurationSetting, ReceiveMode, RetryPolicy};

use crate::{CircuitBreaker, ProcessorBuilder};

/// The options of a [`ProcessorBuilder`], read by serde and given to
/// [`options`](ProcessorBuilder::options).
///
/// Each has the name of the builder's method, and may be left out. A method that takes nothing is
/// `true` or `false` here, and `disable_auto_complete()` is `auto_complete = false`. A duration is a
/// text such as `"30s"`, and `then_retry` is a list. An unknown name is an error.
///
/// ```
/// use servicebus_processor::{BoxError, ProcessorBuilder, ProcessorOptions};
///
/// fn configure(builder: ProcessorBuilder) -> Result<ProcessorBuilder, BoxError> {
///     let options: ProcessorOptions = serde_json::from_str(
///         r#"{"max_concurrent_calls": 16, "retry": {"kind": "parked", "max_delay": "5m"}}"#,
///     )?;
///     Ok(builder.options(options))
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a processor's options")]
pub struct ProcessorOptions {
    max_concurrent_calls: Option<usize>,
    prefetch_count: Option<usize>,
    auto_prefetch: Option<bool>,
    max_prefetch_bytes: Option<usize>,
    receive_mode: Option<ReceiveMode>,
    auto_complete: Option<bool>,
    max_auto_lock_renew_duration: Option<DurationSetting>,
    drain_timeout: Option<DurationSetting>,
    monitor_interval: Option<DurationSetting>,
    idle_probe_interval: Option<DurationSetting>,
    handler_timeout: Option<DurationSetting>,
    cancel_on_lock_loss: Option<bool>,
    max_messages: Option<usize>,
    retry: Option<RetryPolicy>,
    then_retry: Option<Vec<RetryPolicy>>,
    retry_queue: Option<String>,
    max_parked: Option<usize>,
    split_failed_batches: Option<bool>,
    circuit_breaker: Option<CircuitBreaker>,
    max_concurrent_sessions: Option<usize>,
    session_idle_timeout: Option<DurationSetting>,
    max_messages_per_session_turn: Option<usize>,
    session_ids: Option<Vec<String>>,
}

impl ProcessorBuilder {
    /// Sets the options that `options` names, and leaves the others as they are.
    ///
    /// So calls before this one are defaults that settings can change, and calls after it are fixed.
    pub fn options(mut self, options: ProcessorOptions) -> Self {
        macro_rules! set {
            ($($name:ident),* => |$value:ident| $converted:expr) => {$(
                if let Some($value) = options.$name {
                    self.options.$name = $converted;
                }
            )*};
        }
        set!(prefetch_count, auto_prefetch, receive_mode, auto_complete => |value| value);
        set!(cancel_on_lock_loss, split_failed_batches => |value| value);
        set!(max_concurrent_calls, max_prefetch_bytes, max_messages => |value| Some(value));
        set!(retry, max_parked, circuit_breaker => |value| Some(value));
        set!(max_concurrent_sessions, max_messages_per_session_turn => |value| Some(value));
        set!(max_auto_lock_renew_duration, drain_timeout => |duration| duration.0);
        set!(monitor_interval, idle_probe_interval => |duration| duration.0);
        set!(handler_timeout, session_idle_timeout => |duration| Some(duration.0));
        set!(retry_queue => |name| Some(name.into()));
        if let Some(tiers) = options.then_retry {
            self.options.later_tiers = tiers;
        }
        options.session_ids.into_iter().fold(self, Self::session_ids)
    }
}
