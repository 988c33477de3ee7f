//! The requests that a receiver makes of its entity's management node.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use servicebus_amqp_connection::Node;
use servicebus_message::{Error, ErrorKind, ReceivedMessage, Value};
use servicebus_settlement::{Outcome, ReceiveMode, Settler};
use uuid::Uuid;

use crate::outcome;

/// Makes requests in the name of a link and of its session, where there are any.
pub struct Management {
    node: Arc<Node>,
    link_name: Option<String>,
    session_id: Option<String>,
}

impl Management {
    pub(crate) fn new(
        node: Arc<Node>,
        link_name: Option<String>,
        session_id: Option<String>,
    ) -> Self {
        Self {
            node,
            link_name,
            session_id,
        }
    }

    /// Up to `count` messages, from sequence number `from` on, without locking them.
    pub async fn peek(&self, from: i64, count: usize) -> Result<Vec<ReceivedMessage>, Error> {
        let arguments = vec![
            ("from-sequence-number", from.into()),
            (
                "message-count",
                i32::try_from(count).unwrap_or(i32::MAX).into(),
            ),
        ];
        match self.request("peeking", "peek-message", arguments).await {
            Err(error) if error.kind() == ErrorKind::MessageNotFound => Ok(Vec::new()),
            reply => messages(&reply?, |encoded, _| ReceivedMessage::peeked(encoded)),
        }
    }

    /// The deferred messages with these sequence numbers.
    pub async fn receive_deferred(
        &self,
        sequence_numbers: &[i64],
        mode: ReceiveMode,
    ) -> Result<Vec<ReceivedMessage>, Error> {
        let locks = mode == ReceiveMode::PeekLock;
        let numbers = sequence_numbers.iter().copied().map(Value::I64).collect();
        let arguments = vec![
            ("sequence-numbers", Value::Array(numbers)),
            ("receiver-settle-mode", u32::from(locks).into()),
        ];
        let reply = self
            .request("deferral", "receive-by-sequence-number", arguments)
            .await?;
        messages(&reply, |encoded, token| {
            ReceivedMessage::delivered(encoded, token.filter(|_| locks))
        })
    }

    async fn request(
        &self,
        feature: &str,
        operation: &str,
        mut arguments: Vec<(&str, Value)>,
    ) -> Result<Value, Error> {
        self.node
            .namespace()
            .dialect()
            .require_service_bus(feature)?;
        arguments.extend(self.session_id.iter().map(|id| ("session-id", id.into())));
        self.node
            .request(operation, self.link_name.as_deref(), arguments)
            .await
    }
}

#[async_trait]
impl Settler for Management {
    async fn renew_lock(&self, token: Uuid) -> Result<SystemTime, Error> {
        let reply = self
            .request("lock renewal", "renew-lock", vec![lock_tokens(token)])
            .await?;
        lock_end(
            reply
                .get("expirations")
                .and_then(|ends| ends.as_slice()?.first()),
        )
    }

    async fn settle(&self, token: Uuid, outcome: &Outcome) -> Result<(), Error> {
        let mut arguments = outcome::in_request(outcome)?;
        arguments.push(lock_tokens(token));
        self.request("lock tokens", "update-disposition", arguments)
            .await
            .map(drop)
    }

    async fn renew_session_lock(&self) -> Result<SystemTime, Error> {
        let reply = self
            .request("sessions", "renew-session-lock", Vec::new())
            .await?;
        lock_end(reply.get("expiration"))
    }

    async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        let reply = self
            .request("sessions", "get-session-state", Vec::new())
            .await?;
        Ok(reply
            .get("session-state")
            .and_then(Value::as_bytes)
            .cloned())
    }

    async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        let arguments = vec![("session-state", state.into())];
        self.request("sessions", "set-session-state", arguments)
            .await
            .map(drop)
    }
}

fn lock_tokens(token: Uuid) -> (&'static str, Value) {
    ("lock-tokens", Value::Array(vec![token.into()]))
}

fn lock_end(value: Option<&Value>) -> Result<SystemTime, Error> {
    value.and_then(Value::as_time).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidEncoding,
            "the broker renewed a lock and did not give its end",
        )
    })
}

/// A malformed message is skipped, so that it can't hide the others. If all are, that is the error.
fn messages(
    reply: &Value,
    read: impl Fn(Bytes, Option<Uuid>) -> Result<ReceivedMessage, Error>,
) -> Result<Vec<ReceivedMessage>, Error> {
    let (mut messages, mut fault) = (Vec::new(), None);
    for entry in reply
        .get("messages")
        .and_then(Value::as_slice)
        .unwrap_or_default()
    {
        let Some(encoded) = entry.get("message").and_then(Value::as_bytes) else {
            continue;
        };
        let token = match entry.get("lock-token") {
            Some(Value::Uuid(token)) => Some(*token),
            _ => None,
        };
        match read(encoded.clone(), token) {
            Ok(message) => messages.push(message),
            Err(error) => {
                tracing::warn!(%error, "skipping a malformed message");
                fault = Some(error);
            }
        }
    }
    fault
        .filter(|_| messages.is_empty())
        .map_or(Ok(messages), Err)
}
