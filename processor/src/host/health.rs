//! The answers to an orchestrator's probes.

use std::time::Duration;

use serde::{Serialize, Serializer, ser::SerializeMap};
use servicebus_message::Error;

use crate::{Health, HealthState, ParkedMessage, ProcessorAsyncClient, RelayHealth};

/// A snapshot of a [`Host`](crate::Host), which serializes as the body of a health endpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HostHealth {
    /// False only where a restart would help: a handler is [stuck](crate::Host::stuck_after), or a
    /// processor or a relay has closed and none is still draining. An outage does not count.
    pub live: bool,
    /// Whether every processor and relay [is ready](Health::is_ready).
    pub ready: bool,
    /// Whether every processor and relay [is working](Health::is_working).
    pub working: bool,
    /// Each processor, in the order in which they were added.
    pub processors: Vec<ProcessorHealth>,
    /// Each relay. The JSON leaves this out if there is none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub relays: Vec<RelayHealth>,
}

/// One processor's part of a [`HostHealth`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProcessorHealth {
    /// The path of its queue or subscription.
    pub entity: String,
    /// Whether one of its handlers is [stuck](crate::Host::stuck_after).
    pub stuck: bool,
    /// Its state and counts, which serialize beside the fields above.
    #[serde(flatten)]
    pub health: Health,
}

impl HostHealth {
    pub(super) fn new(
        processors: &[ProcessorAsyncClient],
        relays: Vec<RelayHealth>,
        stuck_after: Option<Duration>,
    ) -> Self {
        let processors = Vec::from_iter(processors.iter().map(|processor| {
            let health = processor.health();
            let stuck = health.longest_busy.zip(stuck_after).is_some_and(|(age, max)| age > max);
            ProcessorHealth { entity: processor.entity_path().to_owned(), stuck, health }
        }));
        let any = |state| {
            processors.iter().any(|processor| processor.health.state == state)
                || relays.iter().any(|relay| relay.state == state)
        };
        let all = |is: fn(&Health) -> bool, relay_is: fn(&RelayHealth) -> bool| {
            processors.len() + relays.len() > 0
                && processors.iter().all(|processor| is(&processor.health))
                && relays.iter().all(relay_is)
        };
        let has_ended = any(HealthState::Closed) && !any(HealthState::Closing);
        Self {
            live: !has_ended && !processors.iter().any(|processor| processor.stuck),
            ready: all(Health::is_ready, RelayHealth::is_ready),
            working: all(Health::is_working, RelayHealth::is_working),
            processors,
            relays,
        }
    }
}

/// The state is in snake case, an error is its `kind` and `text`, and a time is in seconds.
impl Serialize for Health {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("ready", &self.is_ready())?;
        map.serialize_entry("working", &self.is_working())?;
        map.serialize_entry("state", self.state.name())?;
        map.serialize_entry("cause", &self.cause.as_ref().map(Cause::from))?;
        map.serialize_entry("stalled", &self.stalled.as_ref().map(Cause::from))?;
        map.serialize_entry("oldest_parked", &self.oldest_parked)?;
        let oldest_handler = self.oldest_handler.map(|age| age.as_secs_f64());
        map.serialize_entry("oldest_handler_seconds", &oldest_handler)?;
        macro_rules! counts {
            ($($field:ident),*) => { $(map.serialize_entry(stringify!($field), &self.$field)?;)* };
        }
        counts!(concurrency, prefetch, in_handlers, settling, parked, parking_full, sessions);
        counts!(
            received,
            failed,
            retried,
            completed,
            abandoned,
            deferred,
            dead_lettered,
            released,
            lost,
            reconnects
        );
        map.end()
    }
}

/// Its state, its error and its age take the same forms as in [`Health`].
impl Serialize for RelayHealth {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("entity", &self.entity)?;
        map.serialize_entry("ready", &self.is_ready())?;
        map.serialize_entry("working", &self.is_working())?;
        map.serialize_entry("state", self.state.name())?;
        map.serialize_entry("cause", &self.cause.as_ref().map(Cause::from))?;
        map.serialize_entry(
            "oldest_row_seconds",
            &self.oldest_row.unwrap_or_default().as_secs_f64(),
        )?;
        map.serialize_entry("sent", &self.sent)?;
        map.serialize_entry("held_outputs", &self.held_outputs)?;
        map.end()
    }
}

/// Its error and its age take the same forms as in [`Health`].
impl Serialize for ParkedMessage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("message_id", &self.message_id)?;
        map.serialize_entry("session_id", &self.session_id)?;
        map.serialize_entry("next_attempt", &self.next_attempt)?;
        map.serialize_entry("age_seconds", &self.age.as_secs_f64())?;
        map.serialize_entry("last_error", &Cause::from(&self.last_error))?;
        map.end()
    }
}

#[derive(Serialize)]
struct Cause {
    kind: &'static str,
    text: String,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind().as_str(), text: error.to_string() }
    }
}
