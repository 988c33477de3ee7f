use std::{
    collections::HashSet,
    sync::{Arc, Barrier},
    thread,
};

use servicebus_broker::{Fault, Operation, Topic};
use servicebus_processor::{
    Entity, ErrorKind, ErrorSource, Message, ReceiveMode, ServiceBusClient,
};

use crate::rig::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_run_on_several_threads_at_once() {
    let rig = Rig::new().await;
    rig.seed(3);
    let (meeting, threads) = (Arc::new(Barrier::new(3)), Log::new());
    let log = threads.clone();
    let _processor = rig
        .start(rig.processor().max_concurrent_calls(3), |_| async move {
            tokio::task::block_in_place(|| meeting.wait());
            log.push(thread::current().id());
            Ok(())
        })
        .await;
    assert_eq!(HashSet::<_>::from_iter(threads.reaches(3).await).len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn blocked_handlers_leave_the_rest_to_another_consumer() {
    let rig = Rig::new().await;
    rig.seed(10);
    let _blocked = rig.start_gated(rig.processor().max_concurrent_calls(2)).await;
    rig.seen.reaches(2).await;
    assert_eq!((rig.queue.counts().locked, rig.queue.ledger().credit), (2, 0));

    let other = rig.start_quick(rig.other_client().processor(QUEUE)).await;
    health_shows(&other, |health| health.completed == 8).await;
    rig.gate.open();
    rig.drained().await;
    assert_eq!(rig.seen.counts(), [1; 10]);
}

#[tokio::test(flavor = "multi_thread")]
async fn credit_leaves_with_the_settlement_and_the_slot_waits_for_its_answer() {
    let rig = Rig::new().await;
    rig.seed(3);
    let held = rig.broker.inject(Fault::hold(Operation::Settle));
    let processor = rig.start_quick(rig.processor()).await;

    let health = health_shows(&processor, |health| health.received == 2).await;
    assert_eq!((health.completed, health.settling, rig.seen.texts().len()), (0, 1, 1));
    held.clear();
    health_shows(&processor, |health| health.completed == 3).await;
}

async fn a_large_backlog_never_gets_excess_credit(prefetch: usize, concurrency: usize) {
    const MESSAGES: u64 = 100_000;
    let rig = Rig::new().await;
    let size = |number| if number % 5_000 == 0 { 200_000 } else { 16 };
    rig.queue.send_all((0..MESSAGES).map(|number| Message::new(vec![7; size(number)]))).unwrap();
    let builder = rig.processor().prefetch_count(prefetch).max_concurrent_calls(concurrency);
    let processor = builder
        .process_message(|_| async { Ok(()) })
        .max_messages(MESSAGES as usize)
        .build()
        .unwrap();

    processor.run_until(std::future::pending::<()>()).await.unwrap();
    let ledger = rig.queue.ledger();
    assert_eq!([ledger.delivered, ledger.completed, processor.health().completed], [MESSAGES; 3]);
    assert!(ledger.peak_claimed <= (prefetch + concurrency) as u64, "{ledger:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_backlog_completes_with_prefetch_as_high_as_concurrency() {
    a_large_backlog_never_gets_excess_credit(100, 100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_backlog_completes_with_prefetch_below_concurrency() {
    a_large_backlog_never_gets_excess_credit(20, 500).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn malformed_messages_are_dead_lettered_and_the_link_goes_on() {
    let rig = Rig::new().await;
    let cut_short = b"\x00\x53\x75\xa0\xff".to_vec();
    let deeply_nested = [&b"\x00\x53\x77"[..], &b"\x00\x53\x01".repeat(20_000), b"\x40"].concat();
    for raw in [cut_short, deeply_nested] {
        rig.seed(1);
        rig.queue.send_raw(raw, None).unwrap();
    }
    rig.seed(1);
    let processor = rig.start_quick(rig.processor()).await;

    health_shows(&processor, |health| health.completed == 3 && health.dead_lettered == 2).await;
    rig.errors.reaches(2).await;
    assert_eq!(rig.reported(), [(ErrorSource::Receive, ErrorKind::InvalidEncoding); 2]);
    assert_eq!((rig.queue.counts().dead_lettered, rig.broker.traffic().attaches), (2, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn receive_and_delete_settles_nothing_whatever_the_handler_does() {
    let rig = Rig::new().await;
    rig.seed(2);
    let settlements = rig.broker.inject(Fault::hold(Operation::Settle));
    let builder = rig.processor().receive_mode(ReceiveMode::ReceiveAndDelete).max_messages(2);
    let processor = rig.start(builder, |context| async move { Ok(context.abandon().await?) }).await;

    assert!(soon(processor.closed()).await.is_clean());
    assert_eq!(rig.reported(), [(ErrorSource::Handler, ErrorKind::AlreadySettled); 2]);
    assert_eq!((settlements.hits(), rig.queue.counts().available), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_and_its_dead_letters_are_processed_like_a_queue() {
    let rig = Rig::new().await;
    let topic = rig.broker.add_topic(Topic::new("events").subscription("audit")).unwrap();
    topic.send(Message::new("event")).unwrap();
    let audit = Entity::subscription("events", "audit");
    let reject = |context: servicebus_processor::MessageContext| async move {
        Ok(context.dead_letter("Unwanted").await?)
    };
    let _first = rig.start(rig.client.processor(&audit), reject).await;

    let dead_letters = rig.client.processor(audit.dead_letter_queue());
    let second = rig
        .start(dead_letters, |context| async move {
            assert_eq!(context.entity_path(), "events/Subscriptions/audit/$DeadLetterQueue");
            assert_eq!(context.message().dead_letter_reason(), Some("Unwanted"));
            Ok(())
        })
        .await;
    let health = health_shows(&second, |health| health.completed + health.abandoned > 0).await;
    assert_eq!(health.completed, 1);
}

#[test]
fn an_entity_that_contradicts_the_connection_string_is_refused() {
    let text = "Endpoint=sb://localhost;SharedAccessKeyName=a;SharedAccessKey=b;EntityPath=orders";
    let client = ServiceBusClient::from_connection_string(text).unwrap();
    let build = |queue: &str| client.processor(queue).process_message(|_| async { Ok(()) }).build();
    assert!(build("orders").is_ok());
    let error = build("invoices").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfiguration);
    assert!(error.to_string().contains("EntityPath"), "{error}");
}
