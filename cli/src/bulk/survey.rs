//! Choosing messages by peeking, before anything is locked or changed.

use std::collections::{BTreeMap, BinaryHeap};
use std::pin::pin;

use futures::TryStreamExt;
use roaring::RoaringTreemap;
use servicebus_processor::{ErrorKind, MessageState, ReceivedMessage, Uuid};

use super::extent::Extent;
use super::save::SaveFile;
use super::{BulkAction, BulkJob};
use crate::output::{Columns, Output, due_time};
use crate::peek::print_to_reader;
use crate::target::explained;
use crate::terminal::{ProgressLine, messages};

pub struct Survey {
    pub extent: Extent,
    /// The sequence numbers to take.
    pub chosen: RoaringTreemap,
    /// One for each session with chosen messages. An entity without sessions has one under `None`.
    pub lanes: BTreeMap<Option<String>, Lane>,
    /// The size of the largest message, chosen or not.
    pub largest: usize,
    /// How many are not selected.
    pub passed_over: usize,
    /// How many are selected, but can't be received.
    pub deferred: usize,
    pub scheduled: usize,
    has_sessions: bool,
}

/// Messages that one receiver gets in turn.
#[derive(Clone, Copy, Default)]
pub struct Lane {
    pub chosen: usize,
    /// The highest sequence number among the chosen.
    pub last: i64,
    /// How many others may come before the last chosen one.
    pub in_the_way: usize,
    /// How many others have been seen since the last chosen one.
    behind: usize,
}

impl Survey {
    /// In a dry run it prints and saves what it chooses.
    pub async fn make(job: &BulkJob, save: Option<&SaveFile>) -> Result<Self, String> {
        let (receiver, scope) = (&job.receiver, &job.scope);
        let extent = Extent::find(receiver).await?;
        let limit = scope.max_messages.map_or(usize::MAX, usize::from);
        let oldest = match scope.max_messages {
            Some(limit) if extent.is_partitioned() => {
                Some(oldest(job, &extent, limit.get()).await?)
            }
            _ => None,
        };
        let mut survey = Self {
            has_sessions: extent.may_have_sessions && requires_sessions(job).await?,
            extent: extent.clone(),
            chosen: RoaringTreemap::new(),
            lanes: BTreeMap::new(),
            largest: 0,
            passed_over: 0,
            deferred: 0,
            scheduled: 0,
        };
        let reason = receiver.entity().is_dead_letter_queue();
        let output = Output::new(&scope.output, Columns { reason, everything: false });
        let (mut pages, mut progress) = (pin!(extent.pages(receiver)), ProgressLine::new());
        let mut room = limit;
        while (room > 0 || oldest.is_some())
            && let Some(mut page) = pages.try_next().await?
        {
            page.retain(|message| {
                let is_due = oldest.as_ref().map_or(room > 0, |it| it.contains(number(message)));
                let is_chosen = survey.consider(job, message, is_due);
                room -= usize::from(is_chosen);
                is_chosen
            });
            if !scope.dry_run {
                progress.show(format!("found {}", messages(survey.count())));
                continue;
            }
            if let Some(save) = save {
                save.append(&page).await?;
            }
            print_to_reader(&output, page).await?;
        }
        if room == 0 {
            // All that were asked for can be taken, so none is left.
            (survey.deferred, survey.scheduled) = (0, 0);
        }
        survey.lanes.retain(|_, lane| lane.chosen > 0);
        Ok(survey)
    }

    pub fn count(&self) -> usize {
        self.chosen.len() as usize
    }

    /// How many messages that are to stay one receiver may have to hold.
    pub fn in_the_way(&self) -> usize {
        // Partitions take turns, so there any message may come before any other.
        let unordered = self.extent.is_partitioned() && !self.has_sessions;
        let held = |lane: &Lane| lane.in_the_way + if unordered { lane.behind } else { 0 };
        self.lanes.values().map(held).max().unwrap_or(0)
    }

    /// Tells whether `message` is chosen.
    fn consider(
        &mut self,
        job: &BulkJob,
        message: &ReceivedMessage,
        is_within_limit: bool,
    ) -> bool {
        let (state, is_selected) =
            (Availability::of(message), job.scope.selection.includes(message));
        self.largest = self.largest.max(message.encoded_size());
        if state != Availability::wanted_by(&job.action) {
            let is_left = is_selected && !matches!(job.action, BulkAction::Cancel(..));
            self.deferred += usize::from(is_left && state == Availability::Deferred);
            self.scheduled += usize::from(is_left && state == Availability::Scheduled);
            return false;
        }
        let is_chosen = is_selected && is_within_limit;
        if is_chosen {
            self.chosen.insert(number(message));
        }
        self.passed_over += usize::from(!is_selected);
        if state == Availability::Active && (is_chosen || !is_selected) {
            let session = message.session_id().filter(|_| self.has_sessions);
            let lane = self.lanes.entry(session.map(str::to_owned)).or_default();
            if is_chosen {
                lane.chosen += 1;
                lane.last = message.sequence_number();
                lane.in_the_way += std::mem::take(&mut lane.behind);
            } else {
                lane.behind += 1;
            }
        }
        is_chosen
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Availability {
    Active,
    Deferred,
    Scheduled,
}

impl Availability {
    fn of(message: &ReceivedMessage) -> Self {
        match message.state() {
            MessageState::Deferred => Self::Deferred,
            _ if due_time(message).is_some() => Self::Scheduled,
            _ => Self::Active,
        }
    }

    fn wanted_by(action: &BulkAction) -> Self {
        if matches!(action, BulkAction::Cancel(..)) { Self::Scheduled } else { Self::Active }
    }
}

/// A message's sequence number, as sets of them hold it.
pub fn number(message: &ReceivedMessage) -> u64 {
    message.sequence_number().cast_unsigned()
}

/// The `limit` oldest that the job would take. Across partitions, numbers say nothing about age.
async fn oldest(job: &BulkJob, extent: &Extent, limit: usize) -> Result<RoaringTreemap, String> {
    let (mut pages, mut oldest) = (pin!(extent.pages(&job.receiver)), BinaryHeap::new());
    while let Some(page) = pages.try_next().await? {
        for message in &page {
            let is_wanted = Availability::of(message) == Availability::wanted_by(&job.action);
            if is_wanted && job.scope.selection.includes(message) {
                oldest.push((message.enqueued_time(), number(message)));
            }
            if oldest.len() > limit {
                oldest.pop();
            }
        }
    }
    Ok(oldest.into_iter().map(|(_, number)| number).collect())
}

/// Asks for a session that nobody uses, which needs no more than the Listen right.
async fn requires_sessions(job: &BulkJob) -> Result<bool, String> {
    let source = job.receiver.entity();
    if source.is_dead_letter_queue() || matches!(job.action, BulkAction::Cancel(..)) {
        return Ok(false);
    }
    match job.receiver.accept_session(Uuid::new_v4().to_string()).await {
        Ok(session) => session.close().await,
        Err(error) if error.kind() == ErrorKind::NotAllowed => return Ok(false),
        Err(error) => return Err(format!("cannot receive from {source}: {}", explained(&error))),
    }
    Ok(true)
}
