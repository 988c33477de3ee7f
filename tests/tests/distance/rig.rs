//! What the tests on the bus share.

use std::sync::{Arc, Mutex};
pub use std::time::Duration;

pub use servicebus_broker::{Broker, Condition, EntityHandle, Fault, Operation, Queue};
pub use servicebus_processor::testing::TestBus;
pub use servicebus_processor::{ErrorKind, Message, ProcessorAsyncClient, ProcessorBuilder};
pub use tokio::time::{Instant, sleep, timeout};
use tracing::subscriber::DefaultGuard;

pub const MINUTE: Duration = secs(60);
pub const HOUR: Duration = secs(3600);
pub const DAY: Duration = secs(24 * 3600);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A bus with one queue, at the given round trip.
pub async fn bus_with(queue: impl Into<Queue>, round_trip: Duration) -> (TestBus, EntityHandle) {
    let bus = TestBus::start(Broker::builder()).await.unwrap();
    bus.broker().set_latency(round_trip);
    let queue = bus.broker().add_queue(queue).unwrap();
    (bus, queue)
}

pub fn numbered(count: usize) -> impl Iterator<Item = Message> {
    (0..count).map(|number| Message::new("work").with_message_id(number.to_string()))
}

/// Starts a processor whose handlers each take so long.
pub async fn start_working(builder: ProcessorBuilder, work: Duration) -> ProcessorAsyncClient {
    let builder = builder.process_message(move |_| async move {
        sleep(work).await;
        Ok(())
    });
    let processor = builder.build().unwrap();
    processor.start().await.unwrap();
    processor
}

#[track_caller]
pub fn drained_within(limit: Duration, queue: &EntityHandle) -> impl Future<Output = ()> {
    servicebus_tests::within(limit, queue.drained())
}

/// The warnings and errors that are logged on this thread while it lives.
pub struct Log {
    text: Arc<Mutex<Vec<u8>>>,
    _installed: DefaultGuard,
}

impl Log {
    pub fn capture() -> Self {
        let text = Arc::new(Mutex::new(Vec::new()));
        let writer = Writer(text.clone());
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        let subscriber = subscriber.with_ansi(false).with_writer(move || writer.clone()).finish();
        Self { text, _installed: tracing::subscriber::set_default(subscriber) }
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.text.lock().unwrap().clone()).unwrap()
    }
}

#[derive(Clone)]
struct Writer(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
