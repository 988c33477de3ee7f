//! A broker in memory, whose time passes only while a peer waits for it.

use std::io::{self, Read, Write};
use std::ops::Deref;
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use servicebus_broker::{Broker, BrokerBuilder, Connector};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout};

use crate::HOUR;
use crate::wire::{Dial, Stream};

/// When its wall clock starts, after 1970.
pub const START: Duration = Duration::from_secs(1_800_000_000);

pub struct Paused {
    broker: Broker,
    connector: Connector,
    runtime: Rc<Runtime>,
}

impl Paused {
    pub fn start(builder: BrokerBuilder) -> Self {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = Rc::new(runtime.enable_time().start_paused(true).build().unwrap());
        let started = runtime.block_on(async { builder.start_in_memory(UNIX_EPOCH + START) });
        let (broker, connector) = started.unwrap();
        Self { broker, connector, runtime }
    }

    pub fn sleep(&self, duration: Duration) {
        self.runtime.block_on(async { tokio::time::sleep(duration).await });
    }

    /// How many milliseconds of the broker's time `work` takes.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> u128 {
        let now = || self.runtime.block_on(async { Instant::now() });
        let start = now();
        work();
        (now() - start).as_millis()
    }
}

impl Deref for Paused {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl Dial for Paused {
    fn dial(&self) -> Box<dyn Stream> {
        Box::new(Blocking(self.connector.connect().unwrap(), self.runtime.clone()))
    }
}

struct Blocking(DuplexStream, Rc<Runtime>);

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.block_on(async { timeout(HOUR, self.0.read(buffer)).await? })
    }
}

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.block_on(async { timeout(HOUR, self.0.write(bytes)).await? })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
