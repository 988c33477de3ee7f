//! A job's two steps: all that comes before the first change, and the changes.

use std::fmt;

use servicebus_processor::{Error, ReceivedMessage, Receiver, ServiceBusClient};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::careful::Watch;
use super::job::{Action, Job};
use super::malformed::{Malformed, Sightings};
use super::outcome::{LeftBehind, Outcome};
use super::save::SaveFile;
use super::survey::{Coverage, Preview, Survey};
use super::tally::Tally;
use super::target::Target;
use super::{cancel, taker};
use crate::pace::Pace;
use crate::peek::Pages;
use crate::route::{Route, in_time};
use crate::text::{messages, refusal};
use crate::{Observer, Share};

/// How often a partitioned entity is surveyed again, for messages that a peek has missed.
const MAX_LOOKS: usize = 64;

/// What the steps of a job share.
pub struct Context {
    pub job: Job,
    pub client: ServiceBusClient,
    pub receiver: Receiver,
    pub target: Option<Target>,
    pub observer: Observer,
    pub pace: Pace,
    pub share: Share,
    pub sightings: Sightings,
    file: Option<SaveFile>,
}

/// The messages that a job has chosen. It holds no lock, and may be dropped.
///
/// It displays as what it would do, as in "would move 3 messages to invoices".
pub struct Plan {
    context: Context,
    survey: Survey,
    coverage: Coverage,
    malformed: Malformed,
    /// How many messages a partitioned source held by the broker's count, if that can be read.
    counted: Option<u64>,
}

impl Job {
    /// Chooses the messages by peeking, and changes nothing.
    ///
    /// It refuses a job whose target is known or likely to drop a copy, or of which that can't be
    /// told, unless the messages are saved.
    pub async fn plan(self, client: &ServiceBusClient, observer: Observer) -> Result<Plan, Error> {
        Plan::make(self, client, observer, None).await
    }

    /// Like [`plan`](Self::plan), and it saves the chosen messages and sends them to `chosen`.
    pub async fn rehearse(
        self,
        client: &ServiceBusClient,
        observer: Observer,
        chosen: mpsc::Sender<Vec<ReceivedMessage>>,
    ) -> Result<String, Error> {
        let plan = Plan::make(self, client, observer, Some(&chosen)).await?;
        match plan.unseen() {
            unseen @ 1.. if plan.context.file.is_some() => Err(refusal(format!(
                "saved {}, and no peek has shown {unseen} more that the broker counts",
                messages(plan.count())
            ))),
            _ if plan.context.file.is_some() && plan.malformed.left() > 0 => Err(refusal(format!(
                "saved {}; {} left: {}",
                messages(plan.count()),
                plan.malformed.left(),
                LeftBehind::Malformed
            ))),
            _ => Ok(plan.to_string()),
        }
    }
}

impl Plan {
    async fn make(
        job: Job,
        client: &ServiceBusClient,
        observer: Observer,
        preview: Option<&Preview>,
    ) -> Result<Self, Error> {
        let target = match job.check()? {
            Some(to) => Some(Target::open(client, &job, to).await?),
            None => None,
        };
        let file = match &job.save {
            Some(path) => Some(SaveFile::open(path).await?),
            None => None,
        };
        let (receiver, pace) = (client.receiver(&job.source), Pace::new(job.rate));
        let mut coverage = Coverage::new(&job);
        let (client, share) = (client.clone(), Share::new(client));
        let sightings = Sightings::start(&receiver, &job);
        let context =
            Context { job, client, receiver, target, observer, pace, share, sightings, file };
        let survey = Survey::make(&context, &mut coverage, preview).await?;
        if survey.scheduled > 0 {
            let count = messages(survey.scheduled);
            context.observer.note(format!("leaving {count} scheduled for later: see `cancel`"));
        }
        let unchanged = |it: Error| Error::new(it.kind(), format!("{it}; nothing was changed"));
        survey.check(&context).map_err(unchanged)?;
        let counted = match survey.extent.is_partitioned() {
            true => context.count_at_start(&survey, &coverage).await?,
            false => None,
        };
        let counted = counted.map(|count| count.saturating_sub(context.sightings.count() as u64));
        let malformed = Malformed::sighted(&context, coverage.room);
        Ok(Self { context, survey, coverage, malformed, counted })
    }

    /// How many messages it has chosen.
    pub fn count(&self) -> usize {
        self.survey.count() + self.malformed.chosen()
    }

    /// Whether no message is selected, so that there is nothing to run.
    pub fn is_empty(&self) -> bool {
        self.count() + self.survey.deferred + self.malformed.left() + self.unseen() == 0
    }

    /// How many more messages a partitioned source holds, which no peek has shown yet. Running the
    /// plan looks again, and takes those of them that are selected.
    pub fn unseen(&self) -> usize {
        unseen(self.counted, &self.coverage)
    }

    /// Takes the chosen messages. Once `cancelled` is, it finishes those in hand and frees the rest.
    pub async fn run(self, cancelled: &CancellationToken) -> Outcome {
        let Self { context, survey, mut coverage, malformed, counted } = self;
        let tally =
            Tally::new(context.job.action.verbs().1, context.way(), context.observer.clone());
        let run = Run { context: &context, tally: &tally, cancelled, watch: None };
        if let Err(fault) = run.take_all(survey, &mut coverage, counted).await {
            tally.fail(fault);
        }
        malformed.conclude(&Run { context: &context, tally: &tally, cancelled, watch: None }).await;
        context.receiver.close().await;
        tally.conclude()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Context { job, .. }, survey) = (&self.context, &self.survey);
        let source = &job.source;
        if self.is_empty() {
            return match (survey.passed_over, &job.action) {
                (0, Action::Cancel) => write!(f, "no scheduled messages in {source}"),
                (0, _) if survey.scheduled > 0 => write!(f, "no active messages in {source}"),
                (others, _) => f.write_str(&job.selection.none_among(others, source)),
            };
        }
        write!(
            f,
            "would {} {} {}",
            job.action.verbs().0,
            messages(self.count()),
            self.context.way()
        )?;
        if survey.deferred > 0 {
            write!(f, "; {} left: {}", survey.deferred, LeftBehind::Deferred)?;
        }
        if let count @ 1.. = self.malformed.left() {
            write!(f, "; {count} left: {}", LeftBehind::Malformed)?;
        }
        if let unseen @ 1.. = self.unseen() {
            write!(f, "; it would look again for {unseen} more that the broker counts")?;
        }
        Ok(())
    }
}

fn unseen(counted: Option<u64>, coverage: &Coverage) -> usize {
    let unseen = counted.unwrap_or(0).saturating_sub(coverage.seen.len());
    (unseen as usize).min(coverage.room)
}

impl Context {
    pub async fn peek(&self, pages: &mut Pages) -> Result<Option<Vec<ReceivedMessage>>, Error> {
        let page = pages.next(usize::MAX).await?;
        self.share.spend(page.as_ref().map_or(1, Vec::len)).await;
        Ok(page)
    }

    /// Waits until `count` messages may be disposed of.
    pub async fn await_turn(&self, count: usize) {
        tokio::join!(self.pace.wait(count), self.share.spend(count * self.credits_for_a_copy()));
    }

    fn credits_for_a_copy(&self) -> usize {
        let rules = |route: &Route| route.subscriptions.iter().map(|it| it.1.len()).sum::<usize>();
        let credits =
            |target: &Target| 1 + target.route.as_ref().map_or(0, |it| rules(it) + it.unread);
        self.target.as_ref().map_or(0, credits)
    }

    pub async fn save(&self, messages: &[ReceivedMessage]) -> Result<(), Error> {
        match &self.file {
            Some(file) => file.append(messages).await,
            None => Ok(()),
        }
    }

    /// "to invoices", or "from orders" where they go nowhere.
    fn way(&self) -> String {
        match &self.target {
            Some(target) => format!("to {}", target.sender.entity()),
            None => format!("from {}", self.job.source),
        }
    }

    /// The broker's count of the source, less the messages that have come since the job began.
    async fn count_at_start(
        &self,
        survey: &Survey,
        coverage: &Coverage,
    ) -> Result<Option<u64>, Error> {
        let (admin, source) = (self.client.admin(), &self.job.source);
        let Ok(counts) = in_time(admin.counts(&source.owner())).await else {
            return Ok(None);
        };
        let count = match source {
            _ if source.is_transfer_dead_letter_queue() => counts.transfer_dead_letters,
            _ if source.is_dead_letter_queue() => counts.dead_letters,
            _ => counts.active + counts.scheduled,
        };
        let mut arrivals = 0;
        let mut pages = survey.extent.pages_beyond(&self.receiver);
        while count.saturating_sub(arrivals) > coverage.seen.len()
            && let Some(page) = self.peek(&mut pages).await?
        {
            arrivals += page.iter().filter(|message| !coverage.lacks(message)).count() as u64;
        }
        Ok(Some(count.saturating_sub(arrivals)))
    }
}

/// A plan while it runs.
pub struct Run<'a> {
    pub context: &'a Context,
    pub tally: &'a Tally,
    pub watch: Option<Watch>,
    cancelled: &'a CancellationToken,
}

impl Run<'_> {
    /// A peek at a partitioned entity gives whichever partition answers first, so one survey may
    /// miss some. Those show once the others are gone.
    async fn take_all(
        mut self,
        mut survey: Survey,
        coverage: &mut Coverage,
        counted: Option<u64>,
    ) -> Result<(), Error> {
        let (context, tally) = (self.context, self.tally);
        let is_partitioned = survey.extent.is_partitioned();
        tally.select(survey.count() + survey.deferred);
        let Some(watch) = self.unless_ending(Watch::start(context)).await else {
            return Ok(());
        };
        self.watch = watch?;
        for look in 1.. {
            tally.leave(LeftBehind::Deferred, survey.deferred);
            match context.job.action {
                Action::Cancel => cancel::run(&self, &survey).await?,
                _ => taker::run(&self, survey).await,
            }
            let is_covered = counted.is_some() && unseen(counted, coverage) == 0;
            if !is_partitioned || is_covered || coverage.room == 0 || look == MAX_LOOKS {
                break;
            }
            let before = coverage.seen.len();
            let Some(next) = self.unless_ending(Survey::make(context, coverage, None)).await else {
                return Ok(());
            };
            survey = next?;
            if coverage.seen.len() == before {
                break;
            }
            survey.check(context)?;
            tally.select(survey.count() + survey.deferred);
        }
        tally.leave(LeftBehind::Unseen, unseen(counted, coverage));
        self.await_copies().await;
        Ok(())
    }

    /// The most messages to take at once.
    pub fn step(&self) -> usize {
        let in_wave = self.watch.as_ref().map_or(usize::MAX, Watch::room);
        let in_share = self.context.share.step() / (1 + self.context.credits_for_a_copy());
        self.context.pace.step().min(in_wave).min(in_share).max(1)
    }

    /// For a careful replay, waits until the copies so far are handled, and counts those that died.
    pub async fn await_copies(&self) {
        if let Some(watch) = &self.watch
            && let Some(Err(fault)) = self.unless_ending(watch.settle(self.tally)).await
        {
            self.tally.fail(fault);
        }
    }

    /// `None` once the job is cancelled, or has ended in any of its sessions.
    pub async fn unless_ending<F: Future>(&self, wait: F) -> Option<F::Output> {
        if self.tally.has_ended() {
            return None;
        }
        let output = self.cancelled.run_until_cancelled(wait).await;
        if output.is_none() {
            self.tally.cancel();
        }
        output
    }
}
