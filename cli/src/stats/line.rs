//! What `stats` says of one entity.

use std::time::Duration;

use serde::Serialize;
use servicebus_processor::Entity;
use servicebus_processor::admin::{Queue, Runtime, Settings, Status, Subscription, Topic};

use super::trend::Trend;
use crate::report::{Cell, Row};

/// Senders are refused at 100.
const NEARLY_FULL_PERCENT: u64 = 80;

#[derive(Serialize)]
pub struct EntityStats {
    pub entity: String,
    pub active: u64,
    pub scheduled: u64,
    pub dead_letters: u64,
    #[serde(rename = "type")]
    pub kind: EntityType,
    #[serde(flatten)]
    details: Option<AdminDetails>,
    #[serde(flatten)]
    pub trend: Option<Trend>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EntityType {
    Queue,
    Topic,
    Subscription,
}

/// What peeking can't tell.
#[derive(Serialize)]
struct AdminDetails {
    transfers: u64,
    transfer_dead_letters: u64,
    /// A subscription's messages count towards the size of its topic.
    bytes: Option<u64>,
    max_bytes: Option<u64>,
    status: &'static str,
}

impl EntityStats {
    pub fn new(entity: String, kind: EntityType) -> Self {
        Self { entity, active: 0, scheduled: 0, dead_letters: 0, kind, details: None, trend: None }
    }

    pub fn of_queue(queue: &Queue) -> Self {
        Self::new(queue.name().to_owned(), EntityType::Queue)
            .with(queue.settings(), queue.runtime())
    }

    pub fn of_topic(topic: &Topic) -> Self {
        Self::new(topic.name().to_owned(), EntityType::Topic)
            .with(topic.settings(), topic.runtime())
    }

    pub fn of_subscription(topic: &str, subscription: &Subscription) -> Self {
        Self::new(Entity::subscription(topic, subscription.name()).path(), EntityType::Subscription)
            .with(subscription.settings(), subscription.runtime())
    }

    fn with(self, settings: &Settings, runtime: Option<&Runtime>) -> Self {
        let counts = runtime.map(|runtime| runtime.counts).unwrap_or_default();
        let has_size = self.kind != EntityType::Subscription;
        let details = AdminDetails {
            transfers: counts.transfers,
            transfer_dead_letters: counts.transfer_dead_letters,
            bytes: has_size.then_some(counts.bytes),
            max_bytes: has_size.then_some(settings.max_size),
            status: match settings.status {
                Status::Active => "active",
                Status::SendDisabled => "send disabled",
                Status::ReceiveDisabled => "receive disabled",
                _ => "disabled",
            },
        };
        Self {
            active: counts.active,
            scheduled: counts.scheduled,
            dead_letters: counts.dead_letters,
            details: Some(details),
            ..self
        }
    }

    /// Whether there is anything to say of it beyond its counts.
    pub fn is_unusual(&self) -> bool {
        !self.notes().is_empty()
    }

    fn notes(&self) -> String {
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

impl Row for EntityStats {
    fn cells(&self) -> Vec<Cell> {
        let mut cells = vec![
            Cell::text("ENTITY", Some(&self.entity)),
            Cell::number("ACTIVE", Some(self.active)),
            Cell::number("SCHEDULED", Some(self.scheduled)),
            Cell::number("DEAD", Some(self.dead_letters)),
        ];
        if let Some(trend) = &self.trend {
            let rate = |rate: Option<f64>| rate.map(|rate| format!("{rate:+.1}"));
            let wait = trend.empty_in_seconds.map(Duration::from_secs);
            cells.insert(0, Cell::text("TIME", trend.time.as_ref()));
            cells.extend([
                Cell::number("ACTIVE/S", rate(trend.active_per_second)),
                Cell::number("DEAD/S", rate(trend.dead_letters_per_second)),
                Cell::number("EMPTY IN", wait.map(humantime::format_duration)),
            ]);
        }
        cells.push(Cell::text("", Some(self.notes())));
        cells
    }
}
