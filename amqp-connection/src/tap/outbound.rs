//! To the broker: whatever has piled up in the routes and in fe2o3, in one write.

use std::future::pending;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use servicebus_message::{Error, Value};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::{Tap, lost, within};
use crate::dialer::Writer;
use crate::frame::{self, Frame, HEARTBEAT, MAX_FRAME, Tail, code};
use crate::link::Route;

/// The routes that have frames to send.
#[derive(Default)]
pub(crate) struct Outbox {
    waiting: Mutex<Waiting>,
    wake: Notify,
}

#[derive(Default)]
struct Waiting {
    routes: Vec<Arc<Route>>,
    shut: bool,
}

impl Outbox {
    pub(crate) fn push(&self, route: &Arc<Route>) {
        let mut waiting = self.waiting.lock();
        if !waiting.shut {
            waiting.routes.push(route.clone());
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    pub(super) fn shut(&self) {
        let mut waiting = self.waiting.lock();
        waiting.shut = true;
        waiting.routes.clear();
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let routes = mem::take(&mut self.waiting.lock().routes);
        routes.iter().for_each(|route| route.write(out));
    }
}

/// Writes until it has sent Close.
pub(super) async fn run(
    tap: &Tap,
    engine: &mut (impl AsyncRead + Unpin),
    mut socket: Writer,
    idle: Duration,
) -> Result<(), Error> {
    let (mut from_engine, mut out) = (Vec::new(), Vec::new());
    let mut closing = pin!(tap.closing.cancelled());
    let mut is_last = false;
    let mut last_write = Instant::now();
    while !is_last {
        let heartbeat = tap.peer.get().and_then(|peer| peer.heartbeat);
        tokio::select! {
            // Tasks that are ready run first, so that their settlements and credit share the write.
            () = tap.outbox.wake.notified() => yield_now().await,
            read = engine.read_buf(&mut from_engine) => if read.map_err(lost)? == 0 {
                return Err(lost("the AMQP engine stopped"));
            },
            () = heartbeat_is_due(last_write, heartbeat) => out.extend(HEARTBEAT),
            () = &mut closing => is_last = true,
        }
        // Routes go first: a settlement that was made before a detach has to precede it.
        tap.outbox.write(&mut out);
        let used = copy_whole_frames(&from_engine, idle, &mut out)?;
        from_engine.drain(..used);
        if is_last {
            frame::write(&mut out, 0, code::CLOSE, &[Value::Null], Tail::None);
        }
        if !out.is_empty() {
            for part in out.chunks(4 * MAX_FRAME) {
                within(idle, "read nothing", socket.write_all(part)).await?;
            }
            within(idle, "read nothing", socket.flush()).await?;
            last_write = Instant::now();
            out.clear();
            out.shrink_to(8 * MAX_FRAME);
        }
    }
    Ok(())
}

async fn heartbeat_is_due(last_write: Instant, heartbeat: Option<Duration>) {
    match heartbeat {
        Some(interval) => sleep_until(last_write + interval).await,
        None => pending().await,
    }
}

fn copy_whole_frames(bytes: &[u8], idle: Duration, out: &mut Vec<u8>) -> Result<usize, Error> {
    let mut used = 0;
    while let Some(length) = frame::length(&bytes[used..])? {
        let bytes = &bytes[used..used + length];
        match Frame::parse(bytes)?.filter(|frame| frame.fields.code == code::OPEN) {
            Some(open) => write_with_idle_timeout(&open, idle, out),
            None => out.extend_from_slice(bytes),
        }
        used += length;
    }
    Ok(used)
}

/// fe2o3 sees no traffic, so it must not know the timeout.
///
/// Two thirds of it are announced, which leaves a margin, and by default is the minute that
/// Microsoft's SDKs announce.
fn write_with_idle_timeout(open: &Frame<'_>, idle: Duration, out: &mut Vec<u8>) {
    let mut fields: Vec<_> = (0..10).map(|index| open.fields.value(index)).collect();
    fields[4] = u32::try_from(idle.as_millis() * 2 / 3).unwrap_or(u32::MAX).into();
    frame::write(out, open.channel, code::OPEN, &fields, Tail::None);
}
