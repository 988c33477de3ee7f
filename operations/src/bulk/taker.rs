//! Getting hold of the chosen messages, past those that are in the way.

use std::collections::{BTreeMap, HashMap};
use std::future::ready;
use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Receiver};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::MAX_HELD;
use super::disposal::dispose_of;
use super::extent::Extent;
use super::malformed::is_malformed;
use super::outcome::LeftBehind;
use super::plan::Run;
use super::renewer::{Renewed, Renewer};
use super::survey::{Lane, Survey, number};
use crate::text::{cannot, messages, refusal};

/// The most that is in work at once, in all sessions together.
const ROUND_MESSAGES: usize = 1000;
const ROUND_BYTES: usize = 8 << 20;
const CONCURRENT_SESSIONS: usize = 100;
/// After so long with none of the surveyed messages, the rest are taken to be out of reach.
pub const QUIET: Duration = Duration::from_secs(3);

pub async fn run(run: &Run<'_>, survey: Survey) {
    let Survey { extent, chosen, mut lanes, largest, .. } = survey;
    let round = (ROUND_BYTES / largest.max(1)).clamp(1, ROUND_MESSAGES);
    let at_once = lanes.len().clamp(1, CONCURRENT_SESSIONS.min(round).min(run.context.pace.step()));
    let (remaining, renewer) = (Mutex::new(chosen), Renewer::start());
    let taker = Taker { run, extent, remaining, round: round / at_once, renewer };
    match lanes.remove(&None) {
        Some(lane) => taker.take_without_sessions(lane).await,
        None => taker.take_sessions(lanes, at_once).await,
    }
}

struct Taker<'a> {
    run: &'a Run<'a>,
    extent: Extent,
    remaining: Mutex<RoaringTreemap>,
    /// How many messages one receiver asks for at a time.
    round: usize,
    renewer: Renewer,
}

/// A receiver, and the messages that it has locked.
pub struct LockHolder<'a> {
    pub receiver: &'a Receiver,
    pub is_session: bool,
    /// By sequence number, or by a negative one if they are malformed. A session's messages have no
    /// locks of their own.
    pub held: HashMap<i64, Option<Renewed>>,
    /// How many chosen messages it has yet to try.
    pub untried: usize,
    /// How many came again, their locks lost.
    lapsed: usize,
    /// How many malformed ones it has received, which gives each its key.
    malformed: i64,
}

impl<'a> LockHolder<'a> {
    fn new(receiver: &'a Receiver, is_session: bool, lane: &Lane) -> Self {
        Self {
            receiver,
            is_session,
            held: HashMap::new(),
            untried: lane.chosen,
            lapsed: 0,
            malformed: 0,
        }
    }
}

impl Taker<'_> {
    async fn take_without_sessions(&self, lane: Lane) {
        let mut holder = LockHolder::new(&self.run.context.receiver, false, &lane);
        self.take(&mut holder, &lane).await;
        let releases = stream::iter(holder.held.into_values().flatten()).map(Renewed::release);
        let failures = releases.buffer_unordered(ROUND_MESSAGES).filter(|&worked| ready(!worked));
        if let lapsed @ 1.. = holder.lapsed + failures.count().boxed().await {
            let note = format!("{} that stayed may have a higher delivery count", messages(lapsed));
            self.run.context.observer.note(note);
        }
    }

    async fn take_sessions(&self, lanes: BTreeMap<Option<String>, Lane>, at_once: usize) {
        let room_to_hold = &Semaphore::new(MAX_HELD);
        let take = |(id, lane): (Option<String>, Lane)| async move {
            let _room = room_to_hold.acquire_many(lane.in_the_way.min(MAX_HELD) as u32).await;
            self.take_session(&id.unwrap_or_default(), &lane).await;
        };
        stream::iter(lanes).for_each_concurrent(at_once, take).await;
    }

    async fn take_session(&self, id: &str, lane: &Lane) {
        let Run { context, tally, .. } = *self.run;
        match self.run.unless_ending(context.receiver.accept_session(id)).await {
            Some(Ok(session)) => {
                let lock = self.renewer.session(&session);
                self.take(&mut LockHolder::new(&session, true, lane), lane).await;
                drop(lock);
                // This hands back what is left, in order and with its delivery counts unchanged.
                session.close().await;
            }
            Some(Err(error)) if error.kind() == ErrorKind::SessionCannotBeLocked => {
                tally.mention(format!("another receiver holds the session {id:?}"));
                tally.leave(LeftBehind::InHeldSession, lane.chosen);
            }
            Some(Err(error)) => tally.fail(self.cannot_receive(&error)),
            None => {}
        }
    }

    async fn take(&self, holder: &mut LockHolder<'_>, lane: &Lane) {
        let taken = match lane.deferred.is_empty() {
            true => self.take_active(holder, lane).await,
            false => self.take_deferred(holder, &lane.deferred).await,
        };
        if let Err(fault) = taken {
            self.run.tally.fail(fault);
        }
    }

    async fn take_active(&self, holder: &mut LockHolder<'_>, lane: &Lane) -> Result<(), Error> {
        let mut last_surveyed = Instant::now();
        while holder.untried > 0 {
            // At first these are the rest of those in the way. Once more than those are held, they
            // are the surplus, which each request so doubles.
            let others = lane.in_the_way.abs_diff(holder.held.len());
            let count = (holder.untried.min(self.run.step()) + others).min(self.round);
            let receiving = holder.receiver.receive(count, QUIET);
            let Some(received) = self.run.unless_ending(receiving).await else {
                return Ok(());
            };
            let received = received.map_err(|error| self.cannot_receive(&error))?;
            self.hold(holder, &received);
            self.run.unless_ending(self.run.context.share.spend(received.len())).await;
            let numbers = || received.iter().map(ReceivedMessage::sequence_number);
            let has_surveyed = received
                .iter()
                .any(|it| is_malformed(it) || self.extent.contains(it.sequence_number()));
            let is_past_all = received.is_empty()
                || self.is_in_order(holder) && numbers().all(|number| number > lane.last);

            let is_chosen = |it: &ReceivedMessage| self.remaining.lock().remove(number(it));
            let chosen: Vec<_> = received.into_iter().filter(is_chosen).collect();
            if dispose_of(self.run, holder, &chosen).await?.is_break() {
                return Ok(());
            }
            if has_surveyed {
                last_surveyed = Instant::now();
            }
            if is_past_all || last_surveyed.elapsed() > QUIET {
                break;
            } else if holder.untried > 0 && holder.held.len() > MAX_HELD {
                return Err(refusal(format!("it got past {MAX_HELD} others, and can't hold more")));
            }
        }
        self.run.tally.leave(LeftBehind::Unreachable, holder.untried);
        Ok(())
    }

    /// Deferred messages are asked for by their numbers, so nothing is in their way.
    async fn take_deferred(
        &self,
        holder: &mut LockHolder<'_>,
        mut numbers: &[i64],
    ) -> Result<(), Error> {
        while !numbers.is_empty() && self.run.unless_ending(ready(())).await.is_some() {
            let (next, rest) = numbers.split_at(numbers.len().min(self.round).min(self.run.step()));
            numbers = rest;
            let fetched = fetch(holder.receiver, next).await;
            let fetched = fetched.map_err(|error| self.cannot_receive(&error))?;
            let missing = next.len().saturating_sub(fetched.len());
            self.run.tally.leave(LeftBehind::Unreachable, missing);
            holder.untried -= missing;
            self.hold(holder, &fetched);
            self.run.unless_ending(self.run.context.share.spend(fetched.len())).await;
            let disposed = dispose_of(self.run, holder, &fetched).await;
            let mut staying = fetched;
            staying.retain(|it| holder.held.remove(&it.sequence_number()).is_some());
            // One that can't be deferred again is so once its lock has run out.
            join_all(staying.iter().map(|message| holder.receiver.defer(message))).await;
            if disposed?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn hold(&self, holder: &mut LockHolder<'_>, received: &[ReceivedMessage]) {
        for message in received {
            let lock = (!holder.is_session).then(|| self.renewer.message(holder.receiver, message));
            holder.malformed += i64::from(is_malformed(message));
            let key =
                if is_malformed(message) { -holder.malformed } else { message.sequence_number() };
            let earlier = holder.held.insert(key, lock.flatten());
            holder.lapsed += usize::from(earlier.is_some());
        }
    }

    /// Whether a later message shows that no earlier one is available. A dead letter keeps the
    /// number that it had when it lived, so there the broker may go by another order.
    fn is_in_order(&self, holder: &LockHolder<'_>) -> bool {
        let is_dead_letter_queue = holder.receiver.entity().is_dead_letter_queue();
        holder.is_session || !(is_dead_letter_queue || self.extent.is_partitioned())
    }

    fn cannot_receive(&self, error: &Error) -> Error {
        cannot(format_args!("receive from {}", self.run.context.job.source), error)
    }
}

/// One deferred message that is gone or locked fails the whole request, so then each is tried alone.
async fn fetch(receiver: &Receiver, numbers: &[i64]) -> Result<Vec<ReceivedMessage>, Error> {
    let is_gone = |error: &Error| error.kind() == ErrorKind::MessageNotFound;
    match receiver.receive_deferred(numbers).await {
        Err(error) if is_gone(&error) => {}
        fetched => return fetched,
    }
    let mut fetched = Vec::new();
    for result in join_all(numbers.chunks(1).map(|one| receiver.receive_deferred(one))).await {
        match result {
            Err(error) if is_gone(&error) => {}
            result => fetched.extend(result?),
        }
    }
    Ok(fetched)
}
