//! Our processor at work beside an SDK.

use std::collections::BTreeMap;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use servicebus_broker::Broker;
use servicebus_processor::{Message, ServiceBusClient};
use tracing_subscriber::layer::SubscriberExt;

use crate::driver::{Sdk, broker, finish, in_time};
use crate::properties::{assert_written_by, typed_message};

const SESSIONS: usize = 4;
const STEPS_PER_ROUND: usize = 3;

fn client(broker: &Broker) -> ServiceBusClient {
    ServiceBusClient::from_connection_string(broker.connection_string()).unwrap()
}

pub async fn sends_to_our_processor(sdk: Sdk) {
    let broker = broker().await;
    let client = client(&broker);
    let (handled, mut messages) = tokio::sync::mpsc::unbounded_channel();
    let processor = client
        .processor("from-sdk")
        .process_message(move |context| async move {
            Ok(handled.send(Message::from(context.message()))?)
        })
        .build()
        .unwrap();
    client.sender("to-sdk").send(typed_message(sdk)).await.unwrap();
    processor.start().await.unwrap();
    sdk.run("properties", &broker).await;

    assert_written_by(sdk, &in_time(messages.recv()).await.unwrap());
    processor.close().await;
    assert_eq!(broker.entity("from-sdk").unwrap().ledger().completed, 1);
}

pub async fn gets_its_trace_back_from_a_forwarding_handler(sdk: Sdk) {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    // With a subscriber for this thread alone, a test beside this one could turn a span off for all.
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();

    let broker = broker().await;
    let client = client(&broker);
    let onward = client.sender("to-sdk");
    let processor = client
        .processor("from-sdk")
        .process_message(move |context| async move { Ok(onward.send(context.message()).await?) })
        .build()
        .unwrap();
    processor.start().await.unwrap();
    let printed = sdk.run("trace", &broker).await;
    processor.close().await;

    let [trace, sent, returned_trace, returned] =
        printed.split_whitespace().collect::<Vec<_>>()[..]
    else {
        panic!("the driver printed {printed}");
    };
    assert_eq!(returned_trace, trace);

    let spans = exporter.get_finished_spans().unwrap();
    let by_id = |id: &str| spans.iter().find(|span| span.span_context.span_id().to_string() == id);
    let lineage: Vec<_> =
        std::iter::successors(by_id(returned), |span| by_id(&span.parent_span_id.to_string()))
            .collect();
    let root = lineage.last().expect("the returned message names one of our spans");
    assert_eq!(root.name, "process from-sdk");
    assert_eq!(root.parent_span_id.to_string(), sent);
    assert_eq!(lineage[0].name, "create to-sdk");
}

/// First both work at once. Then each alone carries on the sessions that the other has had.
pub async fn shares_sessions_with_our_processor(sdk: Sdk) {
    let broker = broker().await;
    let [workflows, log] = ["workflows", "from-sdk"].map(|name| broker.entity(name).unwrap());
    let round = |round: usize| {
        for step in round * STEPS_PER_ROUND..(round + 1) * STEPS_PER_ROUND {
            let message = |session| {
                Message::new("")
                    .with_session_id(format!("{session}"))
                    .with_message_id(format!("{session}/{step}"))
            };
            workflows.send_all((0..SESSIONS).map(message)).unwrap();
        }
        in_time(workflows.drained())
    };
    let our_log = log.clone();
    let ours = client(&broker)
        .session_processor("workflows")
        .max_concurrent_sessions(2)
        .process_message(move |context| async move {
            our_log.wait_until(|log| log.counts().available > 0).await;
            let id = context.message().message_id();
            our_log.send(Message::new("").with_message_id(id).with_subject("rust"))?;
            Ok(())
        })
        .build()
        .unwrap();

    ours.start().await.unwrap();
    let shared = round(0);
    in_time(workflows.wait_until(|workflows| workflows.counts().locked == 2)).await;
    let theirs = sdk.start("shareSessions", &broker);
    shared.await;
    ours.stop().await;
    round(1).await;
    finish(theirs).await;
    ours.start().await.unwrap();
    round(2).await;
    ours.close().await;

    let mut steps: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    let mut handlers: [Vec<String>; 3] = Default::default();
    for entry in log.messages() {
        let (session, step) = entry.message_id().unwrap().split_once('/').unwrap();
        let step: usize = step.parse().unwrap();
        steps.entry(session.to_owned()).or_default().push(step);
        handlers[step / STEPS_PER_ROUND].push(entry.subject().unwrap().to_owned());
    }
    let in_order: Vec<usize> = (0..3 * STEPS_PER_ROUND).collect();
    assert_eq!(steps.into_values().collect::<Vec<_>>(), vec![in_order; SESSIONS]);
    let handlers = handlers.map(|mut names| {
        names.sort();
        names.dedup();
        names.join(" ")
    });
    assert_eq!(handlers, [format!("{} rust", sdk.name()), sdk.name(), "rust".to_owned()]);
}
