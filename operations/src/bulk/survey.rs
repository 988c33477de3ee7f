//! Choosing messages by peeking, before anything is locked or changed.

use std::collections::{BTreeMap, BinaryHeap};
use std::time::SystemTime;

use roaring::RoaringTreemap;
use servicebus_message::clock;
use servicebus_processor::{Error, ReceivedMessage};
use tokio::sync::mpsc;

use super::MAX_HELD;
use super::extent::Extent;
use super::job::{Action, Job};
use super::plan::Context;
use super::target::Objection;
use crate::Event;
use crate::peek::{Availability, check_source, requires_sessions};
use crate::text::{messages, refusal};

/// Takes the chosen messages of a dry run, a page at a time.
pub type Preview = mpsc::Sender<Vec<ReceivedMessage>>;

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
    /// The gravest that the target has to any chosen message.
    pub objection: Option<Objection>,
    has_sessions: bool,
}

/// What all the surveys of one job share.
pub struct Coverage {
    /// How many more messages the job's limit allows.
    pub room: usize,
    /// The messages that have been judged.
    pub seen: RoaringTreemap,
    /// When the job began, or the enqueue time of a message that was there, if that is later.
    began: SystemTime,
    is_first: bool,
}

impl Coverage {
    pub fn new(job: &Job) -> Self {
        let room = job.limit.map_or(usize::MAX, usize::from);
        Self { room, seen: RoaringTreemap::new(), began: clock::now(), is_first: true }
    }

    /// Whether the message was there when the job began, and has not been judged yet.
    pub fn lacks(&self, message: &ReceivedMessage) -> bool {
        self.is_first
            || !self.seen.contains(number(message)) && message.enqueued_time() <= Some(self.began)
    }

    fn add(&mut self, message: &ReceivedMessage) {
        self.seen.insert(number(message));
        self.began = self.began.max(message.enqueued_time().unwrap_or(self.began));
    }
}

/// Messages that one receiver gets in turn.
#[derive(Clone, Default)]
pub struct Lane {
    pub chosen: usize,
    /// The highest sequence number among the chosen.
    pub last: i64,
    /// How many others may come before the last chosen one.
    pub in_the_way: usize,
    /// The numbers of the chosen, if they are deferred and have to be asked for.
    pub deferred: Vec<i64>,
    /// How many others have been seen since the last chosen one.
    behind: usize,
}

impl Survey {
    /// Judges the messages that `coverage` lacks. A dry run saves what it chooses.
    pub async fn make(
        context: &Context,
        coverage: &mut Coverage,
        preview: Option<&Preview>,
    ) -> Result<Self, Error> {
        let Context { job, receiver, .. } = context;
        let extent = Extent::find(receiver).await?;
        let oldest = match job.limit {
            Some(_) if extent.is_partitioned() => Some(oldest(context, &extent, coverage).await?),
            _ => None,
        };
        let receives = !matches!(job.action, Action::Cancel);
        let mut survey = Self {
            has_sessions: receives
                && extent.may_have_sessions
                && requires_sessions(receiver).await?,
            extent: extent.clone(),
            chosen: RoaringTreemap::new(),
            lanes: BTreeMap::new(),
            largest: 0,
            passed_over: 0,
            deferred: 0,
            scheduled: 0,
            objection: None,
        };
        // In one partition, nothing after the last chosen message can be in its way.
        let (mut pages, mut last) = (extent.pages(receiver), 0);
        let last_selected = job.selection.last_number();
        while (extent.is_partitioned() || coverage.room > 0 && last < last_selected)
            && let Some(mut page) = context.peek(&mut pages).await?
        {
            last = page.last().map_or(last, ReceivedMessage::sequence_number);
            page.retain(|message| {
                let is_due =
                    oldest.as_ref().map_or(coverage.room > 0, |it| it.contains(number(message)));
                let is_candidate = coverage.lacks(message);
                let is_chosen = survey.consider(context, message, is_candidate, is_due);
                coverage.room -= usize::from(is_chosen);
                if is_candidate {
                    coverage.add(message);
                }
                is_chosen
            });
            let seen = coverage.seen.len() as usize;
            context.observer.tell(Event::Looked { seen, selected: survey.count() });
            if let Some(preview) = preview.filter(|_| !page.is_empty()) {
                context.save(&page).await?;
                // The count is of use even if nobody reads on.
                let _ = preview.send(page).await;
            }
        }
        if coverage.room == 0 {
            // All that were asked for can be taken, so none is left.
            (survey.deferred, survey.scheduled) = (0, 0);
        }
        if receives && coverage.is_first && survey.count() + survey.passed_over == 0 {
            check_source(receiver).await?;
        }
        coverage.is_first = false;
        survey.lanes.retain(|_, lane| lane.chosen > 0);
        Ok(survey)
    }

    pub fn count(&self) -> usize {
        self.chosen.len() as usize
    }

    /// Refuses to take the chosen messages if that is not safe, or can't be done.
    pub fn check(&self, context: &Context) -> Result<(), Error> {
        let sentence = match &self.objection {
            _ if self.in_the_way() > MAX_HELD => format!(
                "{} that are not selected are in the way, and at most {MAX_HELD} can be held to get \
                 past them. Select more, or first move the older ones to another queue with --until \
                 or --limit",
                messages(self.in_the_way())
            ),
            _ if context.job.mended_body().is_some() && self.count() != 1 => format!(
                "a mended body is for exactly one message, and {} are selected",
                self.count()
            ),
            Some(Objection::Harm(harm)) => harm.clone(),
            Some(Objection::Loss(loss)) if context.job.save.is_none() => {
                format!("{loss}; to go on all the same, keep the originals with --save FILE")
            }
            Some(Objection::Loss(loss)) => {
                context.observer.note(format!("warning: {loss}"));
                return Ok(());
            }
            None => return Ok(()),
        };
        Err(refusal(sentence))
    }

    /// How many messages that are to stay one receiver may have to hold.
    fn in_the_way(&self) -> usize {
        // Partitions take turns, so there any message may come before any other.
        let unordered = self.extent.is_partitioned() && !self.has_sessions;
        let held = |lane: &Lane| lane.in_the_way + if unordered { lane.behind } else { 0 };
        self.lanes.values().map(held).max().unwrap_or(0)
    }

    /// Tells whether `message` is chosen.
    fn consider(
        &mut self,
        context: &Context,
        message: &ReceivedMessage,
        is_candidate: bool,
        is_within_limit: bool,
    ) -> bool {
        let (state, wanted) = (Availability::of(message), wanted_by(&context.job));
        let is_selected = is_candidate && context.job.selection.includes(message);
        self.largest = self.largest.max(message.encoded_size());
        if state != wanted {
            let is_left = is_selected && wanted == Availability::Active;
            self.deferred += usize::from(is_left && state == Availability::Deferred);
            self.scheduled += usize::from(is_left && state == Availability::Scheduled);
            self.passed_over += usize::from(wanted == Availability::Deferred);
            return false;
        }
        self.passed_over += usize::from(!is_selected);
        let is_chosen = is_selected && is_within_limit;
        if is_chosen {
            self.choose(context, message);
        } else if !is_selected && state == Availability::Active {
            self.lane(message).behind += 1;
        }
        is_chosen
    }

    fn choose(&mut self, context: &Context, message: &ReceivedMessage) {
        self.chosen.insert(number(message));
        let lane = self.lane(message);
        lane.chosen += 1;
        lane.last = message.sequence_number();
        lane.in_the_way += std::mem::take(&mut lane.behind);
        lane.deferred.extend(context.job.selection.deferred.then(|| message.sequence_number()));
        if let Some(target) = &context.target
            && !matches!(self.objection, Some(Objection::Harm(_)))
            && let Some(objection) = target.objection_to(message)
        {
            self.objection = Some(objection);
        }
    }

    fn lane(&mut self, message: &ReceivedMessage) -> &mut Lane {
        let session = message.session_id().filter(|_| self.has_sessions);
        self.lanes.entry(session.map(str::to_owned)).or_default()
    }
}

/// Which messages `job` is for.
pub fn wanted_by(job: &Job) -> Availability {
    match job.action {
        Action::Cancel => Availability::Scheduled,
        _ if job.selection.deferred => Availability::Deferred,
        _ => Availability::Active,
    }
}

/// A message's sequence number, as sets of them hold it.
pub fn number(message: &ReceivedMessage) -> u64 {
    message.sequence_number().cast_unsigned()
}

/// The oldest that the job has room for. Across partitions, numbers say nothing about age.
async fn oldest(
    context: &Context,
    extent: &Extent,
    coverage: &Coverage,
) -> Result<RoaringTreemap, Error> {
    let (mut pages, mut oldest) = (extent.pages(&context.receiver), BinaryHeap::new());
    while let Some(page) = context.peek(&mut pages).await? {
        for message in &page {
            let is_wanted = Availability::of(message) == wanted_by(&context.job);
            if is_wanted && coverage.lacks(message) && context.job.selection.includes(message) {
                oldest.push((message.enqueued_time(), number(message)));
            }
            if oldest.len() > coverage.room {
                oldest.pop();
            }
        }
    }
    Ok(oldest.into_iter().map(|(_, number)| number).collect())
}
