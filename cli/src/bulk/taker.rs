//! Receiving the chosen messages, saving them, sending their copies, and only then completing them.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::future::ready;
use std::iter::repeat_n;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use roaring::RoaringTreemap;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Receiver, Renewed, Renewer, Sender};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::copy::copy_of;
use super::extent::Extent;
use super::save::SaveFile;
use super::survey::{Lane, Survey, number};
use super::tally::{LeftBehind, Tally};
use super::{BulkJob, MAX_HELD};
use crate::outbox;
use crate::target::explained;
use crate::terminal::{messages, say};

/// The most that is in work at once, in all sessions together.
const ROUND_MESSAGES: usize = 1000;
const ROUND_BYTES: usize = 8 << 20;
const CONCURRENT_SESSIONS: usize = 100;
/// After so long with none of the surveyed messages, the rest are taken to be out of reach.
const QUIET: Duration = Duration::from_secs(3);

pub async fn run(
    job: &BulkJob,
    survey: Survey,
    save: Option<&SaveFile>,
    tally: &Tally,
    interrupted: &CancellationToken,
) {
    let Survey { extent, chosen, mut lanes, largest, .. } = survey;
    let round = (ROUND_BYTES / largest.max(1)).clamp(1, ROUND_MESSAGES);
    let at_once = lanes.len().clamp(1, CONCURRENT_SESSIONS.min(round));
    let taker = Taker {
        job,
        extent,
        remaining: RefCell::new(chosen),
        round: round / at_once,
        renewer: Renewer::start(),
        save,
        tally,
        interrupted,
    };
    match lanes.remove(&None) {
        Some(lane) => taker.take_without_sessions(lane).await,
        None => taker.take_sessions(lanes, at_once).await,
    }
}

struct Taker<'a> {
    job: &'a BulkJob,
    extent: Extent,
    remaining: RefCell<RoaringTreemap>,
    /// How many messages one receiver asks for at a time.
    round: usize,
    renewer: Renewer,
    save: Option<&'a SaveFile>,
    tally: &'a Tally,
    interrupted: &'a CancellationToken,
}

/// A receiver, and the messages that it has locked.
struct LockHolder<'a> {
    receiver: &'a Receiver,
    is_session: bool,
    /// By sequence number. A session's messages have no locks of their own.
    held: HashMap<i64, Option<Renewed>>,
    /// How many came again, their locks lost.
    lapsed: usize,
}

impl<'a> LockHolder<'a> {
    fn new(receiver: &'a Receiver, is_session: bool) -> Self {
        Self { receiver, is_session, held: HashMap::new(), lapsed: 0 }
    }
}

enum Continuation {
    GoOn,
    /// A copy was refused, and the session's later messages must not overtake it.
    LeaveSession,
}

impl Taker<'_> {
    async fn take_without_sessions(&self, lane: Lane) {
        let mut source = LockHolder::new(&self.job.receiver, false);
        self.take(&mut source, lane).await;
        let releases = stream::iter(source.held.into_values().flatten()).map(Renewed::release);
        let failures = releases.buffer_unordered(ROUND_MESSAGES).filter(|&worked| ready(!worked));
        if let lapsed @ 1.. = source.lapsed + failures.count().await {
            say(format!("{} that stayed may have a higher delivery count", messages(lapsed)));
        }
    }

    async fn take_sessions(&self, lanes: BTreeMap<Option<String>, Lane>, at_once: usize) {
        let room_to_hold = Semaphore::new(MAX_HELD);
        let take = async |(id, lane): (Option<String>, Lane)| {
            let _room = room_to_hold.acquire_many(lane.in_the_way.min(MAX_HELD) as u32).await;
            let id = id.unwrap_or_default();
            match self.unless_ending(self.job.receiver.accept_session(&id)).await {
                Some(Ok(session)) => {
                    let lock = self.renewer.session(&session);
                    self.take(&mut LockHolder::new(&session, true), lane).await;
                    drop(lock);
                    // This hands back what is left, in order and with its delivery counts unchanged.
                    session.close().await;
                }
                Some(Err(error)) if error.kind() == ErrorKind::SessionCannotBeLocked => {
                    self.tally.mention(format!("another receiver holds the session {id:?}"));
                    self.tally.leave(LeftBehind::InHeldSession, lane.chosen);
                }
                Some(Err(error)) => self.cannot_receive(&error),
                None => {}
            }
        };
        stream::iter(lanes).for_each_concurrent(at_once, take).await;
    }

    async fn take(&self, source: &mut LockHolder<'_>, lane: Lane) {
        let (mut wanted, mut last_surveyed) = (lane.chosen, Instant::now());
        while wanted > 0 {
            // Past those that the survey counted, it asks for twice as many each time.
            let count = (wanted + lane.in_the_way.abs_diff(source.held.len())).min(self.round);
            let received = match self.unless_ending(source.receiver.receive(count, QUIET)).await {
                Some(Ok(received)) => received,
                Some(Err(error)) => return self.cannot_receive(&error),
                None => return,
            };
            self.hold(source, &received);
            let mut numbers = received.iter().map(ReceivedMessage::sequence_number);
            let has_surveyed = numbers.clone().any(|number| self.extent.contains(number));
            let is_past_all = received.is_empty()
                || self.is_in_order(source) && numbers.all(|number| number > lane.last);

            let is_chosen = |it: &ReceivedMessage| self.remaining.borrow_mut().remove(number(it));
            let chosen: Vec<_> = received.into_iter().filter(is_chosen).collect();
            wanted -= chosen.len().min(wanted);
            match self.dispose_of(source, &chosen).await {
                Ok(Continuation::GoOn) => {}
                Ok(Continuation::LeaveSession) => {
                    return self.tally.leave(LeftBehind::BehindRefused, wanted);
                }
                Err(fault) => return self.tally.fail(fault),
            }
            if has_surveyed {
                last_surveyed = Instant::now();
            }
            if is_past_all || last_surveyed.elapsed() > QUIET {
                return self.tally.leave(LeftBehind::Unreachable, wanted);
            } else if wanted > 0 && source.held.len() > MAX_HELD {
                return self
                    .tally
                    .fail(format!("it got past {MAX_HELD} others, and can't hold more"));
            }
        }
    }

    fn hold(&self, source: &mut LockHolder<'_>, received: &[ReceivedMessage]) {
        for message in received {
            let lock = self.renewer.message(source.receiver, message);
            let earlier = source.held.insert(message.sequence_number(), lock);
            source.lapsed += usize::from(earlier.is_some());
        }
    }

    /// Whether a later message shows that no earlier one is available. A dead letter keeps the
    /// number that it had when it lived, so there the broker may go by another order.
    fn is_in_order(&self, source: &LockHolder<'_>) -> bool {
        let is_dead_letter_queue = source.receiver.entity().is_dead_letter_queue();
        source.is_session || !(is_dead_letter_queue || self.extent.is_partitioned())
    }

    async fn dispose_of(
        &self,
        source: &mut LockHolder<'_>,
        chosen: &[ReceivedMessage],
    ) -> Result<Continuation, String> {
        if let Some(save) = self.save {
            save.append(chosen).await?;
        }
        match self.job.action.destination() {
            Some(sender) => self.replace(source, sender, chosen).await,
            None => {
                self.complete(source, chosen.iter().collect()).await.map(|()| Continuation::GoOn)
            }
        }
    }

    async fn replace(
        &self,
        source: &mut LockHolder<'_>,
        sender: &Sender,
        originals: &[ReceivedMessage],
    ) -> Result<Continuation, String> {
        let entity = source.receiver.entity();
        let copies: Vec<_> = originals.iter().map(|message| copy_of(message, entity)).collect();
        let results = match source.is_session {
            false => outbox::send_each(sender, &copies).await,
            true => match outbox::send_in_order(sender, &copies).await {
                Ok(()) => vec![Ok(()); copies.len()],
                Err(stop) => repeat_n(Ok(()), stop.sent).chain([Err(stop.error)]).collect(),
            },
        };
        let tried = || originals.iter().zip(&results);
        let sent = tried().filter(|(_, result)| result.is_ok()).map(|(original, _)| original);
        self.complete(source, sent.collect()).await?;

        let noun = if entity.is_dead_letter_queue() { "dead letter" } else { "message" };
        for (original, error) in
            tried().filter_map(|(it, result)| Some((it, result.as_ref().err()?)))
        {
            let (number, cause) = (original.sequence_number(), outbox::cause(error));
            let refusal = format!("cannot send {noun} {number}: {cause}");
            if !outbox::blames_the_message(error) {
                return Err(refusal);
            }
            self.tally.mention(refusal);
            self.tally.leave(LeftBehind::Refused, 1);
            if source.is_session {
                self.tally.leave(LeftBehind::BehindRefused, originals.len() - results.len());
                return Ok(Continuation::LeaveSession);
            }
        }
        Ok(Continuation::GoOn)
    }

    async fn complete(
        &self,
        source: &mut LockHolder<'_>,
        done: Vec<&ReceivedMessage>,
    ) -> Result<(), String> {
        let answers = join_all(done.iter().map(|message| source.receiver.complete(message))).await;
        for message in &done {
            source.held.remove(&message.sequence_number());
        }
        let failures: Vec<Error> = answers.into_iter().filter_map(Result::err).collect();
        let is_copied = self.job.action.destination().is_some();
        self.tally.advance(done.len() - if is_copied { 0 } else { failures.len() });
        let Some(cause) = failures.first().map(explained) else {
            return Ok(());
        };
        let (count, entity) = (messages(failures.len()), source.receiver.entity());
        Err(match is_copied {
            true => format!("sent {count} that may also still be in {entity}: {cause}"),
            false => format!("{count} may still be in {entity}: {cause}"),
        })
    }

    /// `None` after a signal, or a fault in any session.
    async fn unless_ending<F: Future>(&self, wait: F) -> Option<F::Output> {
        if self.tally.has_failed() {
            return None;
        }
        self.interrupted.run_until_cancelled(wait).await
    }

    fn cannot_receive(&self, error: &Error) {
        let source = self.job.receiver.entity();
        self.tally.fail(format!("cannot receive from {source}: {}", explained(error)));
    }
}
