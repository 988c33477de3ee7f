//! What users wrote and stored with version 0.1.0 (commit 6027b4c), where these tests first passed.
//!
//! Never change them, or the files in `stored/`, to make them pass: a failure here is a user's too.

// A later version may advise against something, as long as it still works.
#![allow(deprecated)]

mod broker;
mod client;
mod processing;
mod stored;

use std::time::Duration;

use servicebus_broker::{Broker, Queue};
use servicebus_processor::ServiceBusClient;

const PATIENCE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(10);
const HOUR: Duration = Duration::from_secs(3600);

async fn start() -> (Broker, ServiceBusClient) {
    let builder = Broker::builder().queue("orders").queue("invoices");
    let broker = builder.queue(Queue::new("sagas").requires_session()).start().await.unwrap();
    let client = ServiceBusClient::from_connection_string(broker.connection_string()).unwrap();
    (broker, client)
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it never happened")
}
