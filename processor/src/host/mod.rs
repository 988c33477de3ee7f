//! Several processors that start, close and report as one service.

mod health;
mod relay;
mod report;
mod signal;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use servicebus_message::{Error, ErrorKind};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use health::{HostHealth, ProcessorHealth};
pub use relay::{HostedRelay, RelayHealth};
pub use report::HostReport;
pub use signal::shutdown_signal;

use crate::{Health, ProcessorAsyncClient};

/// Being ready proves nothing at once. A wait for a free session counts as ready, though the
/// broker's refusal may still be on its way.
const PROVING_TIME: Duration = Duration::from_secs(60);

/// Runs several processors as one service. Clones run the same processors.
///
/// ```no_run
/// use servicebus_processor::{Error, Host, ProcessorAsyncClient, shutdown_signal};
///
/// async fn serve(orders: ProcessorAsyncClient, refunds: ProcessorAsyncClient) -> Result<(), Error> {
///     let host = Host::new().with(orders).with(refunds).fail_fast();
///     println!("{}", host.run_until(shutdown_signal()).await?);
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a host does nothing until it is run"]
pub struct Host {
    processors: Vec<ProcessorAsyncClient>,
    relays: Vec<Arc<dyn HostedRelay>>,
    fail_fast: bool,
    stuck_after: Option<Duration>,
    /// A host of relays alone has no processor whose close would end its run.
    closing: CancellationToken,
}

/// What a [`Host`] can run: a processor, or a [relay](HostedRelay).
pub trait Hosted {
    #[doc(hidden)]
    fn join(self, host: &mut Host);
}

impl Hosted for ProcessorAsyncClient {
    fn join(self, host: &mut Host) {
        host.processors.push(self);
    }
}

impl<R: HostedRelay> Hosted for R {
    fn join(self, host: &mut Host) {
        host.relays.push(Arc::new(self));
    }
}

impl Host {
    /// A host with no processors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a processor or a relay, of any client.
    pub fn with(mut self, member: impl Hosted) -> Self {
        member.join(&mut self);
        // Two hosts that are built from one clone must not close each other.
        self.closing = CancellationToken::new();
        self
    }

    /// Ends [`run_until`](Self::run_until) with the error if a processor that has never worked meets
    /// one that won't pass, such as a mistyped queue or a wrong key. By default it keeps trying.
    ///
    /// An outage never ends it, and nor does any fault of a processor that has had a message, or
    /// has been ready for a minute.
    pub fn fail_fast(mut self) -> Self {
        self.fail_fast = true;
        self
    }

    /// Counts the service as not [live](HostHealth::live) while a handler has held its slot for
    /// longer than `limit`, its retries in place included. Time in which the broker is away or busy
    /// does not count. By default there is no limit.
    pub fn stuck_after(mut self, limit: Duration) -> Self {
        self.stuck_after = Some(limit);
        self
    }

    /// Starts all, runs until `shutdown` resolves, a processor closes or the host is closed, and
    /// closes all.
    ///
    /// It fails where [`start`](Self::start) does, and as [`fail_fast`](Self::fail_fast) says. All
    /// have closed by the time that it returns, with an error too.
    pub async fn run_until(&self, shutdown: impl IntoFuture) -> Result<HostReport, Error> {
        let ran = self.run(shutdown.into_future()).await;
        let report = self.close().await;
        ran.map(|()| report)
    }

    /// Starts all, and returns without waiting for the broker.
    ///
    /// It fails if the host has nothing to run, or something that has begun to close.
    pub async fn start(&self) -> Result<(), Error> {
        if self.processors.is_empty() && self.relays.is_empty() {
            let text = "a host needs a processor: call `with`";
            return Err(Error::new(ErrorKind::InvalidConfiguration, text));
        }
        let starts = self.processors.iter().map(|processor| async {
            processor.start().await.map_err(|error| error.context(processor.entity_path()))
        });
        let relays = self.relays.iter().map(|relay| relay.start());
        let (processors, relays) = join(join_all(starts), join_all(relays)).await;
        processors.into_iter().chain(relays).collect()
    }

    /// Closes all side by side, so within the longest of their drain timeouts plus 5 s.
    pub async fn close(&self) -> HostReport {
        self.closing.cancel();
        let closes = self.processors.iter().map(|processor| async {
            (processor.entity_path().to_owned(), processor.close().await)
        });
        let relays =
            self.relays.iter().map(|relay| async { (relay.health().entity, relay.close().await) });
        let (processors, relays) = join(join_all(closes), join_all(relays)).await;
        HostReport { processors, relays }
    }

    /// The health of the service and of each processor at this moment.
    pub fn health(&self) -> HostHealth {
        let relays = self.relays.iter().map(|relay| relay.health()).collect();
        HostHealth::new(&self.processors, relays, self.stuck_after)
    }

    async fn run(&self, shutdown: impl Future) -> Result<(), Error> {
        self.start().await?;
        let mut endings: FuturesUnordered<_> =
            self.processors.iter().map(|processor| self.ending_of(processor)).collect();
        tokio::select! {
            biased;
            _ = pin!(shutdown) => Ok(()),
            Some(ending) = endings.next() => ending,
            () = self.closing.cancelled() => Ok(()),
        }
    }

    /// Waits until `processor` gives a reason to end the service.
    async fn ending_of(&self, processor: &ProcessorAsyncClient) -> Result<(), Error> {
        if self.fail_fast
            && let Some(error) = first_permanent_fault(processor).await
        {
            return Err(error.context(processor.entity_path()));
        }
        processor.stopping().await;
        Ok(())
    }
}

/// Gives `None` once the processor has proved to work, or has closed.
async fn first_permanent_fault(processor: &ProcessorAsyncClient) -> Option<Error> {
    let fault = |health: &Health| {
        health.cause.clone().filter(|it| !health.is_ready() && !it.is_transient())
    };
    loop {
        let news = |health: &Health| health.is_ready() || fault(health).is_some();
        let health = processor.wait_for_health(news).await.filter(|health| health.received == 0)?;
        if !health.is_ready() {
            return fault(&health);
        }
        let change = processor.wait_for_health(|health| !health.is_ready() || health.received > 0);
        timeout(PROVING_TIME, change).await.ok()??;
    }
}
