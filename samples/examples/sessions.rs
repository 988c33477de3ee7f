//! Runs three order workflows on the session queue `workflows`, and keeps the progress of each in
//! its session's state. One step fails once, and the steps behind it wait their turn.
//!
//! The processor is atomic, so a step's state and its completion are stored together or not at all.

use serde::{Deserialize, Serialize};
use servicebus_broker::Queue;
use servicebus_processor::{BoxError, Message, MessageContext};
use servicebus_samples::Namespace;

const ORDERS: [&str; 3] = ["order-1", "order-2", "order-3"];
const STEPS: [&str; 4] = ["reserve", "charge", "pack", "ship"];

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    done: Vec<String>,
}

async fn advance(context: MessageContext) -> Result<(), BoxError> {
    let (message, order) = (context.message(), context.session_id().unwrap_or_default());
    let step = message.text()?;
    let mut progress: Progress = context.session_state_json().await?.unwrap_or_default();
    progress.done.push(step.to_owned());
    context.set_session_state_json(&progress).await?;
    // This failure discards the state that was just set, so the step is not counted twice.
    if (order, step, message.delivery_count()) == ("order-2", "charge", 1) {
        return Err("the card was declined".into());
    }
    println!("{order}: {}", progress.done.join(" > "));
    if step == "ship" {
        context.clear_session_state().await?;
        context.release_session();
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let namespace = Namespace::open([Queue::new("workflows").requires_session()]).await?;
    let sender = namespace.client.sender("workflows");
    for step in STEPS {
        for order in ORDERS {
            sender
                .send(
                    Message::new(step)
                        .with_session_id(order)
                        .with_message_id(format!("{order}/{step}")),
                )
                .await?;
        }
    }

    let processor = namespace
        .client
        .session_processor("workflows")
        .max_concurrent_sessions(2)
        .atomic()
        .process_message(advance)
        .process_error(|error| async move {
            println!("{error}");
            Ok(())
        })
        .build()?;

    let steps = (ORDERS.len() * STEPS.len()) as u64;
    processor.run_until(processor.wait_for_health(|health| health.completed >= steps)).await?;
    Ok(())
}
