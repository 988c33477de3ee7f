//! Retry policies and durations, as a settings file or the environment gives them.

use std::{fmt, time::Duration};

use serde::{Deserialize, Deserializer, de};

use crate::RetryPolicy;

/// A duration such as `"30s"`. A bare number is refused, since nothing says what it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationSetting(pub Duration);

impl DurationSetting {
    /// For serde's `deserialize_with`.
    pub fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Self::deserialize(deserializer).map(|setting| setting.0)
    }
}

impl<'de> Deserialize<'de> for DurationSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(DurationText)
    }
}

struct DurationText;

impl de::Visitor<'_> for DurationText {
    type Value = DurationSetting;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a duration with its unit, such as "500ms", "30s" or "1h 30m""#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        let duration = humantime::parse_duration(text).map(DurationSetting);
        duration.map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a retry policy: a table with a `kind`")]
pub(crate) struct RetrySettings {
    kind: Kind,
    max_attempts: Option<u32>,
    #[serde(default)]
    forever: bool,
    initial_delay: Option<DurationSetting>,
    max_delay: Option<DurationSetting>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    // The command spells it so.
    #[serde(alias = "in-place")]
    InPlace,
    Parked,
    Rescheduled,
}

impl TryFrom<RetrySettings> for RetryPolicy {
    type Error = &'static str;

    fn try_from(settings: RetrySettings) -> Result<Self, Self::Error> {
        let usual = match settings.kind {
            Kind::InPlace => Self::in_place(),
            Kind::Parked => Self::parked(),
            Kind::Rescheduled => Self::rescheduled(),
        };
        let policy = usual
            .initial_delay(settings.initial_delay.map_or(usual.initial_delay, |it| it.0))
            .max_delay(settings.max_delay.map_or(usual.max_delay, |it| it.0));
        match (settings.max_attempts, settings.forever) {
            (Some(_), true) => Err("a retry policy has `max_attempts` or `forever`, and not both"),
            (Some(attempts), false) => Ok(policy.max_attempts(attempts)),
            (None, true) => Ok(policy.forever()),
            (None, false) => Ok(policy),
        }
    }
}
