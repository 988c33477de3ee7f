//! Sending saved messages to an entity that may remember their ids.

use servicebus_message::copies;
use servicebus_processor::{Entity, ErrorKind, Message, ServiceBusClient};
use tokio::sync::OnceCell;

use crate::line::Parsed;
use crate::route::Route;

/// Makes lines into the messages to send to one queue or topic.
pub struct Restorer {
    client: ServiceBusClient,
    to: Entity,
    may_drop_old_ids: OnceCell<bool>,
}

impl Restorer {
    /// It asks the broker nothing until a saved line comes.
    pub fn new(client: &ServiceBusClient, to: &Entity) -> Self {
        Self { client: client.clone(), to: to.clone(), may_drop_old_ids: OnceCell::new() }
    }

    /// The line's message. One that was saved from a broker gets a new id, unless it is known that
    /// nothing on its way detects duplicates.
    pub async fn message(&self, line: Parsed) -> Message {
        match line.saved_as {
            Some(arrival) if *self.may_drop_old_ids.get_or_init(|| self.look()).await => {
                copies::restored(line.message, arrival)
            }
            _ => line.message,
        }
    }

    async fn look(&self) -> bool {
        match Route::read(&self.client, self.to.name()).await {
            Ok(route) => route.detects_duplicates || route.unread > 0,
            // Other brokers have no administration API, and no duplicate detection.
            Err(error) => error.kind() != ErrorKind::Unsupported,
        }
    }
}
