//! A broker with the queue "orders", and a client of it.

use std::fmt::Debug;
use std::time::Duration;

use servicebus_broker::{Broker, BrokerBuilder, EntityHandle, Queue};
use servicebus_processor::{
    ClientBuilder, Error, ErrorKind, ReceivedMessage, Receiver, Sender, ServiceBusClient,
};

use crate::stand::Stand;

/// For what should happen at once, on a machine that may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Setting {
    pub broker: Stand,
    pub orders: EntityHandle,
    pub client: ServiceBusClient,
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Setting {
    pub async fn new() -> Self {
        Self::of("orders").await
    }

    pub async fn of(queue: impl Into<Queue>) -> Self {
        Self::with(Broker::builder().queue(queue), |client| client).await
    }

    pub async fn with_client(change: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Self {
        Self::with(Broker::builder().queue("orders"), change).await
    }

    pub async fn with(
        broker: BrokerBuilder,
        change: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Self {
        Self::at(Stand::socket(broker).await, |it| change(it.retry_delay(Duration::from_millis(5))))
    }

    /// For a test that waits for time to pass, and so pauses the clock.
    pub async fn on_bus(queue: impl Into<Queue>) -> Self {
        Self::on_bus_with(queue, |client| client).await
    }

    pub async fn on_bus_with(
        queue: impl Into<Queue>,
        change: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Self {
        Self::at(Stand::bus(Broker::builder().queue(queue)).await, change)
    }

    fn at(broker: Stand, change: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Self {
        let client = change(broker.client_builder()).build().unwrap();
        Self {
            orders: broker.entity("orders").unwrap(),
            sender: client.sender("orders"),
            receiver: client.receiver("orders"),
            broker,
            client,
        }
    }

    /// Seeds a message and receives it.
    pub async fn held_message(&self) -> ReceivedMessage {
        self.orders.send("held").unwrap();
        next(&self.receiver).await
    }

    pub async fn round_trip(&self) {
        soon(self.sender.send("there and back")).await.unwrap();
        let message = next(&self.receiver).await;
        assert_eq!(message.text().unwrap(), "there and back");
        self.receiver.complete(&message).await.unwrap();
    }

    pub async fn until(&self, mut condition: impl FnMut(&Self) -> bool) {
        soon(self.broker.wait_until(|| condition(self))).await;
    }
}

#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    servicebus_tests::within(PATIENCE * 10, future)
}

pub async fn next(receiver: &Receiver) -> ReceivedMessage {
    servicebus_tests::next_within(PATIENCE, receiver).await
}

pub fn texts(messages: &[ReceivedMessage]) -> Vec<&str> {
    messages.iter().map(|it| it.text().unwrap()).collect()
}

/// Checks the error's kind, and gives its text.
#[track_caller]
pub fn failure(result: Result<impl Debug, Error>, kind: ErrorKind) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}
