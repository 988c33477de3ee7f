//! What these tests share.

pub use std::time::Duration;

pub use servicebus_broker::{Broker, BrokerBuilder, Condition, Fault, Operation};
pub use servicebus_processor::admin::{Admin, Change, Queue, Rule, Setting, Subscription, Topic};
pub use servicebus_processor::testing::TestBus;
pub use servicebus_processor::{Entity, ErrorKind, Message};

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub async fn start(broker: BrokerBuilder) -> (TestBus, Admin) {
    let bus = TestBus::start(broker).await.unwrap();
    let admin = bus.client().admin();
    (bus, admin)
}

pub async fn rule_names(admin: &Admin, topic: &str, subscription: &str) -> Vec<String> {
    let rules = admin.rules(topic, subscription).await.unwrap();
    rules.into_iter().map(|rule| rule.name).collect()
}
