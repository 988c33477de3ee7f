//! All that differs between Service Bus and a plain AMQP 1.0 broker.

use servicebus_message::{Entity, Error, ErrorKind};

use crate::Settling;
use crate::auth::percent_encoded;

/// The kind of broker at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Azure Service Bus, its emulator, or the embedded broker.
    ServiceBus,
    /// RabbitMQ 4. It has no tokens, locks, sessions, batches or management node.
    RabbitMq,
}

impl Dialect {
    /// Refuses `what` unless the broker is a Service Bus.
    pub fn require_service_bus(self, what: &str) -> Result<(), Error> {
        match self {
            Self::ServiceBus => Ok(()),
            Self::RabbitMq => Err(Error::new(
                ErrorKind::Unsupported,
                format!("a plain AMQP broker does not support {what}"),
            )),
        }
    }

    /// How locked messages are settled. RabbitMQ refuses a link that asks for confirmations.
    pub fn settling(self) -> Settling {
        match self {
            Self::ServiceBus => Settling::Confirmed,
            Self::RabbitMq => Settling::Unconfirmed,
        }
    }

    /// Whether a delivery tag is a lock token.
    pub fn has_lock_tokens(self) -> bool {
        self == Self::ServiceBus
    }

    /// Whether one transfer can carry many messages.
    pub fn has_batches(self) -> bool {
        self == Self::ServiceBus
    }

    /// Whether an abandon has to say `delivery-failed` for the delivery count to rise.
    pub fn counts_only_failed_deliveries(self) -> bool {
        self == Self::RabbitMq
    }

    /// A name that starts with `/` is one of RabbitMQ's own addresses, such as `/exchanges/events`.
    pub(crate) fn address(self, entity: &Entity) -> Result<String, Error> {
        if entity.is_dead_letter_queue() {
            let what = "dead-letter sub-queues: name the queue that gets the dead letters";
            self.require_service_bus(what)?;
        }
        if entity.subscription_name().is_some() {
            self.require_service_bus(
                "subscriptions: name the queue that is bound to the exchange",
            )?;
        }
        Ok(match self {
            Self::RabbitMq if !entity.name().starts_with('/') => {
                format!("/queues/{}", percent_encoded(entity.name()))
            }
            _ => entity.path(),
        })
    }
}
