//! The task between the socket and fe2o3, which gets the far end of an in-memory pipe.
//!
//! fe2o3 negotiates: SASL, open, begin, attach, detach and end. The tap carries the traffic (flow,
//! transfer and disposition) between the socket and each session's [`Route`], because fe2o3
//!
//! - returns from a settlement before the broker answers, and never reports a refusal;
//! - counts deliveries twice when a flow overtakes them, and can't tell when a drain has ended;
//! - can't ask for an echo, which is how a silent link is probed;
//! - decodes every message, overflowing the stack on a deep one, and can't send encoded bytes;
//! - leaves a send waiting for ever when the connection is lost.
//!
//! The tap also owns the timers, since fe2o3's stop while a write is blocked, and sends Close, since
//! fe2o3 spins a core until the reply if any session is open.

mod inbound;
mod outbound;
mod simplified;

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use tokio::io::DuplexStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use inbound::Inbound;
pub(crate) use outbound::Outbox;

use crate::dialer::{Reader, Writer};
use crate::frame::MAX_FRAME;
use crate::link::Route;

/// How long a detach or a close waits for the broker's reply.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Tap {
    pub(crate) outbox: Arc<Outbox>,
    /// Begins are serial, so the broker's next Begin belongs to this route.
    beginning: Mutex<Option<Arc<Route>>>,
    peer: OnceLock<Peer>,
    cause: OnceLock<Error>,
    closing: CancellationToken,
    stopped: CancellationToken,
}

/// What the broker's Open asked for.
struct Peer {
    max_frame: usize,
    heartbeat: Option<Duration>,
}

impl Tap {
    pub(crate) fn start(socket: (Reader, Writer), idle: Duration) -> (Arc<Self>, DuplexStream) {
        let (ours, engine) = tokio::io::duplex(MAX_FRAME);
        let tap = Arc::new(Self::default());
        tokio::spawn(run(Inbound::new(tap.clone()), socket, ours, idle));
        (tap, engine)
    }

    pub(crate) fn expect_begin(&self, route: Arc<Route>) {
        *self.beginning.lock() = Some(route);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.cause.get().is_none()
    }

    /// Sends Close, and stops at the broker's reply or after [`GRACE`].
    pub(crate) fn close(&self) {
        self.cause.get_or_init(closed);
        self.closing.cancel();
    }

    /// Drops the socket and the pipe. The first cause is the one that links report.
    pub(crate) fn kill(&self, cause: Error) -> Error {
        let cause = self.cause.get_or_init(|| cause).clone();
        self.stopped.cancel();
        cause
    }

    pub(crate) async fn stopped(&self) -> Error {
        self.stopped.cancelled().await;
        self.cause.get_or_init(closed).clone()
    }
}

async fn run(mut inbound: Inbound, socket: (Reader, Writer), pipe: DuplexStream, idle: Duration) {
    let tap = inbound.tap.clone();
    let (mut from_engine, mut to_engine) = tokio::io::split(pipe);
    let mut reading = pin!(inbound.run(socket.0, &mut to_engine, idle));
    let mut writing = pin!(outbound::run(&tap, &mut from_engine, socket.1, idle));
    let closing_takes_too_long = async {
        tap.closing.cancelled().await;
        sleep(GRACE).await;
    };
    let exchange = async {
        tokio::select! {
            read = &mut reading => {
                read?;
                tap.closing.cancel();
                writing.await
            }
            written = &mut writing => {
                written?;
                reading.await
            }
        }
    };
    let result = tokio::select! {
        result = exchange => result,
        () = closing_takes_too_long => Ok(()),
        () = tap.stopped.cancelled() => Ok(()),
    };
    tap.kill(result.err().unwrap_or_else(closed));
}

/// Gives an I/O operation the idle timeout.
async fn within<T>(
    idle: Duration,
    stalled: &str,
    operation: impl Future<Output = std::io::Result<T>>,
) -> Result<T, Error> {
    match timeout(idle, operation).await {
        Ok(result) => result.map_err(lost),
        Err(_) => Err(lost(format!("the broker {stalled} for {idle:?}"))),
    }
}

pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Connection, format!("the connection was lost: {cause}"))
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client is closed")
}
