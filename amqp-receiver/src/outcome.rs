//! An outcome as a link spells it, and as a management request does.

use servicebus_amqp_connection::{DeliveryState, Dialect};
use servicebus_message::{Error, ErrorKind, Properties, Value, names};
use servicebus_settlement::Outcome;

pub(crate) fn on_link(outcome: &Outcome, dialect: Dialect) -> Result<DeliveryState, Error> {
    Ok(match outcome {
        Outcome::Complete => DeliveryState::ACCEPTED,
        Outcome::Release => DeliveryState::RELEASED,
        Outcome::Abandon(options) => {
            if !options.properties.is_empty() {
                dialect.require_service_bus("changing a message's properties")?;
            }
            let changes = changes(&options.properties, Value::Symbol)?;
            DeliveryState::modified(dialect.counts_only_failed_deliveries(), false, changes)
        }
        Outcome::Defer(options) => {
            dialect.require_service_bus("deferral")?;
            DeliveryState::modified(false, true, changes(&options.properties, Value::Symbol)?)
        }
        Outcome::DeadLetter(options) => {
            let mut info = options.properties.clone();
            let texts = [
                (names::DEAD_LETTER_REASON, &options.reason),
                (names::DEAD_LETTER_DESCRIPTION, &options.description),
            ];
            for (name, text) in texts.into_iter().filter(|(_, text)| text.is_some()) {
                info.insert(name, text.clone());
            }
            DeliveryState::rejected("com.microsoft:dead-letter", changes(&info, Value::Symbol)?)
        }
    })
}

/// The arguments of `update-disposition`, less the lock token. A null one is left out.
pub(crate) fn in_request(outcome: &Outcome) -> Result<Vec<(&'static str, Value)>, Error> {
    let mut arguments = Vec::new();
    let (status, properties) = match outcome {
        Outcome::Complete => ("completed", &Properties::new()),
        Outcome::Abandon(options) => ("abandoned", &options.properties),
        // The service's own spelling.
        Outcome::Defer(options) => ("defered", &options.properties),
        Outcome::DeadLetter(options) => {
            arguments.push(("deadletter-reason", options.reason.clone().into()));
            arguments.push(("deadletter-description", options.description.clone().into()));
            ("suspended", &options.properties)
        }
        Outcome::Release => {
            let text = "a message can be released only on the link that delivered it";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
    };
    arguments.push(("disposition-status", status.into()));
    arguments.push(("properties-to-modify", changes(properties, Value::String)?));
    arguments.retain(|(_, value)| *value != Value::Null);
    Ok(arguments)
}

/// A map of properties to set, or null if there are none.
fn changes(properties: &Properties, key: fn(String) -> Value) -> Result<Value, Error> {
    let entry = |(name, value): (&str, &Value)| match value {
        Value::List(_) | Value::Map(_) | Value::Array(_) | Value::Described(..) => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("the property {name:?} is not a simple value"),
        )),
        _ => Ok((key(name.to_owned()), value.clone())),
    };
    let entries = properties.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    Ok((!entries.is_empty()).then_some(Value::Map(entries)).into())
}
