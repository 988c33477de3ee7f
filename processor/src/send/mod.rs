//! Sending and scheduling.

mod batch;
mod prepared;
mod senders;

use std::fmt;
use std::mem;
use std::slice;
use std::sync::Arc;
use std::time::SystemTime;

use servicebus_amqp_connection::{AmqpSender, Batch, Encoded, Limits, Stored};
use servicebus_message::{Entity, Error, ErrorKind, Message, clock, copies};
use servicebus_tracing_glue::{EntityTelemetry, Operation, Stamp, Subject, TraceContext};

use crate::client::ServiceBusClient;
use crate::client::partitions::by_partition;
use crate::client::retry::Retrier;

pub use batch::MessageBatch;
pub(crate) use prepared::{Prepared, partition_key};
pub(crate) use senders::{Outgoing, Senders};

/// How many sequence numbers go in one request, which then stays far below any size limit.
const CANCELS_PER_REQUEST: usize = 1000;

/// Sends to a queue or topic. Clones share one link, on which sends run concurrently.
///
/// A send returns once the broker has accepted the message. A message without an id gets a random
/// one, and transient failures are retried under that id, so an entity with duplicate detection
/// stores it once. Without that, a retry can store it twice. After
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), or if the future is dropped, the message
/// may have been stored.
///
/// After "server busy", a client's sends to that entity are spaced to nine tenths of the rate that it
/// last accepted, or about 50 a second if that is more. The rate then rises, and the spacing ends
/// 16 s after the last refusal.
///
/// ```
/// use servicebus_processor::{Error, Message, ServiceBusClient};
///
/// async fn order(client: &ServiceBusClient) -> Result<(), Error> {
///     let orders = client.sender("orders");
///     orders.send(Message::new("two coffees").with_subject("order")).await?;
///     orders.send_all(["a tea", "a scone"]).await
/// }
/// ```
#[derive(Clone)]
pub struct Sender(Arc<Inner>);

struct Inner {
    entity: Entity,
    /// Why nothing can be sent to this entity, if that is known without asking the broker.
    amqp: Result<AmqpSender, Error>,
    retry: Retrier,
    telemetry: EntityTelemetry,
}

impl ServiceBusClient {
    /// A sender to a queue or topic. Keep it or clone it: each new one attaches a link of its own.
    pub fn sender(&self, entity: impl Into<Entity>) -> Sender {
        let entity = entity.into();
        Sender(Arc::new(Inner {
            amqp: entity.check_destination().and_then(|()| self.node(&entity)).map(AmqpSender::new),
            retry: self.retry.towards(&entity),
            telemetry: self.telemetry.entity(&entity),
            entity,
        }))
    }
}

impl Sender {
    /// The queue or topic that it sends to.
    pub fn entity(&self) -> &Entity {
        &self.0.entity
    }

    /// Sends one message.
    pub async fn send(&self, message: impl Into<Message>) -> Result<(), Error> {
        let amqp = self.amqp()?;
        let (message, stamp) = {
            let (message, stamp) = self.prepare(message.into())?;
            (Encoded::new(&message)?, stamp)
        };
        let sending = self.0.retry.run_paced(|| amqp.send(&message));
        self.observe(Operation::Send, slice::from_ref(&stamp), sending).await
    }

    /// Sends messages in their order, in as few batches as the entity's size limit allows.
    ///
    /// If one message is invalid or too large, none is sent. If the broker refuses a later batch,
    /// [`Error::sent`] tells which messages it has. A partitioned entity allows only one session id
    /// or partition key in a batch, so there each key's messages go together, in their order.
    pub async fn send_all(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Result<(), Error> {
        Prepared::new(self, messages.into_iter().map(|it| (it.into(), None)))?.send().await
    }

    /// An empty batch with the entity's size limit, which it asks the broker for.
    pub async fn create_batch(&self) -> Result<MessageBatch, Error> {
        Ok(MessageBatch {
            batch: Batch::new(self.limits().await?.batch),
            stamps: Vec::new(),
            destination: self.amqp()?.address().clone(),
            telemetry: self.0.telemetry.clone(),
            made_in: TraceContext::current().detached(),
        })
    }

    /// Sends a batch in one transfer. An empty one sends nothing.
    ///
    /// A partitioned entity refuses a batch whose messages differ in session id or partition key.
    pub async fn send_batch(&self, batch: MessageBatch) -> Result<(), Error> {
        if batch.is_empty() {
            return self.amqp().map(drop);
        }
        let sending = self.deliver(&batch.batch);
        self.observe(Operation::Send, &batch.stamps, sending).await
    }

    /// Has the broker hold a message until `time`, and gives the sequence number that cancels it.
    pub async fn schedule(
        &self,
        message: impl Into<Message>,
        time: SystemTime,
    ) -> Result<i64, Error> {
        let numbers = self.schedule_all([message.into()], time).await?;
        Ok(numbers[0])
    }

    /// Schedules messages for `time`, and gives their sequence numbers in the same order.
    pub async fn schedule_all(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
        time: SystemTime,
    ) -> Result<Vec<i64>, Error> {
        let timed =
            messages.into_iter().map(|it| (it.into().with_scheduled_enqueue_time(time), None));
        Prepared::new(self, timed)?.schedule().await
    }

    /// Cancels a scheduled message.
    pub async fn cancel_scheduled(&self, sequence_number: i64) -> Result<(), Error> {
        self.cancel_all_scheduled(&[sequence_number]).await
    }

    /// Cancels the scheduled messages with these sequence numbers.
    pub async fn cancel_all_scheduled(&self, sequence_numbers: &[i64]) -> Result<(), Error> {
        let amqp = self.amqp()?;
        let cancelling = async {
            let partitions = by_partition(sequence_numbers);
            for numbers in partitions.iter().flat_map(|all| all.chunks(CANCELS_PER_REQUEST)) {
                self.0.retry.run(|| amqp.cancel_scheduled(numbers)).await?;
            }
            Ok(())
        };
        let subject = Subject::Count(sequence_numbers.len());
        self.0.telemetry.observe(Operation::CancelScheduled, subject, cancelling).await
    }

    /// For a caller that sends to several entities.
    pub(crate) fn name_in(&self, error: Error) -> Error {
        error.context(format_args!("sending to {:?}", self.0.entity.path()))
    }

    pub(crate) fn amqp(&self) -> Result<&AmqpSender, Error> {
        self.0.amqp.as_ref().map_err(Error::clone)
    }

    async fn deliver(&self, batch: &Batch) -> Result<(), Error> {
        let (amqp, stored) = (self.amqp()?, Stored::none_of(batch));
        let result = self.0.retry.run_paced(|| amqp.send_batch(batch, &stored)).await;
        result.map_err(|error| match (stored.count(), batch.messages().len()) {
            (0, _) => error,
            // Any other kind would say that nothing was stored.
            (some, all) => {
                let text = format!("{some} of a batch of {all} were stored: {error}");
                Error::new(ErrorKind::OutcomeUnknown, text)
            }
        })
    }

    async fn limits(&self) -> Result<Limits, Error> {
        let amqp = self.amqp()?;
        self.0.retry.run(|| amqp.limits()).await
    }

    fn prepare(&self, message: Message) -> Result<(Message, Stamp), Error> {
        let mut message = copies::bound_for(message, self.amqp()?.address());
        let stamp = identify(&self.0.telemetry, &mut message);
        Ok((message, stamp))
    }

    /// It is not `async`, which would keep a second copy of `call` in each waiting send.
    pub(crate) fn observe<T>(
        &self,
        operation: Operation,
        stamps: &[Stamp],
        call: impl Future<Output = Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.0.telemetry.observe(operation, Subject::Outgoing(stamps), call)
    }
}

/// Gives a message its id and its trace context. Done once, so that every retry carries the same.
pub(crate) fn identify(telemetry: &EntityTelemetry, message: &mut Message) -> Stamp {
    if message.message_id().is_none() {
        *message = mem::take(message).with_message_id(clock::new_message_id());
    }
    telemetry.stamp(message)
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.0.entity.path()).finish()
    }
}
