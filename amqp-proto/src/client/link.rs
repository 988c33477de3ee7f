//! One link as its user sees it: a sender, a receiver, or a sender with the receiver of its replies.

use std::time::{Duration, Instant};

use super::event::Events;
use super::receiver::{Receiver, echo_timeout};
use super::sender::Sender;
use super::session::Window;
use super::waits::earliest;
use super::{Attached, Cause, Event, LinkId, LinkKind, SessionId};
use crate::frame::{Attach, Field, Flow, Role, Source, Transfer};

/// Each request adds one credit. This is on top, so that no reply waits for a flow.
const SPARE_REPLY_CREDIT: u32 = 50;

pub(super) enum Phase {
    Attaching {
        /// How many of its ends the broker has yet to grant.
        ends: usize,
        timeout: Duration,
        attached: Box<Attached>,
    },
    Attached,
    /// We have detached. Deliveries and answers are still taken until the broker does so too.
    Detaching,
}

pub(super) struct LinkEndpoint {
    pub(super) id: LinkId,
    pub(super) session: SessionId,
    pub(super) phase: Phase,
    pub(super) sender: Option<Sender>,
    pub(super) receiver: Option<Receiver>,
    /// Its messages are small and others wait for them, so they go ahead of other links'.
    pub(super) is_urgent: bool,
    /// Its entry in the connection's timers.
    pub(super) timer: Option<Instant>,
    pub(super) is_changed: bool,
    pub(super) is_transferring: bool,
}

impl LinkEndpoint {
    pub(super) fn new(id: LinkId, session: SessionId, kind: &LinkKind, timeout: Duration) -> Self {
        Self {
            id,
            session,
            phase: Phase::Attaching { ends: kind.roles().len(), timeout, attached: Box::default() },
            sender: None,
            receiver: None,
            is_urgent: matches!(kind, LinkKind::Requests | LinkKind::Coordinator),
            timer: None,
            is_changed: false,
            is_transferring: false,
        }
    }

    pub(super) fn is_attached(&self) -> bool {
        matches!(self.phase, Phase::Attached)
    }

    /// An Attach without the broker's own terminus is the first half of a refusal. The reason
    /// comes with its Detach, and Microsoft's library leaves it out if we detach first.
    pub(super) fn take_attach(&mut self, role: Role, attach: &Attach<'_>, events: &mut Events) {
        let node = if role == Role::Sender { attach.target } else { attach.source };
        let (Phase::Attaching { ends, attached, .. }, false) = (&mut self.phase, node.is_null())
        else {
            return;
        };
        let max_message_size = attach.max_message_size.filter(|size| *size > 0);
        **attached = Attached {
            max_message_size: max_message_size.and_then(|size| size.try_into().ok()),
            filter: Source::read(attach.source).map(|source| source.filter.to_value()).into(),
            properties: attach.properties.to_value(),
        };
        match (role, &mut self.sender, &mut self.receiver) {
            (Role::Sender, Some(sender), _) => sender.attached(attached.max_message_size),
            (Role::Receiver, sender, Some(receiver)) => {
                receiver.attached(attach.initial_delivery_count.unwrap_or(0));
                receiver.grant(if sender.is_some() { SPARE_REPLY_CREDIT } else { 0 });
            }
            _ => {}
        }
        *ends -= 1;
        if *ends == 0 {
            events.push_back(Event::Attached(self.id, std::mem::take(attached)));
            self.phase = Phase::Attached;
        }
    }

    pub(super) fn take_flow(
        &mut self,
        role: Role,
        flow: &Flow<'_>,
        now: Instant,
        events: &mut Events,
    ) {
        match (role, &mut self.sender, &mut self.receiver) {
            (Role::Sender, Some(sender), _) => sender.take_flow(flow),
            (Role::Receiver, _, Some(receiver)) => {
                receiver.take_flow(flow, now, events);
                receiver.report_drains(self.id, events);
            }
            _ => {}
        }
    }

    pub(super) fn take_transfer(
        &mut self,
        transfer: &Transfer<'_>,
        payload: &[u8],
        now: Instant,
        events: &mut Events,
    ) -> Result<(), Cause> {
        let Some(receiver) = &mut self.receiver else { return Ok(()) };
        match (receiver.take_transfer(transfer, payload)?, &mut self.sender) {
            (Some(reply), Some(sender)) => sender.take_reply(reply.payload, now, events),
            (None, Some(sender)) => sender.waits.progressed(now),
            (Some(delivery), None) => events.push_back(Event::Delivery(self.id, delivery)),
            (None, None) => {}
        }
        receiver.heard(now, events);
        receiver.report_drains(self.id, events);
        Ok(())
    }

    /// Whether what has just arrived or run out may have left something to write.
    pub(super) fn may_have_output(&self) -> bool {
        self.receiver.as_ref().is_some_and(Receiver::has_output)
            || self.sender.as_ref().is_some_and(Sender::is_blocked)
    }

    /// Writes all but transfers. Settlements precede credit.
    pub(super) fn write(
        &mut self,
        window: &Window,
        now: Instant,
        out: &mut Vec<u8>,
        events: &mut Events,
    ) {
        if let Some(receiver) = &mut self.receiver {
            receiver.settlements.write(window.channel, now, out, events);
        }
        let receiving = self.receiver.as_mut().and_then(|receiver| receiver.due_flow(now));
        let sending = self.sender.as_mut().and_then(Sender::due_flow);
        for flow in receiving.into_iter().chain(sending) {
            window.write_flow(Some(flow), out);
        }
    }

    /// No wait that has just begun can be due before this, so most writes leave the timer alone.
    pub(super) fn first_check(&self, timeout: Duration, now: Instant) -> Instant {
        let is_probing = self.receiver.as_ref().is_some_and(Receiver::is_probing);
        now + if is_probing { echo_timeout(timeout) } else { timeout }
    }

    /// Gives the next deadline, or why the link has to end.
    pub(super) fn expire(
        &mut self,
        timeout: Duration,
        now: Instant,
        events: &mut Events,
    ) -> Result<Option<Instant>, Cause> {
        match self.phase {
            Phase::Attaching { timeout, .. } => Err(Cause::Late("attach the link", timeout)),
            Phase::Detaching => Err(Cause::LinkClosed),
            Phase::Attached => {
                let sending = self.sender.as_mut().map(|it| it.expire(timeout, now, events));
                let receiving = self.receiver.as_mut().map(|it| it.expire(timeout, now, events));
                Ok(earliest(sending.transpose()?.flatten(), receiving.transpose()?.flatten()))
            }
        }
    }

    pub(super) fn end(self, cause: Cause, events: &mut Events) {
        self.sender.into_iter().for_each(|sender| sender.end(&cause, events));
        self.receiver.into_iter().for_each(|receiver| receiver.end(self.id, &cause, events));
        events.push_back(Event::Ended(self.id, cause));
    }
}
