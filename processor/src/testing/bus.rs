//! The real client and the real broker, joined in memory.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use servicebus_broker::{Broker, BrokerBuilder, Connector};
use servicebus_message::clock::VirtualClock;
use servicebus_message::{Error, ErrorKind};
use tokio::runtime::Handle;

use crate::{ClientBuilder, ServiceBusClient};

/// An embedded broker that runs on the caller's runtime and on tokio's clock, and clients for it.
///
/// They exchange real AMQP bytes, with no socket and no thread. So with tokio's clock paused,
/// locks, tokens, schedules and retries take no real time, however long they are.
///
/// ```
/// use std::time::Duration;
/// use servicebus_broker::Broker;
/// use servicebus_processor::{BoxError, Message, testing::TestBus};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), BoxError> {
/// const DAY: Duration = Duration::from_secs(24 * 60 * 60);
///
/// let bus = TestBus::start(Broker::builder().queue("reminders")).await?;
/// let (client, started) = (bus.client(), bus.now());
/// client.sender("reminders").send(Message::new("unpaid?").with_delay(DAY)).await?;
///
/// let reminders = client.receiver("reminders").receive(1, 2 * DAY).await?;
/// assert_eq!(reminders[0].text()?, "unpaid?");
/// assert_eq!(bus.now().duration_since(started)?.as_secs_f64().round(), 86_400.0);
/// # Ok(())
/// # }
/// ```
///
/// While the bus or one of its clients lives, this crate's wall time on that runtime follows tokio's
/// clock. Other runtimes and threads keep the system's. The broker stops when the bus is dropped.
pub struct TestBus {
    broker: Broker,
    connector: Connector,
    clock: VirtualClock,
}

impl TestBus {
    /// Starts the broker that `builder` describes. Its port and address are not used.
    ///
    /// It fails with [`InvalidConfiguration`](ErrorKind::InvalidConfiguration) if the broker refuses
    /// its options, or outside a tokio runtime.
    pub async fn start(builder: BrokerBuilder) -> Result<Self, Error> {
        let clock = VirtualClock::of(&Handle::try_current().map_err(cannot_start)?);
        let (broker, connector) = builder.start_in_memory(clock.now()).map_err(cannot_start)?;
        let bus = Self { broker, connector, clock };
        bus.client_builder().build()?;
        Ok(bus)
    }

    /// The broker, to seed, inspect and disturb.
    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    /// A new client with the default options, and a connection of its own.
    pub fn client(&self) -> ServiceBusClient {
        self.client_builder().build().expect("`start` has built a client from these options")
    }

    /// A builder of clients that reach this bus, whatever connection string they are given.
    pub fn client_builder(&self) -> ClientBuilder {
        let (connector, clock) = (self.connector.clone(), self.clock.clone());
        let dial = move || {
            // A client that outlives the bus must not see the time jump back.
            let _keep_alive = &clock;
            connector.connect()
        };
        ServiceBusClient::builder()
            .connection_string(self.broker.connection_string())
            .in_memory(Arc::new(dial))
    }

    /// The wall time on the bus. Use it in place of [`SystemTime::now`], which no pause affects.
    pub fn now(&self) -> SystemTime {
        self.clock.now()
    }
}

fn cannot_start(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfiguration, format!("the test bus can't start: {cause}"))
}

impl fmt::Debug for TestBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestBus").field("now", &self.now()).finish_non_exhaustive()
    }
}
