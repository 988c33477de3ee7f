//! A processor's options, as a settings file or the environment gives them.

use serde::{Deserialize, Deserializer, de};
use servicebus_message::redacted;
use servicebus_settlement::{DurationSetting, ReceiveMode, RetryPolicy, RetrySettings};

use super::CircuitBreaker;

/// The options of a [`ProcessorBuilder`](crate::ProcessorBuilder), read by serde and given to
/// [`options`](crate::ProcessorBuilder::options).
///
/// Each has the name of the builder's method, and may be left out. A method that takes nothing is
/// `true` or `false` here, and `disable_auto_complete()` is `auto_complete = false`. A duration is a
/// text such as `"30s"`, and `then_retry` is a list. An unknown name is an error. Within `retry` and
/// `circuit_breaker` too, only the values that are named change. A list is replaced whole.
///
/// `receive_mode` is `peek_lock` or `receive_and_delete`. [`RetryPolicy`] and [`CircuitBreaker`]
/// give the forms of `retry` and `circuit_breaker`.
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessorOptions(pub(crate) Options);

/// An error names its setting, since some loaders give only the name of the whole table.
impl<'de> Deserialize<'de> for ProcessorOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let options = serde_path_to_error::deserialize(deserializer);
        options.map(Self).map_err(|error| de::Error::custom(redacted(&error.to_string())))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of a processor's options")]
pub(crate) struct Options {
    pub(crate) max_concurrent_calls: Option<usize>,
    pub(crate) prefetch_count: Option<usize>,
    pub(crate) auto_prefetch: Option<bool>,
    pub(crate) max_prefetch_bytes: Option<usize>,
    pub(crate) receive_mode: Option<ReceiveMode>,
    pub(crate) auto_complete: Option<bool>,
    pub(crate) max_auto_lock_renew_duration: Option<DurationSetting>,
    pub(crate) drain_timeout: Option<DurationSetting>,
    pub(crate) monitor_interval: Option<DurationSetting>,
    pub(crate) idle_probe_interval: Option<DurationSetting>,
    pub(crate) handler_timeout: Option<DurationSetting>,
    pub(crate) cancel_on_lock_loss: Option<bool>,
    pub(crate) max_messages: Option<usize>,
    pub(crate) abandon_at_once: Option<bool>,
    pub(crate) retry: Option<RetrySettings>,
    pub(crate) then_retry: Option<Vec<RetryPolicy>>,
    pub(crate) retry_queue: Option<String>,
    pub(crate) max_parked: Option<usize>,
    pub(crate) split_failed_batches: Option<bool>,
    pub(crate) circuit_breaker: Option<CircuitBreaker>,
    pub(crate) max_concurrent_sessions: Option<usize>,
    pub(crate) session_idle_timeout: Option<DurationSetting>,
    pub(crate) max_messages_per_session_turn: Option<usize>,
    pub(crate) session_ids: Option<Vec<String>>,
}

impl Options {
    /// Takes over the options that `other` names.
    pub(crate) fn merge(&mut self, other: Self) {
        let retry = other.retry.map(|it| it.over(self.retry.unwrap_or_default())).or(self.retry);
        let breaker =
            other.circuit_breaker.map(|it| it.over(self.circuit_breaker.unwrap_or_default()));
        // As one literal, so that the compiler finds a setting that is left out.
        macro_rules! merged {
            ($($name:ident)*) => {
                Self {
                    $($name: other.$name.or(self.$name.take()),)*
                    retry,
                    circuit_breaker: breaker.or(self.circuit_breaker),
                }
            };
        }
        *self = merged! {
            max_concurrent_calls prefetch_count auto_prefetch max_prefetch_bytes max_messages
            receive_mode auto_complete max_auto_lock_renew_duration drain_timeout monitor_interval
            idle_probe_interval handler_timeout cancel_on_lock_loss abandon_at_once then_retry
            retry_queue max_parked split_failed_batches max_concurrent_sessions session_idle_timeout
            max_messages_per_session_turn session_ids
        };
    }
}
