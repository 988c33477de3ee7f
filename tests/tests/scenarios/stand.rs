//! Where a test's broker stands.

use std::ops::Deref;

use servicebus_broker::{Broker, BrokerBuilder};
use servicebus_processor::{ClientBuilder, ServiceBusClient, testing::TestBus};

pub enum Stand {
    /// Behind a socket, on the real clock.
    Socket(Broker),
    /// In memory, on tokio's clock.
    Bus(TestBus),
}

impl Stand {
    pub async fn socket(broker: BrokerBuilder) -> Self {
        Self::Socket(broker.start().await.unwrap())
    }

    pub async fn bus(broker: BrokerBuilder) -> Self {
        Self::Bus(TestBus::start(broker).await.unwrap())
    }

    pub fn client_builder(&self) -> ClientBuilder {
        match self {
            Self::Socket(it) => {
                ServiceBusClient::builder().connection_string(it.connection_string())
            }
            Self::Bus(bus) => bus.client_builder(),
        }
    }
}

impl Deref for Stand {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        match self {
            Self::Socket(broker) => broker,
            Self::Bus(bus) => bus.broker(),
        }
    }
}
