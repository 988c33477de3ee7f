//! Connections and AMQP sessions: their state, and the frames that open and close them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use servicebus_amqp_proto::codec::Item;
use servicebus_amqp_proto::frame::{
    self, Begin, Composite, End, Frame, MAX_FRAME_SIZE, Performative,
};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::auth::Grants;
use super::handshake::Phase;
use super::settle::Unsettled;
use super::transactions::Transactions;
use super::via::Routing;
use super::{ConnectionId, LinkId, Server, TimerKey};
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};
use crate::fault::Operation;
use crate::ledger::EventKind;

const MAX_CONNECTIONS: usize = 5000;
pub(super) const CHANNEL_MAX: u16 = 4999;
pub(super) const HANDLE_MAX: u32 = 255;
/// Clients are not held to a window: link credit bounds what they send.
pub(super) const WINDOW: u32 = i32::MAX as u32;
/// Deliveries pause while this much waits for a socket, unless the line is slow.
pub(super) const HIGH_WATER: usize = 256 * 1024;
/// What a connection may make the broker hold, on top of a few messages of the largest size.
const MAX_BUFFERED: usize = 32 * 1024 * 1024;
/// How long a closed connection's socket may take to carry off the last bytes.
const LINGER: Millis = 5000;

pub(super) struct ConnectionEndpoint {
    pub phase: Phase,
    pub outbox: Outbox,
    /// By the peer's channel number.
    pub sessions: BTreeMap<u16, SessionEndpoint>,
    pub channels: Numbers,
    pub grants: Grants,
    /// The latest link that was opened to send to `$cbs`.
    pub cbs_sender: Option<LinkId>,
    pub links_by_name: HashMap<Arc<str>, LinkId>,
    pub link_count: usize,
    pub reply_links: Vec<LinkId>,
    /// Links that wait for room in the outbox or in their session's window.
    pub blocked: Vec<LinkId>,
    /// The size of half-received messages, and of replies that wait for credit.
    pub held_bytes: usize,
    pub transactions: Transactions,
    pub activity: Activity,
    pub timer: Option<TimerKey>,
    pub is_black_hole: bool,
    /// Ends the socket's task when the connection is dropped.
    _cut: DropGuard,
}

/// The moments that the idle timers count from.
pub(super) struct Activity {
    pub connected: Millis,
    pub last_read: Millis,
    pub last_written: Millis,
    pub last_link_ended: Option<Millis>,
    pub has_authorized: bool,
    pub heartbeat_interval: Option<Millis>,
}

pub(super) struct SessionEndpoint {
    /// The broker's channel number.
    pub channel: u16,
    /// By the peer's handle.
    pub links: BTreeMap<u32, LinkId>,
    pub handles: Numbers,
    pub next_incoming_id: u32,
    pub next_outgoing_id: u32,
    pub next_delivery_id: u32,
    /// How many more transfer frames the peer will take.
    pub window: u32,
    pub unsettled: Unsettled,
    pub routing: Routing,
}

/// Hands out the lowest free channel or handle, so the two ends' numbers differ as on Azure.
#[derive(Default)]
pub(super) struct Numbers {
    next: u32,
    freed: BTreeSet<u32>,
}

impl Numbers {
    pub fn take(&mut self) -> u32 {
        self.freed.pop_first().unwrap_or_else(|| {
            self.next += 1;
            self.next - 1
        })
    }

    pub fn free(&mut self, number: u32) {
        self.freed.insert(number);
    }
}

/// Bytes that wait for the socket.
pub(super) struct Outbox {
    bytes: Vec<u8>,
    pub max_frame_size: usize,
    pub high_water: usize,
    wake: Arc<Notify>,
}

impl Outbox {
    /// The buffer to append to. The socket's task is told.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.is_empty() {
            self.wake.notify_one();
        }
        &mut self.bytes
    }

    pub fn frame<'a>(&mut self, channel: u16, performative: &impl Composite<'a>) {
        frame::write(self.buffer(), channel, performative);
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= self.high_water
    }

    /// Replies may go on where deliveries pause, so that they never wait for a turn among them.
    pub fn takes_replies(&self) -> bool {
        self.bytes.len() < 2 * HIGH_WATER
    }
}

/// What the task of a new socket needs.
pub(crate) struct Admission {
    pub id: ConnectionId,
    /// Fires when the task may start. It never does for a connection that is ignored.
    pub admitted: oneshot::Receiver<()>,
    pub has_output: Arc<Notify>,
    pub cut: CancellationToken,
}

#[derive(PartialEq)]
pub(crate) enum Output {
    More,
    Last,
}

impl Server {
    pub fn connect(&mut self) -> Admission {
        let (id, now) = (self.next_id(), self.now());
        let (admit, admitted) = oneshot::channel();
        let (has_output, cut) = (Arc::new(Notify::new()), CancellationToken::new());
        let connection = ConnectionEndpoint {
            phase: Phase::Greeting,
            outbox: Outbox {
                bytes: Vec::new(),
                max_frame_size: MAX_FRAME_SIZE,
                high_water: self.high_water,
                wake: has_output.clone(),
            },
            sessions: BTreeMap::new(),
            channels: Numbers::default(),
            grants: Grants::default(),
            cbs_sender: None,
            links_by_name: HashMap::new(),
            link_count: 0,
            reply_links: Vec::new(),
            blocked: Vec::new(),
            held_bytes: 0,
            transactions: Transactions::default(),
            activity: Activity {
                connected: now,
                last_read: now,
                last_written: now,
                last_link_ended: None,
                has_authorized: false,
                heartbeat_interval: None,
            },
            timer: None,
            is_black_hole: false,
            _cut: cut.clone().drop_guard(),
        };
        self.connections.insert(id, connection);
        self.traffic.connections += 1;
        self.intercept(&[Operation::Connect], "", move |server, verdict| {
            if verdict.permit.is_err() || server.connections.len() > MAX_CONNECTIONS {
                server.connections.remove(&id);
                server.traffic.connections_refused += 1;
                return server.log(EventKind::ConnectionRefused, None);
            }
            server.reply(verdict.reply, move |server| {
                if let Some(connection) = server.connections.get_mut(&id) {
                    connection.phase = Phase::Header;
                    connection.activity.connected = server.namespace.effects.now;
                    server.traffic.open_connections += 1;
                    server.log(EventKind::Connected, None);
                    server.watch_connection(id);
                    let _ = admit.send(());
                }
            });
        });
        Admission { id, admitted, has_output, cut }
    }

    /// Acts on the whole frames at the start of `input`, and gives how many bytes they were.
    pub fn receive(&mut self, id: ConnectionId, input: &[u8]) -> usize {
        let largest = self.namespace.largest_message.unwrap_or_default();
        let limit = MAX_BUFFERED + 4 * largest.max(self.settings.max_message_size);
        let mut rest = input;
        while let Some(connection) = self.connections.get_mut(&id)
            && !connection.is_black_hole
            && connection.phase != Phase::Closed
        {
            connection.activity.last_read = self.namespace.effects.now;
            if connection.outbox.bytes.len() + connection.held_bytes > limit {
                let text = format!("The connection makes the broker hold over {limit} bytes.");
                self.close(id, Some(Condition::ResourceLimitExceeded.because(text)));
                break;
            }
            match self.step(id, &mut rest) {
                Ok(true) => self.dispatch(),
                Ok(false) => return input.len() - rest.len(),
                Err(refusal) => self.close(id, Some(refusal)),
            }
        }
        input.len()
    }

    /// Swaps the bytes that wait for the socket into the empty `buffer`.
    pub fn take_output(&mut self, id: ConnectionId, buffer: &mut Vec<u8>) -> Output {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Output::Last;
        };
        std::mem::swap(buffer, &mut connection.outbox.bytes);
        if !buffer.is_empty() {
            connection.activity.last_written = self.namespace.effects.now;
        }
        if connection.is_black_hole {
            buffer.clear();
        } else if connection.phase == Phase::Closed {
            return Output::Last;
        }
        self.unblock(id);
        Output::More
    }

    /// Forgets a connection, and cuts its socket if that is still open.
    pub fn disconnect(&mut self, id: ConnectionId) {
        self.shut(id);
        let timer = self.connections.remove(&id).and_then(|gone| gone.timer);
        self.cancel(timer);
    }

    /// Closes a connection in an orderly way, with the error if there is one.
    pub(super) fn close(&mut self, id: ConnectionId, refusal: Option<Refusal>) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if let Some(refusal) = &refusal {
            tracing::debug!(connection = id, reason = refusal.description, "closing");
        }
        connection.say_goodbye(refusal.as_ref(), &self.settings);
        connection.outbox.wake.notify_one();
        // Not even the end of the stream gets out of a black hole.
        let lingers = !connection.is_black_hole;
        self.shut(id);
        if lingers {
            self.set_connection_timer(id, self.now() + LINGER, move |server| server.disconnect(id));
        }
    }

    /// Lets go of all that a connection holds.
    fn shut(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let phase = std::mem::replace(&mut connection.phase, Phase::Closed);
        let channels: Vec<u16> = connection.sessions.keys().copied().collect();
        for channel in channels {
            if self.voids_locks_on_disconnect {
                self.void_unsettled(id, channel);
            }
            self.remove_session(id, channel);
        }
        if !matches!(phase, Phase::Greeting | Phase::Closed) {
            self.traffic.open_connections -= 1;
            self.log(EventKind::Disconnected, None);
        }
    }

    pub(super) fn on_frame(&mut self, id: ConnectionId, frame: Frame) -> Result<(), Refusal> {
        let channel = frame.channel;
        match frame.performative {
            Performative::Heartbeat => {}
            Performative::Begin(begin) => self.on_begin(id, channel, *begin)?,
            Performative::Attach(attach) => self.on_attach(id, channel, *attach)?,
            Performative::Flow(flow) => self.on_flow(id, channel, flow)?,
            Performative::Transfer(transfer) => {
                self.on_transfer(id, channel, transfer, frame.payload)?
            }
            Performative::Disposition(disposition) => {
                self.on_disposition(id, channel, disposition)?;
            }
            Performative::Detach(detach) => {
                self.on_detach(id, channel, detach.handle, detach.closed)?;
            }
            Performative::End(_) => {
                let ours = self.session(id, channel)?.channel;
                self.remove_session(id, channel);
                self.connection(id)?.outbox.frame(ours, &End::default());
            }
            Performative::Close(_) => self.close(id, None),
            Performative::Open(_)
            | Performative::SaslInit(_)
            | Performative::SaslMechanisms(_)
            | Performative::SaslOutcome(_) => {
                return Err(illegal("The connection is already open."));
            }
        }
        Ok(())
    }

    fn on_begin(&mut self, id: ConnectionId, channel: u16, begin: Begin) -> Result<(), Refusal> {
        let connection = self.connection(id)?;
        if channel > CHANNEL_MAX {
            let text = format!("Channel {channel} is over the limit of {CHANNEL_MAX}.");
            return Err(Condition::ResourceLimitExceeded.because(text));
        }
        if connection.sessions.contains_key(&channel) {
            return Err(illegal(format!("Channel {channel} is in use.")));
        }
        let session = SessionEndpoint {
            channel: connection.channels.take() as u16,
            links: BTreeMap::new(),
            handles: Numbers::default(),
            next_incoming_id: begin.next_outgoing_id,
            next_outgoing_id: 0,
            next_delivery_id: 0,
            window: begin.incoming_window,
            unsettled: Unsettled::default(),
            routing: Routing::default(),
        };
        let answer = Begin {
            remote_channel: Some(channel),
            incoming_window: WINDOW,
            outgoing_window: WINDOW,
            handle_max: Some(begin.handle_max.map_or(HANDLE_MAX, |max| max.min(HANDLE_MAX))),
            ..Begin::default()
        };
        connection.outbox.frame(session.channel, &answer);
        connection.sessions.insert(channel, session);
        Ok(())
    }

    fn remove_session(&mut self, id: ConnectionId, channel: u16) {
        let Ok(session) = self.session(id, channel) else {
            return;
        };
        session.unsettled = Unsettled::default();
        let links: Vec<LinkId> = session.links.values().copied().collect();
        for link in links {
            self.remove_link(link);
        }
        if let Ok(connection) = self.connection(id)
            && let Some(session) = connection.sessions.remove(&channel)
        {
            connection.channels.free(session.channel.into());
        }
    }

    pub(super) fn connection(
        &mut self,
        id: ConnectionId,
    ) -> Result<&mut ConnectionEndpoint, Refusal> {
        let connection = self.connections.get_mut(&id);
        connection.ok_or_else(|| illegal("The connection is closed."))
    }

    pub(super) fn session(
        &mut self,
        id: ConnectionId,
        channel: u16,
    ) -> Result<&mut SessionEndpoint, Refusal> {
        let session = self.connection(id)?.sessions.get_mut(&channel);
        session.ok_or_else(|| illegal(format!("No session is open on channel {channel}.")))
    }

    pub(super) fn log(&mut self, kind: EventKind, entity: Option<Arc<str>>) {
        let log = &mut self.namespace.effects.log;
        log.record(kind, |event| event.entity = entity);
    }
}

/// Refuses a part of a frame that the broker would pass on, if others could not read it.
pub(super) fn check_encoding(item: Item<'_>) -> Result<(), Refusal> {
    match item.is_well_formed() {
        true => Ok(()),
        false => Err(Condition::DecodeError.because("A value in the frame is badly encoded.")),
    }
}

/// The error for a frame that the protocol does not allow at this point.
pub(super) fn illegal(text: impl Into<String>) -> Refusal {
    Condition::Other("amqp:illegal-state").because(text)
}
