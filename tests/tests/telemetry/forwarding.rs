//! What a handler sends descends from its process span, on the wire too.

use std::time::{Duration, SystemTime};

use opentelemetry::Context;
use opentelemetry::baggage::BaggageExt;
use opentelemetry::trace::SpanKind;
use servicebus_broker::{Condition, Fault, Operation};
use servicebus_processor::telemetry::{TraceContext, in_current_trace};
use servicebus_processor::{Error, Message, Sender};
use tracing::Instrument;

use crate::rig::*;

const STATE: &str = "vendor=opaque";

#[derive(Clone, Copy, Debug)]
enum Form {
    Single,
    Many,
    Batch,
    Scheduled,
}

/// Each form, the name of its span, and how many messages it sends.
const FORMS: [(Form, &str, usize); 4] = [
    (Form::Single, "send invoices", 1),
    (Form::Many, "send invoices", 2),
    (Form::Batch, "send invoices", 2),
    (Form::Scheduled, "schedule invoices", 1),
];

async fn send(form: Form, sender: Sender, message: Message) -> Result<(), Error> {
    match form {
        Form::Single => sender.send(message).await,
        Form::Many => sender.send_all([message.clone(), message]).await,
        Form::Batch => {
            let mut batch = sender.create_batch().await?;
            assert!(batch.try_add(&message)? && batch.try_add(&message)?);
            sender.send_batch(batch).await
        }
        Form::Scheduled => {
            let later = SystemTime::now() + Duration::from_secs(3600);
            sender.schedule(message, later).await.map(drop)
        }
    }
}

/// Forwards one order from another thread, on a sender that has never been used.
async fn forward(rig: &Rig, form: Form, order: Message, edit: fn(&mut Message)) {
    rig.orders.send(order).unwrap();
    let invoices = rig.client.sender("invoices");
    let processor = rig.client.processor("orders").process_message(move |context| async move {
        let mut copy = Message::from(context.message());
        edit(&mut copy);
        let sending = in_current_trace(send(form, invoices, copy));
        let runtime = tokio::runtime::Handle::current();
        Ok(tokio::task::spawn_blocking(move || runtime.block_on(sending)).await??)
    });
    rig.drain(processor.build().unwrap()).await;
}

fn order() -> Message {
    traced(1).with_property("tracestate", STATE).with_property("size", 3_u8).with_subject("order")
}

#[test]
fn every_form_of_send_descends_from_the_process_span() {
    for (form, name, count) in FORMS {
        with_each(RECORDING, async |rig| {
            forward(&rig, form, order(), |_| ()).await;

            let mut expected = vec!["complete orders"];
            expected.extend(vec!["create invoices"; count].into_iter().chain([name]));
            assert_eq!(rig.children(&rig.only("process orders")), expected, "{form:?}");
            assert_eq!(rig.spans().len(), expected.len() + 1);

            let (creates, sent) = (rig.named("create invoices"), rig.invoices.messages());
            assert_eq!(
                links(&rig.only(name)),
                Vec::from_iter(creates.iter().map(|span| span.span_context.span_id()))
            );
            assert_eq!(sent.len(), count);
            for (create, message) in creates.iter().zip(sent) {
                let parent = traceparent(create);
                assert_eq!(create.span_kind, SpanKind::Producer);
                assert_eq!(headers(&message), [&*parent, &parent, STATE].map(Some));
                assert_eq!(message.property("size"), Some(&3_u8.into()));
                assert_eq!((message.subject(), message.properties().len()), (Some("order"), 4));
            }
        });
    }
}

#[test]
fn with_nothing_recording_the_incoming_trace_passes_through() {
    for (form, _, count) in FORMS {
        with_each([Setup::Neither], async |rig| {
            forward(&rig, form, order(), |_| ()).await;
            let (sent, parent) = (rig.invoices.messages(), parent(1));
            assert_eq!(
                Vec::from_iter(sent.iter().map(headers)),
                vec![[&*parent, &parent, STATE].map(Some); count]
            );
        });
    }
}

#[test]
fn an_unsampled_trace_is_passed_on_and_not_recorded() {
    with_each(RECORDING, async |rig| {
        let unsampled = parent(1).replace("-01", "-00");
        let order = Message::new("order").with_property("traceparent", &unsampled);
        forward(&rig, Form::Single, order, |_| ()).await;
        let sent = rig.invoices.messages();
        let parent = headers(&sent[0])[0].unwrap();
        assert!(parent.starts_with(&unsampled[..36]) && parent.ends_with("-00"), "{parent}");
        assert_eq!(rig.spans(), []);
    });
}

#[test]
fn an_explicit_parent_wins() {
    with_each([Setup::Tracing, Setup::Sdk, Setup::Neither], async |rig| {
        let adopt =
            |copy: &mut Message| TraceContext::parse(&parent(7), None).unwrap().inject(copy);
        forward(&rig, Form::Single, order(), adopt).await;
        assert_eq!(
            headers(&rig.invoices.messages()[0]),
            [Some(&*parent(7)), Some(&parent(7)), None]
        );
        assert_eq!(rig.named("create invoices"), []);
    });
}

#[test]
fn a_slow_attach_a_reconnect_and_a_retry_make_one_create_and_one_send() {
    with_each(RECORDING, async |rig| {
        let slow_attach = rig.broker.inject(Fault::hold(Operation::Attach).on("invoices"));
        let refusal =
            rig.broker.inject(Fault::refuse(Operation::Send, Condition::InternalError).times(1));
        let disturb = async {
            slow_attach.wait_for_hits(1).await;
            rig.broker.cut_connections();
            slow_attach.wait_for_hits(2).await;
            slow_attach.clear();
        };
        tokio::join!(forward(&rig, Form::Single, order(), |_| ()), disturb);

        assert_eq!(refusal.hits(), 1);
        let children = rig.children(&rig.only("process orders"));
        assert_eq!(children, ["complete orders", "create invoices", "send invoices"]);
        let create = traceparent(&rig.only("create invoices"));
        assert_eq!(headers(&rig.invoices.messages()[0])[0], Some(&*create));
    });
}

#[test]
fn a_batch_that_is_filled_on_a_blocking_thread_joins_the_trace_in_which_it_was_made() {
    with_each([Setup::Tracing, Setup::Sdk, Setup::Both, Setup::Neither], async |rig| {
        rig.orders.send(order().with_property("baggage", "tenant=a")).unwrap();
        let invoices = rig.client.sender("invoices");
        let processor = rig.client.processor("orders").process_message(move |_| async move {
            let mut batch = invoices.create_batch().await?;
            let fill = move || batch.try_add(&Message::new("invoice")).map(|_| batch);
            Ok(invoices.send_batch(tokio::task::spawn_blocking(fill).await??).await?)
        });
        rig.drain(processor.build().unwrap()).await;

        let sent = &rig.invoices.messages()[0];
        assert_eq!(sent.property("baggage"), Some(&"tenant=a".into()));
        if rig.setup == Setup::Neither {
            return assert_eq!(headers(sent)[0], Some(&*parent(1)));
        }
        let children = rig.children(&rig.only("process orders"));
        assert_eq!(children, ["complete orders", "create invoices", "send invoices"]);
        assert_eq!(headers(sent)[0], Some(&*traceparent(&rig.only("create invoices"))));
    });
}

#[test]
fn baggage_reaches_the_handler_and_what_it_sends_with_or_without_a_trace() {
    with_each([Setup::Tracing, Setup::Sdk, Setup::Both, Setup::Neither], async |rig| {
        let orders = [order(), Message::new("no trace")];
        let orders = orders.map(|order| order.with_property("baggage", "tenant=a%20b"));
        rig.orders.send_all(orders).unwrap();
        rig.orders.send("no baggage").unwrap();
        let invoices = rig.client.sender("invoices");
        let processor = rig.client.processor("orders").process_message(move |_| async move {
            tokio::task::yield_now().await;
            let seen = Context::current().baggage().get("tenant").map(ToString::to_string);
            let send = invoices.send(seen.unwrap_or_default());
            let send = async { send.instrument(tracing::info_span!("own span")).await };
            Ok(TraceContext::current().with_baggage("step=2").scope(send).await?)
        });
        rig.drain(processor.build().unwrap()).await;

        let sent = rig.invoices.messages();
        let seen = sent.iter().map(|it| Some((it.text().ok()?, it.property("baggage")?.as_str())));
        let both = Some(("a b", Some("step=2,tenant=a%20b")));
        assert_eq!(Vec::from_iter(seen), [both, both, Some(("", Some("step=2")))]);
    });
}
