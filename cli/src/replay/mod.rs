//! `servicebus replay`.
//!
//! It first peeks, to choose dead letters by their sequence numbers, and then moves only those. A
//! copy that dies again has a new number, so it can't keep the command going.

mod copy;
mod mover;

use std::collections::HashSet;
use std::num::NonZeroUsize;

use clap::Args;
use servicebus_processor::{BoxError, Entity, ReceivedMessage, Receiver, Sender};
use tokio_util::sync::CancellationToken;

use self::mover::Mover;
use crate::outbox;
use crate::output::{Columns, Output, OutputArgs};
use crate::peek::{Pages, print_to_reader};
use crate::target::Target;
use crate::terminal::{Progress, messages, say};

const NOTES: &str = "\
Each copy gets a new message id, and its dead letter is removed only once the broker has confirmed
the copy. Only those that were dead when the command began are replayed.";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Replay {
    /// The queue or topic to send to [default: the queue in which they died]
    #[arg(long, value_name = "NAME")]
    to: Option<String>,

    /// Only those with exactly this dead-letter reason; may be repeated
    #[arg(long, value_name = "TEXT")]
    reason: Vec<String>,

    /// At most this many, the oldest first [default: all]
    #[arg(long, value_name = "N", visible_alias = "limit")]
    max_messages: Option<NonZeroUsize>,

    /// Print what would be replayed, and change nothing
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    target: Target,
}

impl Replay {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, entity) = self.target.source()?;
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
        let (receiver, sender) = (client.receiver(source), client.sender(destination));
        let result = self.replay(&receiver, &sender, &interrupted).await;
        receiver.close().await;
        client.close().await;
        say(result?);
        Ok(())
    }

    async fn replay(
        &self,
        receiver: &Receiver,
        sender: &Sender,
        interrupted: &CancellationToken,
    ) -> Result<String, String> {
        let preparing = async {
            let choice = self.choose(receiver).await?;
            if !self.dry_run && !choice.0.is_empty() {
                outbox::open(sender).await?;
            }
            Ok::<_, String>(choice)
        };
        let Some((chosen, others)) =
            interrupted.run_until_cancelled(preparing).await.transpose()?
        else {
            return Ok("interrupted: replayed nothing".to_owned());
        };
        let (source, destination) = (receiver.entity(), sender.entity());
        match chosen.len() {
            0 if others == 0 => Ok(format!("no messages in {source}")),
            0 => Ok(format!("{source} has {}, and none has that reason", messages(others))),
            count if self.dry_run => {
                Ok(format!("would replay {} to {destination}", messages(count)))
            }
            _ => Mover::new(receiver, sender, chosen).run(interrupted).await,
        }
    }

    /// The sequence numbers to replay, and how many dead letters were passed over.
    async fn choose(&self, receiver: &Receiver) -> Result<(HashSet<i64>, usize), String> {
        let output = Output::new(&self.output, Columns { reason: true, everything: false });
        let limit = self.max_messages.map_or(usize::MAX, usize::from);
        let (mut pages, mut progress) = (Pages::new(receiver, 1), Progress::new());
        let (mut chosen, mut others) = (HashSet::new(), 0);
        while chosen.len() < limit
            && let Some(mut page) = pages.next(usize::MAX).await?
        {
            let seen = page.len();
            page.retain(|message| self.has_wanted_reason(message));
            others += seen - page.len();
            page.truncate(limit - chosen.len());
            chosen.extend(page.iter().map(ReceivedMessage::sequence_number));
            if self.dry_run {
                print_to_reader(&output, page).await?;
            } else {
                progress.show(format!("found {}", messages(chosen.len())));
            }
        }
        Ok((chosen, others))
    }

    fn has_wanted_reason(&self, message: &ReceivedMessage) -> bool {
        let reason = message.dead_letter_reason().unwrap_or_default();
        self.reason.is_empty() || self.reason.iter().any(|wanted| wanted == reason)
    }
}
