//! Writes the readings of the queue `readings` to a store, many at a time. One that is not a number
//! is dead-lettered, and the rest of its batch goes on.

use std::time::Duration;

use servicebus_processor::{BoxError, Message, MessageContext};
use servicebus_samples::Namespace;

const READINGS: usize = 250;

async fn store(batch: Vec<(f64, MessageContext)>) -> Result<(), BoxError> {
    let rows: Vec<f64> = batch.iter().map(|(reading, _)| *reading).collect();
    println!("Stored {} readings in one write", rows.len());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let namespace = Namespace::open(["readings"]).await?;
    let readings = (0..READINGS).map(|index| match index {
        42 => Message::new("sensor offline"),
        _ => Message::new(format!("{index}.5")),
    });
    namespace.client.sender("readings").send_all(readings).await?;

    let processor = namespace
        .client
        .processor("readings")
        .process_json_batch(100, Duration::from_millis(500), store)
        .max_messages(READINGS)
        .build()?;
    processor.start().await?;
    processor.closed().await;

    let health = processor.health();
    println!("Completed {}, dead-lettered {}", health.completed, health.dead_lettered);
    Ok(())
}
