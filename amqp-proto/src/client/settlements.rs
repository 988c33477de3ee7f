//! The deliveries of a receive link that are not settled yet, and the broker's answers for them.

use std::time::{Duration, Instant};

use super::event::Events;
use super::state::{ById, PeerState, Report};
use super::waits::{Verdict, Wait, Waits, earliest};
use super::{Answer, Cause, DeliveryState, Failure, Ticket};
use crate::codec::Item;
use crate::frame::{self, Disposition, Role, code};

enum Entry {
    Held,
    Asked(Asked),
    /// The broker settled before we did, so there is nothing left to send.
    Settled(PeerState),
}

#[derive(Clone, Copy)]
struct Asked {
    ticket: Ticket,
    code: u8,
    is_transactional: bool,
    /// From when it is written.
    wait: Option<Wait>,
}

pub(super) struct Settlements {
    /// Whether the broker answers a settlement: AMQP's settle mode `second`.
    confirmed: bool,
    entries: ById<Entry>,
    unsent: Vec<(u32, DeliveryState)>,
    pub(super) waits: Waits,
}

impl Settlements {
    pub(super) fn new(confirmed: bool) -> Self {
        Self { confirmed, entries: ById::default(), unsent: Vec::new(), waits: Waits::default() }
    }

    pub(super) fn hold(&mut self, id: u32) {
        self.entries.insert(id, Entry::Held);
    }

    pub(super) fn accept_unasked(&mut self, id: u32) {
        self.unsent.push((id, DeliveryState::ACCEPTED));
    }

    pub(super) fn forget(&mut self, id: u32) {
        if !matches!(self.entries.get(&id), Some(Entry::Asked(_))) {
            self.entries.remove(&id);
        }
    }

    pub(super) fn ask(
        &mut self,
        id: u32,
        state: DeliveryState,
        ticket: Ticket,
        events: &mut Events,
    ) {
        let DeliveryState { code, is_transactional, .. } = state;
        match self.entries.get_mut(&id) {
            Some(entry @ Entry::Held) => {
                *entry = Entry::Asked(Asked { ticket, code, is_transactional, wait: None });
                self.unsent.push((id, state));
            }
            Some(Entry::Settled(theirs)) => {
                let agrees = theirs.code == Some(code) && !is_transactional;
                ticket.answer(judge(theirs, agrees), events);
                self.entries.remove(&id);
            }
            _ => ticket.answer(Err(Failure::AlreadySettled), events),
        }
    }

    /// An outcome in a transaction is answered unsettled, and settled when that commits. After a
    /// rollback nothing comes, and the delivery can be settled again.
    pub(super) fn take_report(&mut self, report: &Report, now: Instant, events: &mut Events) {
        let Report { settled, state: theirs, .. } = report;
        for id in report.ids_among(&self.entries) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            match *entry {
                Entry::Asked(asked)
                    if *settled || asked.is_transactional && theirs.code.is_some() =>
                {
                    let agrees =
                        theirs.code.is_none_or(|it| it == asked.code || it == code::ACCEPTED);
                    asked.ticket.answer(judge(theirs, agrees), events);
                    asked.wait.into_iter().for_each(|wait| self.waits.answered(wait, now));
                    *entry = Entry::Held;
                }
                _ if *settled && !theirs.is_transactional => {
                    *entry = Entry::Settled(theirs.clone());
                    continue;
                }
                _ => {}
            }
            if *settled {
                self.entries.remove(&id);
            }
        }
    }

    /// Fails the settlements that were passed over, and gives the next deadline.
    pub(super) fn expire(
        &mut self,
        timeout: Duration,
        now: Instant,
        events: &mut Events,
    ) -> Result<Option<Instant>, Cause> {
        let late = || Cause::Late("answer the settlement", timeout);
        let mut next = Ok(None);
        self.entries.retain(|_, entry| {
            let Entry::Asked(Asked { ticket, wait: Some(wait), .. }) = *entry else {
                return true;
            };
            match self.waits.judge(wait, timeout, now) {
                Verdict::Due(at) => _ = next.as_mut().map(|next| *next = earliest(*next, Some(at))),
                Verdict::Silent => next = Err(late()),
                Verdict::PassedOver => {
                    ticket.answer(Err(Failure::Unanswered(late())), events);
                    return false;
                }
            }
            true
        });
        next
    }

    pub(super) fn end(self, cause: &Cause, events: &mut Events) {
        for entry in self.entries.into_values() {
            if let Entry::Asked(Asked { ticket, wait, .. }) = entry {
                let failure = if wait.is_some() { Failure::Unanswered } else { Failure::NotSent };
                ticket.answer(Err(failure(cause.clone())), events);
            }
        }
    }

    /// Writes one disposition for each run of accepted neighbours, and one for each other outcome.
    pub(super) fn write(
        &mut self,
        channel: u16,
        now: Instant,
        out: &mut Vec<u8>,
        events: &mut Events,
    ) {
        self.unsent.sort_unstable_by_key(|(id, _)| *id);
        let runs = self.unsent.chunk_by(|(id, state), (next_id, next_state)| {
            next_id - id == 1 && state.is_plain_accept() && next_state.is_plain_accept()
        });
        for run in runs {
            let (first, state) = &run[0];
            let disposition = Disposition {
                role: Role::Receiver,
                first: *first,
                last: (run.len() > 1).then(|| run[run.len() - 1].0),
                settled: !self.confirmed,
                state: Item::first(&state.encoded),
                batchable: false,
            };
            frame::write(out, channel, &disposition);
        }
        for (id, _) in self.unsent.drain(..) {
            let Some(Entry::Asked(asked)) = self.entries.get_mut(&id) else { continue };
            if self.confirmed {
                asked.wait = Some(self.waits.start(now));
            } else {
                asked.ticket.answer(Ok(Answer::Done), events);
                self.entries.remove(&id);
            }
        }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }
}

fn judge(theirs: &PeerState, agrees: bool) -> Result<Answer, Failure> {
    match theirs.refusal.as_deref() {
        Some(refusal) => Err(Failure::Refused(Some(refusal.clone()))),
        None if agrees => Ok(Answer::Done),
        None => Err(Failure::TakenBack),
    }
}
