//! The values that filters work on.

use std::cmp::Ordering;

use servicebus_amqp_proto::codec::{Item, encoded};
use uuid::Uuid;

use super::Operator;

/// Joined text may be as long as a property, and no longer.
const MAX_TEXT: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scalar {
    /// Also "unknown", the third truth value.
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    Uuid(Uuid),
    Time(i64),
    /// Any other type, encoded. It can be copied, and tested for equality.
    Other(Vec<u8>),
}

impl Scalar {
    pub fn read(field: Item<'_>) -> Self {
        let Some(field) = field.present() else {
            return Self::Null;
        };
        if field.described().is_some() {
            return Self::Other(field.raw().to_vec());
        }
        (field.as_str().map(|text| Self::Text(text.to_owned())))
            .or(field.as_bool().map(Self::Boolean))
            .or(field.integer().map(Self::Integer))
            .or(field.integer().map(|large: u64| Self::Float(large as f64)))
            .or(field.as_float().map(Self::Float))
            .or(field.as_uuid().map(Self::Uuid))
            .or(field.as_timestamp().map(Self::Time))
            .unwrap_or_else(|| Self::Other(field.raw().to_vec()))
    }

    pub fn encode(&self) -> Vec<u8> {
        encoded(|writer| {
            match self {
                Self::Null => writer.null(),
                Self::Boolean(value) => writer.boolean(*value),
                Self::Integer(value) => writer.long(*value),
                Self::Float(value) => writer.double(*value),
                Self::Text(value) => writer.string(value),
                Self::Uuid(value) => writer.uuid(*value),
                Self::Time(value) => writer.timestamp(*value),
                Self::Other(bytes) => writer.raw(bytes),
            };
        })
    }

    pub fn truth(&self) -> Option<bool> {
        match self {
            Self::Boolean(value) => Some(*value),
            _ => None,
        }
    }

    pub fn from_truth(truth: Option<bool>) -> Self {
        truth.map_or(Self::Null, Self::Boolean)
    }

    fn float(&self) -> Option<f64> {
        match self {
            Self::Integer(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// None for null, and for values of types that do not compare.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) | (Self::Time(a), Self::Time(b)) => Some(a.cmp(b)),
            (Self::Boolean(a), Self::Boolean(b)) => Some(a.cmp(b)),
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(b)),
            (Self::Uuid(a), Self::Uuid(b)) => Some(a.cmp(b)),
            (Self::Other(a), Self::Other(b)) => Some(a.cmp(b)),
            _ => self.float()?.partial_cmp(&other.float()?),
        }
    }

    pub fn combine(self, operator: Operator, right: Self) -> Result<Self, String> {
        let holds = |test: fn(Ordering) -> bool| self.compare(&right).map(test);
        // The value that decides an OR is true, and the one that decides an AND is false.
        let decided_by = |decisive: bool| match (self.truth(), right.truth()) {
            (a, b) if a == Some(decisive) || b == Some(decisive) => Some(decisive),
            (a, b) => a.and(b),
        };
        Ok(Self::from_truth(match operator {
            Operator::Or => decided_by(true),
            Operator::And => decided_by(false),
            Operator::Equal => holds(Ordering::is_eq),
            Operator::NotEqual => holds(Ordering::is_ne),
            Operator::Less => holds(Ordering::is_lt),
            Operator::LessOrEqual => holds(Ordering::is_le),
            Operator::Greater => holds(Ordering::is_gt),
            Operator::GreaterOrEqual => holds(Ordering::is_ge),
            Operator::Add => return self.add(right),
            Operator::Subtract => return self.calculate(right, i64::checked_sub, |a, b| a - b),
            Operator::Multiply => return self.calculate(right, i64::checked_mul, |a, b| a * b),
            Operator::Divide => return self.calculate(right, i64::checked_div, |a, b| a / b),
            Operator::Remainder => return self.calculate(right, i64::checked_rem, |a, b| a % b),
        }))
    }

    fn add(self, right: Self) -> Result<Self, String> {
        match (self, right) {
            (Self::Text(a), Self::Text(b)) if a.len() + b.len() <= MAX_TEXT => {
                Ok(Self::Text(a + &b))
            }
            (Self::Text(_), Self::Text(_)) => Err(format!("joined text is over {MAX_TEXT} bytes")),
            (left, right) => left.calculate(right, i64::checked_add, |a, b| a + b),
        }
    }

    fn calculate(
        self,
        right: Self,
        on_integers: fn(i64, i64) -> Option<i64>,
        on_floats: fn(f64, f64) -> f64,
    ) -> Result<Self, String> {
        match (&self, &right) {
            (Self::Null, _) | (_, Self::Null) => Ok(Self::Null),
            (&Self::Integer(a), &Self::Integer(b)) => (on_integers(a, b).map(Self::Integer))
                .ok_or_else(|| "a division by zero or an overflow".to_owned()),
            _ => (self.float().zip(right.float()))
                .map(|(a, b)| Self::Float(on_floats(a, b)))
                .ok_or_else(|| "arithmetic on something that is not a number".to_owned()),
        }
    }
}
