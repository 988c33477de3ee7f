//! The broker's frames, each to the session and the link that it is for.

use std::time::{Duration, Instant};

use super::connection::{Phase, Timer};
use super::link;
use super::session::Sessions;
use super::state::Report;
use super::{Cause, Connection, Event, LinkId, Refusal};
use crate::frame::{
    Attach, Disposition, Flow, Frame, MAX_FRAME_SIZE, MIN_FRAME_SIZE, Open, Performative, Role,
    Transfer,
};

/// Keeps a peer that asks for absurdly frequent heartbeats from making us spin.
const MIN_HEARTBEAT: Duration = Duration::from_millis(10);

impl Connection {
    /// Acts on the whole frames at the front of `bytes`, and says how long they were.
    pub fn handle_input(&mut self, bytes: &[u8], now: Instant) -> usize {
        self.last_input = now;
        let mut rest = bytes;
        while self.phase != Phase::Closed {
            let taken = match Frame::take(&mut rest) {
                Ok(None) => return bytes.len() - rest.len(),
                Ok(Some(frame)) => self.take_frame(&frame, now).map_err(str::to_owned),
                Err(fault) => Err(fault.to_string()),
            };
            if let Err(fault) = taken {
                self.abort(Cause::Violation(fault));
            }
        }
        bytes.len()
    }

    /// Frames for a session or a link that is gone are dropped: they crossed its end on the wire,
    /// or came from Microsoft's library, which answers a pending Attach after its own End.
    fn take_frame(&mut self, frame: &Frame<'_>, now: Instant) -> Result<(), &'static str> {
        let channel = frame.channel;
        match &frame.performative {
            Performative::Heartbeat => {}
            Performative::Open(open) if self.phase == Phase::Opening => self.take_open(open),
            Performative::Open(_) if self.phase == Phase::Closing => {}
            Performative::Begin(begin) => {
                let begun = self.sessions.begun(channel, begin);
                let (ours, due) = begun.ok_or("it began a session unasked")?;
                self.timers.remove(&(due, Timer::Begin(ours)));
            }
            Performative::Attach(attach) => _ = self.take_attach(channel, attach),
            Performative::Flow(flow) => _ = self.take_flow(channel, flow, now),
            Performative::Transfer(transfer) => {
                self.take_transfer(channel, transfer, frame.payload, now)?;
            }
            Performative::Disposition(disposition) => {
                self.take_disposition(channel, disposition, now)
            }
            Performative::Detach(detach) => {
                self.take_detach(channel, detach.handle, detach.error.map(Refusal::from));
            }
            Performative::End(end) => self.take_end(channel, end.error.map(Refusal::from)),
            Performative::Close(close) => {
                self.take_close(Cause::PeerClosed(close.error.map(Refusal::from)), now);
            }
            _ => return Err("it sent a frame of the handshake after the handshake"),
        }
        Ok(())
    }

    fn take_open(&mut self, open: &Open<'_>) {
        let max_frame = open.max_frame_size.map_or(MAX_FRAME_SIZE, |size| size as usize);
        let max_frame = max_frame.clamp(MIN_FRAME_SIZE, MAX_FRAME_SIZE);
        self.sessions = Sessions::new(open.channel_max.unwrap_or(u16::MAX), max_frame);
        let half = |millis: u32| Duration::from_millis(u64::from(millis) / 2).max(MIN_HEARTBEAT);
        self.heartbeat = open.idle_time_out.filter(|millis| *millis > 0).map(half);
        self.phase = Phase::Open;
        let product = open.properties.get("product").and_then(|product| product.as_str());
        self.events.push_back(Event::Opened { product: product.map(str::to_owned) });
    }

    fn take_attach(&mut self, channel: u16, attach: &Attach<'_>) -> Option<()> {
        let handles = &mut self.sessions.remote(channel)?.handles;
        let handle = handles.iter_mut().find(|it| it.remote.is_none() && it.name == attach.name)?;
        handle.remote = Some(attach.handle);
        let link = self.links.get_mut(&handle.link)?;
        link.take_attach(handle.role, attach, &mut self.events);
        if link.is_attached() {
            link.set_timer(None, &mut self.timers);
        }
        Some(())
    }

    fn take_flow(&mut self, channel: u16, flow: &Flow<'_>, now: Instant) -> Option<()> {
        let session = self.sessions.remote(channel).filter(|session| !session.is_ending())?;
        let was_open = session.window.is_open();
        session.window.take_flow(flow);
        if was_open != session.window.is_open() {
            for id in session.links_in(Role::Sender) {
                self.links.entry(id).and_modify(|link| link.note_change(&mut self.changed));
            }
        }
        if flow.handle.is_none() && flow.echo && self.phase == Phase::Open {
            session.window.write_flow(None, &mut self.frames);
        }
        let (id, role) = session.by_remote_handle(flow.handle?)?;
        let link = self.links.get_mut(&id)?;
        link.take_flow(role, flow, now, &mut self.events);
        link.note_change(&mut self.changed);
        Some(())
    }

    fn take_transfer(
        &mut self,
        channel: u16,
        transfer: &Transfer<'_>,
        payload: &[u8],
        now: Instant,
    ) -> Result<(), &'static str> {
        let session = self.sessions.remote(channel).ok_or("it sent a message in no session")?;
        session.window.transfer_read();
        let found = session.by_remote_handle(transfer.handle);
        let Some(link) = found.and_then(|(id, _)| self.links.get_mut(&id)) else {
            return Ok(());
        };
        let (id, taken) = (link.id, link.take_transfer(transfer, payload, now, &mut self.events));
        if link.may_have_output() {
            link.note_change(&mut self.changed);
        }
        taken.err().into_iter().for_each(|cause| self.fail_link(id, cause));
        Ok(())
    }

    /// Delivery ids are the session's, so one range can span several links.
    fn take_disposition(&mut self, channel: u16, disposition: &Disposition<'_>, now: Instant) {
        let Some(session) = self.sessions.remote(channel) else { return };
        let (report, events) = (Report::of(disposition), &mut self.events);
        let ours = if disposition.role == Role::Sender { Role::Receiver } else { Role::Sender };
        for id in session.links_in(ours) {
            let Some(link) = self.links.get_mut(&id) else { continue };
            match (ours, &mut link.sender, &mut link.receiver) {
                (Role::Sender, Some(sender), _) => sender.take_report(&report, now, events),
                (Role::Receiver, _, Some(receiver)) => {
                    receiver.settlements.take_report(&report, now, events);
                }
                _ => {}
            }
            if link.may_have_output() {
                link.note_change(&mut self.changed);
            }
        }
    }

    fn take_detach(&mut self, channel: u16, remote_handle: u32, refusal: Option<Refusal>) {
        let Some(session) = self.sessions.remote(channel) else { return };
        let Some((id, _)) = session.by_remote_handle(remote_handle) else { return };
        if !session.is_ending() && self.phase == Phase::Open {
            session.detach(id, &mut self.frames);
        }
        session.handles.retain(|handle| handle.remote != Some(remote_handle));
        self.end_by_peer(id, refusal);
    }

    fn take_end(&mut self, channel: u16, refusal: Option<Refusal>) {
        let Some(session) = self.sessions.remote(channel) else { return };
        // The last of them to end sends our own End.
        for handle in std::mem::take(&mut session.handles) {
            self.end_by_peer(handle.link, refusal.clone());
        }
        self.sessions.remove(channel);
    }

    fn end_by_peer(&mut self, id: LinkId, refusal: Option<Refusal>) {
        let cause = match self.links.get(&id).map(|link| &link.phase) {
            Some(link::Phase::Attaching { .. }) => Cause::Refused(refusal),
            Some(link::Phase::Detaching) if refusal.is_none() => Cause::LinkClosed,
            _ => Cause::Detached(refusal),
        };
        self.end_link(id, cause);
    }
}
