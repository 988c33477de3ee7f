//! What failed attempts and transactions leave in spans, metrics and the log.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use servicebus_broker::{Broker, Condition, Fault, Operation};
use servicebus_processor::testing::TestBus;
use servicebus_processor::{Message, RetryPolicy};

use crate::metrics::total;
use crate::rig::*;

const ATTEMPT: &str = "messaging.servicebus.message.attempt";
const ORIGINAL_ID: &str = "messaging.servicebus.message.original_id";

fn at_once(policy: RetryPolicy) -> RetryPolicy {
    policy.initial_delay(Duration::ZERO).max_attempts(2)
}

#[test]
fn each_failed_attempt_shows_under_the_first_id_though_a_later_one_succeeds() {
    with_each(RECORDING, async |rig| {
        rig.orders.send(traced(1)).unwrap();
        let processor = (rig.client.processor("orders").max_messages(2))
            .retry(at_once(RetryPolicy::in_place()))
            .then_retry(at_once(RetryPolicy::rescheduled()))
            .process_message(|context| async move {
                match context.attempt() {
                    1 => Err("down".into()),
                    2 => std::panic::resume_unwind(Box::new("broken")),
                    _ => Ok(()),
                }
            });
        processor.build().unwrap().run_until(std::future::pending::<()>()).await.unwrap();

        let mut spans = rig.named("process orders");
        spans.sort_by_key(|span| span.start_time);
        let of =
            |key| Vec::from_iter(spans.iter().filter_map(|span| attribute(&span.attributes, key)));
        assert_eq!([of(ATTEMPT), of(ORIGINAL_ID)], [["2", "3"], ["1", "1"]]);
        let failures = spans[0].events.iter().filter(|event| event.name == "attempt failed");
        let described = failures
            .map(|it| [ATTEMPT, "error.type"].map(|key| attribute(&it.attributes, key).unwrap()));
        assert_eq!(Vec::from_iter(described), [["1", "handler"], ["2", "panic"]]);
        for error_type in ["handler", "panic"] {
            assert_eq!(
                total(&rig, "messaging.servicebus.processor.failed_attempts", &[error_type]),
                1
            );
        }
    });
}

#[test]
fn no_span_shows_a_body_that_was_received_or_sent() {
    with_each(RECORDING, async |rig| {
        rig.orders.send_all([r#""s3cret""#, r#"["s3cret"]"#]).unwrap();
        let processor = rig.client.processor("orders");
        let processor = processor.process_json(|body: String, context| async move {
            Ok(context.send("invoices", body)?)
        });
        rig.drain(processor.build().unwrap()).await;

        let shown = format!("{:?}", rig.spans());
        assert!(shown.contains("send invoices") && shown.contains("invalid_body"), "{shown}");
        assert!(!shown.contains("s3cret"), "{shown}");
    });
}

#[test]
fn a_transaction_and_what_it_sends_descend_from_the_process_span() {
    with_each(RECORDING, async |rig| {
        rig.orders.send(traced(1)).unwrap();
        rig.broker.inject(Fault::refuse(Operation::Send, Condition::ServerBusy).times(1));
        let processor = rig.client.processor("orders").atomic();
        let processor = processor.process_message(|context| async move {
            Ok(context.send("invoices", Message::from(context.message()))?)
        });
        rig.drain(processor.build().unwrap()).await;

        assert_eq!(
            rig.children(&rig.only("process orders")).join(", "),
            "commit orders, complete orders, complete orders, create invoices, rollback orders, \
             send invoices, send invoices"
        );
        let created = traceparent(&rig.only("create invoices"));
        assert_eq!(headers(&rig.invoices.messages()[0])[0], Some(&*created));
        for operation in ["commit", "rollback"] {
            assert_eq!(total(&rig, "messaging.client.operation.duration", &[operation]), 1);
        }
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn without_an_error_handler_the_log_tells_of_each_attempt() {
    // While there is only one subscriber, `tracing` takes the first thread's answer for all threads.
    let _second = tracing::Dispatch::from(tracing_subscriber::registry());
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone());
    let _here = tracing::subscriber::set_default(subscriber.finish());

    let bus = TestBus::start(Broker::builder().queue("orders")).await.unwrap();
    bus.broker().entity("orders").unwrap().send(traced(17)).unwrap();
    let client = build(bus.client_builder(), || {});
    let processor = client.processor("orders").retry(at_once(RetryPolicy::rescheduled()));
    let processor = processor.max_messages(2).process_message(|_| async {
        Err(anyhow::anyhow!("connection refused").context("no invoice").into())
    });
    processor.build().unwrap().run_until(std::future::pending::<()>()).await.unwrap();

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    for end in ["1, rescheduled for a retry in 0 ms", "2, dead-lettered"] {
        let line = format!("message \"17\": no invoice: connection refused (attempt {end})");
        assert!(log.contains(&line), "{log}");
    }
}
