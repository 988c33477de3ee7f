//! Seeds the queue `orders` and works through it. One order fails, and succeeds on its next delivery.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use servicebus_processor::{BoxError, Message, MessageContext};
use servicebus_samples::Namespace;

const ORDERS: u64 = 5;

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
}

async fn bill(context: MessageContext) -> Result<(), BoxError> {
    let order: Order = context.message().json()?;
    let delivery = context.message().delivery_count();
    tokio::time::sleep(Duration::from_millis(50)).await;
    if order.id == 3 && delivery == 1 {
        return Err("the payment service timed out".into());
    }
    println!("Billed order {} on delivery {delivery}", order.id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let namespace = Namespace::open(["orders"]).await?;
    let sender = namespace.client.sender("orders");
    for id in 1..=ORDERS {
        sender.send(Message::json(&Order { id })?.with_message_id(format!("order-{id}"))).await?;
    }
    println!("Sent {ORDERS} orders");

    let processor = namespace
        .client
        .processor("orders")
        .max_concurrent_calls(4)
        .process_message(bill)
        .process_error(|error| async move {
            println!("{error}");
            Ok(())
        })
        .build()?;

    let all_billed = processor.wait_for_health(|health| health.completed >= ORDERS);
    let report = processor.run_until(all_billed).await?;

    let health = processor.health();
    println!(
        "Received {}, completed {}, abandoned {}",
        health.received, health.completed, health.abandoned
    );
    println!(
        "Closed {}",
        if report.is_clean() { "cleanly".into() } else { format!("with {report}") }
    );
    Ok(())
}
