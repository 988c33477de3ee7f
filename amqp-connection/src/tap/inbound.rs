//! From the broker: traffic goes to its session's route, and negotiation on to fe2o3.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustc_hash::FxHashMap;
use servicebus_message::{Error, ErrorKind};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Peer, Tap, lost, simplified, within};
use crate::dialer::Reader;
use crate::frame::{self, Fields, Frame, MAX_FRAME, code, violation};
use crate::link::Route;

/// The standard's floor for a peer's largest frame.
const MIN_FRAME: usize = 512;
/// Keeps a peer that asks for absurdly frequent heartbeats from making us spin.
const MIN_HEARTBEAT: Duration = Duration::from_millis(10);

pub(crate) struct Inbound {
    pub(crate) tap: Arc<Tap>,
    /// By the broker's channel number.
    routes: FxHashMap<u16, Arc<Route>>,
    for_engine: Vec<u8>,
    broker_has_closed: bool,
}

impl Inbound {
    pub(crate) fn new(tap: Arc<Tap>) -> Self {
        Self { tap, routes: FxHashMap::default(), for_engine: Vec::new(), broker_has_closed: false }
    }

    /// Reads until the broker's Close.
    pub(super) async fn run(
        &mut self,
        mut socket: Reader,
        engine: &mut (impl AsyncWrite + Unpin),
        idle: Duration,
    ) -> Result<(), Error> {
        let mut buffer = BytesMut::new();
        while !self.broker_has_closed {
            buffer.reserve(MAX_FRAME);
            if within(idle, "sent nothing", socket.read_buf(&mut buffer)).await? == 0 {
                return Err(lost("the broker hung up"));
            }
            let used = self.take_frames(&buffer)?;
            buffer.advance(used);
            engine.write_all(&self.for_engine).await.map_err(lost)?;
            self.for_engine.clear();
        }
        Ok(())
    }

    /// Acts on the whole frames at the front of `bytes`, and says how long they were.
    pub(crate) fn take_frames(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        let mut used = 0;
        while !self.broker_has_closed
            && let Some(length) = frame::length(&bytes[used..])?
        {
            let bytes = &bytes[used..used + length];
            match Frame::parse(bytes)? {
                Some(frame) => self.take(&frame)?,
                None if bytes.starts_with(b"AMQP") => self.for_engine.extend_from_slice(bytes),
                None => {}
            }
            used += length;
        }
        Ok(used)
    }

    fn take(&mut self, frame: &Frame<'_>) -> Result<(), Error> {
        let fields = &frame.fields;
        match fields.code {
            code::SASL_MECHANISMS => {}
            code::SASL_OUTCOME => sasl_outcome(fields)?,
            code::OPEN => self.opened(fields)?,
            code::BEGIN => self.begun(frame)?,
            code::CLOSE => {
                let cause = fields.error(0).unwrap_or_else(|| lost("the broker closed it"));
                self.broker_has_closed = true;
                self.end_routes(cause);
                return Ok(());
            }
            _ => {
                let route = self.routes.get(&frame.channel);
                let route = route.ok_or_else(|| violation("a frame belongs to no session"))?;
                if !route.update(|session| session.take(frame))? {
                    return Ok(());
                }
                if fields.code == code::END {
                    self.routes.remove(&frame.channel);
                }
            }
        }
        simplified::write(frame, &mut self.for_engine);
        Ok(())
    }

    fn opened(&self, open: &Fields<'_>) -> Result<(), Error> {
        let idle_millis = open.number::<u32>(4).filter(|millis| *millis > 0);
        let half = |millis: u32| Duration::from_millis(u64::from(millis) / 2).max(MIN_HEARTBEAT);
        let peer = Peer {
            max_frame: open.number(2).unwrap_or(MAX_FRAME).clamp(MIN_FRAME, MAX_FRAME),
            heartbeat: idle_millis.map(half),
        };
        self.tap.peer.set(peer).map_err(|_| violation("it sent Open twice"))?;
        self.tap.outbox.wake();
        Ok(())
    }

    fn begun(&mut self, begin: &Frame<'_>) -> Result<(), Error> {
        let unasked = || violation("it began a session unasked");
        let peer = self.tap.peer.get().ok_or_else(unasked)?;
        if self.routes.contains_key(&begin.channel) {
            return Err(violation("it began two sessions on one channel"));
        }
        let route = self.tap.beginning.lock().take().ok_or_else(unasked)?;
        self.routes.insert(begin.channel, route.clone());
        route.update(|session| session.begun(&begin.fields, peer.max_frame))
    }

    fn end_routes(&mut self, cause: Error) {
        let cause = self.tap.cause.get_or_init(|| cause);
        for (_, route) in self.routes.drain() {
            route.update(|session| session.end(cause));
        }
    }
}

/// However the tap's task ends, with its runtime too, nothing is left waiting on it.
impl Drop for Inbound {
    fn drop(&mut self) {
        let cause = self.tap.kill(lost("its runtime has shut down"));
        self.end_routes(cause);
        self.tap.outbox.shut();
    }
}

fn sasl_outcome(outcome: &Fields<'_>) -> Result<(), Error> {
    const TEMPORARY_FAILURE: u8 = 4;
    match outcome.required(0)? {
        0 => Ok(()),
        TEMPORARY_FAILURE => Err(lost("the broker can't check credentials at the moment")),
        _ => Err(Error::new(
            ErrorKind::Unauthorized,
            "the broker refused the user name and password, or needs them",
        )),
    }
}
