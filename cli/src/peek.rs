//! `servicebus peek`.

use std::num::NonZeroUsize;

use clap::Args;
use servicebus_operations::peek::{Search, check_source};
use servicebus_operations::text::messages;
use servicebus_operations::{Selection, Share};
use servicebus_processor::{BoxError, Receiver};
use tokio_util::sync::CancellationToken;

use crate::output::{Columns, Output, OutputArgs};
use crate::progress::Progress;
use crate::select::SelectionArgs;
use crate::signals::unless_interrupted;
use crate::target::EntityArgs;
use crate::terminal::say;

const NOTES: &str = "\
Locked, deferred and scheduled messages are shown too.

Example:
  servicebus peek --queue orders --dead-letter --since 1h --match order-17";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Peek {
    /// Stop after this many messages [default: all]
    #[arg(long, value_name = "N", visible_alias = "limit")]
    max_messages: Option<NonZeroUsize>,

    /// Start at this sequence number
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(i64).range(0..))]
    from: i64,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    selection: SelectionArgs,

    #[command(flatten)]
    target: EntityArgs,
}

impl Peek {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, entity) = self.target.source()?;
        let result = unless_interrupted(
            &interrupted,
            self.print_all(client.receiver(entity), Share::new(&client)),
        )
        .await;
        client.close().await;
        result
    }

    async fn print_all(self, receiver: Receiver, share: Share) -> Result<(), BoxError> {
        let (selection, entity) = (Selection::from(self.selection), receiver.entity());
        let reason = entity.is_dead_letter_queue();
        let output = Output::new(&self.output, Columns { reason, everything: false });
        let mut search = Search::new(&receiver, &selection, self.from)?;
        let wanted = self.max_messages.map_or(usize::MAX, usize::from);
        let (mut printed, mut paid_for, progress) = (0, 0, Progress::new("read"));
        let mut malformed = 0;
        while printed < wanted
            && let Some(mut page) = search.next(wanted - printed).await?
        {
            share.spend(search.seen() - std::mem::replace(&mut paid_for, search.seen())).await;
            malformed += page.extract_if(.., |message| search.is_malformed(message)).count();
            if page.is_empty() {
                progress.show(format!("looked at {}", messages(search.seen())));
                continue;
            }
            progress.erase();
            printed += page.len();
            if !output.print_to_reader(page).await? {
                break;
            }
        }
        if search.seen() == 0 {
            check_source(&receiver).await?;
        }
        if malformed > 0 {
            return Err(format!("left out {}: malformed", messages(malformed)).into());
        }
        if printed == 0 {
            say(selection.none_among(search.seen(), entity));
        }
        Ok(())
    }
}
