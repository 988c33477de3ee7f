//! Sending the rows of the outbox table.

mod retries;
mod rounds;
mod running;
mod schedule;
mod sending;
mod status;
mod sweep;
mod table;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use servicebus_processor::{CloseReport, HealthState, HostedRelay, RelayHealth};
use servicebus_processor::{ServiceBusClient, async_trait};
use tokio::{sync::OnceCell, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{sending::Senders, status::Status};
use crate::{Driver, Outbox};

pub(crate) use table::insertion;

/// Rows are safe where they are, so a close need not wait as long as it would for a handler.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends what [`Outbox::send`] has noted, and the outputs that a handler without `atomic()` has
/// committed and not sent in 5 minutes. Give it to a [`Host`](servicebus_processor::Host), or use
/// the methods of [`HostedRelay`]. Clones are the same relay.
///
/// Any number of instances may run one, and none leads. A message is deleted once the broker has
/// confirmed it, so after a crash it may be sent again, under the same id.
///
/// A row that the broker refuses is tried again after a second, and then less often, down to twice
/// a minute. It holds up only the later rows of its session. Deleting it lets those go on.
///
/// A close takes up to 5 s, in which it sends what was committed last. A backlog stays.
pub struct Relay<DB: Driver>(Arc<Handle<DB>>);

struct Handle<DB: Driver> {
    shared: Arc<Shared<DB>>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
    report: OnceCell<CloseReport>,
}

/// What the relay's tasks work with.
struct Shared<DB: Driver> {
    outbox: Outbox<DB>,
    senders: Senders,
    status: Mutex<Status>,
    closing: CancellationToken,
}

impl<DB: Driver> Relay<DB> {
    pub(crate) fn new(outbox: Outbox<DB>, client: ServiceBusClient) -> Self {
        let (status, closing, task, report) = Default::default();
        let shared = Arc::new(Shared { outbox, senders: Senders::new(client), status, closing });
        Self(Arc::new(Handle { shared, task, report }))
    }

    async fn drain(&self) -> CloseReport {
        let shared = &self.0.shared;
        let (sent_before, task) = {
            let mut status = shared.status.lock();
            status.state = HealthState::Closing;
            (status.sent, self.0.task.lock().take())
        };
        shared.closing.cancel();
        if let Some(task) = task {
            _ = timeout(DRAIN_TIMEOUT, task).await;
        }
        let (mut status, mut report) = (shared.status.lock(), CloseReport::default());
        status.state = HealthState::Closed;
        report.finished = (status.sent - sent_before) as usize;
        report.unconfirmed = status.in_flight;
        report
    }
}

#[async_trait]
impl<DB: Driver> HostedRelay for Relay<DB> {
    async fn start(&self) -> Result<(), Error> {
        let mut status = self.0.shared.status.lock();
        match status.state {
            HealthState::Stopped => {
                status.state = HealthState::Running;
                let task = tokio::spawn(running::run(self.0.shared.clone()));
                *self.0.task.lock() = Some(AbortOnDropHandle::new(task));
                Ok(())
            }
            HealthState::Running => Ok(()),
            _ => Err(Error::new(ErrorKind::Closed, "the relay has been closed")),
        }
    }

    async fn close(&self) -> CloseReport {
        *self.0.report.get_or_init(|| self.drain()).await
    }

    fn health(&self) -> RelayHealth {
        self.0.shared.status.lock().health()
    }
}

impl<DB: Driver> Clone for Relay<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Driver> fmt::Debug for Relay<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Relay").field(&self.health().state).finish()
    }
}
