//! Turning a value into another type, as .NET's `Convert` does.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use servicebus_message::Value;
use servicebus_message::time::{from_unix_millis, to_ticks, to_unix_millis};

use super::decimal;
use crate::clock::parse_duration;

pub(super) const TICKS_PER_MILLI: i64 = 10_000;
const TICKS_PER_SECOND: u64 = 10_000_000;

/// The kind of a value, for an error.
pub(super) fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::String(_) | Value::Symbol(_) => "a text",
        Value::Char(_) => "a character",
        Value::Uuid(_) => "a Guid",
        Value::Timestamp(_) | Value::DateTimeOffset(_) => "a time",
        Value::TimeSpan(_) => "a time span",
        Value::Uri(_) => "a URI",
        Value::Binary(_) => "a binary",
        _ if float(value).is_some() => "a number",
        _ => "a compound value",
    }
}

pub(super) fn integer(value: &Value) -> Option<i128> {
    match *value {
        Value::U64(number) => Some(number.into()),
        _ => value.as_i64().map(i128::from),
    }
}

/// A number of any type.
pub(super) fn float(value: &Value) -> Option<f64> {
    match *value {
        Value::Decimal32(bytes) => Some(decimal::to_f64(bytes)),
        Value::Decimal64(bytes) => Some(decimal::to_f64(bytes)),
        Value::Decimal128(bytes) => Some(decimal::to_f64(bytes)),
        _ => value.as_f64(),
    }
}

/// A string or a symbol. A URI is no text to Azure.
pub(super) fn as_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|_| !matches!(value, Value::Uri(_)))
}

/// Any value as text.
pub(super) fn to_text(value: &Value) -> String {
    match value {
        Value::Bool(true) => "True".to_owned(),
        Value::Bool(false) => "False".to_owned(),
        Value::Decimal32(_) | Value::Decimal64(_) | Value::Decimal128(_) => {
            float(value).unwrap_or(f64::NAN).to_string()
        }
        Value::TimeSpan(ticks) => span_text(*ticks),
        _ => match value.as_time() {
            Some(time) => Timestamp::try_from(time).unwrap_or(Timestamp::MAX).to_string(),
            None => value.to_string(),
        },
    }
}

/// `[-][d.]hh:mm:ss[.fffffff]`
fn span_text(ticks: i64) -> String {
    let (seconds, fraction) =
        (ticks.unsigned_abs() / TICKS_PER_SECOND, ticks.unsigned_abs() % TICKS_PER_SECOND);
    let sign = if ticks < 0 { "-" } else { "" };
    let days = if seconds < 86_400 { String::new() } else { format!("{}.", seconds / 86_400) };
    let fraction = if fraction == 0 { String::new() } else { format!(".{fraction:07}") };
    let (hours, minutes) = (seconds / 3600 % 24, seconds / 60 % 60);
    format!("{sign}{days}{hours:02}:{minutes:02}:{:02}{fraction}", seconds % 60)
}

/// `value` in the type that `model` has. Null fits every type, and every type fits a null.
pub(super) fn to_type_of(model: &Value, value: Value) -> Result<Value, String> {
    if *model == Value::Null || value == Value::Null {
        return Ok(value);
    }
    convert(model, &value)
        .ok_or_else(|| format!("{} does not fit its type, which is {}", kind(&value), kind(model)))
}

fn convert(model: &Value, value: &Value) -> Option<Value> {
    let text = as_text(value).map(str::trim);
    let real = || match value {
        Value::Bool(flag) => Some(f64::from(*flag)),
        _ => float(value).or_else(|| text?.parse().ok()),
    };
    let whole = || match text {
        Some(text) => text.parse().ok(),
        None => integer(value).or_else(|| {
            Some(real().filter(|number| number.is_finite())?.round_ties_even() as i128)
        }),
    };
    Some(match model {
        Value::String(_) => Value::String(to_text(value)),
        Value::Symbol(_) => Value::Symbol(to_text(value)),
        Value::Bool(_) => Value::Bool(match text {
            Some(text) => text.to_ascii_lowercase().parse().ok()?,
            None => real()? != 0.0,
        }),
        Value::U8(_) => Value::U8(whole()?.try_into().ok()?),
        Value::U16(_) => Value::U16(whole()?.try_into().ok()?),
        Value::U32(_) => Value::U32(whole()?.try_into().ok()?),
        Value::U64(_) => Value::U64(whole()?.try_into().ok()?),
        Value::I8(_) => Value::I8(whole()?.try_into().ok()?),
        Value::I16(_) => Value::I16(whole()?.try_into().ok()?),
        Value::I32(_) => Value::I32(whole()?.try_into().ok()?),
        Value::I64(_) => Value::I64(whole()?.try_into().ok()?),
        Value::F32(_) => Value::F32(real()? as f32),
        Value::F64(_) => Value::F64(real()?),
        Value::Decimal32(_) => Value::Decimal32(decimal::from_f64(real()?)?),
        Value::Decimal64(_) => Value::Decimal64(decimal::from_f64(real()?)?),
        Value::Decimal128(_) => Value::Decimal128(decimal::from_f64(real()?)?),
        Value::Timestamp(_) => Value::Timestamp(to_unix_millis(time(value)?)),
        Value::DateTimeOffset(_) => Value::DateTimeOffset(to_ticks(time(value)?)),
        _ if kind(model) == kind(value) => value.clone(),
        Value::Char(_) => Value::Char(as_text(value)?.parse().ok()?),
        Value::Uuid(_) => Value::Uuid(text?.parse().ok()?),
        Value::Uri(_) => Value::Uri(text?.to_owned()),
        Value::TimeSpan(_) => parse_duration(text?)?.into(),
        _ => return None,
    })
}

/// A time, or its text in ISO 8601. One without a zone is in UTC.
fn time(value: &Value) -> Option<SystemTime> {
    value.as_time().or_else(|| {
        let text = as_text(value)?.trim();
        let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
        Some(from_unix_millis(text.parse::<Timestamp>().or_else(in_utc).ok()?.as_millisecond()))
    })
}
