//! The `azservicebus` crate as a benchmark peer. It takes `--prefetch`, and no other mode.
//!
//! Receiving and settling both borrow a receiver mutably, so each task has its own.

use std::{env, error::Error, time::Duration};

use azservicebus::{
    ServiceBusReceiver, ServiceBusReceiverOptions, authorization::AzureNamedKeyCredential,
    client::service_bus_client::WithCustomRetryPolicy, core::BasicRetryPolicy,
};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |index| env::args().nth(index).unwrap_or_default().parse::<u64>();
    let (concurrency, work) = (argument(1)?, Duration::from_millis(argument(2)?));
    let prefetch_count = (argument(4)? / concurrency).try_into()?;

    // The crate's own parser drops the port of a connection string.
    let connection_string = env::var("SERVICEBUS_CONNECTION_STRING")?;
    let field = |prefix| {
        let mut pairs = connection_string.split(';');
        pairs.find_map(|pair| pair.strip_prefix(prefix)).ok_or(prefix)
    };
    let host = field("Endpoint=sb://")?.trim_end_matches('/');
    let key =
        AzureNamedKeyCredential::new(field("SharedAccessKeyName=")?, field("SharedAccessKey=")?);
    let mut client = WithCustomRetryPolicy::<BasicRetryPolicy>::unsecured()
        .new_from_named_key_credential(host, key, Default::default())
        .await?;

    let mut tasks = JoinSet::new();
    for _ in 0..concurrency {
        let options = ServiceBusReceiverOptions { prefetch_count, ..Default::default() };
        let receiver = client.create_receiver_for_queue("bench", options);
        tasks.spawn(consume(receiver.await?, work));
    }
    tasks.join_next().await.ok_or("no task was started")??
}

async fn consume(mut receiver: ServiceBusReceiver, work: Duration) -> Result<()> {
    loop {
        let message = receiver.receive_message().await?;
        if !work.is_zero() {
            tokio::time::sleep(work).await;
        }
        receiver.complete_message(&message).await?;
    }
}
