//! Running filters and actions on a message.

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use servicebus_amqp_proto::codec::encoded;

use super::like::like;
use super::{Expression, Operator, Property, Scalar, Statement};
use crate::clock::millis;
use crate::entities::content::random_uuid;
use crate::entities::content::{PropertyChange, slot};
use crate::entities::store::Stored;

const MAX_PATTERN: usize = 1024;

impl Expression {
    pub fn evaluate(&self, message: &Stored) -> Result<Scalar, String> {
        Ok(match self {
            Self::Constant(value) => value.clone(),
            Self::Property(property) => property.read(message).unwrap_or(Scalar::Null),
            Self::Lookup(name) => look_up(name.evaluate(message)?, message)?,
            Self::NewId => Scalar::Uuid(random_uuid()),
            Self::Exists(property) => Scalar::Boolean(property.read(message).is_some()),
            Self::Not(inner) => {
                Scalar::from_truth(inner.evaluate(message)?.truth().map(|truth| !truth))
            }
            Self::IsNull(inner) => Scalar::Boolean(inner.evaluate(message)? == Scalar::Null),
            Self::In(value, items) => is_among(value.evaluate(message)?, items, message)?,
            Self::Like(text, pattern, escape) => {
                is_like(text.evaluate(message)?, pattern.evaluate(message)?, *escape)?
            }
            Self::Binary(left, operator, right) => match (left.evaluate(message)?, operator) {
                (decided @ Scalar::Boolean(false), Operator::And)
                | (decided @ Scalar::Boolean(true), Operator::Or) => decided,
                (left, _) => left.combine(*operator, right.evaluate(message)?)?,
            },
        })
    }
}

fn look_up(name: Scalar, message: &Stored) -> Result<Scalar, String> {
    let Scalar::Text(name) = name else {
        return Ok(Scalar::Null);
    };
    let property = match name.split_once('.') {
        Some((scope, rest)) if scope.eq_ignore_ascii_case("sys") => {
            Property::system(rest).ok_or("there is no such system property")?
        }
        Some((scope, rest)) if scope.eq_ignore_ascii_case("user") => {
            Property::User(rest.to_owned())
        }
        _ => Property::User(name),
    };
    Ok(property.read(message).unwrap_or(Scalar::Null))
}

fn is_among(value: Scalar, items: &[Expression], message: &Stored) -> Result<Scalar, String> {
    items.iter().try_fold(Scalar::Boolean(false), |found, item| {
        let order = value.compare(&item.evaluate(message)?);
        found.combine(Operator::Or, Scalar::from_truth(order.map(|order| order.is_eq())))
    })
}

fn is_like(text: Scalar, pattern: Scalar, escape: Option<char>) -> Result<Scalar, String> {
    match (text, pattern) {
        (_, Scalar::Text(pattern)) if pattern.chars().nth(MAX_PATTERN).is_some() => {
            Err(format!("a pattern is longer than {MAX_PATTERN} characters"))
        }
        (Scalar::Text(text), Scalar::Text(pattern)) => {
            Ok(Scalar::Boolean(like(&text, &pattern, escape)))
        }
        _ => Ok(Scalar::Null),
    }
}

impl Property {
    /// None if the message does not have it.
    fn read(&self, message: &Stored) -> Option<Scalar> {
        let content = &message.content;
        Some(match self {
            Self::User(name) => Scalar::read(content.application_property(name)?.1),
            Self::Slot(slot) => Scalar::read(content.property(*slot).present()?),
            Self::Annotation(key) => Scalar::read(content.annotations().get(key)?),
            Self::SequenceNumber => Scalar::Integer(message.sequence),
            Self::EnqueuedTime => Scalar::Time(message.enqueued_at),
            Self::DeliveryCount => Scalar::Integer(message.deliveries.into()),
            Self::Size => Scalar::Integer(content.size() as i64),
            Self::TimeToLive => Scalar::Integer(content.time_to_live?),
        })
    }
}

impl Statement {
    pub fn apply(&self, message: &mut Stored) -> Result<(), String> {
        let (target, value) = match self {
            Self::Remove(name) => return change(message, name, None),
            Self::Set(target, value) => (target, value.evaluate(message)?),
        };
        match (target, value) {
            (Property::User(name), value) => change(message, name, Some(value.encode())),
            (Property::TimeToLive, Scalar::Text(text)) => {
                let span = text.parse::<SignedDuration>().ok().filter(SignedDuration::is_positive);
                let span: Duration = span.ok_or("TimeToLive takes 'hh:mm:ss'")?.unsigned_abs();
                Arc::make_mut(&mut message.content).time_to_live = Some(millis(span));
                Ok(())
            }
            (&Property::Slot(slot), Scalar::Text(text)) => set_text(message, slot, &text),
            (&Property::Slot(slot), Scalar::Uuid(id)) => set_text(message, slot, &id.to_string()),
            (&Property::Slot(slot), Scalar::Null) if slot != slot::MESSAGE_ID => {
                Arc::make_mut(&mut message.content).set_property(slot, &Scalar::Null.encode());
                Ok(())
            }
            _ => Err("a system property can be set only to text".to_owned()),
        }
    }
}

fn set_text(message: &mut Stored, slot: usize, text: &str) -> Result<(), String> {
    let value = encoded(|writer| match slot {
        slot::CONTENT_TYPE => _ = writer.symbol(text),
        _ => _ = writer.string(text),
    });
    Arc::make_mut(&mut message.content).set_property(slot, &value);
    Ok(())
}

/// Names ignore case, so a property that exists keeps its spelling.
fn change(message: &mut Stored, name: &str, value: Option<Vec<u8>>) -> Result<(), String> {
    let name = message.content.application_property(name).map_or(name, |(known, _)| known);
    let changes = [PropertyChange { name: name.to_owned(), value }];
    (message.content.check_changes(&changes)).map_err(|_| "the properties grew too large")?;
    message.change(&changes);
    Ok(())
}
