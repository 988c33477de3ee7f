//! The commands that take many messages out of an entity.
//!
//! Each first makes a [`survey`] by peeking, which chooses messages by their sequence numbers within
//! the [`extent`] that the entity had at the start. Only then does the [`taker`] receive, and it
//! takes only those. A copy that comes back has a new number, so it can't keep a command going.

mod cancel;
mod commands;
mod copy;
mod extent;
mod save;
mod survey;
mod taker;
mod tally;
mod topic;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use servicebus_processor::{BoxError, Entity, Receiver, Sender, ServiceBusClient};
use tokio_util::sync::CancellationToken;

pub use self::commands::{Cancel, Move, Purge, Replay};
use self::save::SaveFile;
use self::survey::Survey;
use self::tally::Tally;
use crate::outbox;
use crate::output::OutputArgs;
use crate::select::Selection;
use crate::target::EntityArgs;
use crate::terminal::{Consent, messages, say};

/// The most messages that are kept locked only to get past them.
const MAX_HELD: usize = 10_000;

#[derive(Args)]
struct BulkArgs {
    /// At most this many, the oldest first [default: all]
    #[arg(long, value_name = "N", visible_alias = "limit")]
    max_messages: Option<NonZeroUsize>,

    /// Print the messages that it would take, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// First append each message to this file, as a line that `send` reads
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    target: EntityArgs,
}

enum BulkAction {
    Replay(Sender),
    Move(Sender),
    Purge(Consent),
    Cancel(Sender, Consent),
}

impl BulkAction {
    /// Its verb, and that verb's past tense.
    fn verbs(&self) -> (&'static str, &'static str) {
        match self {
            Self::Replay(_) => ("replay", "replayed"),
            Self::Move(_) => ("move", "moved"),
            Self::Purge(_) => ("purge", "purged"),
            Self::Cancel(..) => ("cancel", "cancelled"),
        }
    }

    fn destination(&self) -> Option<&Sender> {
        match self {
            Self::Replay(sender) | Self::Move(sender) => Some(sender),
            Self::Purge(_) | Self::Cancel(..) => None,
        }
    }
}

struct BulkJob {
    scope: BulkArgs,
    client: ServiceBusClient,
    receiver: Receiver,
    action: BulkAction,
}

impl BulkJob {
    fn new(scope: BulkArgs, client: ServiceBusClient, source: Entity, action: BulkAction) -> Self {
        Self { scope, receiver: client.receiver(source), client, action }
    }

    async fn run(self, interrupted: &CancellationToken) -> Result<(), BoxError> {
        let result = self.carry_out(interrupted).await;
        self.receiver.close().await;
        self.client.close().await;
        say(result?);
        Ok(())
    }

    /// Gives what to tell the user, whether it ends well or not.
    async fn carry_out(&self, interrupted: &CancellationToken) -> Result<String, String> {
        let (verb, past) = self.action.verbs();
        self.scope.selection.check()?;
        self.scope.selection.check_for_removal(self.receiver.entity())?;
        if let Some(consent) = self.consent() {
            consent.check()?;
        }
        let save = self.scope.save.as_deref().map(SaveFile::open).transpose()?;
        let preparing = interrupted.run_until_cancelled(self.prepare(save.as_ref()));
        let Some(survey) = preparing.await.transpose()? else {
            return Ok(format!("interrupted: {past} nothing"));
        };
        let tally = Tally::new(self, &survey);
        if survey.count() + survey.deferred == 0 {
            return Ok(self.nothing_chosen(&survey));
        } else if self.scope.dry_run {
            let planned = format!("would {verb} {} {}", messages(survey.count()), self.route());
            return Ok(tally.with_what_is_left(planned));
        }
        let tally = tally.with_progress_bar();
        match &self.action {
            BulkAction::Cancel(sender, _) => {
                cancel::run(self, sender, &survey, save.as_ref(), &tally, interrupted).await;
            }
            _ => taker::run(self, survey, save.as_ref(), &tally, interrupted).await,
        }
        tally.conclude()
    }

    /// All that comes before the first change.
    async fn prepare(&self, save: Option<&SaveFile>) -> Result<Survey, String> {
        let survey = Survey::make(self, save).await?;
        if survey.scheduled > 0 {
            say(format!(
                "leaving {} scheduled for later: see `cancel`",
                messages(survey.scheduled)
            ));
        }
        if survey.in_the_way() > MAX_HELD {
            return Err(format!(
                "{} that are not selected are in the way, and at most {MAX_HELD} can be held to get \
                 past them; nothing was changed. Select more, or first move the older ones to \
                 another queue with --until or --limit",
                messages(survey.in_the_way())
            ));
        }
        if survey.count() == 0 {
            return Ok(survey);
        }
        if let Some(sender) = self.action.destination() {
            if !self.scope.dry_run {
                outbox::open(sender).await?;
            }
            if !self.returns_to_its_queue(sender) {
                topic::check(&self.client, sender.entity().name(), save.is_some()).await?;
            }
        }
        if let Some(consent) = self.consent() {
            let (count, namespace) = (messages(survey.count()), self.client.namespace());
            consent.ask(&format!("delete {count} {} on {namespace}", self.route())).await?;
        }
        Ok(survey)
    }

    /// Only deleting needs it.
    fn consent(&self) -> Option<&Consent> {
        match &self.action {
            BulkAction::Purge(consent) | BulkAction::Cancel(_, consent) if !self.scope.dry_run => {
                Some(consent)
            }
            _ => None,
        }
    }

    fn returns_to_its_queue(&self, sender: &Sender) -> bool {
        let source = self.receiver.entity();
        source.subscription_name().is_none() && source.name() == sender.entity().name()
    }

    fn nothing_chosen(&self, survey: &Survey) -> String {
        let source = self.receiver.entity();
        match (survey.passed_over, &self.action) {
            (0, BulkAction::Cancel(..)) => format!("no scheduled messages in {source}"),
            (0, _) if survey.scheduled > 0 => format!("no active messages in {source}"),
            (others, _) => self.scope.selection.none_among(others, source),
        }
    }

    /// "to invoices", or "from orders" where they go nowhere.
    fn route(&self) -> String {
        match self.action.destination() {
            Some(sender) => format!("to {}", sender.entity()),
            None => format!("from {}", self.receiver.entity()),
        }
    }
}
