//! Dead letters, grouped by why they died.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use servicebus_message::names;
use servicebus_processor::{Entity, Error, ReceivedMessage, ServiceBusClient, Value};

use crate::counts::{self, Scope};
use crate::peek::Search;
use crate::text::date;
use crate::{Event, Observer, Selection, Share};

/// A reason that holds an id makes a group of each message.
pub const MAX_GROUPS: usize = 1000;

/// The dead-letter queues of either kind that hold messages, by the counts. It needs the Manage right.
pub async fn queues(
    client: &ServiceBusClient,
    scope: &Scope,
    observer: &Observer,
) -> Result<Vec<Entity>, Error> {
    let mut queues = Vec::new();
    for stats in counts::count(client, scope, observer).await? {
        let entity = || Entity::from(&stats.entity);
        queues.extend((stats.dead_letters > 0).then(|| entity().dead_letter_queue()));
        queues.extend((stats.not_forwarded() > 0).then(|| entity().transfer_dead_letter_queue()));
    }
    Ok(queues)
}

/// The groups found so far. If a [`read`](Self::read) is dropped, what it had found stays.
#[derive(Default)]
pub struct Groups {
    by_key: BTreeMap<(String, Cause), FailureGroup>,
    share: Option<Share>,
    /// How many dead letters were looked at.
    pub seen: usize,
    /// How many of them are selected.
    pub selected: usize,
    /// How many of those are beyond the first [`MAX_GROUPS`] groups.
    pub left_out: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Kind(String),
    Reason(Option<String>),
}

/// The dead letters of one queue that have one `failure-kind`, or without a kind, one reason.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FailureGroup {
    /// Their `failure-kind`.
    pub kind: Option<String>,
    /// The reason of the newest.
    pub reason: Option<String>,
    /// How many they are.
    pub count: usize,
    /// When the oldest was enqueued. The broker keeps no time of death.
    pub oldest: Option<String>,
    /// When the newest was enqueued.
    pub newest: Option<String>,
    /// The description of the newest.
    pub description: Option<String>,
    /// The path of their dead-letter queue.
    pub entity: String,
}

impl Groups {
    /// Adds the selected messages of the dead-letter queue `queue`, by peeking at them all.
    pub async fn read(
        &mut self,
        client: &ServiceBusClient,
        queue: &Entity,
        selection: &Selection,
        observer: &Observer,
    ) -> Result<(), Error> {
        let (receiver, path, before) = (client.receiver(queue), queue.path(), self.seen);
        let mut search = Search::new(&receiver, selection, 1)?;
        let share = self.share.take().unwrap_or_else(|| Share::new(client));
        while let Some(page) = search.next(usize::MAX).await? {
            share.spend(before + search.seen() - self.seen).await;
            page.iter().for_each(|message| self.add(&path, message));
            (self.seen, self.selected) = (before + search.seen(), self.selected + page.len());
            observer.tell(Event::Looked { seen: self.seen, selected: self.selected });
        }
        self.share = Some(share);
        receiver.close().await;
        Ok(())
    }

    /// The groups, the largest first.
    pub fn sorted(&self) -> Vec<FailureGroup> {
        let mut groups: Vec<_> = self.by_key.values().cloned().collect();
        groups.sort_by_key(|group| Reverse(group.count));
        groups
    }

    /// Adds one dead letter of the queue at `path` to its group.
    pub fn add(&mut self, path: &str, message: &ReceivedMessage) {
        let kind = message.property(names::FAILURE_KIND).and_then(Value::as_str).map(str::to_owned);
        let reason = message.dead_letter_reason().map(str::to_owned);
        let cause = kind.clone().map_or_else(|| Cause::Reason(reason.clone()), Cause::Kind);
        let key = (path.to_owned(), cause);
        if self.by_key.len() == MAX_GROUPS && !self.by_key.contains_key(&key) {
            self.left_out += 1;
            return;
        }
        let first = || FailureGroup { kind, entity: path.to_owned(), ..FailureGroup::default() };
        let group = self.by_key.entry(key).or_insert_with(first);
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
