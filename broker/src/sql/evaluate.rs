//! Running filters and actions on a message.

use servicebus_message::Value;

use super::convert::{as_text, to_text};
use super::like::like;
use super::property::change;
use super::{Comparison, Expression, Operator, Property, Statement};
use crate::entities::content::random_uuid;
use crate::entities::stored::StoredMessage;

const MAX_PATTERN: usize = 1024;

/// A value, "unknown", or why there is neither.
type Evaluated = Result<Option<Value>, String>;

impl Expression {
    /// Whether the condition holds, if that is known.
    pub fn test(&self, message: &StoredMessage) -> Result<Option<bool>, String> {
        Ok(self.evaluate(message)?.and_then(|value| value.as_bool()))
    }

    fn evaluate(&self, message: &StoredMessage) -> Evaluated {
        let truth = match self {
            Self::Constant(value) => return Ok(Some(value.clone())),
            Self::Property(property) => return Ok(property.read(message)),
            Self::Lookup(name) => return look_up(name.evaluate(message)?, message),
            Self::NewId => return Ok(Some(random_uuid().into())),
            Self::Binary(left, operator, right) => return operator.apply(left, right, message),
            Self::Exists(property) => Some(property.read(message).is_some()),
            Self::Not(inner) => inner.test(message)?.map(|truth| !truth),
            Self::IsNull(inner) => {
                Some(inner.evaluate(message)?.unwrap_or_default() == Value::Null)
            }
            Self::In(value, items) => is_among(value, items, message)?,
            Self::Like(parts) => is_like(parts, message)?,
        };
        Ok(truth.map(Value::Bool))
    }
}

impl Operator {
    /// From left to right, and no further than is needed: what is skipped can't fail.
    fn apply(self, left: &Expression, right: &Expression, message: &StoredMessage) -> Evaluated {
        let left = left.evaluate(message)?;
        // The value that decides an OR is true, and the one that decides an AND is false.
        let decided_by = |decisive: bool| -> Evaluated {
            let left = left.as_ref().and_then(Value::as_bool);
            let right = if left == Some(decisive) { left } else { right.test(message)? };
            Ok(if right == Some(decisive) { right } else { left.and(right) }.map(Value::Bool))
        };
        let operands = || -> Result<_, String> {
            Ok(if let Some(left) = &left { Some(left).zip(right.evaluate(message)?) } else { None })
        };
        match self {
            Self::Or => decided_by(true),
            Self::And => decided_by(false),
            Self::Compare(comparison) => match operands()? {
                Some((left, right)) => Ok(comparison.holds(left, &right)?.map(Value::Bool)),
                None => Ok(None),
            },
            Self::Calculate(arithmetic) => {
                operands()?.map(|(left, right)| arithmetic.apply(left, &right)).transpose()
            }
        }
    }
}

fn look_up(name: Option<Value>, message: &StoredMessage) -> Evaluated {
    let Some(name) = name.as_ref().and_then(as_text) else {
        return Ok(None);
    };
    let property = match name.split_once('.') {
        Some((scope, rest)) if scope.eq_ignore_ascii_case("sys") => {
            Property::system(rest).ok_or("there is no such system property")?
        }
        Some((scope, rest)) if scope.eq_ignore_ascii_case("user") => {
            Property::User(rest.to_owned())
        }
        _ => Property::User(name.to_owned()),
    };
    Ok(property.read(message))
}

fn is_among(
    value: &Expression,
    items: &[Expression],
    message: &StoredMessage,
) -> Result<Option<bool>, String> {
    let Some(value) = value.evaluate(message)? else {
        return Ok(None);
    };
    let mut otherwise = Some(false);
    for item in items {
        match item.evaluate(message)? {
            Some(item) if Comparison::Equal.holds(&value, &item)? == Some(true) => {
                return Ok(Some(true));
            }
            Some(_) => {}
            None => otherwise = None,
        }
    }
    Ok(otherwise)
}

fn is_like(parts: &[Expression; 3], message: &StoredMessage) -> Result<Option<bool>, String> {
    let [text, pattern, escape] = parts.each_ref().map(|part| part.evaluate(message));
    let (Some(text), Some(pattern), Some(escape)) = (text?, pattern?, escape?) else {
        return Ok(None);
    };
    if text == Value::Null || pattern == Value::Null {
        return Ok(Some(false));
    }
    let pattern = to_text(&pattern);
    if pattern.chars().nth(MAX_PATTERN).is_some() {
        return Err(format!("a pattern is longer than {MAX_PATTERN} characters"));
    }
    let escape = as_text(&escape).and_then(|escape| escape.chars().next());
    Ok(Some(like(&to_text(&text), &pattern, escape)))
}

impl Statement {
    pub fn apply(&self, message: &mut StoredMessage) -> Result<(), String> {
        match self {
            Self::Set(target, value) => {
                let value = value.evaluate(message)?.unwrap_or_default();
                target.set(message, value)
            }
            Self::Remove(name) => change(message, name, None),
        }
    }
}
