//! A batch that its user fills.

use std::fmt;
use std::sync::Arc;

use servicebus_amqp_connection::{Batch, Encoded};
use servicebus_message::{Address, Error, Message, copies};
use servicebus_tracing_glue::{EntityTelemetry, Stamp, TraceContext};

use super::identify;

/// Messages that are sent together, and that Service Bus takes all or none of.
///
/// ```
/// use servicebus_processor::{Error, Message, Sender};
///
/// async fn send_in_batches(sender: &Sender, messages: &[Message]) -> Result<(), Error> {
///     let mut batch = sender.create_batch().await?;
///     for message in messages {
///         while !batch.try_add(message)? {
///             sender.send_batch(batch).await?;
///             batch = sender.create_batch().await?;
///         }
///     }
///     sender.send_batch(batch).await
/// }
/// ```
#[derive(Clone)]
pub struct MessageBatch {
    pub(super) batch: Batch,
    pub(super) stamps: Vec<Stamp>,
    pub(super) destination: Arc<Address>,
    pub(super) telemetry: EntityTelemetry,
    pub(super) made_in: TraceContext,
}

impl MessageBatch {
    /// Adds a copy of `message`, or gives `false` if the batch has no room left for it.
    ///
    /// The copy gets an id if it has none. It joins the current trace, or where there is none, as
    /// on a blocking thread, the one in which the batch was made. A message that would not fit even
    /// an empty batch is [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge).
    pub fn try_add(&mut self, message: &Message) -> Result<bool, Error> {
        let mut message = copies::bound_for(message.clone(), &self.destination);
        let stamp = match TraceContext::current().is_empty() {
            true => self.made_in.in_scope(|| identify(&self.telemetry, &mut message)),
            false => identify(&self.telemetry, &mut message),
        };
        let added = self.batch.try_add(Encoded::new(&message)?)?;
        self.stamps.extend(added.then_some(stamp));
        Ok(added)
    }

    /// How many messages it holds.
    pub fn len(&self) -> usize {
        self.stamps.len()
    }

    /// Whether it holds no message.
    pub fn is_empty(&self) -> bool {
        self.stamps.is_empty()
    }

    /// Its size on the wire, in bytes.
    pub fn size(&self) -> usize {
        self.batch.size()
    }

    /// The size that it may reach, in bytes.
    pub fn max_size(&self) -> usize {
        self.batch.max_size()
    }
}

impl fmt::Debug for MessageBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageBatch")
            .field("len", &self.len())
            .field("size", &self.size())
            .field("max_size", &self.max_size())
            .finish()
    }
}
