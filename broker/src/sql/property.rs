//! The properties of a message that rules read and set.

use std::sync::Arc;

use servicebus_amqp_proto::codec::encoded;
use servicebus_message::{Value, names};

use super::convert::{TICKS_PER_MILLI, to_text, to_type_of};
use crate::clock::END_OF_TIME;
use crate::description::CORRELATED;
use crate::entities::content::{PropertyChange, id_text, slot};
use crate::entities::stored::StoredMessage;

/// .NET's earliest time, which Azure shows as the scheduled time of a message that has none.
const NO_TIME: Value = Value::Timestamp(i64::MIN);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Property {
    User(String),
    /// A position in the message's `properties` section.
    Slot(usize),
    PartitionKey,
    ViaPartitionKey,
    ScheduledTime,
    TimeToLive,
    SequenceNumber,
    EnqueuedTime,
    ExpiryTime,
    DeliveryCount,
    Size,
    DeadLetterSource,
    /// One that Azure lets a rule name, and that says nothing before a message is delivered.
    Unset,
}

impl Property {
    pub(super) fn system(name: &str) -> Option<Self> {
        let correlated = CORRELATED.iter().find(|known| known.name.eq_ignore_ascii_case(name));
        if let Some(known) = correlated {
            return Some(Self::Slot(known.slot));
        }
        Some(match &*name.to_ascii_lowercase() {
            "subject" => Self::Slot(slot::SUBJECT),
            "partitionkey" => Self::PartitionKey,
            "viapartitionkey" => Self::ViaPartitionKey,
            "scheduledenqueuetimeutc" => Self::ScheduledTime,
            "timetolive" => Self::TimeToLive,
            "sequencenumber" | "enqueuedsequencenumber" => Self::SequenceNumber,
            "enqueuedtimeutc" => Self::EnqueuedTime,
            "expiresatutc" => Self::ExpiryTime,
            "deliverycount" => Self::DeliveryCount,
            "size" => Self::Size,
            "deadlettersource" => Self::DeadLetterSource,
            "locktoken" | "lockeduntilutc" | "state" | "forcepersistence" => Self::Unset,
            _ => return None,
        })
    }

    pub(super) fn is_settable(&self) -> bool {
        use Property::{PartitionKey, ScheduledTime, Slot, TimeToLive, User};
        matches!(self, User(_) | Slot(_) | PartitionKey | ScheduledTime | TimeToLive)
    }

    /// None for a user property that the message lacks. A system property that is not set is null.
    pub(super) fn read(&self, message: &StoredMessage) -> Option<Value> {
        let content = &message.content;
        Some(match self {
            Self::User(name) => content.application_property(name)?.1.to_value(),
            Self::Slot(slot) => {
                content.property(*slot).present().map(|field| id_text(field).to_string()).into()
            }
            Self::PartitionKey => content.annotations().at(names::PARTITION_KEY).to_value(),
            Self::ViaPartitionKey => content.annotations().at(names::VIA_PARTITION_KEY).to_value(),
            Self::ScheduledTime => content.scheduled_at.map_or(NO_TIME, Value::Timestamp),
            Self::TimeToLive => {
                let lifetime = message.expires_at.map(|at| at - message.enqueued_at);
                let millis = lifetime.or(content.time_to_live).unwrap_or(i64::MAX);
                Value::TimeSpan(millis.saturating_mul(TICKS_PER_MILLI))
            }
            Self::SequenceNumber => message.sequence.into(),
            Self::EnqueuedTime => Value::Timestamp(message.enqueued_at),
            Self::ExpiryTime => Value::Timestamp(message.expires_at.unwrap_or(END_OF_TIME)),
            Self::DeliveryCount => {
                Value::I32(i32::try_from(message.deliveries).unwrap_or(i32::MAX).saturating_add(1))
            }
            Self::Size => Value::I64(content.size() as i64),
            Self::DeadLetterSource => message.dead_letter_source.as_deref().into(),
            Self::Unset => Value::Null,
        })
    }

    /// A property that exists keeps its type.
    pub(super) fn set(&self, message: &mut StoredMessage, value: Value) -> Result<(), String> {
        let value = match self {
            Self::Slot(_) | Self::PartitionKey if value != Value::Null => to_text(&value).into(),
            _ => to_type_of(&self.read(message).unwrap_or_default(), value)
                .map_err(|problem| format!("a property can't be set, since {problem}"))?,
        };
        if let Self::User(name) = self {
            return change(message, name, Some(encode(&value)));
        }
        let content = Arc::make_mut(&mut message.content);
        match (self, value) {
            (Self::Slot(slot::CONTENT_TYPE), Value::String(text)) => {
                content.set_property(slot::CONTENT_TYPE, &encode(&Value::Symbol(text)));
            }
            // Every message has an id.
            (Self::Slot(slot::MESSAGE_ID), Value::Null) => {}
            (&Self::Slot(slot), value) => content.set_property(slot, &encode(&value)),
            (Self::PartitionKey, key) => content.annotate(names::PARTITION_KEY, &encode(&key)),
            (Self::ScheduledTime, time @ Value::Timestamp(_)) => {
                content.annotate(names::SCHEDULED_ENQUEUE_TIME, &encode(&time));
            }
            (Self::TimeToLive, Value::TimeSpan(ticks @ 1..)) => {
                content.time_to_live = Some((ticks / TICKS_PER_MILLI).clamp(1, END_OF_TIME));
                message.expires_at = None;
            }
            (Self::TimeToLive, Value::TimeSpan(_)) => {
                return Err("a time to live has to be more than zero".to_owned());
            }
            _ => {}
        }
        Ok(())
    }
}

fn encode(value: &Value) -> Vec<u8> {
    encoded(|writer| _ = writer.value(value))
}

/// Names ignore case, so a user property that exists keeps its spelling.
pub(super) fn change(
    message: &mut StoredMessage,
    name: &str,
    value: Option<Vec<u8>>,
) -> Result<(), String> {
    let name = message.content.application_property(name).map_or(name, |(known, _)| known);
    let changes = [PropertyChange { name: name.to_owned(), value }];
    (message.content.check_changes(&changes)).map_err(|_| "the properties grew too large")?;
    message.change(&changes);
    Ok(())
}
