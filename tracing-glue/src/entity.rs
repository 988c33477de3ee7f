//! The attributes of one entity, and the metrics that belong to no operation.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::UpDownCounter;
use servicebus_message::{Entity, ReceivedMessage, clock};
use tracing::level_filters::LevelFilter;

use crate::Operation;
use crate::providers::Instruments;
use crate::telemetry::Sinks;

pub(crate) const DESTINATION: &str = "messaging.destination.name";

/// The telemetry of one queue, topic or subscription.
#[derive(Clone)]
pub struct EntityTelemetry(pub(crate) Arc<Described>);

pub(crate) struct Described {
    pub(crate) sinks: Arc<Sinks>,
    pub(crate) path: Arc<str>,
    pub(crate) destination: Arc<str>,
    attributes: Vec<KeyValue>,
    by_operation: Vec<Vec<KeyValue>>,
}

impl EntityTelemetry {
    pub(crate) fn new(sinks: Arc<Sinks>, entity: &Entity) -> Self {
        let path = Arc::<str>::from(entity.path());
        let (destination, subscription) = destination_and_subscription(entity);
        let mut attributes = vec![
            KeyValue::new("messaging.system", "servicebus"),
            KeyValue::new(DESTINATION, Arc::clone(&destination)),
            KeyValue::new("server.address", Arc::clone(&sinks.host)),
            KeyValue::new("server.port", i64::from(sinks.port)),
        ];
        attributes.extend(
            subscription.map(|name| KeyValue::new("messaging.destination.subscription.name", name)),
        );
        let by_operation = Operation::ALL
            .iter()
            .map(|operation| with_operation(attributes.clone(), *operation))
            .collect();
        Self(Arc::new(Described { sinks, path, destination, attributes, by_operation }))
    }

    /// Counts a handler as running until the guard is dropped.
    pub fn handler_running(&self) -> LevelGuard {
        self.raise(|instruments| &instruments.running_handlers)
    }

    /// Counts a session as held until the guard is dropped.
    pub fn session_held(&self) -> LevelGuard {
        self.raise(|instruments| &instruments.held_sessions)
    }

    /// Counts the loss of a message's or a session's lock.
    pub fn lock_lost(&self) {
        if let Some(instruments) = self.0.instruments() {
            instruments.lost_locks.add(1, &self.0.attributes);
        }
    }

    /// Counts a receive link that was replaced after a fault.
    pub fn reconnected(&self) {
        if let Some(instruments) = self.0.instruments() {
            instruments.reconnects.add(1, &self.0.attributes);
        }
    }

    fn raise(&self, level: Level) -> LevelGuard {
        LevelGuard(self.0.instruments().map(|instruments| {
            level(instruments).add(1, &self.0.attributes);
            (self.clone(), level)
        }))
    }
}

/// A dead-letter queue keeps its suffix, so that its figures stay apart from its parent's.
fn destination_and_subscription(entity: &Entity) -> (Arc<str>, Option<Arc<str>>) {
    let path = entity.path();
    let subscription = entity
        .subscription_name()
        .and_then(|_| path.strip_prefix(entity.name())?.strip_prefix('/')?.split_once('/'));
    match subscription {
        Some((_, subscription)) => (entity.name().into(), Some(subscription.into())),
        None => (path.into(), None),
    }
}

fn with_operation(mut attributes: Vec<KeyValue>, operation: Operation) -> Vec<KeyValue> {
    let name = operation.name();
    attributes.push(KeyValue::new("messaging.operation.name", name));
    if let Some(category) = operation.category() {
        attributes.push(KeyValue::new("messaging.operation.type", category));
    }
    if operation.settles() {
        attributes.push(KeyValue::new("messaging.servicebus.disposition_status", name));
    }
    attributes
}

impl Described {
    pub(crate) fn instruments(&self) -> Option<&Instruments> {
        self.sinks.instruments.as_ref()
    }

    pub(crate) fn attributes(&self, operation: Operation) -> &[KeyValue] {
        &self.by_operation[operation as usize]
    }

    pub(crate) fn is_measured(&self) -> bool {
        self.sinks.instruments.is_some() || self.sinks.queue.is_some()
    }

    pub(crate) fn may_be_traced(&self) -> bool {
        self.sinks.tracer.is_some() || LevelFilter::current() >= LevelFilter::INFO
    }

    /// Counts a message that reaches the application, and gives its lag.
    pub(crate) fn consumed(&self, by: Operation, message: &ReceivedMessage) -> Option<Duration> {
        if !self.is_measured() {
            return None;
        }
        let since = |time| clock::now().duration_since(time).unwrap_or_default();
        let lag = message.enqueued_time().map(since);
        if let Some(instruments) = self.instruments() {
            instruments.consumed.add(1, self.attributes(by));
            if let Some(lag) = lag {
                instruments.lag.record(lag.as_secs_f64(), &self.attributes);
            }
        }
        lag
    }
}

impl fmt::Debug for EntityTelemetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EntityTelemetry").field(&self.0.path).finish()
    }
}

type Level = fn(&Instruments) -> &UpDownCounter<i64>;

/// One running handler or held session.
#[derive(Debug)]
#[must_use = "it counts only while it is held"]
pub struct LevelGuard(Option<(EntityTelemetry, Level)>);

impl Drop for LevelGuard {
    fn drop(&mut self) {
        if let Some((entity, level)) = &self.0
            && let Some(instruments) = entity.0.instruments()
        {
            level(instruments).add(-1, &entity.0.attributes);
        }
    }
}
