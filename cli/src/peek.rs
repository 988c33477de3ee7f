//! `servicebus peek`.

use std::num::NonZeroUsize;

use clap::Args;
use servicebus_processor::{BoxError, ReceivedMessage, Receiver};
use tokio_util::sync::CancellationToken;

use crate::output::{Columns, Output, OutputArgs};
use crate::report;
use crate::select::Selection;
use crate::target::{EntityArgs, explained};
use crate::terminal::{ProgressLine, messages, say};

/// The most that Service Bus gives for one request.
pub const PAGE: usize = 250;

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
    selection: Selection,

    #[command(flatten)]
    target: EntityArgs,
}

impl Peek {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        self.selection.check()?;
        let (client, entity) = self.target.source()?;
        let receiver = client.receiver(entity);
        let result = interrupted.run_until_cancelled(self.print_all(&receiver)).await;
        client.close().await;
        result.unwrap_or(Ok(()))
    }

    async fn print_all(&self, receiver: &Receiver) -> Result<(), BoxError> {
        let reason = receiver.entity().is_dead_letter_queue();
        let output = Output::new(&self.output, Columns { reason, everything: false });
        let mut pages = Pages::new(receiver, self.from);
        let wanted = self.max_messages.map_or(usize::MAX, usize::from);
        let (mut printed, mut seen, mut progress) = (0, 0, ProgressLine::new());
        let page_size = |missing| if self.selection.is_everything() { missing } else { PAGE };
        while printed < wanted
            && let Some(mut page) = pages.next(page_size(wanted - printed)).await?
        {
            seen += page.len();
            page.retain(|message| self.selection.includes(message));
            page.truncate(wanted - printed);
            if page.is_empty() {
                progress.show(format!("looked at {}", messages(seen)));
                continue;
            }
            progress.erase();
            printed += page.len();
            if !print_to_reader(&output, page).await? {
                break;
            }
        }
        progress.erase();
        if printed == 0 {
            say(self.selection.none_among(seen, receiver.entity()));
        }
        Ok(())
    }
}

/// Tells whether anyone still reads.
pub async fn print_to_reader(
    output: &Output,
    messages: Vec<ReceivedMessage>,
) -> Result<bool, String> {
    report::is_read(output.print(messages).await)
}

/// An entity's messages, one request at a time.
pub struct Pages<'a> {
    receiver: &'a Receiver,
    from: Option<i64>,
}

impl<'a> Pages<'a> {
    pub fn new(receiver: &'a Receiver, from: i64) -> Self {
        Self { receiver, from: Some(from) }
    }

    pub async fn next(&mut self, at_most: usize) -> Result<Option<Vec<ReceivedMessage>>, String> {
        let Some(from) = self.from else {
            return Ok(None);
        };
        let page = (self.receiver.peek_from(from, at_most.min(PAGE)).await).map_err(|error| {
            format!("cannot peek at {}: {}", self.receiver.entity(), explained(&error))
        })?;
        let after_last = page.last().and_then(|last| last.sequence_number().checked_add(1));
        self.from = after_last.filter(|next| *next > from);
        Ok(Some(page).filter(|page| !page.is_empty()))
    }
}
