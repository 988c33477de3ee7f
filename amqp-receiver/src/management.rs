//! The requests that a receiver makes of its entity's management node.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use servicebus_amqp_connection::{Node, Transaction, TransactionId};
use servicebus_message::codec::{Item, Section};
use servicebus_message::{Error, ErrorKind, ReceivedMessage, Value, clock};
use servicebus_settlement::{Outcome, ReceiveMode, Settler};
use uuid::Uuid;

use crate::outcome;

/// The most messages that Service Bus gives for one peek.
const LONGEST_PAGE: usize = 250;

/// With any earlier time, Service Bus lists only the sessions whose state was written since.
const ALL_SESSIONS: Value = Value::Timestamp(253_402_300_800_000);

/// An encoded message in a reply, and its lock token.
type Entry = (Bytes, Option<Uuid>);

/// Makes requests in the name of a link and of its session, where there are any.
pub struct Management {
    node: Arc<Node>,
    link_name: Option<String>,
    session_id: Option<String>,
    transaction: Option<TransactionId>,
}

impl Management {
    pub(crate) fn new(
        node: Arc<Node>,
        link_name: Option<String>,
        session_id: Option<String>,
    ) -> Self {
        Self { node, link_name, session_id, transaction: None }
    }

    /// The same, with its requests as parts of `transaction`.
    pub(crate) fn within(&self, transaction: &TransactionId) -> Self {
        let plain = Self::new(self.node.clone(), self.link_name.clone(), self.session_id.clone());
        Self { transaction: Some(transaction.clone()), ..plain }
    }

    /// Begins a transaction on the entity's connection.
    pub async fn declare(&self) -> Result<Transaction, Error> {
        self.node.declare().await
    }

    /// Up to `count` messages, from sequence number `from` on, without locking them.
    ///
    /// Malformed messages are skipped, so that they hide no other and only the end is empty.
    /// `on_malformed` gets what can be read of each. Without it, they are logged.
    pub async fn peek(
        &self,
        mut from: i64,
        count: usize,
        on_malformed: Option<&(dyn Fn(ReceivedMessage) + Send + Sync)>,
    ) -> Result<Vec<ReceivedMessage>, Error> {
        let (mut asked, mut skipped) = (count, 0);
        loop {
            let page = self.peek_page(from, asked).await?;
            let readable = page.iter().filter_map(|(encoded, _)| {
                let skip = |error: &Error| match on_malformed {
                    Some(tell) => salvage(encoded).into_iter().for_each(tell),
                    None => warn_of_skipping(error),
                };
                ReceivedMessage::peeked(encoded.clone()).inspect_err(skip).ok()
            });
            let messages: Vec<_> =
                readable.take(count).map(|it| it.at(self.node.address())).collect();
            if !messages.is_empty() || page.len() <= skipped {
                return Ok(messages);
            }
            match page.last().and_then(|(last, _)| salvage(last)).map(|it| it.sequence_number()) {
                Some(last) if (from.max(1)..i64::MAX).contains(&last) => {
                    (from, skipped) = (last + 1, 0)
                }
                _ => (asked, skipped) = (LONGEST_PAGE, page.len()),
            }
        }
    }

    async fn peek_page(&self, from: i64, count: usize) -> Result<Vec<Entry>, Error> {
        let count = count.min(LONGEST_PAGE) as i32;
        let arguments =
            vec![("from-sequence-number", from.into()), ("message-count", count.into())];
        match self.request("peeking", "peek-message", arguments).await {
            Err(error) if error.kind() == ErrorKind::MessageNotFound => Ok(Vec::new()),
            reply => Ok(entries(&reply?)),
        }
    }

    /// The deferred messages with these sequence numbers. A malformed one is skipped, unless all are.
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
        let reply = self.request("deferral", "receive-by-sequence-number", arguments).await?;
        let (mut messages, mut fault) = (Vec::new(), None);
        for (encoded, token) in entries(&reply) {
            let read = ReceivedMessage::delivered(encoded, token.filter(|_| locks));
            match read.inspect_err(warn_of_skipping) {
                Ok(message) => messages.push(message.at(self.node.address())),
                Err(error) => fault = Some(error),
            }
        }
        fault.filter(|_| messages.is_empty()).map_or(Ok(messages), Err)
    }

    /// The ids of up to `count` sessions that have messages or state, after the first `skip`.
    pub async fn sessions(&self, skip: usize, count: usize) -> Result<Vec<String>, Error> {
        let int = |number: usize| i32::try_from(number).unwrap_or(i32::MAX).into();
        let arguments =
            vec![("last-updated-time", ALL_SESSIONS), ("skip", int(skip)), ("top", int(count))];
        let is_end = |error: &Error| {
            error.kind() == ErrorKind::MessageNotFound
                || error.condition() == Some("com.microsoft:session-not-found")
        };
        let reply = match self.request("sessions", "get-message-sessions", arguments).await {
            Err(error) if is_end(&error) => return Ok(Vec::new()),
            reply => reply?,
        };
        let ids = reply.get("sessions-ids").and_then(Value::as_slice).unwrap_or_default();
        Ok(ids.iter().filter_map(Value::as_str).map(str::to_owned).collect())
    }

    /// Extends one message's lock, and gives its new end by the broker's clock.
    pub async fn renew_lock(&self, token: Uuid) -> Result<SystemTime, Error> {
        Ok(self.renew_locks(&[token]).await?[0])
    }

    async fn request(
        &self,
        feature: &str,
        operation: &str,
        mut arguments: Vec<(&str, Value)>,
    ) -> Result<Value, Error> {
        self.node.namespace().dialect().require_service_bus(feature)?;
        arguments.extend(self.session_id.iter().map(|id| ("session-id", id.into())));
        let (transaction, link_name) = (self.transaction.as_ref(), self.link_name.as_deref());
        self.node.request_in(transaction, operation, link_name, arguments).await
    }
}

#[async_trait]
impl Settler for Management {
    async fn peek_from(&self, sequence_number: i64) -> Result<Vec<ReceivedMessage>, Error> {
        self.peek(sequence_number, LONGEST_PAGE, None).await
    }

    async fn renew_locks(&self, tokens: &[Uuid]) -> Result<Vec<SystemTime>, Error> {
        let reply = self.request("lock renewal", "renew-lock", vec![lock_tokens(tokens)]).await?;
        let ends = reply.get("expirations").and_then(Value::as_slice).unwrap_or_default();
        (0..tokens.len()).map(|place| lock_end(ends.get(place))).collect()
    }

    async fn broker_time(&self) -> Result<Option<Range<SystemTime>>, Error> {
        let session_id = self.session_id.as_ref().map(|_| clock::PROBE.to_string());
        let nobody = Self::new(self.node.clone(), None, session_id);
        let answer = match nobody.session_id {
            Some(_) => nobody.renew_session_lock().await,
            None => nobody.renew_lock(clock::PROBE).await,
        };
        let Err(refusal) = answer else {
            return Ok(None);
        };
        match clock::stated_in(&refusal) {
            None if refusal.is_transient() => Err(refusal),
            stated => Ok(stated),
        }
    }

    async fn settle(&self, token: Uuid, outcome: &Outcome) -> Result<(), Error> {
        let mut arguments = outcome::in_request(outcome)?;
        arguments.push(lock_tokens(&[token]));
        self.request("lock tokens", "update-disposition", arguments).await.map(drop)
    }

    async fn renew_session_lock(&self) -> Result<SystemTime, Error> {
        let reply = self.request("sessions", "renew-session-lock", Vec::new()).await?;
        lock_end(reply.get("expiration"))
    }

    async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        let reply = self.request("sessions", "get-session-state", Vec::new()).await?;
        Ok(reply.get("session-state").and_then(Value::as_bytes).cloned())
    }

    async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        let arguments = vec![("session-state", state.into())];
        self.request("sessions", "set-session-state", arguments).await.map(drop)
    }
}

fn lock_tokens(tokens: &[Uuid]) -> (&'static str, Value) {
    ("lock-tokens", Value::Array(tokens.iter().map(|&token| token.into()).collect()))
}

fn lock_end(value: Option<&Value>) -> Result<SystemTime, Error> {
    value.and_then(Value::as_time).ok_or_else(|| {
        Error::new(ErrorKind::InvalidEncoding, "the broker renewed a lock and did not give its end")
    })
}

fn entries(reply: &Value) -> Vec<Entry> {
    let entries = reply.get("messages").and_then(Value::as_slice);
    let read = |entry: &Value| {
        let token = match entry.get("lock-token") {
            Some(Value::Uuid(token)) => Some(*token),
            _ => None,
        };
        Some((entry.get("message")?.as_bytes()?.clone(), token))
    };
    entries.into_iter().flatten().filter_map(read).collect()
}

/// The sound sections at the start of a malformed message, without its body. The broker's own come
/// first, and are sound even where the sender's are not.
fn salvage(encoded: &Bytes) -> Option<ReceivedMessage> {
    let mut rest = &encoded[..];
    let ends = std::iter::from_fn(|| {
        let (code, _) = Item::read(&mut rest).ok()?.composite()?;
        (code < Section::Data as u8).then_some(encoded.len() - rest.len())
    });
    let heads = [0].into_iter().chain(ends).map(|end| encoded.slice(..end));
    heads.map_while(|head| ReceivedMessage::peeked(head).ok()).last()
}

fn warn_of_skipping(error: &Error) {
    tracing::warn!(%error, "skipping a malformed message");
}
