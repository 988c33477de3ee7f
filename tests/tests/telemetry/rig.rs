//! A client whose spans and metrics are kept in memory, in each way that an application can set up.

use std::cell::RefCell;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use opentelemetry::metrics::NoopMeterProvider;
use opentelemetry::trace::noop::NoopTracerProvider;
use opentelemetry::trace::{SpanId, TracerProvider};
use opentelemetry::{KeyValue, global};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use servicebus_broker::{Broker, EntityHandle, Queue};
use servicebus_processor::{
    ClientBuilder, Message, ProcessorAsyncClient, ReceivedMessage, ServiceBusClient,
};
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing_subscriber::layer::SubscriberExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    /// `tracing` with `tracing-opentelemetry`.
    Tracing,
    /// OpenTelemetry's global tracer alone.
    Sdk,
    /// Both of those, on one provider.
    Both,
    Neither,
}

pub const RECORDING: [Setup; 3] = [Setup::Tracing, Setup::Sdk, Setup::Both];

pub struct Rig {
    pub setup: Setup,
    pub broker: Broker,
    pub orders: EntityHandle,
    pub invoices: EntityHandle,
    pub client: ServiceBusClient,
    pub tracer_provider: SdkTracerProvider,
    pub meter_provider: SdkMeterProvider,
    pub metrics: InMemoryMetricExporter,
    spans: InMemorySpanExporter,
}

/// Runs `test` once for each setup, on a runtime whose threads alone have its subscriber.
pub fn with_each<const N: usize>(setups: [Setup; N], test: impl AsyncFn(Rig)) {
    // While there is only one subscriber, `tracing` takes the first thread's answer for all threads.
    static SECOND: LazyLock<Dispatch> = LazyLock::new(|| tracing_subscriber::registry().into());
    thread_local!(static SUBSCRIBER: RefCell<Option<DefaultGuard>> = const { RefCell::new(None) });
    LazyLock::force(&SECOND);

    for setup in setups {
        println!("with {setup:?}");
        let spans = InMemorySpanExporter::default();
        let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let subscriber = match setup {
            Setup::Tracing | Setup::Both => tracing_subscriber::registry().with(layer).into(),
            Setup::Sdk | Setup::Neither => Dispatch::none(),
        };
        let _here = dispatcher::set_default(&subscriber);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(4)
            .on_thread_start(move || SUBSCRIBER.set(Some(dispatcher::set_default(&subscriber))))
            .enable_all()
            .build();
        runtime.unwrap().block_on(async {
            let test = test(Rig::new(setup, provider, spans).await);
            tokio::time::timeout(Duration::from_secs(60), test).await.expect("it never ended");
        });
    }
}

impl Rig {
    async fn new(
        setup: Setup,
        tracer_provider: SdkTracerProvider,
        spans: InMemorySpanExporter,
    ) -> Self {
        let broker = Broker::start().await.unwrap();
        let metrics = InMemoryMetricExporter::default();
        let meter_provider =
            SdkMeterProvider::builder().with_periodic_exporter(metrics.clone()).build();
        let client = build(client_of(&broker), || {
            if matches!(setup, Setup::Sdk | Setup::Both) {
                global::set_tracer_provider(tracer_provider.clone());
            }
            if setup != Setup::Neither {
                global::set_meter_provider(meter_provider.clone());
            }
        });
        Self {
            orders: broker.add_queue("orders").unwrap(),
            invoices: broker.add_queue("invoices").unwrap(),
            setup,
            broker,
            client,
            tracer_provider,
            meter_provider,
            metrics,
            spans,
        }
    }

    /// A queue called `brief`, whose locks need renewing almost at once.
    pub fn brief_queue(&self) -> EntityHandle {
        let queue = Queue::new("brief").lock_duration(Duration::from_secs(2));
        self.broker.add_queue(queue).unwrap()
    }

    /// Runs the processor until `orders` is empty.
    pub async fn drain(&self, processor: ProcessorAsyncClient) {
        assert!(processor.run_until(self.orders.drained()).await.unwrap().is_clean());
    }

    pub fn spans(&self) -> Vec<SpanData> {
        self.spans.get_finished_spans().unwrap()
    }

    pub fn named(&self, name: &str) -> Vec<SpanData> {
        self.spans().into_iter().filter(|span| span.name == name).collect()
    }

    #[track_caller]
    pub fn only(&self, name: &str) -> SpanData {
        let [span] = <[_; 1]>::try_from(self.named(name))
            .unwrap_or_else(|_| panic!("not one {name}: {:#?}", self.spans()));
        span
    }

    /// The sorted names of a span's children.
    pub fn children(&self, parent: &SpanData) -> Vec<String> {
        let is_child = |span: &SpanData| {
            span.parent_span_id == parent.span_context.span_id()
                && span.span_context.trace_id() == parent.span_context.trace_id()
        };
        let mut names: Vec<_> =
            self.spans().into_iter().filter(is_child).map(|span| span.name.into_owned()).collect();
        names.sort();
        names
    }
}

pub fn client_of(broker: &Broker) -> ClientBuilder {
    let builder = ServiceBusClient::builder().connection_string(broker.connection_string());
    builder.retry_delay(Duration::from_millis(10))
}

/// A client binds the global providers when it is built, so tests take turns to install theirs.
pub fn build(builder: ClientBuilder, install: impl FnOnce()) -> ServiceBusClient {
    static GLOBALS: Mutex<()> = Mutex::new(());
    let _turn = GLOBALS.lock().unwrap();
    install();
    let client = builder.build();
    global::set_tracer_provider(NoopTracerProvider::new());
    global::set_meter_provider(NoopMeterProvider::new());
    client.unwrap()
}

/// A `traceparent` whose trace id and span id are both `number`.
pub fn parent(number: u64) -> String {
    format!("00-{number:032x}-{number:016x}-01")
}

pub fn traced(number: u64) -> Message {
    let message = Message::new("order").with_message_id(number.to_string());
    message.with_property("traceparent", parent(number))
}

pub fn traceparent(span: &SpanData) -> String {
    format!("00-{}-{}-01", span.span_context.trace_id(), span.span_context.span_id())
}

/// The `traceparent` of a span's parent, if it has one.
pub fn parent_of(span: &SpanData) -> Option<String> {
    let (trace, parent) = (span.span_context.trace_id(), span.parent_span_id);
    (parent != SpanId::INVALID).then(|| format!("00-{trace}-{parent}-01"))
}

pub fn links(span: &SpanData) -> Vec<SpanId> {
    span.links.iter().map(|link| link.span_context.span_id()).collect()
}

pub fn attribute<'a>(
    attributes: impl IntoIterator<Item = &'a KeyValue>,
    key: &str,
) -> Option<String> {
    let mut values = attributes.into_iter().filter(|pair| pair.key.as_str() == key);
    let value = values.next()?.value.to_string();
    assert!(values.next().is_none(), "{key} comes twice");
    Some(value)
}

/// `traceparent`, `Diagnostic-Id` and `tracestate`.
pub fn headers(message: &ReceivedMessage) -> [Option<&str>; 3] {
    ["traceparent", "Diagnostic-Id", "tracestate"].map(|name| message.property(name)?.as_str())
}
