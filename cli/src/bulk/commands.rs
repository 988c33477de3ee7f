//! `servicebus replay`, `move`, `purge` and `cancel`.

use clap::Args;
use servicebus_processor::{BoxError, Entity};
use tokio_util::sync::CancellationToken;

use super::{BulkAction, BulkArgs, BulkJob};
use crate::terminal::Consent;

const REPLAY_NOTES: &str = "\
Each copy gets a new message id, and its dead letter is removed only once the broker has confirmed
the copy. Only those that were dead when the command began are replayed.

Example:
  servicebus replay --queue orders --kind RetriesExhausted --since 2h";

const MOVE_NOTES: &str = "\
Each copy gets a new message id, and its original is removed only once the broker has confirmed the
copy. Scheduled and deferred messages stay, and so does what arrives after the command began.

Example:
  servicebus move --queue orders --session-id order-17 --to quarantine";

const PURGE_NOTES: &str = "\
Scheduled and deferred messages stay, and so does what arrives after the command began.

Example:
  servicebus purge --queue orders --dead-letter --until 30d --save old.jsonl";

const CANCEL_NOTES: &str = "\
A topic's scheduled messages wait in the topic, so name it without a subscription.

Example:
  servicebus cancel --queue reminders --subject Unpaid --dry-run";

#[derive(Args)]
#[command(after_help = REPLAY_NOTES)]
pub struct Replay {
    /// The queue or topic to send to [default: the queue in which they died]
    #[arg(long, value_name = "NAME")]
    to: Option<String>,

    #[command(flatten)]
    scope: BulkArgs,
}

impl Replay {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, entity) = self.scope.target.source()?;
        let destination = match (&self.to, entity.subscription_name()) {
            (Some(name), _) => Entity::from(name),
            (None, None) => Entity::queue(entity.name()),
            (None, Some(_)) => {
                return Err("replaying from a subscription needs --to, \
                            since its topic would copy each message to every subscriber"
                    .into());
            }
        };
        let source = match entity.is_dead_letter_queue() {
            true => entity,
            false => entity.dead_letter_queue(),
        };
        let action = BulkAction::Replay(client.sender(destination));
        BulkJob::new(self.scope, client, source, action).run(&interrupted).await
    }
}

#[derive(Args)]
#[command(after_help = MOVE_NOTES)]
pub struct Move {
    /// The queue or topic to send to
    #[arg(long, value_name = "NAME")]
    to: String,

    #[command(flatten)]
    scope: BulkArgs,
}

impl Move {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, source) = self.scope.target.source()?;
        let action = BulkAction::Move(client.sender(self.to));
        BulkJob::new(self.scope, client, source, action).run(&interrupted).await
    }
}

#[derive(Args)]
#[command(after_help = PURGE_NOTES)]
pub struct Purge {
    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    scope: BulkArgs,
}

impl Purge {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, source) = self.scope.target.source()?;
        BulkJob::new(self.scope, client, source, BulkAction::Purge(self.consent))
            .run(&interrupted)
            .await
    }
}

#[derive(Args)]
#[command(after_help = CANCEL_NOTES)]
pub struct Cancel {
    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    scope: BulkArgs,
}

impl Cancel {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, source) = self.scope.target.schedule()?;
        let action = BulkAction::Cancel(client.sender(&source), self.consent);
        BulkJob::new(self.scope, client, source, action).run(&interrupted).await
    }
}
