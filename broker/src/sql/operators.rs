//! Comparing and computing. Types that do not go together are an error, as they are in C#.

use std::cmp::Ordering;

use servicebus_message::Value;
use servicebus_message::time::to_unix_millis;

use super::convert::{TICKS_PER_MILLI, as_text, float, integer, kind, to_text};
use super::{Arithmetic, Comparison};

/// Joined text may be as long as a property, and no longer.
const MAX_TEXT: usize = 32 * 1024;

/// Whether two values are equal, with no conversion but between numbers, and no error.
pub(crate) fn is_same(left: &Value, right: &Value) -> bool {
    match (order(left, right), as_text(left).zip(as_text(right))) {
        (Some(order), _) => order == Some(Ordering::Equal),
        (_, Some((left, right))) => left == right,
        _ => left == right,
    }
}

/// None unless both are numbers, times or time spans. The inner `None` is for a NaN.
fn order(left: &Value, right: &Value) -> Option<Option<Ordering>> {
    if let (Value::TimeSpan(left), Value::TimeSpan(right)) = (left, right) {
        Some(left.partial_cmp(right))
    } else if let Some((left, right)) = left.as_time().zip(right.as_time()) {
        Some(left.partial_cmp(&right))
    } else if let Some((left, right)) = integer(left).zip(integer(right)) {
        Some(left.partial_cmp(&right))
    } else {
        Some(float(left)?.partial_cmp(&float(right)?))
    }
}

fn equals(left: &Value, right: &Value) -> Result<bool, String> {
    match (left, right) {
        (Value::Uuid(id), other) | (other, Value::Uuid(id)) if let Some(text) = as_text(other) => {
            let parsed = text.trim().parse::<uuid::Uuid>();
            Ok(*id == parsed.map_err(|_| "a Guid is compared with a text that is no Guid")?)
        }
        _ if kind(left) == kind(right) || [left, right].contains(&&Value::Null) => {
            Ok(is_same(left, right))
        }
        _ => Err(format!("{} can't be compared with {}", kind(left), kind(right))),
    }
}

impl Comparison {
    /// Whether it holds, which is unknown for the order of a null.
    pub(super) fn holds(self, left: &Value, right: &Value) -> Result<Option<bool>, String> {
        let test = match self {
            Self::Equal => return equals(left, right).map(Some),
            Self::NotEqual => return equals(left, right).map(|is_equal| Some(!is_equal)),
            _ if [left, right].contains(&&Value::Null) => return Ok(None),
            Self::Less => Ordering::is_lt,
            Self::LessOrEqual => Ordering::is_le,
            Self::Greater => Ordering::is_gt,
            Self::GreaterOrEqual => Ordering::is_ge,
        };
        let order = order(left, right)
            .ok_or_else(|| format!("{} and {} have no order", kind(left), kind(right)))?;
        Ok(Some(order.is_some_and(test)))
    }
}

impl Arithmetic {
    pub(super) fn apply(self, left: &Value, right: &Value) -> Result<Value, String> {
        if [left, right].contains(&&Value::Null) {
            Ok(Value::Null)
        } else if self == Self::Add && as_text(left).or(as_text(right)).is_some() {
            let joined = to_text(left) + &to_text(right);
            let fitting = (joined.len() <= MAX_TEXT).then_some(Value::String(joined));
            fitting.ok_or_else(|| format!("joined text is over {MAX_TEXT} bytes"))
        } else if let Some((a, b)) = integer(left).zip(integer(right)) {
            let result = self.on_integers(a, b).and_then(|result| match (left, right) {
                _ if is_narrow(left) && is_narrow(right) => result.try_into().map(Value::I32).ok(),
                _ => result.try_into().map(Value::I64).ok(),
            });
            result.ok_or_else(|| "a division by zero or an overflow".to_owned())
        } else if let Some((a, b)) = float(left).zip(float(right)) {
            Ok(Value::F64(self.on_floats(a, b)))
        } else {
            self.on_times(left, right)
                .ok_or_else(|| format!("it can't compute with {} and {}", kind(left), kind(right)))
        }
    }

    fn on_integers(self, a: i128, b: i128) -> Option<i128> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide => a.checked_div(b),
            Self::Remainder => a.checked_rem(b),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder => a % b,
        }
    }

    fn on_times(self, left: &Value, right: &Value) -> Option<Value> {
        let millis = |value: &Value| value.as_time().map(to_unix_millis);
        let shift = |a: i64, b: i64| match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            _ => None,
        };
        match (left, right) {
            (&Value::TimeSpan(a), &Value::TimeSpan(b)) => shift(a, b).map(Value::TimeSpan),
            (time, &Value::TimeSpan(ticks)) => {
                shift(millis(time)?, ticks / TICKS_PER_MILLI).map(Value::Timestamp)
            }
            _ if self == Self::Subtract => {
                Some(Value::TimeSpan((millis(left)? - millis(right)?) * TICKS_PER_MILLI))
            }
            _ => None,
        }
    }
}

/// C# computes with these as 32-bit integers.
fn is_narrow(value: &Value) -> bool {
    matches!(value, Value::I8(_) | Value::I16(_) | Value::I32(_) | Value::U8(_) | Value::U16(_))
}
