//! Processors from start to close.

use std::sync::{Arc, Mutex};

use servicebus_processor::{Entity, ProcessorAsyncClient};
use tokio::time::timeout;

use crate::namespace::{Namespace, PATIENCE, left_in, next};

/// Runs a processor that closes itself after its `max_messages`.
async fn run(processor: &ProcessorAsyncClient) {
    let running = processor.run_until(std::future::pending::<()>());
    let report = timeout(PATIENCE * 2, running).await.unwrap().unwrap();
    assert!(report.is_clean(), "{report:?}");
}

#[tokio::test]
async fn a_processor_completes_each_message_and_gets_a_failed_one_again() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with((0..100).map(|n| n.to_string())).await;
    let processor = namespace
        .client
        .processor(namespace.queue())
        .max_concurrent_calls(8)
        .max_messages(101)
        .process_message(|context| async move {
            context.renew_lock().await?;
            match (context.message().text()?, context.message().delivery_count()) {
                ("7", 1) => Err("unlucky".into()),
                ("13", _) => Ok(context.dead_letter("hopeless").await?),
                _ => Ok(()),
            }
        })
        .build()
        .unwrap();
    run(&processor).await;

    let health = processor.health();
    assert_eq!((health.completed, health.abandoned, health.dead_lettered), (99, 1, 1));
    assert!(left_in(&receiver).await.is_empty());
    let dead_letters =
        namespace.client.receiver(Entity::queue(namespace.queue()).dead_letter_queue());
    let dead = next(&dead_letters).await;
    dead_letters.complete(&dead).await.unwrap();
    assert_eq!(dead.text().unwrap(), "13");
}

#[tokio::test]
async fn a_session_processor_keeps_each_sessions_order_through_a_failure() {
    let namespace = Namespace::new().await;
    for session in ["a", "b", "c"] {
        namespace.session_with(session, &["1", "2", "3"]).await;
    }
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let processor = namespace
        .client
        .session_processor(namespace.sessions())
        .max_concurrent_sessions(2)
        .max_messages(12)
        .process_message(|context| async move {
            let message = context.message();
            log.lock().unwrap().push(message.clone());
            match (message.text()?, message.delivery_count()) {
                ("2", 1) => Err("not yet".into()),
                _ => Ok(()),
            }
        })
        .build()
        .unwrap();
    run(&processor).await;

    let seen = seen.lock().unwrap();
    for session in ["a", "b", "c"] {
        let own = seen.iter().filter(|it| it.session_id() == Some(session));
        assert_eq!(own.map(|it| it.text().unwrap()).collect::<String>(), "1223");
    }
}
