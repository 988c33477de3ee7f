//! The counts of one entity.

use serde::Serialize;
use servicebus_processor::Entity;
use servicebus_processor::admin::{Queue, Runtime, Settings, Status, Subscription, Topic};

use super::trend::Trend;

/// Senders are refused at 100.
const NEARLY_FULL_PERCENT: u64 = 80;

/// The counts of one entity. It serializes to a line of `servicebus stats`.
#[derive(Clone, Debug, Serialize)]
pub struct EntityStats {
    /// Its path.
    pub entity: String,
    /// Messages that wait for a receiver, are locked by one or are deferred.
    pub active: u64,
    /// Messages whose time has not come.
    pub scheduled: u64,
    /// Messages in its dead-letter queue.
    pub dead_letters: u64,
    /// What kind of entity it is.
    #[serde(rename = "type")]
    pub kind: EntityType,
    /// How many subscriptions a topic has.
    #[serde(skip)]
    pub subscriptions: u64,
    /// Absent if it was counted by peeking.
    #[serde(flatten)]
    pub details: Option<Details>,
    /// What [`Trends`](super::Trends) has added.
    #[serde(flatten)]
    pub trend: Option<Trend>,
}

/// A kind of entity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntityType {
    /// A queue.
    Queue,
    /// A topic, which itself holds only scheduled messages.
    Topic,
    /// A subscription.
    Subscription,
}

/// What peeking can't tell.
#[derive(Clone, Debug, Serialize)]
pub struct Details {
    /// Messages that are about to be forwarded.
    pub transfers: u64,
    /// Messages that could not be forwarded.
    pub transfer_dead_letters: u64,
    /// The size of its messages. Those of a subscription count towards its topic.
    pub bytes: Option<u64>,
    /// The size at which it refuses senders.
    pub max_bytes: Option<u64>,
    /// `active`, `disabled`, `send disabled` or `receive disabled`.
    pub status: &'static str,
}

impl EntityStats {
    /// How many messages it could not forward, as far as that is known.
    pub fn not_forwarded(&self) -> u64 {
        self.details.as_ref().map_or(0, |details| details.transfer_dead_letters)
    }

    pub(super) fn new(entity: String, kind: EntityType) -> Self {
        Self {
            entity,
            active: 0,
            scheduled: 0,
            dead_letters: 0,
            kind,
            subscriptions: 0,
            details: None,
            trend: None,
        }
    }

    pub(super) fn of_queue(queue: &Queue) -> Self {
        Self::new(queue.name().to_owned(), EntityType::Queue)
            .with(queue.settings(), queue.runtime())
    }

    pub(super) fn of_topic(topic: &Topic) -> Self {
        Self::new(topic.name().to_owned(), EntityType::Topic)
            .with(topic.settings(), topic.runtime())
    }

    pub(super) fn of_subscription(topic: &str, subscription: &Subscription) -> Self {
        Self::new(Entity::subscription(topic, subscription.name()).path(), EntityType::Subscription)
            .with(subscription.settings(), subscription.runtime())
    }

    fn with(self, settings: &Settings, runtime: Option<&Runtime>) -> Self {
        let counts = runtime.map(|runtime| runtime.counts).unwrap_or_default();
        let has_size = self.kind != EntityType::Subscription;
        let details = Details {
            transfers: counts.transfers,
            transfer_dead_letters: counts.transfer_dead_letters,
            bytes: has_size.then_some(counts.bytes),
            max_bytes: has_size.then_some(settings.max_size),
            status: match settings.status {
                Status::Active => "active",
                Status::SendDisabled => "send disabled",
                Status::ReceiveDisabled => "receive disabled",
                Status::Disabled => "disabled",
                Status::Creating => "creating",
                Status::Deleting => "deleting",
                Status::Renaming => "renaming",
                Status::Restoring => "restoring",
                _ => "unknown",
            },
        };
        Self {
            active: counts.active,
            scheduled: counts.scheduled,
            dead_letters: counts.dead_letters,
            subscriptions: counts.subscriptions,
            details: Some(details),
            ..self
        }
    }

    /// Whether it is a topic of which there is nothing to say. A topic holds only scheduled messages.
    pub fn is_quiet_topic(&self) -> bool {
        self.kind == EntityType::Topic && self.scheduled == 0 && self.notes().is_empty()
    }

    /// What there is to say of it beyond its counts, as in "disabled, 85% full".
    pub fn notes(&self) -> String {
        let Some(details) = &self.details else {
            return String::new();
        };
        let percent = (details.bytes.zip(details.max_bytes))
            .and_then(|(bytes, most)| bytes.saturating_mul(100).checked_div(most));
        let count = |count: u64, what: &str| (count > 0).then(|| format!("{count} {what}"));
        let notes = [
            (details.status != "active").then(|| details.status.to_owned()),
            percent.filter(|&it| it >= NEARLY_FULL_PERCENT).map(|it| format!("{it}% full")),
            count(details.transfers, "to forward"),
            count(details.transfer_dead_letters, "not forwarded"),
        ];
        notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}
