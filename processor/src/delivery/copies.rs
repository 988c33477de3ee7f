//! The copy that a rescheduled retry sends, and how a message is known again.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use servicebus_message::{Error, ErrorKind, ReceivedMessage, copies, names};

use super::{expiry::broker_time, held::State};
use crate::{lifecycle::MessageKey, send::Outgoing};

/// No calendar has trouble with this, and nobody waits for longer.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl State {
    pub(crate) fn original_id(&self) -> Option<&str> {
        let message = self.message.as_ref().ok()?;
        copies::original_message_id_in(message, &self.consumer().control.entity_path)
    }

    /// The same for every delivery of the message, and for its copies.
    pub(crate) fn key(&self) -> MessageKey {
        let mut key = DefaultHasher::new();
        match &self.message {
            Ok(message) if self.consumer().source.is_service_bus() => {
                copies::first_arrival_in(message, &self.consumer().control.entity_path)
                    .hash(&mut key)
            }
            // A plain AMQP broker does not number its messages.
            Ok(message) => (message.message_id(), message.bytes().ok()).hash(&mut key),
            Err(_) => self.id.hash(&mut key),
        }
        key.finish()
    }

    /// The number of the attempt that this delivery begins with.
    pub(crate) fn first_attempt(&self, message: &ReceivedMessage) -> u32 {
        let consumer = self.consumer();
        match &consumer.settling.rules.retry {
            retry if retry.reschedules() => {
                copies::retry_attempt_in(message, &consumer.control.entity_path)
            }
            retry if retry.has_policy() => 1,
            _ => message.delivery_count(),
        }
    }

    /// The copy that makes the attempt after `attempt`, so much later.
    pub(crate) async fn copy_for_retry(&self, attempt: u32, delay: Duration) -> Option<Outgoing> {
        let (consumer, message) = (self.consumer(), self.message.as_ref().ok()?);
        let due = broker_time(self.lock()).await + delay.min(LONGEST_DELAY);
        let path = &consumer.control.entity_path;
        let message = copies::copy_for_retry(message, path, attempt.saturating_add(1), due);
        let to = consumer.retry_queue.as_ref().unwrap_or(&consumer.entity).clone();
        Some(Outgoing { to, message, trace: None })
    }

    /// Refuses a message in the retry queue that is no copy of this processor's.
    pub(crate) fn check_owner(&self, message: &ReceivedMessage) -> Result<(), Error> {
        let consumer = self.consumer();
        if !consumer.is_retry_queue() || copies::is_retry_of(message, &consumer.control.entity_path)
        {
            return Ok(());
        }
        let what = match message.property(names::RETRY_ENTITY).and_then(|owner| owner.as_str()) {
            Some(owner) => {
                format!("a copy for {owner:?}; give each subscription a queue of its own")
            }
            None => "a message that is no retry copy".to_owned(),
        };
        let text = format!("the retry queue {:?} holds {what}", consumer.entity.path());
        Err(Error::new(ErrorKind::NotAllowed, text))
    }
}
