//! The sending end of a link: messages that wait for credit, and then for the broker's answer.

use std::collections::VecDeque;
use std::mem;

use bytes::{Buf, Bytes};
use servicebus_message::{Error, ErrorKind, Value};

use super::session::{Channel, LinkFlow};
use super::state::{Answer, ById, Settlement};
use super::{Reply, unanswered};
use crate::frame::{self, MAX_FRAME, OVERHEAD, Tail, code};

/// How much one link adds to a write, so that a large message does not hold up settlements.
const BYTES_PER_TURN: usize = 4 * MAX_FRAME;

struct Queued {
    payload: Bytes,
    format: u32,
    reply: Reply,
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// Bounded by the callers that wait.
    queue: VecDeque<Queued>,
    /// What is left of the message whose first frames have been written.
    rest: Option<Bytes>,
    unsettled: ById<Reply>,
    delivery_count: u32,
    next_id: u32,
    credit: u32,
    drain: bool,
    flow_is_due: bool,
}

/// The sender is always the first link that fe2o3 attaches on its session.
const HANDLE: u32 = 0;

impl Outgoing {
    pub(super) fn send(&mut self, payload: Bytes, format: u32, reply: Reply) {
        self.drop_cancelled();
        self.queue.push_back(Queued { payload, format, reply });
    }

    fn drop_cancelled(&mut self) {
        while self.queue.pop_front_if(|queued| queued.reply.is_closed()).is_some() {}
    }

    pub(super) fn take_flow(&mut self, flow: &LinkFlow) {
        let on_their_way = self.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0));
        self.credit = flow.credit.saturating_sub(on_their_way);
        self.drain = flow.drain;
        self.flow_is_due |= flow.echo;
    }

    pub(super) fn answered(&mut self, settlement: &Settlement) {
        for id in settlement.ids_among(&self.unsettled) {
            if let Some(reply) = self.unsettled.remove(&id) {
                let _ = reply.send(judge(&settlement.answer));
            }
        }
    }

    pub(super) fn has_output(&self, channel: &Channel) -> bool {
        self.flow_is_due || self.can_transfer(channel) || self.has_credit_to_drain()
    }

    fn can_transfer(&self, channel: &Channel) -> bool {
        channel.peer_window > 0
            && (self.rest.is_some() || self.credit > 0 && !self.queue.is_empty())
    }

    fn has_credit_to_drain(&self) -> bool {
        self.drain && self.credit > 0 && self.queue.is_empty() && self.rest.is_none()
    }

    pub(super) fn write_transfers(&mut self, channel: &mut Channel, out: &mut Vec<u8>) {
        let turn_ends = out.len() + BYTES_PER_TURN;
        self.drop_cancelled();
        while self.can_transfer(channel) && out.len() < turn_ends {
            let mut fields: [Value; 6] = Default::default();
            fields[0] = HANDLE.into();
            let Some(mut payload) = self.rest.take().or_else(|| self.start_delivery(&mut fields))
            else {
                break;
            };
            let length = payload.len().min(channel.max_frame - OVERHEAD);
            let more = length < payload.len();
            fields[5] = more.into();
            let tail = Tail::Payload(&payload[..length]);
            frame::write(out, channel.number, code::TRANSFER, &fields, tail);
            channel.transfer_written();
            payload.advance(length);
            self.rest = more.then_some(payload);
            self.drop_cancelled();
        }
    }

    fn start_delivery(&mut self, fields: &mut [Value; 6]) -> Option<Bytes> {
        let Queued { payload, format, reply } = self.queue.pop_front()?;
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.delivery_count = self.delivery_count.wrapping_add(1);
        self.credit -= 1;
        self.unsettled.insert(id, reply);
        let (tag, settled) = (id.to_be_bytes().to_vec(), false);
        fields[1..5].clone_from_slice(&[id.into(), tag.into(), format.into(), settled.into()]);
        Some(payload)
    }

    pub(super) fn due_flow(&mut self) -> Option<LinkFlow> {
        if self.has_credit_to_drain() {
            self.delivery_count = self.delivery_count.wrapping_add(mem::take(&mut self.credit));
            self.flow_is_due = true;
        }
        mem::take(&mut self.flow_is_due).then_some(LinkFlow {
            handle: HANDLE,
            delivery_count: Some(self.delivery_count),
            credit: self.credit,
            drain: self.drain,
            echo: false,
        })
    }

    pub(super) fn end(self, cause: &Error) {
        for queued in self.queue {
            let _ = queued.reply.send(Err(cause.clone()));
        }
        for reply in self.unsettled.into_values() {
            let _ = reply.send(Err(unanswered(cause)));
        }
    }
}

fn judge(answer: &Answer) -> Result<(), Error> {
    match (&answer.refusal, answer.code) {
        (Some(refusal), _) => Err(refusal.clone()),
        (None, Some(code::ACCEPTED)) => Ok(()),
        (None, Some(code::RELEASED)) => {
            Err(Error::new(ErrorKind::EntityNotFound, "the broker routed the message to no queue"))
        }
        (None, Some(_)) => {
            Err(Error::new(ErrorKind::Broker, "the broker refused the message and gave no reason"))
        }
        (None, None) => Err(unanswered("the broker settled the message with no outcome")),
    }
}
