//! Administration, and how these tests come by their entities.

use std::time::Duration;

use servicebus_broker::{Broker, Rights};
use servicebus_processor::admin::{Queue, Rule, Subscription, Topic};
use servicebus_processor::{Entity, Message};

use crate::namespace::{Namespace, SUBSCRIPTION, left_in, next};

#[tokio::test]
async fn what_ensure_wrote_takes_effect_and_is_not_written_again() {
    let namespace = Namespace::new().await;
    if !namespace.is_managed() {
        return eprintln!("skipped: the key lacks the Manage right");
    }
    let (client, admin) = (&namespace.client, namespace.client.admin());
    let rule = Rule::sql("eu", "region = @region").parameter("region", "eu").action("SET n = 1");
    let subscription = Subscription::new(SUBSCRIPTION)
        .lock_duration(Duration::from_secs(45))
        .forward_to(namespace.queue())
        .rule(rule);
    let topic = Topic::new(namespace.topic()).subscription(subscription);
    assert_eq!(admin.ensure(topic.clone()).await.unwrap().len(), 3);
    assert_eq!(admin.ensure(topic).await.unwrap(), []);

    let sent = ["us", "eu"].map(|region| Message::new(region).with_property("region", region));
    client.sender(Entity::topic(namespace.topic())).send_all(sent).await.unwrap();
    let message = next(&client.receiver(namespace.queue())).await;
    assert_eq!((message.text().unwrap(), message.property("n")), ("eu", Some(&1_i64.into())));
    assert_eq!(admin.counts(namespace.queue()).await.unwrap().active, 1);
}

#[tokio::test]
async fn with_the_manage_right_a_test_has_its_own_entities_and_leaves_none() {
    let broker = Broker::builder().queue("check-queue").start().await.unwrap();
    broker.entity("check-queue").unwrap().send("not ours").unwrap();
    let namespace = Namespace::at(broker.connection_string()).await;
    assert_eq!(broker.entity_paths().len(), 5);
    drop(namespace);
    assert_eq!(broker.entity_paths(), ["check-queue"]);
    assert_eq!(broker.entity("check-queue").unwrap().counts().available, 1);
}

#[tokio::test]
async fn without_it_a_test_empties_the_shared_entities_and_keeps_them() {
    let broker = Broker::builder()
        .queue("check-queue")
        .queue(Queue::new("check-sessions").requires_session())
        .topic(Topic::new("check-topic").subscription(SUBSCRIPTION))
        .shared_access_key("app", "key", Rights::Listen);
    let broker = broker.start().await.unwrap();
    broker.entity("check-queue").unwrap().send("left over").unwrap();
    let listener = format!(
        "Endpoint=sb://{};SharedAccessKeyName=app;SharedAccessKey=key;\
        UseDevelopmentEmulator=true",
        broker.address()
    );

    let namespace = Namespace::at(&listener).await;
    assert!(left_in(&namespace.client.receiver("check-queue")).await.is_empty());
    drop(namespace);
    assert_eq!(broker.entity_paths().len(), 4);
}
