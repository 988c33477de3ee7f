//! The deliveries of a receive link that are not settled yet, and the broker's answers for them.

use servicebus_message::{Error, ErrorKind, Value};
use tokio::time::Instant;

use super::state::{Answer, ById, DeliveryState, Settlement};
use super::{Reply, unanswered};
use crate::frame::{self, Tail, code};

enum Entry {
    Held,
    Asked {
        code: u8,
        deadline: Instant,
        reply: Reply,
    },
    /// The broker settled before we did, so there is nothing left to send.
    Settled(Answer),
}

pub(super) struct Settlements {
    /// Whether the broker answers a settlement: AMQP's settle mode `second`.
    confirmed: bool,
    entries: ById<Entry>,
    unsent: Vec<(u32, DeliveryState)>,
}

impl Settlements {
    pub(super) fn new(confirmed: bool) -> Self {
        Self { confirmed, entries: ById::default(), unsent: Vec::new() }
    }

    pub(super) fn hold(&mut self, id: u32) {
        self.entries.insert(id, Entry::Held);
    }

    pub(super) fn accept_unasked(&mut self, id: u32) {
        self.unsent.push((id, DeliveryState::ACCEPTED));
    }

    pub(super) fn forget(&mut self, id: u32) {
        if !matches!(self.entries.get(&id), Some(Entry::Asked { .. })) {
            self.entries.remove(&id);
        }
    }

    pub(super) fn ask(&mut self, id: u32, state: DeliveryState, deadline: Instant, reply: Reply) {
        let code = state.code;
        match self.entries.get_mut(&id) {
            Some(entry @ Entry::Held) => {
                *entry = Entry::Asked { code, deadline, reply };
                self.unsent.push((id, state));
            }
            Some(Entry::Settled(answer)) => {
                let _ = reply.send(judge(answer, answer.code == Some(code)));
                self.entries.remove(&id);
            }
            _ => {
                let text = "the message is settled already, or needs no settlement";
                let _ = reply.send(Err(Error::new(ErrorKind::AlreadySettled, text)));
            }
        }
    }

    pub(super) fn answered(&mut self, settlement: &Settlement) {
        let answer = &settlement.answer;
        for id in settlement.ids_among(&self.entries) {
            match self.entries.remove(&id) {
                Some(Entry::Asked { code, reply, .. }) => {
                    let agrees = answer.code.is_none_or(|it| it == code || it == code::ACCEPTED);
                    let _ = reply.send(judge(answer, agrees));
                }
                Some(_) => _ = self.entries.insert(id, Entry::Settled(answer.clone())),
                None => {}
            }
        }
    }

    /// Fails the settlements whose deadline has passed, and gives the next deadline.
    pub(super) fn expire(&mut self, now: Instant) -> Option<Instant> {
        let deadline_of = |entry: &Entry| match entry {
            Entry::Asked { deadline, .. } => Some(*deadline),
            _ => None,
        };
        let late = |_: &u32, entry: &mut Entry| deadline_of(entry).is_some_and(|at| at <= now);
        for (_, entry) in self.entries.extract_if(late) {
            entry.answer(|| Err(unanswered("the broker did not answer the settlement in time")));
        }
        self.entries.values().filter_map(deadline_of).min()
    }

    pub(super) fn end(&mut self, cause: &Error) {
        for (id, _) in self.unsent.drain(..) {
            if let Some(entry) = self.entries.remove(&id) {
                entry.answer(|| Err(link_is_gone(cause)));
            }
        }
        for (_, entry) in self.entries.drain() {
            entry.answer(|| Err(unanswered(cause)));
        }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Writes one disposition for each run of accepted neighbours, and one for each other outcome.
    pub(super) fn write(&mut self, channel: u16, out: &mut Vec<u8>) {
        self.unsent.sort_unstable_by_key(|(id, _)| *id);
        let runs = self.unsent.chunk_by(|(id, state), (next_id, next_state)| {
            next_id - id == 1 && [state.code, next_state.code] == [code::ACCEPTED; 2]
        });
        for run in runs {
            let (first, state) = &run[0];
            let last = (run.len() > 1).then(|| run[run.len() - 1].0);
            let (as_receiver, settled) = (true, !self.confirmed);
            let fields: [Value; 4] =
                [as_receiver.into(), (*first).into(), last.into(), settled.into()];
            frame::write(out, channel, code::DISPOSITION, &fields, Tail::Field(&state.encoded));
        }
        for (id, _) in self.unsent.drain(..) {
            if !self.confirmed
                && let Some(entry) = self.entries.remove(&id)
            {
                entry.answer(|| Ok(()));
            }
        }
    }
}

impl Entry {
    fn answer(self, result: impl FnOnce() -> Result<(), Error>) {
        if let Self::Asked { reply, .. } = self {
            let _ = reply.send(result());
        }
    }
}

fn judge(answer: &Answer, agrees: bool) -> Result<(), Error> {
    match &answer.refusal {
        Some(refusal) => Err(refusal.clone()),
        None if agrees => Ok(()),
        None => Err(Error::new(ErrorKind::LockLost, "the broker has taken the message back")),
    }
}

/// Always of the kind `Connection`, which tells the caller that nothing was sent.
pub(super) fn link_is_gone(cause: &Error) -> Error {
    Error::new(ErrorKind::Connection, format!("the message's link is gone: {cause}"))
}
