//! The send link of one queue or topic, and its scheduling requests.
//!
//! Each call is one attempt with a deadline. Retries are the caller's to decide.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::TryFutureExt;
use futures::future::join_all;
use servicebus_amqp_proto::client::LinkKind;
use servicebus_message::{Address, Error, ErrorKind, Value};

use crate::batch::{SCHEDULING, check_size};
use crate::slot::Slot;
use crate::{Batch, Dialect, Encoded, Limits, LinkHandle, Node, TransactionId};

const PLAIN_FORMAT: u32 = 0;
const BATCH_FORMAT: u32 = 0x8001_3700;
const DEFAULT_BATCH_LIMIT: usize = 1 << 20;

/// Sends to one entity. Its link is attached on first use, and again after each loss.
pub struct AmqpSender {
    node: Arc<Node>,
    link: Slot<LinkHandle>,
}

/// Which messages of a batch a broker without batches has taken, so that a retry skips them.
pub struct Stored(Vec<AtomicBool>);

impl Stored {
    /// None of the messages of `batch`.
    pub fn none_of(batch: &Batch) -> Self {
        Self(batch.messages().iter().map(|_| false.into()).collect())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.iter().filter(|it| it.load(Relaxed)).count()
    }
}

impl AmqpSender {
    /// Does no I/O.
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, link: Slot::default() }
    }

    /// Where it sends to.
    pub fn address(&self) -> &Arc<Address> {
        self.node.address()
    }

    async fn link(&self) -> Result<Arc<LinkHandle>, Error> {
        let attach = || {
            let node = self.node.clone();
            async move { Ok(node.attach(LinkKind::Sender).await?.0) }
        };
        self.link.get(attach).await
    }

    /// The entity's limits, as the broker gives them.
    pub async fn limits(&self) -> Result<Limits, Error> {
        Ok(limits_of(&*self.link().await?))
    }

    /// Sends one message, and waits for the broker to accept it.
    pub async fn send(&self, message: &Encoded) -> Result<(), Error> {
        self.send_in(None, message).await
    }

    /// [`send`](Self::send), as part of a transaction if there is one.
    async fn send_in(
        &self,
        transaction: Option<&TransactionId>,
        message: &Encoded,
    ) -> Result<(), Error> {
        self.check_support(std::slice::from_ref(message))?;
        let link = self.link().await?;
        limits_of(&link).check(message)?;
        link.send(message.payload(), PLAIN_FORMAT, transaction).await
    }

    /// Sends a batch as part of a transaction.
    pub async fn send_batch_in(
        &self,
        transaction: &TransactionId,
        batch: &Batch,
    ) -> Result<(), Error> {
        let messages = batch.messages();
        if messages.len() < 2 || !self.dialect().has_batches() {
            let sends = messages.iter().map(|message| self.send_in(Some(transaction), message));
            return join_all(sends).await.into_iter().collect();
        }
        self.link().await?.send(batch.in_envelope(), BATCH_FORMAT, Some(transaction)).await
    }

    /// Sends a batch, and waits for the broker to accept it.
    pub async fn send_batch(&self, batch: &Batch, stored: &Stored) -> Result<(), Error> {
        let messages = match batch.messages() {
            [] => return Ok(()),
            [only] => return self.send(only).await,
            many => many,
        };
        self.check_support(messages)?;
        let link = self.link().await?;
        check_size("batch", batch.size(), limits_of(&link).batch)?;
        if self.dialect().has_batches() {
            return link.send(batch.in_envelope(), BATCH_FORMAT, None).await;
        }
        let missing =
            messages.iter().zip(&stored.0).filter(|(_, is_stored)| !is_stored.load(Relaxed));
        let mut sends = Vec::new();
        for (message, is_stored) in missing {
            let sending = link.send(message.payload(), PLAIN_FORMAT, None);
            sends.push(sending.map_ok(|()| is_stored.store(true, Relaxed)));
        }
        join_all(sends).await.into_iter().collect()
    }

    /// Refuses messages that this kind of broker would mishandle.
    pub fn check_support(&self, messages: &[Encoded]) -> Result<(), Error> {
        let need = messages.iter().find_map(|message| message.special_need);
        need.map_or(Ok(()), |need| self.dialect().require_service_bus(need))
    }

    fn dialect(&self) -> Dialect {
        self.node.namespace().dialect()
    }

    /// Schedules messages that carry their time, and gives their sequence numbers.
    pub async fn schedule(&self, messages: &[Encoded]) -> Result<Vec<i64>, Error> {
        let entries = messages.iter().map(Encoded::schedule_entry).collect();
        let reply = self.request("schedule-message", "messages", Value::List(entries)).await?;
        let numbers = reply.get("sequence-numbers").and_then(Value::as_slice).unwrap_or_default();
        let numbers: Vec<_> = numbers.iter().filter_map(Value::as_i64).collect();
        if numbers.len() != messages.len() {
            let text = "the broker's reply lacks a sequence number for each scheduled message";
            return Err(Error::new(ErrorKind::InvalidEncoding, text));
        }
        Ok(numbers)
    }

    /// Cancels scheduled messages.
    pub async fn cancel_scheduled(&self, sequence_numbers: &[i64]) -> Result<(), Error> {
        let numbers = Value::Array(sequence_numbers.iter().copied().map(Value::I64).collect());
        self.request("cancel-scheduled-message", "sequence-numbers", numbers).await.map(drop)
    }

    async fn request(&self, operation: &str, name: &str, value: Value) -> Result<Value, Error> {
        self.dialect().require_service_bus(SCHEDULING)?;
        let link = self.link.current();
        let link_name = link.as_ref().map(|link| link.name());
        self.node.request(operation, link_name, vec![(name, value)]).await
    }
}

fn limits_of(link: &LinkHandle) -> Limits {
    let attached = link.attached();
    let message = attached.max_message_size.unwrap_or(usize::MAX);
    let stated = attached.properties.get("com.microsoft:max-message-batch-size");
    let stated = stated.and_then(|size| usize::try_from(size.as_i64()?).ok());
    let batch = stated.filter(|size| *size > 0).unwrap_or(message.min(DEFAULT_BATCH_LIMIT));
    Limits { message, batch }
}
