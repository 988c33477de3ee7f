//! A link's state, the frames that the broker sends on it, and its end.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use servicebus_amqp_proto::codec::Item;
use servicebus_amqp_proto::frame::{self, Composite, Detach, Disposition, Flow, Role, Transfer};

use super::connection::{Outbox, SessionEndpoint, WINDOW};
use super::faults::Reply;
use super::intake::PartialDelivery;
use super::{ConnectionId, LinkId, Server, TimerKey};
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};
use crate::entities::EntityId;
use crate::entities::namespace::Namespace;
use crate::entities::store::ReceiveMode;
use crate::fault::Operation;
use crate::ledger::EventKind;

/// More than a transfer frame needs before its payload.
const TRANSFER_OVERHEAD: usize = 80;

pub(super) struct LinkEndpoint {
    pub connection: ConnectionId,
    /// The peer's channel and handle.
    pub channel: u16,
    pub peer_handle: u32,
    /// The broker's handle, once it has answered the attach.
    pub handle: Option<u32>,
    pub name: Arc<str>,
    /// The entity's path, or the node's for `$cbs`.
    pub path: Arc<str>,
    pub node: NodeKind,
    pub peer_receives: bool,
    pub mode: ReceiveMode,
    pub stage: Stage,
    /// The peer's attach, encoded, until it is answered.
    pub request: Vec<u8>,
    pub entity: Option<EntityId>,
    /// The queue or topic that its messages pass through on their way to `entity`.
    pub via: Option<EntityId>,
    pub session_id: Option<Arc<str>>,
    pub reply_address: Option<String>,
    pub delivery_count: u32,
    pub credit: u32,
    /// How much of the credit a fault keeps from being served.
    pub credit_withheld: u32,
    /// How much of the credit stands in the entity's line.
    pub credit_in_line: u32,
    pub drain: Drain,
    /// It waits for room in the outbox or in its session's window.
    pub is_blocked: bool,
    /// It waits for the tier's credits.
    pub is_starved: bool,
    pub arriving: Option<PartialDelivery>,
    /// What is left of a delivery of many frames.
    pub leaving: Option<(Envelope, Bytes)>,
    pub replies: VecDeque<Vec<u8>>,
    pub last_used: Millis,
    pub timer: Option<TimerKey>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NodeKind {
    Entity,
    Management,
    Cbs,
    Coordinator,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The attach has not been answered.
    Attaching,
    Open,
    /// The broker has detached, and waits for the peer to do so.
    Detaching,
    /// The broker acts as if the link had never been.
    Forgotten,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drain {
    No,
    /// Asked for, and held up by a fault.
    Asked,
    Due(Reply),
}

#[derive(Clone, Copy)]
pub(super) struct Envelope {
    delivery_id: u32,
    tag: [u8; 16],
    settled: bool,
}

impl LinkEndpoint {
    pub fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Attaching | Stage::Open)
    }

    pub fn is_consumer(&self) -> bool {
        self.node == NodeKind::Entity && self.peer_receives
    }

    pub fn usable_credit(&self) -> u32 {
        self.credit.saturating_sub(self.credit_withheld)
    }

    /// Changes the credit, and keeps the entity's ledger and the session in step.
    pub fn set_credit(&mut self, credit: u32, namespace: &mut Namespace) {
        let old = std::mem::replace(&mut self.credit, credit);
        let now = namespace.effects.now;
        if self.is_consumer()
            && self.stage == Stage::Open
            && let Some(Ok(entity)) = self.entity.map(|id| namespace.get_mut(id))
        {
            entity.times.note_access(now);
            let store = &mut entity.store;
            store.ledger.credit = store.ledger.credit + u64::from(credit) - u64::from(old);
            store.ledger.credit_granted += u64::from(credit.saturating_sub(old));
            store.ledger.note_peaks(store.counts.locked);
            if let (Some(session), ReceiveMode::Delete) = (&self.session_id, self.mode) {
                store.set_session_awaited(session, credit > 0);
            }
        }
    }
}

/// A link with all that is needed to send on it.
pub(super) struct Port<'a> {
    pub link: &'a mut LinkEndpoint,
    pub session: &'a mut SessionEndpoint,
    pub outbox: &'a mut Outbox,
    pub held_bytes: &'a mut usize,
    pub namespace: &'a mut Namespace,
}

impl Port<'_> {
    pub fn frame<'a>(&mut self, performative: &impl Composite<'a>) {
        self.outbox.frame(self.session.channel, performative);
    }

    /// The broker's role on the link.
    pub fn role(&self) -> Role {
        if self.link.peer_receives { Role::Sender } else { Role::Receiver }
    }

    pub fn send_flow(&mut self, drain: bool) {
        let link = &*self.link;
        let state = link.handle.map(|handle| [handle, link.delivery_count, link.credit]);
        send_flow(self.outbox, self.session, state, drain);
    }

    /// Answers one of the peer's deliveries, or its settlement of one of the broker's.
    pub fn send_disposition(&mut self, [first, last]: [u32; 2], settled: bool, state: &[u8]) {
        self.frame(&Disposition {
            role: self.role(),
            first,
            last: (last != first).then_some(last),
            settled,
            state: Item::first(state),
            batchable: false,
        });
    }

    pub fn has_room(&self) -> bool {
        self.link.leaving.is_none() && self.takes_frame()
    }

    fn takes_frame(&self) -> bool {
        self.session.window > 0
            && match self.link.node {
                NodeKind::Entity => !self.outbox.is_full(),
                _ => self.outbox.takes_replies(),
            }
    }

    /// Sends the message that `payload` writes. The link has to have room, and to have paid.
    pub fn send_delivery(
        &mut self,
        tag: [u8; 16],
        settled: bool,
        payload: impl FnOnce(&mut Vec<u8>),
    ) -> u32 {
        let delivery_id = self.session.next_delivery_id;
        self.session.next_delivery_id = delivery_id.wrapping_add(1);
        self.link.delivery_count = self.link.delivery_count.wrapping_add(1);
        self.link.last_used = self.namespace.effects.now;
        let envelope = Envelope { delivery_id, tag, settled };
        // Most messages fit one frame, so they are written in place and split only if not.
        let mut payload_start = 0;
        let size = self.write_transfer(envelope, false, |bytes| {
            payload_start = bytes.len();
            payload(bytes);
        });
        if size <= self.outbox.max_frame_size {
            self.spend_window();
        } else {
            let bytes = self.outbox.buffer();
            let frame_start = bytes.len() - size;
            self.link.leaving = Some((envelope, bytes.split_off(payload_start).into()));
            bytes.truncate(frame_start);
            self.continue_delivery();
        }
        delivery_id
    }

    /// Sends as much of a delivery of many frames as the window and the outbox allow.
    pub fn continue_delivery(&mut self) {
        while self.takes_frame()
            && let Some((envelope, mut rest)) = self.link.leaving.take()
        {
            let size = rest.len().min(self.outbox.max_frame_size - TRANSFER_OVERHEAD);
            let more = size < rest.len();
            self.write_transfer(envelope, more, |bytes| bytes.extend_from_slice(&rest[..size]));
            self.spend_window();
            self.link.last_used = self.namespace.effects.now;
            rest.advance(size);
            self.link.leaving = more.then_some((envelope, rest));
        }
    }

    fn spend_window(&mut self) {
        self.session.window -= 1;
        self.session.next_outgoing_id = self.session.next_outgoing_id.wrapping_add(1);
    }

    fn write_transfer(
        &mut self,
        envelope: Envelope,
        more: bool,
        payload: impl FnOnce(&mut Vec<u8>),
    ) -> usize {
        let transfer = Transfer {
            handle: self.link.handle.unwrap_or_default(),
            delivery_id: Some(envelope.delivery_id),
            delivery_tag: Some(&envelope.tag),
            message_format: Some(0),
            settled: Some(envelope.settled),
            more,
            ..Transfer::default()
        };
        frame::write_with(self.outbox.buffer(), self.session.channel, &transfer, payload)
    }

    /// Sends a detach, after an attach without termini if the peer's was never answered.
    fn send_detach(&mut self, closed: bool, refusal: Option<&Refusal>) {
        let handle = self.link.handle.unwrap_or_else(|| self.send_refusing_attach());
        self.frame(&Detach { handle, closed, error: refusal.map(Refusal::on_wire) });
    }
}

/// Sends a session's state, with a link's handle, delivery count and credit if they are given.
pub(super) fn send_flow(
    outbox: &mut Outbox,
    session: &SessionEndpoint,
    link: Option<[u32; 3]>,
    drain: bool,
) {
    let [handle, delivery_count, link_credit] = link.map_or([None; 3], |state| state.map(Some));
    let flow = Flow {
        next_incoming_id: Some(session.next_incoming_id),
        incoming_window: WINDOW,
        next_outgoing_id: session.next_outgoing_id,
        outgoing_window: WINDOW,
        handle,
        delivery_count,
        link_credit,
        available: handle.and(Some(0)),
        drain,
        ..Flow::default()
    };
    outbox.frame(session.channel, &flow);
}

impl Server {
    pub(super) fn port(&mut self, id: LinkId) -> Option<Port<'_>> {
        let link = self.links.get_mut(&id)?;
        let connection = self.connections.get_mut(&link.connection)?;
        Some(Port {
            session: connection.sessions.get_mut(&link.channel)?,
            outbox: &mut connection.outbox,
            held_bytes: &mut connection.held_bytes,
            namespace: &mut self.namespace,
            link,
        })
    }

    pub(super) fn open_port(&mut self, id: LinkId) -> Option<Port<'_>> {
        self.port(id).filter(|port| port.link.stage == Stage::Open)
    }

    pub(super) fn link_at(
        &mut self,
        id: ConnectionId,
        channel: u16,
        handle: u32,
    ) -> Result<LinkId, Refusal> {
        let link = self.session(id, channel)?.links.get(&handle).copied();
        link.ok_or_else(|| {
            Condition::Other("amqp:session:unattached-handle")
                .because(format!("No link is attached to handle {handle}."))
        })
    }

    pub(super) fn on_detach(
        &mut self,
        connection: ConnectionId,
        channel: u16,
        handle: u32,
        closed: bool,
    ) -> Result<(), Refusal> {
        // Python may detach a link twice.
        let Ok(id) = self.link_at(connection, channel, handle) else {
            return Ok(());
        };
        let Some(link) = self.links.get(&id).filter(|link| link.is_live()) else {
            self.remove_link(id);
            return Ok(());
        };
        let operations = match link.node {
            NodeKind::Entity => &[Operation::Detach][..],
            _ => &[],
        };
        self.intercept(operations, &link.path.clone(), move |server, verdict| {
            let is_unanswered = server.retire(id, Stage::Forgotten);
            server.reply(verdict.reply, move |server| {
                if is_unanswered && let Some(mut port) = server.port(id) {
                    port.send_detach(closed, verdict.permit.err().as_ref());
                    port.link.stage = Stage::Detaching;
                }
                server.remove_link(id);
            });
        });
        Ok(())
    }

    /// Ends a link from the broker's side, or refuses it if it is still attaching.
    pub(super) fn detach(&mut self, id: LinkId, refusal: Refusal) {
        if let Some(link) = self.links.get(&id)
            && (link.node, link.stage) == (NodeKind::Entity, Stage::Attaching)
        {
            self.traffic.attaches_refused += 1;
            self.log(EventKind::AttachRefused, Some(link.path.clone()));
        }
        if self.retire(id, Stage::Detaching)
            && let Some(mut port) = self.port(id)
        {
            tracing::debug!(entity = &*port.link.path, reason = refusal.description, "detaching");
            port.send_detach(true, Some(&refusal));
        }
    }

    /// Takes a link out of service, and tells whether it was in service. Plain locks stay.
    pub(super) fn retire(&mut self, id: LinkId, stage: Stage) -> bool {
        let Some(port) = self.port(id).filter(|port| port.link.is_live()) else {
            return false;
        };
        let link = port.link;
        link.set_credit(0, port.namespace);
        let was_open = std::mem::replace(&mut link.stage, stage) == Stage::Open;
        *port.held_bytes -= link.replies.drain(..).map(|reply| reply.len()).sum::<usize>();
        *port.held_bytes -= link.arriving.take().map_or(0, |arrival| arrival.held_bytes());
        link.leaving = None;
        port.session.unsettled.forget_link(id);
        if let Some(entity) = link.entity.filter(|_| link.is_consumer()) {
            port.namespace.apply(entity, |store, effects| {
                store.ledger.receivers -= u64::from(was_open);
                if let Some(session) = &link.session_id {
                    store.release_session(session, id, effects);
                }
            });
        }
        let (timer, path) = (link.timer.take(), link.path.clone());
        let connection = link.connection;
        match link.node {
            NodeKind::Entity if was_open => self.log(EventKind::Detached, Some(path)),
            NodeKind::Coordinator => self.roll_back_all(connection, id),
            _ => {}
        }
        self.cancel(timer);
        self.leave_line(id);
        true
    }

    pub(super) fn remove_link(&mut self, id: LinkId) {
        self.retire(id, Stage::Forgotten);
        let Some(link) = self.links.remove(&id) else {
            return;
        };
        let Some(connection) = self.connections.get_mut(&link.connection) else {
            return;
        };
        if let Some(session) = connection.sessions.get_mut(&link.channel) {
            if session.links.get(&link.peer_handle) == Some(&id) {
                session.links.remove(&link.peer_handle);
            }
            // The peer still knows a forgotten link by this handle.
            if let Some(handle) = link.handle.filter(|_| link.stage == Stage::Detaching) {
                session.handles.free(handle);
            }
        }
        if connection.links_by_name.get(&link.name) == Some(&id) {
            connection.links_by_name.remove(&link.name);
        }
        if link.node != NodeKind::Entity {
            connection.reply_links.retain(|&other| other != id);
        }
        connection.link_count -= 1;
        if connection.link_count == 0 {
            connection.activity.last_link_ended = Some(self.namespace.effects.now);
            self.watch_connection_soon(link.connection);
        }
    }
}
