//! Where a pipeline gets its messages: from a client, or in tests from memory.

use std::{sync::Arc, time::SystemTime};

use futures::future::BoxFuture;
use servicebus_message::{Entity, Error, Message};
use servicebus_settlement::Source;
use servicebus_tracing_glue::EntityTelemetry;

use crate::{ServiceBusClient, options::Options};

/// Sends a message to the pipeline's own entity, to be enqueued at the given time.
pub(crate) type Schedule =
    Box<dyn Fn(Message, SystemTime) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>;

pub(crate) struct Wiring {
    pub(crate) namespace: String,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) schedule: Schedule,
    pub(crate) telemetry: EntityTelemetry,
}

pub(crate) trait Origin: Send + Sync {
    fn wire(self: Arc<Self>, entity: &Entity, options: &Options) -> Result<Wiring, Error>;
}

impl Origin for ServiceBusClient {
    fn wire(self: Arc<Self>, entity: &Entity, options: &Options) -> Result<Wiring, Error> {
        let sender = self.sender(entity);
        Ok(Wiring {
            namespace: self.namespace().to_owned(),
            source: self.source(entity, options.receive_mode)?,
            schedule: Box::new(move |message, time| {
                let sender = sender.clone();
                Box::pin(async move { sender.schedule(message, time).await.map(drop) })
            }),
            telemetry: self.telemetry().entity(entity),
        })
    }
}
