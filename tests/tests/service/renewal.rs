use std::sync::{Arc, Mutex};
use std::time::Duration;

use servicebus_broker::{Broker, Topic};
use servicebus_processor::Entity;
use servicebus_processor::testing::TestBus;
use tokio::time::{Instant, sleep};

const LOCK: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn on_a_subscription_renewal_ends_with_a_handler_that_fails_unsettled() {
    let broker = Broker::builder().topic(Topic::new("events").subscription("audit"));
    let (bus, entity) =
        (TestBus::start(broker).await.unwrap(), Entity::subscription("events", "audit"));
    let audit = bus.broker().entity(&entity).unwrap();
    bus.broker().entity("events").unwrap().send("event").unwrap();

    let starts = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&starts);
    let builder = bus.client().processor(entity).max_concurrent_calls(2).disable_auto_complete();
    let builder = builder.process_message(move |context| async move {
        noted.lock().unwrap().push(Instant::now());
        if context.attempt() == 1 {
            sleep(3 * LOCK).await;
            return Err("fails without settling".into());
        }
        Ok(context.complete().await?)
    });
    builder.build().unwrap().run_until(audit.drained()).await.unwrap();

    let (starts, ledger) = (starts.lock().unwrap(), audit.ledger());
    assert!((3 * LOCK..=4 * LOCK).contains(&(starts[1] - starts[0])), "{starts:?}");
    assert_eq!((ledger.locks_lost, ledger.abandoned, ledger.completed), (1, 0, 1));
}
