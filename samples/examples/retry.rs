//! Rides out a database that is down for a second, with rescheduled retries on the queue `payments`.
//! A payment that can never succeed is dead-lettered at once.

use std::time::{Duration, Instant};

use servicebus_processor::{BoxError, Entity, Failure, Message, RetryPolicy};
use servicebus_samples::Namespace;
use tokio::sync::Notify;

static BOOKED: Notify = Notify::const_new();

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let namespace = Namespace::open(["payments"]).await?;
    let client = &namespace.client;
    let payments = [
        Message::new("plenty").with_message_id("bad"),
        Message::new("1200").with_message_id("good"),
    ];
    client.sender("payments").send_all(payments).await?;

    let database_is_back = Instant::now() + Duration::from_secs(1);
    let processor = client
        .processor("payments")
        .retry(RetryPolicy::rescheduled().max_attempts(8).initial_delay(Duration::from_millis(100)))
        .process_message(move |context| async move {
            let cents: u64 = context.message().text()?.parse().map_err(Failure::permanent)?;
            let (id, attempt) =
                (context.original_message_id().unwrap_or_default(), context.attempt());
            if Instant::now() < database_is_back {
                return Err(format!("the database is restarting (attempt {attempt})").into());
            }
            println!("Booked {cents} cents for {id:?} on attempt {attempt}");
            BOOKED.notify_one();
            Ok(())
        })
        .process_error(|error| async move {
            println!("{error}");
            Ok(())
        })
        .build()?;
    processor.run_until(BOOKED.notified()).await?;

    for dead in client.receiver(Entity::queue("payments").dead_letter_queue()).peek(10).await? {
        let (id, reason) =
            (dead.message_id().unwrap_or_default(), dead.dead_letter_reason().unwrap_or_default());
        println!("Dead letter {id:?}: {reason}");
    }
    Ok(())
}
