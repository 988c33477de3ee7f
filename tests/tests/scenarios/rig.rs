//! A broker with one queue, a client, and a record of what handlers saw.

use std::{
    sync::{Arc, LazyLock, Mutex},
    thread::{self, ThreadId},
    time::Duration,
};

use servicebus_broker::{Broker, BrokerBuilder, EntityHandle, EventKind, Ledger, Queue};
use servicebus_processor::{
    ErrorContext, ErrorKind, ErrorSource, Health, Message, MessageContext, ProcessorAsyncClient,
    ProcessorBuilder, ServiceBusClient,
};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::watch,
};
use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::stand::Stand;

pub const QUEUE: &str = "jobs";
/// The shortest that Service Bus allows.
pub const LOCK: Duration = Duration::from_secs(5);

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Fails the test instead of hanging it.
#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    servicebus_tests::within(Duration::from_secs(300), future)
}

pub struct Log<T>(watch::Sender<Vec<T>>);

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> Log<T> {
    pub fn new() -> Self {
        Self(watch::Sender::default())
    }

    pub fn push(&self, entry: T) {
        self.0.send_modify(|entries| entries.push(entry));
    }

    pub fn all(&self) -> Vec<T> {
        self.0.borrow().clone()
    }

    #[track_caller]
    pub fn reaches(&self, length: usize) -> impl Future<Output = Vec<T>> {
        let mut entries = self.0.subscribe();
        soon(
            async move { entries.wait_for(|entries| entries.len() >= length).await.unwrap().clone() },
        )
    }
}

/// Holds handlers until the test lets them go.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub async fn pass(&self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }
}

/// The body and the delivery count of each message that reached a handler.
pub type Seen = Log<(String, u32)>;

impl Seen {
    pub fn note(&self, context: &MessageContext) {
        self.push((text(context), context.message().delivery_count()));
    }

    pub fn texts(&self) -> Vec<String> {
        self.all().into_iter().map(|(text, _)| text).collect()
    }

    pub fn counts(&self) -> Vec<u32> {
        self.all().into_iter().map(|(_, count)| count).collect()
    }
}

pub fn text(context: &MessageContext) -> String {
    context.message().text().unwrap().to_owned()
}

pub struct Rig {
    pub broker: Stand,
    pub client: ServiceBusClient,
    pub queue: EntityHandle,
    pub seen: Seen,
    pub errors: Log<ErrorContext>,
    pub gate: Gate,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|queue| queue).await
    }

    pub async fn with(describe: impl FnOnce(Queue) -> Queue) -> Self {
        Self::on(Broker::builder(), describe).await
    }

    pub async fn on(broker: BrokerBuilder, describe: impl FnOnce(Queue) -> Queue) -> Self {
        let broker = match Handle::current().runtime_flavor() {
            RuntimeFlavor::CurrentThread => Stand::bus(broker).await,
            _ => Stand::socket(broker).await,
        };
        let queue = broker.add_queue(describe(Queue::new(QUEUE))).unwrap();
        let client = broker.client_builder().build().unwrap();
        Self { broker, client, queue, seen: Log::new(), errors: Log::new(), gate: Gate::default() }
    }

    pub async fn with_short_locks() -> Self {
        Self::with(|queue| queue.lock_duration(LOCK)).await
    }

    pub async fn with_sessions() -> Self {
        Self::with(Queue::requires_session).await
    }

    pub fn other_client(&self) -> ServiceBusClient {
        self.broker.client_builder().build().unwrap()
    }

    /// Sends the numbers from 1 as text.
    pub fn seed(&self, count: usize) {
        self.queue.send_all((1..=count).map(|number| Message::new(number.to_string()))).unwrap();
    }

    pub fn seed_session(&self, session: &str, count: usize) {
        let message = |number| Message::new(format!("{session}{number}")).with_session_id(session);
        self.queue.send_all((1..=count).map(message)).unwrap();
    }

    pub fn processor(&self) -> ProcessorBuilder {
        self.logging_errors(self.client.processor(QUEUE))
    }

    pub fn session_processor(&self) -> ProcessorBuilder {
        self.logging_errors(self.client.session_processor(QUEUE))
    }

    pub fn logging_errors(&self, builder: ProcessorBuilder) -> ProcessorBuilder {
        let errors = self.errors.clone();
        builder.process_error(|error| async move {
            errors.push(error);
            Ok(())
        })
    }

    /// Starts a processor whose handler notes each message and then runs `work`.
    pub async fn start<F, Fut>(&self, builder: ProcessorBuilder, work: F) -> ProcessorAsyncClient
    where
        F: FnOnce(MessageContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), servicebus_processor::BoxError>> + Send + 'static,
    {
        let seen = self.seen.clone();
        let processor = builder.process_message(move |context| {
            seen.note(&context);
            work(context)
        });
        let processor = processor.build().unwrap();
        processor.start().await.unwrap();
        processor
    }

    pub async fn start_quick(&self, builder: ProcessorBuilder) -> ProcessorAsyncClient {
        self.start(builder, |_| async { Ok(()) }).await
    }

    pub async fn start_gated(&self, builder: ProcessorBuilder) -> ProcessorAsyncClient {
        let gate = self.gate.clone();
        self.start(builder, |_| async move {
            gate.pass().await;
            Ok(())
        })
        .await
    }

    #[track_caller]
    pub fn drained(&self) -> impl Future<Output = ()> {
        soon(self.queue.drained())
    }

    #[track_caller]
    pub fn ledger_shows(&self, condition: impl Fn(Ledger) -> bool) -> impl Future<Output = ()> {
        soon(self.queue.wait_until(move |queue| condition(queue.ledger())))
    }

    pub fn events(&self, among: &[EventKind]) -> Vec<EventKind> {
        let kinds = self.queue.events().into_iter().map(|event| event.kind());
        kinds.filter(|kind| among.contains(kind)).collect()
    }

    pub fn reported(&self) -> Vec<(ErrorSource, ErrorKind)> {
        self.errors.all().iter().map(|error| (error.source(), error.kind())).collect()
    }
}

#[track_caller]
pub fn health_shows(
    processor: &ProcessorAsyncClient,
    condition: impl FnMut(&Health) -> bool,
) -> impl Future<Output = Health> {
    soon(async { processor.wait_for_health(condition).await.expect("the processor closed") })
}

/// The levels of the warnings and errors logged on this thread, for tests on a one-thread runtime.
pub fn watch_logs() -> impl Fn() -> Vec<Level> {
    #[derive(Clone, Default)]
    struct Levels(Arc<Mutex<Vec<(ThreadId, Level)>>>);

    impl<S: tracing::Subscriber> Layer<S> for Levels {
        fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
            self.0.lock().unwrap().push((thread::current().id(), *event.metadata().level()));
        }
    }

    static LEVELS: LazyLock<Levels> = LazyLock::new(|| {
        let levels = Levels::default();
        tracing_subscriber::registry().with(levels.clone().with_filter(LevelFilter::WARN)).init();
        levels
    });
    let earlier = LEVELS.0.lock().unwrap().len();
    move || {
        let levels = LEVELS.0.lock().unwrap();
        let own = levels[earlier..].iter().filter(|(thread, _)| *thread == thread::current().id());
        own.map(|(_, level)| *level).collect()
    }
}
