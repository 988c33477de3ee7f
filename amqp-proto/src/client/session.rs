//! AMQP sessions: their channels, their handles and their windows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::LinkId;
use super::negotiation::{write_begin, write_detach, write_end};
use crate::frame::{self, Begin, Flow, Role};

/// The highest channel number that we offer, which is what Service Bus allows.
pub const CHANNEL_MAX: u16 = 4999;
/// Link credit is what bounds our intake. Every flow renews this window, so it never closes.
pub(super) const WINDOW: u32 = 1 << 30;
/// More than the header and the fields of a transfer or a disposition, less its payload and state.
pub(super) const TRANSFER_OVERHEAD: usize = 64;
/// About what Service Bus allows in one session.
const MAX_HANDLES: usize = 255;

/// A session of one connection. It is never reused, though its channel is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId {
    pub(super) channel: u16,
    serial: u64,
}

/// Which session a link goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// One of its own, as with Microsoft's SDKs. Once channels run short, a shared one.
    Any,
    /// A new one, on which only [`On`](Self::On) puts other links.
    New,
    /// This one.
    On(SessionId),
}

/// The part of a flow that concerns one link.
pub(super) struct LinkFlow {
    pub(super) handle: u32,
    pub(super) delivery_count: u32,
    pub(super) credit: u32,
    pub(super) drain: bool,
    pub(super) echo: bool,
}

/// What the links of a session count together: transfer frames each way, and delivery ids.
#[derive(Default)]
pub(super) struct Window {
    pub(super) channel: u16,
    pub(super) max_frame: usize,
    peer_window: u32,
    next_incoming_id: u32,
    next_outgoing_id: u32,
    next_delivery_id: u32,
}

impl Window {
    pub(super) fn is_open(&self) -> bool {
        self.peer_window > 0
    }

    pub(super) fn next_delivery_id(&mut self) -> u32 {
        let id = self.next_delivery_id;
        self.next_delivery_id = id.wrapping_add(1);
        id
    }

    pub(super) fn transfer_written(&mut self) {
        self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
        self.peer_window -= 1;
    }

    pub(super) fn transfer_read(&mut self) {
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
    }

    pub(super) fn take_flow(&mut self, flow: &Flow<'_>) {
        let on_their_way = self.next_outgoing_id.wrapping_sub(flow.next_incoming_id.unwrap_or(0));
        self.peer_window = flow.incoming_window.saturating_sub(on_their_way);
    }

    pub(super) fn write_flow(&self, link: Option<LinkFlow>, out: &mut Vec<u8>) {
        let link = link.as_ref();
        let flow = Flow {
            next_incoming_id: Some(self.next_incoming_id),
            incoming_window: WINDOW,
            next_outgoing_id: self.next_outgoing_id,
            outgoing_window: WINDOW,
            handle: link.map(|link| link.handle),
            delivery_count: link.map(|link| link.delivery_count),
            link_credit: link.map(|link| link.credit),
            drain: link.is_some_and(|link| link.drain),
            echo: link.is_some_and(|link| link.echo),
            ..Flow::default()
        };
        frame::write(out, self.channel, &flow);
    }
}

/// One AMQP link. Its number is in use until the broker has detached it, which can be after its
/// [`LinkId`] has ended.
pub(super) struct Handle {
    pub(super) number: u32,
    pub(super) name: String,
    pub(super) role: Role,
    pub(super) link: LinkId,
    /// The broker's number for it.
    pub(super) remote: Option<u32>,
    pub(super) is_detached: bool,
}

pub(super) struct SessionEndpoint {
    pub(super) id: SessionId,
    pub(super) window: Window,
    pub(super) handles: Vec<Handle>,
    max_handles: usize,
    /// How many of its links have not ended. We end the session when none is left.
    pub(super) links: usize,
    /// When the broker has to have answered our Begin, until it has.
    pub(super) begin_due: Option<Instant>,
}

impl SessionEndpoint {
    pub(super) fn is_ending(&self) -> bool {
        self.links == 0
    }

    pub(super) fn free_handles(&self) -> usize {
        if self.is_ending() { 0 } else { self.max_handles.saturating_sub(self.handles.len()) }
    }

    pub(super) fn add_handle(&mut self, name: String, role: Role, link: LinkId) -> u32 {
        // They are sorted, so the first gap is where a number differs from its place.
        let place =
            self.handles.iter().zip(0..).take_while(|(it, place)| it.number == *place).count();
        let number = place as u32;
        let handle = Handle { number, name, role, link, remote: None, is_detached: false };
        self.handles.insert(place, handle);
        number
    }

    pub(super) fn by_remote_handle(&self, remote: u32) -> Option<(LinkId, Role)> {
        let handle = self.handles.iter().find(|handle| handle.remote == Some(remote))?;
        Some((handle.link, handle.role))
    }

    pub(super) fn links_in(&self, role: Role) -> impl Iterator<Item = LinkId> {
        self.handles.iter().filter(move |handle| handle.role == role).map(|handle| handle.link)
    }

    pub(super) fn detach(&mut self, link: LinkId, out: &mut Vec<u8>) {
        for handle in self.handles.iter_mut().filter(|it| it.link == link && !it.is_detached) {
            handle.is_detached = true;
            write_detach(self.id.channel, handle.number, out);
        }
    }

    pub(super) fn link_ended(&mut self, out: &mut Vec<u8>) {
        self.links -= 1;
        if self.is_ending() {
            write_end(self.id.channel, out);
        }
    }
}

/// The sessions of a connection, by our channel numbers.
#[derive(Default)]
pub(super) struct Sessions {
    pub(super) by_channel: FxHashMap<u16, SessionEndpoint>,
    by_remote_channel: FxHashMap<u16, u16>,
    /// Channels below `by_channel.len() + freed.len()` that are not in use.
    freed: BTreeSet<u16>,
    /// The shared sessions, and whether each is kept for requests.
    shared: BTreeMap<u16, bool>,
    channels: usize,
    pub(super) max_frame: usize,
    last_serial: u64,
}

impl Sessions {
    pub(super) fn new(channel_max: u16, max_frame: usize) -> Self {
        Self {
            channels: usize::from(channel_max.min(CHANNEL_MAX)) + 1,
            max_frame,
            ..Self::default()
        }
    }

    pub(super) fn get(&self, id: SessionId) -> Option<&SessionEndpoint> {
        self.by_channel.get(&id.channel).filter(|session| session.id == id)
    }

    /// Finds room for a link with `handles` handles, and begins a session if that takes one.
    ///
    /// The last sixteenth of the channels are for shared sessions, and the last quarter of those
    /// for requests alone: however many links there are, their locks can be renewed.
    pub(super) fn place(
        &mut self,
        placement: Placement,
        handles: usize,
        is_for_requests: bool,
        begin_due: Instant,
        out: &mut Vec<u8>,
    ) -> Option<&mut SessionEndpoint> {
        let free = self.channels - self.by_channel.len();
        let is_sharing = placement == Placement::Any && free <= self.channels / 16;
        let has_room = |channel: &u16| self.by_channel[channel].free_handles() >= handles;
        let admitting = self.shared.iter().filter(|(_, is_kept)| is_for_requests || !**is_kept);
        let existing = match placement {
            Placement::On(id) => Some(self.get(id).map(|_| id.channel).filter(has_room)?),
            _ if is_sharing => admitting.map(|(channel, _)| *channel).find(has_room),
            _ => None,
        };
        let is_kept = free <= self.channels / 64;
        let channel = match existing {
            Some(channel) => channel,
            None if free > 0 && (is_for_requests || !is_kept) => self.begin(begin_due, out),
            None => return None,
        };
        if is_sharing {
            self.shared.entry(channel).or_insert(is_kept);
        }
        let session = self.by_channel.get_mut(&channel)?;
        session.links += 1;
        Some(session)
    }

    fn begin(&mut self, due: Instant, out: &mut Vec<u8>) -> u16 {
        let channel = self.freed.pop_first().unwrap_or(self.by_channel.len() as u16);
        self.last_serial += 1;
        let session = SessionEndpoint {
            id: SessionId { channel, serial: self.last_serial },
            window: Window { channel, max_frame: self.max_frame, ..Window::default() },
            handles: Vec::new(),
            max_handles: MAX_HANDLES,
            links: 0,
            begin_due: Some(due),
        };
        self.by_channel.insert(channel, session);
        write_begin(channel, out);
        channel
    }

    /// Takes the broker's Begin, if it answers one of ours. Gives our channel and when it was due.
    pub(super) fn begun(
        &mut self,
        remote_channel: u16,
        begin: &Begin<'_>,
    ) -> Option<(u16, Instant)> {
        let channel = begin.remote_channel.filter(|_| self.remote(remote_channel).is_none())?;
        let session = self.by_channel.get_mut(&channel)?;
        let due = session.begin_due.take()?;
        session.window.next_incoming_id = begin.next_outgoing_id;
        session.window.peer_window = begin.incoming_window;
        let theirs = begin.handle_max.map_or(usize::MAX, |max| (max as usize).saturating_add(1));
        session.max_handles = theirs.min(MAX_HANDLES);
        self.by_remote_channel.insert(remote_channel, channel);
        Some((channel, due))
    }

    pub(super) fn remote(&mut self, remote_channel: u16) -> Option<&mut SessionEndpoint> {
        self.by_channel.get_mut(self.by_remote_channel.get(&remote_channel)?)
    }

    /// Frees the channel of a session that both sides have ended.
    pub(super) fn remove(&mut self, remote_channel: u16) {
        if let Some(channel) = self.by_remote_channel.remove(&remote_channel) {
            self.by_channel.remove(&channel);
            self.shared.remove(&channel);
            self.freed.insert(channel);
        }
    }
}
