//! What is sent is what arrives.

use std::time::{Duration, SystemTime};

use servicebus_processor::{Body, Entity, ErrorKind, Message, MessageState, ReceiveMode, Value};

use crate::namespace::{Namespace, PATIENCE, SUBSCRIPTION, left_in, next};

#[tokio::test]
async fn fields_and_typed_properties_arrive_intact() {
    let namespace = Namespace::new().await;
    let sent = Message::json(&["tea", "scone"])
        .unwrap()
        .with_message_id("order-17")
        .with_correlation_id("visit-3")
        .with_subject("order")
        .with_to("kitchen")
        .with_reply_to("tables")
        .with_reply_to_session_id("table-4")
        .with_time_to_live(Duration::from_secs(600))
        .with_property("text", "naïve ☕")
        .with_property("byte", 4u8)
        .with_property("long", i64::MIN)
        .with_property("double", 0.1)
        .with_property("flag", true)
        .with_property("time", Value::Timestamp(1_700_000_000_000))
        .with_property("span", Duration::from_secs(90));
    let receiver = namespace.queue_with([sent.clone()]).await;
    let message = next(&receiver).await;
    receiver.complete(&message).await.unwrap();

    macro_rules! assert_same {
        ($($field:ident),*) => { $(assert_eq!(message.$field(), sent.$field());)* };
    }
    assert_same!(body, message_id, correlation_id, subject, to, reply_to, reply_to_session_id);
    assert_same!(content_type, time_to_live, properties);
    assert_eq!(message.delivery_count(), 1);
    assert!(message.sequence_number() > 0);
    assert!(message.locked_until().unwrap() > message.enqueued_time().unwrap());
}

#[tokio::test]
async fn each_kind_of_body_arrives_and_so_does_one_of_many_frames() {
    let namespace = Namespace::new().await;
    let bodies = [
        Body::from(""),
        Body::from((0..200_000).map(|n| n as u8).collect::<Vec<_>>()),
        Body::Value(Value::Map(vec![("total".into(), 7.into())])),
        Body::Sequence(vec![vec![1.into(), "two".into()], vec![3.0.into()]]),
    ];
    let receiver = namespace.queue_with(bodies.clone()).await;
    for body in bodies {
        let message = next(&receiver).await;
        receiver.complete(&message).await.unwrap();
        assert!(*message.body() == body);
    }
}

#[tokio::test]
async fn more_than_one_batch_holds_arrives_in_order_and_receiving_can_delete() {
    let namespace = Namespace::new().await;
    let bodies: Vec<_> = (0..150).map(|n| format!("{n:010000}")).collect();
    namespace.queue_with(bodies.clone()).await;
    let receiver =
        namespace.client.receiver_with_mode(namespace.queue(), ReceiveMode::ReceiveAndDelete);
    let mut arrived = Vec::new();
    while arrived.len() < bodies.len() {
        let messages = receiver.receive(100, PATIENCE).await.unwrap();
        assert_eq!(messages[0].lock_token(), None);
        arrived.extend(messages.iter().map(|it| it.text().unwrap().to_owned()));
    }
    assert!(arrived == bodies);
    assert!(left_in(&receiver).await.is_empty());
}

#[tokio::test]
async fn a_topic_passes_a_message_to_its_subscription() {
    let namespace = Namespace::new().await;
    namespace.client.sender(Entity::topic(namespace.topic())).send("news").await.unwrap();
    let receiver = namespace.client.receiver(Entity::subscription(namespace.topic(), SUBSCRIPTION));
    let message = next(&receiver).await;
    receiver.complete(&message).await.unwrap();
    assert_eq!(message.text().unwrap(), "news");
}

#[tokio::test]
async fn peeking_goes_on_where_it_ended_and_takes_nothing() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with(["first", "second"]).await;
    for expected in ["first", "second"] {
        assert_eq!(receiver.peek(1).await.unwrap()[0].text().unwrap(), expected);
    }
    assert!(receiver.peek(1).await.unwrap().is_empty());
    assert_eq!(left_in(&receiver).await, ["first", "second"]);
}

#[tokio::test]
async fn a_scheduled_message_waits_for_its_time_unless_it_is_cancelled() {
    let namespace = Namespace::new().await;
    let (sender, receiver) =
        (namespace.client.sender(namespace.queue()), namespace.client.receiver(namespace.queue()));
    let after = |seconds| SystemTime::now() + Duration::from_secs(seconds);
    let number = sender.schedule("cancelled", after(60)).await.unwrap();
    let waiting = receiver.peek(1).await.unwrap().remove(0);
    assert_eq!((waiting.sequence_number(), waiting.state()), (number, MessageState::Scheduled));
    sender.cancel_scheduled(number).await.unwrap();

    sender.schedule("due", after(1)).await.unwrap();
    let due = next(&receiver).await;
    receiver.complete(&due).await.unwrap();
    assert_eq!(due.text().unwrap(), "due");
    assert!(left_in(&receiver).await.is_empty());
}

#[tokio::test]
async fn a_missing_entity_is_named() {
    let namespace = Namespace::new().await;
    let (sender, receiver) =
        (namespace.client.sender("check-missing"), namespace.client.receiver("check-missing"));
    let errors = [
        sender.send("lost").await.unwrap_err(),
        receiver.receive(1, PATIENCE).await.unwrap_err(),
        receiver.peek(1).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::EntityNotFound, "{error}");
        assert!(error.to_string().contains("check-missing"), "{error}");
    }
}
