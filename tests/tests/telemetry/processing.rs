//! The process span: its parent, what it covers, and what it says.

use std::sync::Arc;

use opentelemetry::trace::{SpanKind, Status, Tracer, TracerProvider};
use servicebus_broker::{Queue, Topic};
use servicebus_processor::telemetry::{TraceContext, in_current_trace};
use servicebus_processor::{Entity, Message};
use tokio::sync::Barrier;

use crate::rig::*;

#[test]
fn concurrent_handlers_each_get_their_own_parent_or_a_new_trace() {
    with_each(RECORDING, async |rig| {
        let message = |id| Message::new("order").with_message_id(id);
        let invalid = |id| message(id).with_property("traceparent", "|legacy.1.");
        let cases = [
            (traced(1), Some(parent(1))),
            (traced(2).with_property("Diagnostic-Id", parent(9)), Some(parent(2))),
            (message("javascript").with_property("Diagnostic-Id", parent(3)), Some(parent(3))),
            (invalid("second").with_property("Diagnostic-Id", parent(4)), Some(parent(4))),
            (invalid("invalid"), None),
            (message("number").with_property("traceparent", 7), None),
            (message("none"), None),
        ];
        rig.orders.send_all(cases.iter().map(|(message, _)| message.clone())).unwrap();
        let (all_running, invoices) = (Arc::new(Barrier::new(cases.len())), rig.invoices.clone());
        let processor = rig.client.processor("orders").max_concurrent_calls(cases.len());
        let processor = processor.process_message(move |context| async move {
            all_running.wait().await;
            let seen = TraceContext::current().traceparent().unwrap();
            invoices.send(Message::from(context.message()).with_body(seen))?;
            Ok(())
        });
        // Whatever trace starts the processor must not adopt its messages.
        let starter = TraceContext::parse(&parent(99), None).unwrap();
        starter.scope(rig.drain(processor.build().unwrap())).await;

        let (spans, seen) = (rig.named("process orders"), rig.invoices.messages());
        assert_eq!(spans.len(), cases.len());
        for (message, expected) in cases {
            let id = message.message_id();
            let span = spans
                .iter()
                .find(|span| attribute(&span.attributes, "messaging.message.id").as_deref() == id)
                .unwrap();
            assert_eq!(parent_of(span), expected, "{id:?}");
            let seen = seen.iter().find(|seen| seen.message_id() == id).unwrap();
            assert_eq!(seen.text().unwrap(), traceparent(span));
            assert_eq!(rig.children(span), ["complete orders"]);
        }
    });
}

#[test]
fn the_span_covers_the_handler_the_error_handler_and_the_settlement() {
    with_each(RECORDING, async |rig| {
        rig.orders.send(traced(1)).unwrap();
        let (setup, tracer) = (rig.setup, rig.tracer_provider.tracer("application"));
        let own_span = move |name: &'static str| match setup {
            Setup::Sdk => drop(tracer.start(name)),
            _ => tracing::info_span!("own", otel.name = name).in_scope(|| ()),
        };
        let in_error_handler = own_span.clone();
        let processor = (rig.client.processor("orders").max_messages(1))
            .process_message(move |_| async move {
                tokio::task::yield_now().await;
                own_span("in handler");
                Err("out of beans".into())
            })
            .process_error(move |_| async move {
                in_error_handler("in error handler");
                Ok(())
            });
        rig.drain(processor.build().unwrap()).await;

        let process = rig.only("process orders");
        assert_eq!(rig.children(&process), ["abandon orders", "in error handler", "in handler"]);
        assert_eq!(rig.spans().len(), 4);
        assert!(rig.only("abandon orders").end_time <= process.end_time);
        assert_eq!(process.status, Status::error("out of beans"));
        assert_eq!(attribute(&process.attributes, "error.type").unwrap(), "handler");
    });
}

#[test]
fn a_handlers_logs_belong_to_the_span() {
    with_each([Setup::Tracing], async |rig| {
        rig.orders.send(traced(1)).unwrap();
        let processor = rig.client.processor("orders").process_message(|_| async {
            tracing::info!("billed");
            Ok(())
        });
        rig.drain(processor.build().unwrap()).await;
        let events = rig.only("process orders").events;
        assert_eq!(events.iter().filter(|event| event.name == "billed").count(), 1);
    });
}

#[test]
fn spans_have_the_conventions_names_kinds_and_attributes() {
    with_each(RECORDING, async |rig| {
        let topic = rig.broker.add_topic(Topic::new("events").subscription("audit")).unwrap();
        topic.send(traced(1).with_correlation_id("talk")).unwrap();
        let processor =
            rig.client.processor(Entity::subscription("events", "audit")).max_messages(1);
        let processor = processor.process_message(|_| async { Ok(()) }).build().unwrap();
        processor.run_until(std::future::pending::<()>()).await.unwrap();

        let (process, complete) = (rig.only("process events"), rig.only("complete events"));
        assert_eq!((&process.span_kind, &process.status), (&SpanKind::Consumer, &Status::Unset));
        assert_eq!(complete.span_kind, SpanKind::Client);
        let port = rig.broker.address().port().to_string();
        for (key, in_process, in_complete) in [
            ("messaging.operation.name", "process", "complete"),
            ("messaging.operation.type", "process", "settle"),
            ("messaging.system", "servicebus", "servicebus"),
            ("messaging.destination.name", "events", "events"),
            ("messaging.destination.subscription.name", "audit", "audit"),
            ("messaging.message.id", "1", "1"),
            ("messaging.message.conversation_id", "talk", "talk"),
            ("messaging.servicebus.message.delivery_count", "1", "1"),
            ("messaging.servicebus.disposition_status", "", "complete"),
            ("server.address", "localhost", "localhost"),
            ("server.port", &port, &port),
        ] {
            let values = [&process, &complete]
                .map(|span| attribute(&span.attributes, key).unwrap_or_default());
            assert_eq!(values, [in_process, in_complete], "{key}");
        }
    });
}

#[test]
fn renewals_and_manual_settlements_are_children() {
    with_each(RECORDING, async |rig| {
        let brief = rig.brief_queue();
        brief.send(traced(1)).unwrap();
        let renewed_twice = brief.clone();
        let processor = rig.client.processor("brief").max_messages(1);
        let processor = processor.process_message(move |context| async move {
            renewed_twice.wait_until(|queue| queue.ledger().renewals >= 2).await;
            Ok(tokio::spawn(in_current_trace(async move { context.defer().await })).await??)
        });
        processor.build().unwrap().run_until(brief.drained()).await.unwrap();

        let mut children = rig.children(&rig.only("process brief"));
        children.dedup();
        assert_eq!(children, ["defer brief", "renew_message_lock brief"]);
    });
}

#[test]
fn a_batch_links_to_each_of_its_messages() {
    with_each(RECORDING, async |rig| {
        rig.orders.send_all([traced(1), traced(2)]).unwrap();
        let processor = rig.client.processor("orders");
        let processor =
            processor.process_batch(2, std::time::Duration::from_secs(30), |_| async { Ok(()) });
        rig.drain(processor.build().unwrap()).await;

        let span = rig.only("process orders");
        assert_eq!((parent_of(&span), links(&span)), (None, vec![1.into(), 2.into()]));
        assert_eq!(attribute(&span.attributes, "messaging.batch.message_count").unwrap(), "2");
    });
}

#[test]
fn an_idle_processor_makes_no_spans_though_it_reconnects() {
    with_each(RECORDING, async |rig| {
        rig.broker.add_queue(Queue::new("steps").requires_session()).unwrap();
        for builder in [rig.client.processor("orders"), rig.client.session_processor("steps")] {
            let processor = builder.process_message(|_| async { Ok(()) }).build().unwrap();
            let attach = async || {
                let before = rig.broker.traffic().attaches;
                rig.broker.cut_connections();
                rig.broker.wait_until(|| rig.broker.traffic().attaches > before).await;
            };
            processor
                .run_until(async {
                    attach().await;
                    attach().await
                })
                .await
                .unwrap();
        }
        assert_eq!(rig.spans(), []);
    });
}
