//! The sending end of a link: messages that wait for credit, and then for the broker's answer.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes};
use bytes_utils::SegmentedBuf;
use rustc_hash::FxHashMap;

use super::event::Events;
use super::session::{LinkFlow, TRANSFER_OVERHEAD, Window};
use super::state::{ById, PeerState, Report};
use super::waits::{Verdict, Wait, Waits, earliest};
use super::{Answer, Cause, Failure, Ticket};
use crate::codec::Item;
use crate::frame::{self, Composite, Flow, TransactionalState, Transfer, code};

/// How many bytes of a link's messages may await their answers. Further ones stay with their callers,
/// where they can still be withdrawn, and have no deadline yet.
const MAX_UNANSWERED_BYTES: usize = 16 << 20;

/// An encoded message in pieces, which are copied together only in its frames.
pub type Payload = SegmentedBuf<Bytes>;

/// A message to send.
#[derive(Clone, Debug, Default)]
pub struct OutgoingDelivery {
    /// Its encoding.
    pub payload: Payload,
    /// Its AMQP message format, which is 0 for a plain message.
    pub format: u32,
    /// The transaction that it belongs to.
    pub txn_id: Option<Bytes>,
}

impl OutgoingDelivery {
    /// A plain message in one piece, outside any transaction.
    pub fn plain(encoded: Bytes) -> Self {
        Self { payload: vec![encoded].into(), ..Self::default() }
    }
}

struct Sent {
    ticket: Ticket,
    wait: Wait,
    size: usize,
}

#[derive(Default)]
pub(super) struct Sender {
    handle: u32,
    /// The delivery id of each request, where it takes a reply to finish a send.
    requests: Option<FxHashMap<Ticket, u32>>,
    max_message_size: Option<usize>,
    /// In the order of their tickets, so that any one is quickly found and withdrawn.
    queue: BTreeMap<Ticket, OutgoingDelivery>,
    /// The delivery whose first frames have been written, and what is left of it.
    partial: Option<(u32, Payload)>,
    unanswered: ById<Sent>,
    unanswered_bytes: usize,
    pub(super) waits: Waits,
    /// Since when the broker has left us without credit or window. It outlasts the messages that
    /// found it so, or a link whose callers all give up early would never be replaced.
    blocked_since: Option<Instant>,
    delivery_count: u32,
    credit: u32,
    drain: bool,
    flow_is_due: bool,
}

impl Sender {
    pub(super) fn new(handle: u32, awaits_replies: bool) -> Self {
        Self { handle, requests: awaits_replies.then(FxHashMap::default), ..Self::default() }
    }

    pub(super) fn attached(&mut self, max_message_size: Option<usize>) {
        self.max_message_size = max_message_size;
    }

    pub(super) fn send(
        &mut self,
        message: OutgoingDelivery,
        ticket: Ticket,
    ) -> Result<(), Failure> {
        let size = message.payload.remaining();
        if let Some(limit) = self.max_message_size.filter(|limit| size > *limit) {
            return Err(Failure::MessageTooLarge { size, limit });
        }
        self.queue.insert(ticket, message);
        Ok(())
    }

    pub(super) fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.queue.remove(&ticket).is_some()
    }

    pub(super) fn take_flow(&mut self, flow: &Flow<'_>) {
        let on_their_way = self.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0));
        self.credit = flow.link_credit.unwrap_or(0).saturating_sub(on_their_way);
        self.drain = flow.drain;
        self.flow_is_due |= flow.echo;
    }

    /// The first outcome is the answer, settled or not: inside a transaction it may never be settled.
    pub(super) fn take_report(&mut self, report: &Report, now: Instant, events: &mut Events) {
        let awaits_reply =
            self.requests.is_some() && matches!(report.state.code, None | Some(code::ACCEPTED));
        if (report.settled || report.state.code.is_some()) && !awaits_reply {
            for id in report.ids_among(&self.unanswered) {
                self.finish(id, || judge(&report.state), now, events);
            }
        }
    }

    /// A reply is enough, whether or not its request is ever settled.
    pub(super) fn take_reply(&mut self, reply: Bytes, now: Instant, events: &mut Events) {
        let id = correlation(&reply).and_then(|ticket| self.requests.as_ref()?.get(&ticket));
        if let Some(&id) = id {
            self.finish(id, || Ok(Answer::Reply(reply)), now, events);
        }
    }

    fn finish(
        &mut self,
        id: u32,
        result: impl FnOnce() -> Result<Answer, Failure>,
        now: Instant,
        events: &mut Events,
    ) {
        if let Some(Sent { ticket, wait, .. }) = self.take_sent(id) {
            self.waits.answered(wait, now);
            ticket.answer(result(), events);
        }
    }

    fn take_sent(&mut self, id: u32) -> Option<Sent> {
        let sent = self.unanswered.remove(&id)?;
        self.unanswered_bytes -= sent.size;
        self.requests.iter_mut().for_each(|requests| _ = requests.remove(&sent.ticket));
        Some(sent)
    }

    /// Fails the messages that were passed over, and gives the next deadline.
    pub(super) fn expire(
        &mut self,
        timeout: Duration,
        now: Instant,
        events: &mut Events,
    ) -> Result<Option<Instant>, Cause> {
        let what = if self.requests.is_some() { "answer the request" } else { "take the message" };
        let late = || Cause::Late(what, timeout);
        let mut next = self.blocked_since.map(|since| self.waits.stalled_since(since) + timeout);
        if next.is_some_and(|due| due <= now) {
            return Err(late());
        }
        let mut passed_over = Vec::new();
        for (id, sent) in &self.unanswered {
            match self.waits.judge(sent.wait, timeout, now) {
                Verdict::Due(at) => next = earliest(next, Some(at)),
                Verdict::PassedOver => passed_over.push(*id),
                Verdict::Silent => return Err(late()),
            }
        }
        for sent in passed_over.into_iter().filter_map(|id| self.take_sent(id)) {
            sent.ticket.answer(Err(Failure::Unanswered(late())), events);
        }
        Ok(next)
    }

    fn has_work(&self) -> bool {
        self.partial.is_some() || !self.queue.is_empty()
    }

    fn may_transfer(&self, window: &Window) -> bool {
        let may_start = self.credit > 0 && self.unanswered_bytes < MAX_UNANSWERED_BYTES;
        window.is_open() && (self.partial.is_some() || may_start)
    }

    pub(super) fn can_transfer(&self, window: &Window) -> bool {
        self.has_work() && self.may_transfer(window)
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked_since.is_some()
    }

    pub(super) fn note_blockage(&mut self, window: &Window, now: Instant) {
        if self.may_transfer(window) {
            self.blocked_since = None;
        } else if self.has_work() {
            self.blocked_since.get_or_insert(now);
        }
    }

    /// Writes one frame. Only the first of a delivery has its id, its tag and its state.
    pub(super) fn write_transfer(&mut self, window: &mut Window, now: Instant, out: &mut Vec<u8>) {
        let mut transfer = Transfer { handle: self.handle, ..Transfer::default() };
        let (tag, state);
        let (id, mut rest) = if let Some((id, rest)) = self.partial.take() {
            self.unanswered.entry(id).and_modify(|sent| sent.wait = self.waits.start(now));
            (id, rest)
        } else if let Some((ticket, OutgoingDelivery { payload, format, txn_id })) =
            self.queue.pop_first()
        {
            let id = window.next_delivery_id();
            tag = id.to_be_bytes();
            state =
                txn_id.map(|id| TransactionalState { txn_id: &id, outcome: Item::NULL }.to_bytes());
            transfer.delivery_id = Some(id);
            transfer.delivery_tag = Some(&tag);
            transfer.message_format = Some(format);
            transfer.settled = Some(false);
            transfer.state = state.as_deref().map_or(Item::NULL, Item::first);
            self.delivery_count = self.delivery_count.wrapping_add(1);
            self.credit -= 1;
            let (wait, size) = (self.waits.start(now), payload.remaining());
            self.unanswered_bytes += size;
            self.unanswered.insert(id, Sent { ticket, wait, size });
            self.requests.iter_mut().for_each(|requests| _ = requests.insert(ticket, id));
            (id, payload)
        } else {
            return;
        };
        let room = window.max_frame.saturating_sub(TRANSFER_OVERHEAD + transfer.state.raw().len());
        let length = rest.remaining().min(room);
        transfer.more = length < rest.remaining();
        frame::write_with(out, window.channel, &transfer, |out| out.put((&mut rest).take(length)));
        window.transfer_written();
        self.partial = transfer.more.then_some((id, rest));
    }

    pub(super) fn due_flow(&mut self) -> Option<LinkFlow> {
        if self.drain && self.credit > 0 && !self.has_work() {
            self.delivery_count = self.delivery_count.wrapping_add(mem::take(&mut self.credit));
            self.flow_is_due = true;
        }
        mem::take(&mut self.flow_is_due).then_some(LinkFlow {
            handle: self.handle,
            delivery_count: self.delivery_count,
            credit: self.credit,
            drain: self.drain,
            echo: false,
        })
    }

    pub(super) fn end(mut self, cause: &Cause, events: &mut Events) {
        let unfinished = self.partial.and_then(|(id, _)| self.unanswered.remove(&id));
        let queued = self.queue.into_keys();
        for ticket in unfinished.map(|sent| sent.ticket).into_iter().chain(queued) {
            ticket.answer(Err(Failure::NotSent(cause.clone())), events);
        }
        for sent in self.unanswered.into_values() {
            sent.ticket.answer(Err(Failure::Unanswered(cause.clone())), events);
        }
    }
}

fn judge(state: &PeerState) -> Result<Answer, Failure> {
    match (state.code, &state.declared) {
        (_, Some(txn_id)) => Ok(Answer::Declared(txn_id.clone())),
        (Some(code::ACCEPTED), _) => Ok(Answer::Done),
        (Some(code::RELEASED), _) => Err(Failure::Unrouted),
        (Some(_), _) => Err(Failure::Refused(state.refusal.as_deref().cloned())),
        (None, _) => Err(Failure::NoOutcome),
    }
}

/// The ticket whose text is a reply's correlation id.
fn correlation(mut reply: &[u8]) -> Option<Ticket> {
    let mut sections = std::iter::from_fn(|| Item::take(&mut reply)?.composite());
    let (_, properties) = sections.find(|(code, _)| *code == code::PROPERTIES)?;
    let [.., correlation_id] = properties.fields::<6>();
    correlation_id.as_str()?.parse().ok().map(Ticket)
}
