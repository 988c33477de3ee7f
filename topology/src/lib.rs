//! Descriptions of queues, topics, subscriptions and rules, for the administration client and the
//! embedded broker alike.
//!
//! This is an inner crate of `servicebus-processor`, which re-exports what its users need.

#[cfg(feature = "atom")]
pub mod atom;
mod entities;
mod key;
mod rule;
mod runtime;
mod settings;

pub use entities::{Description, Queue, Subscription, Topic};
pub use key::{AccessKey, Rights};
pub use rule::{Binding, CORRELATED, Correlated, CorrelationFilter, DEFAULT_RULE};
pub use rule::{Filter, Rule, Sql};
pub use runtime::{Counts, NamespaceInfo, Runtime, Tier};
pub use settings::{Setting, SettingValue, Settings, Status, target_name};
