//! What the examples share: a namespace to talk to.

use std::env;

use servicebus_broker::{Broker, Queue};
use servicebus_processor::{BoxError, ServiceBusClient};

/// A client, and the embedded broker that it talks to unless it has a real namespace.
pub struct Namespace {
    /// The client.
    pub client: ServiceBusClient,
    _broker: Option<Broker>,
}

impl Namespace {
    /// For an example that makes its own entities.
    pub async fn empty() -> Result<Self, BoxError> {
        Self::open(Vec::<Queue>::new()).await
    }

    /// Uses `SERVICEBUS_CONNECTION_STRING` if it is set, and then `queues` must exist already.
    /// Otherwise it starts the embedded broker with them.
    pub async fn open(queues: impl IntoIterator<Item: Into<Queue>>) -> Result<Self, BoxError> {
        let from_environment = env::var("SERVICEBUS_CONNECTION_STRING").unwrap_or_default();
        if !from_environment.is_empty() {
            let client = ServiceBusClient::from_connection_string(&from_environment)?;
            println!("Using the namespace {}", client.namespace());
            return Ok(Self { client, _broker: None });
        }
        let builder =
            queues.into_iter().fold(Broker::builder(), |builder, queue| builder.queue(queue));
        let broker = builder.start().await?;
        println!("Using the embedded broker on {}", broker.address());
        let client = ServiceBusClient::from_connection_string(broker.connection_string())?;
        Ok(Self { client, _broker: Some(broker) })
    }
}
