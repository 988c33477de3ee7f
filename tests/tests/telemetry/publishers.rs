//! Metric publishers behind a real processor. Their queue has its own tests in `tracing-glue`.

use std::sync::{Mutex, mpsc};

use servicebus_processor::telemetry::{MetricCollection, Operation};

use crate::rig::*;

#[test]
fn a_publisher_gets_each_operation_in_order_off_the_runtime() {
    with_each([Setup::Neither], async |mut rig| {
        let (published, mut collections) = tokio::sync::mpsc::unbounded_channel();
        let publisher = move |metrics: &MetricCollection| {
            let on_runtime = tokio::runtime::Handle::try_current().is_ok();
            Ok(published.send((metrics.clone(), on_runtime))?)
        };
        rig.client = build(client_of(&rig.broker).metric_publisher(publisher), || ());
        rig.client.sender("orders").send("order").await.unwrap();
        let processor = rig.client.processor("orders").process_message(|_| async { Ok(()) });
        rig.drain(processor.build().unwrap()).await;

        for operation in [Operation::Send, Operation::Complete, Operation::Process] {
            let (metrics, on_runtime) = collections.recv().await.unwrap();
            assert_eq!(
                (metrics.operation(), metrics.entity_path(), on_runtime),
                (operation, "orders", false)
            );
            assert_eq!((metrics.message_count(), metrics.error_type()), (1, None));
            assert_eq!(metrics.delivery_count(), (operation == Operation::Process).then_some(1));
        }
        // The publisher is let go once nothing is left that could make metrics.
        drop(rig);
        assert!(collections.recv().await.is_none());
    });
}

#[test]
fn a_blocked_publisher_hinders_neither_processing_nor_closing() {
    with_each([Setup::Neither], async |mut rig| {
        let (unblock, blocked) = mpsc::channel::<()>();
        let (entered, mut has_entered) = tokio::sync::mpsc::unbounded_channel();
        let blocked = Mutex::new(blocked);
        let publisher = move |_: &MetricCollection| {
            entered.send(())?;
            Ok(blocked.lock().unwrap().recv()?)
        };
        let builder = client_of(&rig.broker).metric_publisher(publisher);
        rig.client = build(builder.metric_queue_capacity(10), || ());
        rig.client.sender("orders").send_all(["order"; 500]).await.unwrap();
        has_entered.recv().await;

        let processor = rig.client.processor("orders").max_concurrent_calls(8);
        rig.drain(processor.process_message(|_| async { Ok(()) }).build().unwrap()).await;
        rig.client.close().await;

        assert_eq!(rig.orders.ledger().completed, 500);
        assert_eq!(rig.client.dropped_metric_collections(), 2 * 500 - 10);
        drop(unblock);
    });
}

#[test]
fn by_default_128_collections_wait_for_a_blocked_publisher() {
    with_each([Setup::Neither], async |rig| {
        let (_unblock, blocked) = mpsc::channel::<()>();
        let (entered, mut has_entered) = tokio::sync::mpsc::unbounded_channel();
        let blocked = Mutex::new(blocked);
        let publisher = move |_: &MetricCollection| {
            entered.send(())?;
            Ok(blocked.lock().unwrap().recv()?)
        };
        let client = build(client_of(&rig.broker).metric_publisher(publisher), || ());
        let orders = client.sender("orders");
        orders.send("published").await.unwrap();
        has_entered.recv().await;

        futures::future::try_join_all((0..130).map(|_| orders.send("order"))).await.unwrap();
        assert_eq!(client.dropped_metric_collections(), 130 - 128);
    });
}

#[test]
fn closing_the_client_under_a_handler_drops_none_of_its_collections() {
    with_each([Setup::Neither], async |rig| {
        let (published, mut operations) = tokio::sync::mpsc::unbounded_channel();
        let publisher = move |metrics: &MetricCollection| Ok(published.send(metrics.operation())?);
        let client = build(client_of(&rig.broker).metric_publisher(publisher), || ());
        rig.orders.send("order").unwrap();
        let closing = client.clone();
        let processor = client.processor("orders").process_message(move |_| async move {
            closing.close().await;
            Ok(())
        });
        processor.build().unwrap().run_until(std::future::pending::<()>()).await.unwrap();

        assert_eq!(client.dropped_metric_collections(), 0);
        while operations.recv().await.unwrap() != Operation::Process {}
    });
}
