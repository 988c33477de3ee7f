//! A broker with no thread and no socket, as tasks on its caller's runtime.

use std::sync::Arc;
use std::{fmt, io};

use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::transport::Transport;
use super::{Driver, Shared, socket};

/// What each direction holds before its writer has to wait, as a socket's buffers do.
const BUFFER_SIZE: usize = 64 * 1024;

/// Connects to a broker that was started by `BrokerBuilder::start_in_memory`.
#[derive(Clone)]
pub struct Connector {
    shared: Arc<Shared>,
    transport: Transport,
    runtime: Handle,
    stop: CancellationToken,
}

impl Connector {
    pub(crate) fn start(
        shared: Arc<Shared>,
        transport: Transport,
        runtime: Handle,
    ) -> (Driver, Self) {
        let stop = CancellationToken::new();
        let connector = Self { shared: shared.clone(), transport, runtime, stop: stop.clone() };
        connector.spawn(async move { shared.run_timers().await });
        (Driver { stop, thread: None }, connector)
    }

    /// The client's end of a new connection. It is refused once the broker has been dropped.
    pub fn connect(&self) -> io::Result<DuplexStream> {
        if self.stop.is_cancelled() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (client, server) = tokio::io::duplex(BUFFER_SIZE);
        self.spawn(socket::serve(self.shared.clone(), server, self.transport.clone()));
        Ok(client)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Connector").finish_non_exhaustive()
    }
}
