//! One AMQP session with its sender, its receiver, or both. It does no I/O.

use bytes::Bytes;
use servicebus_message::{Error, ErrorKind, Value};
use tokio::time::Instant;

use super::Reply;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::settlements::link_is_gone;
use super::state::{DeliveryState, Settlement};
use crate::frame::{self, Fields, Frame, OVERHEAD, Tail, code, violation};

/// Link credit is what bounds our intake. Every flow renews this window, so it never closes.
pub(super) const WINDOW: u32 = 1 << 30;

/// What the broker's Attach said.
#[derive(Clone, Debug, Default)]
pub struct Attached {
    /// The largest message that the broker takes, if it has a limit.
    pub max_message_size: Option<usize>,
    /// The source's filters, as a map.
    pub filter: Value,
    /// The link's properties, as a map.
    pub properties: Value,
}

/// The part of a flow that concerns one link.
pub(super) struct LinkFlow {
    pub(super) handle: u32,
    pub(super) delivery_count: Option<u32>,
    pub(super) credit: u32,
    pub(super) drain: bool,
    pub(super) echo: bool,
}

/// The session's own flow control, which counts transfer frames.
#[derive(Default)]
pub(super) struct Channel {
    pub(super) number: u16,
    pub(super) max_frame: usize,
    pub(super) peer_window: u32,
    next_incoming_id: u32,
    next_outgoing_id: u32,
    flow_is_due: bool,
}

impl Channel {
    pub(super) fn transfer_written(&mut self) {
        self.next_outgoing_id = self.next_outgoing_id.wrapping_add(1);
        self.peer_window -= 1;
    }

    fn write_flow(&mut self, link: Option<LinkFlow>, out: &mut Vec<u8>) {
        let session = [self.next_incoming_id, WINDOW, self.next_outgoing_id, WINDOW];
        let mut fields = Vec::with_capacity(10);
        fields.extend(session.map(Value::U32));
        if let Some(link) = link {
            let available = Value::Null;
            fields.extend([link.handle.into(), link.delivery_count.into(), link.credit.into()]);
            fields.extend([available, link.drain.into(), link.echo.into()]);
        }
        frame::write(out, self.number, code::FLOW, &fields, Tail::None);
        self.flow_is_due = false;
    }
}

#[derive(Default)]
pub(crate) struct Session {
    channel: Channel,
    outgoing: Option<Outgoing>,
    incoming: Option<Incoming>,
    /// The broker's handle for the link on which it sends.
    incoming_handle: Option<u32>,
    attached: Attached,
    is_in_use: bool,
    /// We are detaching. Settlements made before still go out, and deliveries still come in.
    closing: bool,
    ended: Option<Error>,
}

impl Session {
    pub(super) fn new(outgoing: Option<Outgoing>, incoming: Option<Incoming>) -> Self {
        Self { outgoing, incoming, ..Self::default() }
    }

    pub(crate) fn begun(&mut self, begin: &Fields<'_>, max_frame: usize) -> Result<(), Error> {
        self.channel = Channel {
            number: begin.required(0)?,
            next_incoming_id: begin.required(1)?,
            peer_window: begin.required(2)?,
            max_frame,
            ..Channel::default()
        };
        Ok(())
    }

    pub(super) fn hand_to_user(&mut self) -> Attached {
        self.is_in_use = true;
        std::mem::take(&mut self.attached)
    }

    /// Acts on a frame from the broker, and says whether fe2o3 has to see it too.
    pub(crate) fn take(&mut self, frame: &Frame<'_>) -> Result<bool, Error> {
        let fields = &frame.fields;
        match fields.code {
            code::TRANSFER => self.take_transfer(frame),
            code::FLOW => self.take_flow(fields)?,
            code::DISPOSITION => self.take_disposition(fields)?,
            // A late Attach is for a link that fe2o3 has dropped, and would make it fail.
            code::ATTACH if !self.is_usable() => {}
            code::ATTACH => return self.take_attach(fields).map(|()| true),
            code::DETACH | code::END => {
                let error = fields.error(if fields.code == code::END { 0 } else { 2 });
                self.end(&match error {
                    // Its token has lapsed, and attaching again brings a new one.
                    Some(error) if self.is_in_use && error.kind() == ErrorKind::Unauthorized => {
                        error.transient()
                    }
                    error => error.unwrap_or_else(|| self.why_unusable()),
                });
                return Ok(true);
            }
            other => return Err(violation(format!("it sent the performative {other:#04x}"))),
        }
        Ok(false)
    }

    fn take_attach(&mut self, attach: &Fields<'_>) -> Result<(), Error> {
        let broker_sends = !attach.flag(2);
        if broker_sends && let Some(incoming) = &mut self.incoming {
            self.incoming_handle = Some(attach.required(1)?);
            incoming.attached(attach.number(9).unwrap_or(0));
        }
        self.attached = Attached {
            max_message_size: attach.number(10).filter(|size| *size > 0),
            filter: attach.composite(5).map(|source| source.value(7)).into(),
            properties: attach.value(13),
        };
        Ok(())
    }

    fn take_transfer(&mut self, transfer: &Frame<'_>) {
        self.channel.next_incoming_id = self.channel.next_incoming_id.wrapping_add(1);
        if let Some(incoming) = &mut self.incoming
            && let Err(fault) = incoming.take_transfer(&transfer.fields, transfer.payload)
        {
            self.end(&fault);
        }
    }

    fn take_flow(&mut self, flow: &Fields<'_>) -> Result<(), Error> {
        let channel = &mut self.channel;
        let on_their_way = channel.next_outgoing_id.wrapping_sub(flow.number(0).unwrap_or(0));
        channel.peer_window = flow.required::<u32>(1)?.saturating_sub(on_their_way);
        let echo = flow.flag(9);
        let Some(handle) = flow.number(4) else {
            channel.flow_is_due |= echo;
            return Ok(());
        };
        let flow = LinkFlow {
            handle,
            delivery_count: flow.number(5),
            credit: flow.number(6).unwrap_or(0),
            drain: flow.flag(8),
            echo,
        };
        match (&mut self.incoming, &mut self.outgoing) {
            (Some(incoming), _) if self.incoming_handle == Some(handle) => {
                incoming.take_flow(&flow)
            }
            (_, Some(outgoing)) => outgoing.take_flow(&flow),
            _ => {}
        }
        Ok(())
    }

    fn take_disposition(&mut self, disposition: &Fields<'_>) -> Result<(), Error> {
        let (broker_receives, settled) = (disposition.flag(0), disposition.flag(3));
        let settlement = Settlement::of(disposition)?;
        match (&mut self.incoming, &mut self.outgoing) {
            _ if !settled => {}
            (_, Some(outgoing)) if broker_receives => outgoing.answered(&settlement),
            (Some(incoming), _) if !broker_receives => incoming.settlements.answered(&settlement),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn has_output(&self) -> bool {
        let (incoming, outgoing) = (self.incoming.as_ref(), self.outgoing.as_ref());
        if !self.is_usable() {
            return incoming.is_some_and(|incoming| incoming.settlements.has_output());
        }
        self.channel.flow_is_due
            || incoming.is_some_and(Incoming::has_output)
            || outgoing.is_some_and(|outgoing| outgoing.has_output(&self.channel))
    }

    /// Settlements precede credit, and the credit for a reply precedes its request.
    pub(super) fn write(&mut self, out: &mut Vec<u8>) {
        if let Some(incoming) = &mut self.incoming {
            incoming.settlements.write(self.channel.number, out);
        }
        if !self.is_usable() {
            return;
        }
        if let Some(flow) = self.incoming.as_mut().and_then(Incoming::due_flow) {
            self.channel.write_flow(Some(flow), out);
        }
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.write_transfers(&mut self.channel, out);
            if let Some(flow) = outgoing.due_flow() {
                self.channel.write_flow(Some(flow), out);
            }
        }
        if self.channel.flow_is_due {
            self.channel.write_flow(None, out);
        }
    }

    pub(super) fn receiver(&mut self) -> Option<&mut Incoming> {
        self.incoming.as_mut().filter(|_| !self.closing)
    }

    pub(super) fn send(&mut self, payload: Bytes, format: u32, reply: Reply) {
        match &mut self.outgoing {
            Some(outgoing) if !self.closing => outgoing.send(payload, format, reply),
            _ => _ = reply.send(Err(self.why_unusable())),
        }
    }

    pub(super) fn settle(
        &mut self,
        id: u32,
        state: DeliveryState,
        deadline: Instant,
        reply: Reply,
    ) {
        let room = self.channel.max_frame - OVERHEAD;
        let error = match self.receiver() {
            Some(incoming) if state.encoded.len() <= room => {
                return incoming.settlements.ask(id, state, deadline, reply);
            }
            Some(_) => Error::new(
                ErrorKind::InvalidArgument,
                format!("a settlement's texts and properties must fit in {room} bytes"),
            ),
            None => link_is_gone(&self.why_unusable()),
        };
        let _ = reply.send(Err(error));
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.closing && self.ended.is_none()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub(super) fn why_unusable(&self) -> Error {
        self.ended.clone().unwrap_or_else(|| match self.closing {
            true => Error::new(ErrorKind::Closed, "the link is closed"),
            false => Error::new(ErrorKind::Connection, "the broker detached the link"),
        })
    }

    pub(super) fn close(&mut self) {
        self.closing = true;
    }

    /// Fails all that waits. Nothing is written afterwards, so nothing can follow fe2o3's detach.
    pub(crate) fn end(&mut self, cause: &Error) {
        self.ended.get_or_insert_with(|| cause.clone());
        if let Some(outgoing) = self.outgoing.take() {
            outgoing.end(cause);
        }
        if let Some(incoming) = self.incoming.take() {
            incoming.end(cause);
        }
    }
}
