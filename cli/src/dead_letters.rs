//! `servicebus dead-letters`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;
use servicebus_message::names;
use servicebus_processor::{BoxError, ReceivedMessage, Receiver, Value};
use tokio_util::sync::CancellationToken;

use crate::output::{OutputArgs, shortened};
use crate::peek::Pages;
use crate::report::{self, Cell, Row, date};
use crate::select::Selection;
use crate::target::EntityArgs;
use crate::terminal::{ProgressLine, messages, say};

/// A reason that holds an id makes a group of each message.
const MAX_GROUPS: usize = 1000;

#[derive(Args)]
#[command(after_help = "\
It peeks at every dead letter, and groups them by their failure-kind, or without one by their reason.

Example:
  servicebus dead-letters --queue orders --since 1h")]
pub struct DeadLetters {
    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    target: EntityArgs,
}

impl DeadLetters {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        self.selection.check()?;
        let (client, entity) = self.target.source()?;
        let entity =
            if entity.is_dead_letter_queue() { entity } else { entity.dead_letter_queue() };
        let (receiver, mut groups) = (client.receiver(&entity), Groups::default());
        let read = interrupted.run_until_cancelled(self.read(&receiver, &mut groups)).await;
        client.close().await;

        let Groups { by_key, seen, left_out } = groups;
        let mut groups: Vec<_> = by_key.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.count));
        match read.transpose()? {
            None => say(format!("interrupted after {}", messages(seen))),
            Some(()) if groups.is_empty() => say(self.selection.none_among(seen, &entity)),
            Some(()) => {}
        }
        report::print(report::render(self.output.format(), &groups)).await?;
        if left_out > 0 {
            say(format!("left out {} beyond the first {MAX_GROUPS} groups", messages(left_out)));
        }
        Ok(())
    }

    async fn read(&self, receiver: &Receiver, groups: &mut Groups) -> Result<(), String> {
        let (mut pages, mut progress) = (Pages::new(receiver, 1), ProgressLine::new());
        while let Some(page) = pages.next(usize::MAX).await? {
            groups.seen += page.len();
            for message in page.iter().filter(|message| self.selection.includes(message)) {
                groups.add(message);
            }
            progress.show(format!("looked at {}", messages(groups.seen)));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Groups {
    by_key: BTreeMap<Key, FailureGroup>,
    seen: usize,
    left_out: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Kind(String),
    Reason(Option<String>),
}

/// The reason and the description are those of the newest message.
#[derive(Default, Serialize)]
struct FailureGroup {
    kind: Option<String>,
    reason: Option<String>,
    count: usize,
    oldest: Option<String>,
    newest: Option<String>,
    description: Option<String>,
}

impl Groups {
    fn add(&mut self, message: &ReceivedMessage) {
        let kind = message.property(names::FAILURE_KIND).and_then(Value::as_str).map(str::to_owned);
        let reason = message.dead_letter_reason().map(str::to_owned);
        let key = kind.clone().map_or_else(|| Key::Reason(reason.clone()), Key::Kind);
        if self.by_key.len() == MAX_GROUPS && !self.by_key.contains_key(&key) {
            self.left_out += 1;
            return;
        }
        let group = self
            .by_key
            .entry(key)
            .or_insert_with(|| FailureGroup { kind, ..FailureGroup::default() });
        // Dates of one length compare as their times do.
        let time = message.enqueued_time().and_then(date);
        group.count += 1;
        group.oldest = group.oldest.take().into_iter().chain(time.clone()).min();
        if time >= group.newest {
            group.description = message.dead_letter_description().map(str::to_owned);
            (group.newest, group.reason) = (time, reason);
        }
    }
}

impl Row for FailureGroup {
    fn cells(&self) -> Vec<Cell> {
        vec![
            Cell::number("COUNT", Some(self.count)),
            Cell::text("OLDEST", self.oldest.as_ref()),
            Cell::text("NEWEST", self.newest.as_ref()),
            Cell::text("KIND", self.kind.as_deref().map(shortened)),
            Cell::text("REASON", self.reason.as_ref()),
        ]
    }
}
