//! The receiving end of a link: its credit, its drains, and deliveries from their frames.

use std::mem;

use bytes::Bytes;
use servicebus_message::{Error, ErrorKind};
use tokio::sync::mpsc;

use super::Reply;
use super::session::LinkFlow;
use super::settlements::Settlements;
use crate::frame::{Fields, violation};

/// Above the 100 MB that the largest Service Bus tier takes.
const MAX_MESSAGE: usize = 128 << 20;
/// Sequence numbers can be compared only while they are less than 2^31 apart.
const MAX_CREDIT: u32 = 1 << 30;

/// When the deliveries of a receive link count as settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settling {
    /// As the broker sends them.
    OnSend,
    /// Once our settlement has been written.
    Unconfirmed,
    /// Once the broker has answered our settlement.
    Confirmed,
}

/// Something that happened on a receive link.
#[derive(Debug)]
pub enum Event {
    /// A message arrived.
    Transfer(Transfer),
    /// A drain has ended: no credit is left, and no message is on its way.
    Drained,
    /// The link is gone. No event follows.
    Ended(Error),
}

/// A whole delivery.
#[derive(Debug)]
pub struct Transfer {
    /// What a settlement knows it by.
    pub id: u32,
    /// The delivery tag, if it has the size of a lock token.
    pub tag: Option<[u8; 16]>,
    /// The encoded message.
    pub payload: Bytes,
}

struct Partial {
    id: u32,
    tag: Option<[u8; 16]>,
    settled: bool,
    payload: Vec<u8>,
}

pub(super) struct Incoming {
    handle: u32,
    settling: Settling,
    /// Bounded by the credit granted.
    events: mpsc::UnboundedSender<Event>,
    pub(super) settlements: Settlements,
    /// The broker's delivery-count once it has used all the credit ever granted.
    limit: u32,
    credit: u32,
    /// All credit granted less all deliveries. A drain leaves it alone, so a transfer that trails
    /// the drain's reply is still taken.
    allowance: u64,
    drains: usize,
    probes: Vec<Reply>,
    flow_is_due: bool,
    echo_is_due: bool,
    partial: Option<Partial>,
}

impl Incoming {
    pub(super) fn new(
        handle: u32,
        settling: Settling,
        events: mpsc::UnboundedSender<Event>,
    ) -> Self {
        Self {
            handle,
            settling,
            events,
            settlements: Settlements::new(settling == Settling::Confirmed),
            limit: 0,
            credit: 0,
            allowance: 0,
            drains: 0,
            probes: Vec::new(),
            flow_is_due: false,
            echo_is_due: false,
            partial: None,
        }
    }

    pub(super) fn attached(&mut self, initial_delivery_count: u32) {
        self.limit = initial_delivery_count;
    }

    /// New credit calls off a drain that the broker has ignored.
    pub(super) fn grant(&mut self, credit: u32) {
        self.drains = 0;
        self.add_credit(credit);
    }

    fn add_credit(&mut self, credit: u32) {
        let credit = credit.min(MAX_CREDIT - self.credit);
        self.limit = self.limit.wrapping_add(credit);
        self.credit += credit;
        self.allowance += u64::from(credit);
        self.flow_is_due |= credit > 0;
    }

    pub(super) fn drain(&mut self) {
        self.drains += 1;
        self.flow_is_due |= self.credit > 0;
        self.report_drains();
    }

    pub(super) fn probe(&mut self, reply: Reply) {
        self.probes.retain(|probe| !probe.is_closed());
        self.probes.push(reply);
        (self.flow_is_due, self.echo_is_due) = (true, true);
    }

    /// The flow's drain flag is not read, because Microsoft's library clears it in its reply.
    pub(super) fn take_flow(&mut self, flow: &LinkFlow) {
        let left = flow.delivery_count.map(|count| self.limit.wrapping_sub(count));
        self.credit = left.filter(|left| *left <= MAX_CREDIT).unwrap_or(self.credit);
        self.flow_is_due |= flow.echo;
        self.probes.drain(..).for_each(|probe| _ = probe.send(Ok(())));
        self.report_drains();
    }

    pub(super) fn take_transfer(
        &mut self,
        transfer: &Fields<'_>,
        payload: &[u8],
    ) -> Result<(), Error> {
        let mut delivery = match self.partial.take() {
            Some(partial) => partial,
            None => self.start_delivery(transfer)?,
        };
        let (settled, more, aborted) = (transfer.flag(4), transfer.flag(5), transfer.flag(9));
        if aborted {
            // Nobody hears of this delivery, so nobody else would make up for its credit.
            self.add_credit(u32::from(self.drains == 0));
        } else if delivery.payload.len() + payload.len() > MAX_MESSAGE {
            let text = format!("the broker sent a message of more than {MAX_MESSAGE} bytes");
            return Err(Error::new(ErrorKind::MessageTooLarge, text));
        } else {
            // Copied, so that a message that is kept for long does not pin the whole read buffer.
            delivery.payload.extend_from_slice(payload);
            delivery.settled |= settled;
            match more {
                true => self.partial = Some(delivery),
                false => self.deliver(delivery),
            }
        }
        self.report_drains();
        Ok(())
    }

    fn start_delivery(&mut self, transfer: &Fields<'_>) -> Result<Partial, Error> {
        let allowance = self.allowance.checked_sub(1);
        self.allowance = allowance.ok_or_else(|| violation("it sent a message without credit"))?;
        self.credit = self.credit.saturating_sub(1);
        Ok(Partial {
            id: transfer.required(1)?,
            tag: transfer.item(2).and_then(|tag| tag.as_binary()?.try_into().ok()),
            settled: false,
            payload: Vec::new(),
        })
    }

    fn deliver(&mut self, delivery: Partial) {
        let Partial { id, tag, settled, payload } = delivery;
        match (settled, self.settling) {
            (true, _) => {}
            (false, Settling::OnSend) => self.settlements.accept_unasked(id),
            (false, _) => self.settlements.hold(id),
        }
        let payload = payload.into();
        let _ = self.events.send(Event::Transfer(Transfer { id, tag, payload }));
    }

    fn report_drains(&mut self) {
        if self.credit == 0 && self.partial.is_none() {
            for _ in 0..mem::take(&mut self.drains) {
                let _ = self.events.send(Event::Drained);
            }
        }
    }

    pub(super) fn has_output(&self) -> bool {
        self.flow_is_due || self.settlements.has_output()
    }

    pub(super) fn due_flow(&mut self) -> Option<LinkFlow> {
        mem::take(&mut self.flow_is_due).then(|| LinkFlow {
            handle: self.handle,
            delivery_count: Some(self.limit.wrapping_sub(self.credit)),
            credit: self.credit,
            drain: self.drains > 0,
            echo: mem::take(&mut self.echo_is_due),
        })
    }

    pub(super) fn end(mut self, cause: &Error) {
        self.settlements.end(cause);
        self.probes.drain(..).for_each(|probe| _ = probe.send(Err(cause.clone())));
        let _ = self.events.send(Event::Ended(cause.clone()));
    }
}
