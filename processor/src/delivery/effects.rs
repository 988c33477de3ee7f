//! What a call of the handler notes on a message: sends, its session's state, a failure of its own.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use servicebus_message::{Entity, Error, ErrorKind, Message, ReceivedMessage, copies, time};
use servicebus_settlement::Holder;
use servicebus_tracing_glue::TraceContext;
use sha2::{Digest, Sha256};

use super::{Held, by_hand::SettledBy, with_blame};
use crate::{
    control::SharedError, send::Outgoing, transaction::check_send_count, unit_of_work::Work,
};

/// They wait in memory, and all have to be confirmed within the message's lock.
const MAX_NOTED_SENDS: usize = 10_000;

/// Which call of the handler a context was made for. A context can outlive its call.
pub(crate) type CallId = u32;

/// What goes with a settlement.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) sends: Vec<Outgoing>,
    /// The session's new state, if it is to change.
    pub(crate) state: Option<Option<Bytes>>,
}

impl Effects {
    pub(crate) fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.state.is_none()
    }

    /// Gives all effects, and keeps the state.
    pub(crate) fn take_keeping_state(&mut self) -> Self {
        Self { sends: std::mem::take(&mut self.sends), state: self.state.clone() }
    }

    /// Roughly how many bytes they take.
    pub(crate) fn size(&self) -> usize {
        self.sends.iter().map(Outgoing::size).sum()
    }
}

#[derive(Default)]
pub(super) struct Notes {
    call: CallId,
    is_open: bool,
    /// Whether any call has noted an effect.
    was_used: bool,
    /// Most calls note nothing.
    noted: Option<Box<Noted>>,
}

#[derive(Default)]
struct Noted {
    sends: Vec<Outgoing>,
    /// How many of them go to each destination.
    counts: BTreeMap<String, usize>,
    failure: Option<SharedError>,
    /// Why the handler is about to be cancelled.
    warning: Option<Error>,
    work: Option<Arc<dyn Work>>,
}

impl Notes {
    /// Gives the sends, and takes no more effects.
    pub(super) fn close(&mut self) -> Vec<Outgoing> {
        self.is_open = false;
        self.noted.as_mut().map(|noted| std::mem::take(&mut noted.sends)).unwrap_or_default()
    }

    /// Refuses a completion that would go without what `call` had noted.
    pub(super) fn check_whole(&self, call: CallId) -> Result<(), Error> {
        match self.was_used && !self.is_open_to(call) {
            true => Err(attempt_has_ended()),
            false => Ok(()),
        }
    }

    pub(super) fn fail(&mut self, error: SharedError) {
        self.noted().failure.get_or_insert(error);
    }

    /// Lets `call` note an effect, if it still may.
    fn admit(&mut self, call: CallId) -> Result<&mut Noted, Error> {
        if !self.is_open_to(call) {
            return Err(attempt_has_ended());
        }
        self.was_used = true;
        Ok(self.noted())
    }

    fn noted(&mut self) -> &mut Noted {
        self.noted.get_or_insert_default()
    }

    fn is_open_to(&self, call: CallId) -> bool {
        self.is_open && self.call == call
    }
}

fn attempt_has_ended() -> Error {
    let text = "the message is settled, or the attempt that this context is for has ended";
    Error::new(ErrorKind::AlreadySettled, text)
}

impl Held {
    /// Clears the notes for a call in which it follows `earlier`, and that runs in `work`.
    pub(crate) fn begin_call(
        &self,
        earlier: Option<&Self>,
        work: Option<&Arc<dyn Work>>,
    ) -> CallId {
        let progress = &mut *self.progress.lock();
        progress.earlier = earlier.map(|earlier| Arc::downgrade(&earlier.0)).unwrap_or_default();
        let notes = &mut progress.notes;
        (notes.call, notes.is_open) = (notes.call.wrapping_add(1), true);
        notes.noted =
            work.map(|work| Box::new(Noted { work: Some(Arc::clone(work)), ..Noted::default() }));
        notes.call
    }

    /// Takes what the call has noted: its sends, or else the failure that it gave this message.
    pub(crate) fn end_call(&self) -> Result<Vec<Outgoing>, SharedError> {
        let noted = {
            let notes = &mut self.progress.lock().notes;
            notes.is_open = false;
            notes.noted.take()
        };
        noted.map_or(Ok(Vec::new()), |noted| noted.failure.map_or(Ok(noted.sends), Err))
    }

    pub(crate) fn fail(&self, error: SharedError) {
        self.progress.lock().notes.fail(error);
    }

    pub(crate) fn work(&self, call: CallId) -> Option<Arc<dyn Work>> {
        let notes = &self.progress.lock().notes;
        notes.noted.as_ref().filter(|_| notes.is_open_to(call))?.work.clone()
    }

    /// Tells the running call that it is about to be cancelled.
    pub(crate) fn warn(&self, cause: Error) {
        self.progress.lock().notes.noted().warning = Some(cause);
        self.link.warned.notify_waiters();
    }

    pub(crate) async fn warned(&self) -> Error {
        loop {
            let warned = self.link.warned.notified();
            let warning =
                self.progress.lock().notes.noted.as_ref().and_then(|it| it.warning.clone());
            match warning {
                Some(cause) => return cause,
                None => warned.await,
            }
        }
    }

    pub(crate) fn note_send(
        &self,
        call: CallId,
        input: &ReceivedMessage,
        to: Entity,
        message: Message,
    ) -> Result<(), Error> {
        let consumer = self.consumer();
        if self.is_deleted() {
            let text = "context.send waits for a completion, and a message that was received and \
                        deleted has none; use a Sender";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        message.check_limits().map_err(with_blame)?;
        consumer.output.check(&to)?;
        // A task that the handler spawned is outside any trace, unless it was given one.
        let trace = Some(TraceContext::current().detached()).filter(|it| !it.is_empty());
        let trace = trace.or_else(|| TraceContext::extract(input));

        let mut progress = self.progress.lock();
        let noted = progress.notes.admit(call)?;
        if noted.sends.len() >= MAX_NOTED_SENDS {
            let text =
                format!("at most {MAX_NOTED_SENDS} messages can be sent with one completion");
            return Err(with_blame(Error::new(ErrorKind::QuotaExceeded, text)));
        }
        if consumer.settling.atomic {
            check_send_count(noted.sends.len() + 1).map_err(with_blame)?;
        }
        let mut outgoing = Outgoing { to, message, trace };
        let destination = outgoing.destination();
        let position = noted.counts.entry(destination.clone()).or_default();
        let id = || derived_id(&consumer.control.entity_path, input, &destination, *position);
        outgoing.message = copies::noted_for(outgoing.message, &outgoing.to, id);
        *position += 1;
        noted.sends.push(outgoing);
        Ok(())
    }

    /// The state as the running call has set it, or else as it is stored.
    pub(crate) async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        match self.link.noted_state() {
            Some(state) if self.loss().is_none() => Ok(state),
            _ => self.link.session_state().await,
        }
    }

    /// Until the message is settled the state is only noted, so that a failed attempt leaves none.
    pub(crate) async fn set_session_state(
        &self,
        call: CallId,
        state: Option<Bytes>,
    ) -> Result<(), Error> {
        if self.consumer().holder() == Holder::SessionLock {
            self.loss().map_or(Ok(()), Err)?;
            {
                let progress = &mut *self.progress.lock();
                match progress.notes.admit(call) {
                    Ok(_) => {
                        self.link.note_state(self.id, state);
                        return Ok(());
                    }
                    Err(late) if self.consumer().settling.atomic => {
                        return Err(late.context("with atomic(), set the state before settling"));
                    }
                    Err(late) if matches!(progress.settled_by, SettledBy::Nobody) => {
                        return Err(late);
                    }
                    Err(_) => {}
                }
            }
            self.settled_by_hand().await;
        }
        self.link.set_session_state(state).await
    }
}

/// This is a stored format: duplicate detection compares the ids of one version with the next one's.
///
/// The input's own id has no part in it, since two inputs may share one. A broker that does not
/// date its messages does not number them either, so there the sender draws a random id.
fn derived_id(
    entity_path: &str,
    input: &ReceivedMessage,
    destination: &str,
    position: usize,
) -> Option<String> {
    let (sequence_number, enqueued_time) = copies::first_arrival_in(input, entity_path);
    let (entity_path, millis) = (entity_path.to_lowercase(), time::to_unix_millis(enqueued_time?));
    let lines = format!("{entity_path}\n{sequence_number}\n{millis}\n{destination}\n{position}\n");
    Some(format!("{:032x}", u128::from_be_bytes(*Sha256::digest(lines).first_chunk()?)))
}

#[cfg(test)]
mod tests {
    use servicebus_message::{Value, names};

    use super::*;

    #[test]
    fn the_derived_id_is_the_one_in_the_manual() {
        let mut input = Message::new("order");
        input.annotations_mut().insert(names::SEQUENCE_NUMBER, 17_i64);
        input.annotations_mut().insert(names::ENQUEUED_TIME, Value::Timestamp(1_900_000_000_000));
        let input = ReceivedMessage::delivered(input.encode().unwrap(), None).unwrap();
        let id = derived_id("Orders", &input, "invoices", 0);
        assert_eq!(id.unwrap(), "1190f81db33ff5279b9f06122291469f");
    }
}
