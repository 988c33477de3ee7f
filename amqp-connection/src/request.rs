//! Requests to `$cbs` and `$management`, any number at a time.

use bytes::Bytes;
use servicebus_amqp_proto::client::{Answer, OutgoingDelivery, Refusal};
use servicebus_message::codec::{Item, Section, Sections};
use servicebus_message::{Body, Error, ErrorKind, Message, Value};

use crate::Dialect;
use crate::errors::{of_refusal, unknown_if_late};
use crate::link::{LinkHandle, TransactionId};

/// Gives the reply's body. It fails with `OutcomeUnknown` if the request left and no reply came.
pub(crate) async fn call(
    link: &LinkHandle,
    properties: Vec<(&str, Value)>,
    body: Value,
    transaction: Option<&TransactionId>,
) -> Result<Value, Error> {
    let txn_id = transaction.map(|it| link.enlist(it)).transpose()?.cloned();
    let ticket = link.engine.new_ticket();
    // The id is a string, as .NET sends it. Servers on AMQPNetLite take no other type.
    let mut request = Message::new(Body::Value(body))
        .with_message_id(ticket.0.to_string())
        .with_reply_to(link.name());
    *request.properties_mut() = properties.into_iter().collect();
    let request = OutgoingDelivery { txn_id, ..OutgoingDelivery::plain(request.encode()?) };
    match link.exchange(ticket, request).await? {
        Answer::Reply(reply) => parse_reply(reply).map_err(unknown_if_late),
        _ => Err(Error::new(ErrorKind::InvalidEncoding, "the broker gave the request no reply")),
    }
}

/// `$management` spells its properties in camel case, and `$cbs` with hyphens.
pub(crate) fn parse_reply(payload: Bytes) -> Result<Value, Error> {
    let sections = Sections::split(payload)?;
    let properties = sections.get(Section::ApplicationProperties);
    let property = |names: [&str; 2]| names.into_iter().find_map(|name| properties?.get(name));
    let text = |names| property(names).as_ref().and_then(Item::as_str);
    let status = property(["statusCode", "status-code"]).and_then(|code| code.as_i64());
    let description = text(["statusDescription", "status-description"]).unwrap_or_default();
    match (status, text(["errorCondition", "error-condition"])) {
        (Some(200..300), _) => Ok(sections.get(Section::Value).map(|body| body.to_value()).into()),
        (_, Some(condition)) => {
            let refusal = Refusal { condition: condition.into(), description: description.into() };
            Err(of_refusal(&refusal, Dialect::ServiceBus))
        }
        (Some(status), None) => {
            Err(Error::new(kind_of_status(status), format!("{description} (status {status})")))
        }
        (None, None) => {
            Err(Error::new(ErrorKind::InvalidEncoding, "the broker's reply has no status"))
        }
    }
}

fn kind_of_status(status: i64) -> ErrorKind {
    match status {
        400 => ErrorKind::InvalidArgument,
        401 | 403 => ErrorKind::Unauthorized,
        404 => ErrorKind::EntityNotFound,
        408 => ErrorKind::Timeout,
        410 => ErrorKind::LockLost,
        501 => ErrorKind::Unsupported,
        429 | 503 => ErrorKind::Busy,
        _ => ErrorKind::Broker,
    }
}
