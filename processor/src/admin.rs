//! Queues, topics, subscriptions and rules: their descriptions, and the clients that manage them.
//!
//! With the feature `admin`, `ServiceBusClient::admin` gives a client of the namespace's HTTP API,
//! which needs the Manage right. A [`RuleManager`] needs no feature, and only the Listen right.

pub use servicebus_message::description::{
    AccessKey, Binding, CorrelationFilter, Counts, Description, Filter, NamespaceInfo, Queue,
    Rights, Rule, Runtime, Setting, Settings, Sql, Status, Subscription, Tier, Topic,
};

#[cfg(feature = "admin")]
pub use crate::client::admin::{Admin, Change};
pub use crate::client::rules::RuleManager;
