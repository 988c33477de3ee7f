//! Messages whose encoding is invalid.
//!
//! A peek shows their sound sections, but a delivery shows nothing, so a job can't tell one from
//! another. Only a purge of everything takes them, and any other job counts them as left.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Receiver};

use super::job::{Action, Job};
use super::outcome::LeftBehind;
use super::plan::{Context, Run};
use super::survey::wanted_by;
use super::taker::QUIET;
use crate::Selection;
use crate::peek::{Availability, Pages, UNNUMBERED, requires_sessions};
use crate::text::cannot;

/// Whether a job's receiver gave this in place of a malformed message.
pub fn is_malformed(received: &ReceivedMessage) -> bool {
    received.encoded_size() == 0
}

/// Those that a job's peeks have passed, by sequence number.
pub struct Sightings(Arc<Mutex<BTreeMap<i64, Sighting>>>);

struct Sighting {
    may_be_selected: bool,
    session_id: Option<String>,
}

impl Sightings {
    pub fn start(receiver: &Receiver, job: &Job) -> Self {
        let sightings = Self(Arc::default());
        let (all, job) = (sightings.0.clone(), job.clone());
        receiver.operate(move |head| {
            let session_id = head.session_id().map(str::to_owned);
            let sighting = Sighting { may_be_selected: may_select(&job, &head), session_id };
            all.lock().insert(head.sequence_number(), sighting);
        });
        sightings
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    fn take(&self) -> BTreeMap<i64, Sighting> {
        std::mem::take(&mut self.0.lock())
    }
}

fn may_select(job: &Job, head: &ReceivedMessage) -> bool {
    let is_scheduled = |it| it == Availability::Scheduled;
    is_scheduled(Availability::of(head)) == is_scheduled(wanted_by(job))
        && job.selection.may_include(head)
}

/// Those that a plan answers for.
pub struct Malformed {
    selected: BTreeMap<i64, Sighting>,
    are_purged: bool,
}

impl Malformed {
    /// A job whose limit has no `room` left takes all that it was asked for, and so leaves none.
    pub fn sighted(context: &Context, room: usize) -> Self {
        let (job, mut selected) = (&context.job, context.sightings.take());
        selected.retain(|_, it| it.may_be_selected && room > 0);
        let are_purged = matches!(job.action, Action::Purge)
            && job.selection == Selection::default()
            && job.limit.is_none()
            && job.save.is_none();
        Self { selected, are_purged }
    }

    pub fn chosen(&self) -> usize {
        if self.are_purged { self.selected.len() } else { 0 }
    }

    pub fn left(&self) -> usize {
        self.selected.len() - self.chosen()
    }

    /// Purges them or counts them as left, once the other messages are taken.
    pub async fn conclude(mut self, run: &Run<'_>) {
        run.tally.leave(LeftBehind::Malformed, self.left());
        if self.chosen() == 0 {
            return run.tally.select(self.left());
        }
        let mut purged = 0;
        match run.unless_ending(self.purge(run.context, &mut purged)).await {
            Some(Ok(())) => run.tally.leave(LeftBehind::Unreachable, self.selected.len()),
            Some(Err(error)) => run.tally.fail(cannot("purge a malformed message", &error)),
            None => {}
        }
        run.tally.select(purged + self.selected.len());
        run.tally.advance(purged);
    }

    /// Afterwards, those are selected that a peek still shows.
    async fn purge(&mut self, context: &Context, purged: &mut usize) -> Result<(), Error> {
        let has_sessions = requires_sessions(&context.receiver).await?;
        let mut lanes = BTreeMap::<_, usize>::new();
        for (&number, it) in &self.selected {
            let count = lanes.entry(it.session_id.as_deref().filter(|_| has_sessions)).or_default();
            *count = count.saturating_add(if number == UNNUMBERED { usize::MAX } else { 1 });
        }
        for (session_id, count) in lanes {
            match session_id {
                Some(id) => match context.receiver.accept_session(id).await {
                    Err(error) if error.kind() == ErrorKind::SessionCannotBeLocked => {}
                    session => {
                        let session = session?;
                        purge_leading(context, &session, count, purged).await?;
                        session.close().await;
                    }
                },
                None if has_sessions => {}
                None => purge_leading(context, &context.receiver, count, purged).await?,
            }
        }
        context.sightings.take();
        let mut pages = Pages::new(&context.receiver, 1);
        while context.peek(&mut pages).await?.is_some() {}
        let still_there = context.sightings.take();
        self.selected.retain(|number, _| still_there.contains_key(number));
        Ok(())
    }
}

/// It ends at a sound message, which has come since the job began.
async fn purge_leading(
    context: &Context,
    receiver: &Receiver,
    count: usize,
    purged: &mut usize,
) -> Result<(), Error> {
    for _ in 0..count {
        context.await_turn(1).await;
        match receiver.receive(1, QUIET).await?.first() {
            Some(message) if is_malformed(message) => receiver.complete(message).await?,
            Some(sound) => return receiver.release(sound).await,
            None => break,
        }
        *purged += 1;
    }
    Ok(())
}
