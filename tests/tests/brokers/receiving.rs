use std::time::Duration;

use servicebus_processor::{ErrorKind, Message, ReceiveMode, Value};

use crate::node::{Node, PATIENCE, Product, assert_empty, next};

pub async fn a_large_message_keeps_its_fields_and_property_types(product: Product) {
    let node = Node::shared(product).await;
    let client = node.client();
    let sent = Message::new(vec![7; 300_000])
        .with_message_id("order-17")
        .with_subject("order")
        .with_property("byte", 4u8)
        .with_property("time", Value::Timestamp(90));
    client.sender("typed").send(sent.clone()).await.unwrap();
    let message = next(&client.receiver("typed")).await;
    assert!(message.body() == sent.body());
    assert_eq!(message.properties(), sent.properties());
    assert_eq!((message.message_id(), message.subject()), (Some("order-17"), Some("order")));
}

pub async fn an_abandon_counts_as_a_delivery_and_a_release_does_not(product: Product) {
    let node = Node::shared(product).await;
    let client = node.client();
    let receiver = client.receiver("settled");
    let none = receiver.receive(5, Duration::from_millis(100)).await;
    assert!(none.unwrap().is_empty());
    client.sender("settled").send("again").await.unwrap();

    receiver.release(&next(&receiver).await).await.unwrap();
    let released = next(&receiver).await;
    assert_eq!(receiver.defer(&released).await.unwrap_err().kind(), ErrorKind::Unsupported);
    receiver.abandon(&released).await.unwrap();
    let abandoned = next(&receiver).await;
    receiver.complete(&abandoned).await.unwrap();
    receiver.close().await;
    assert_eq!((released.delivery_count(), abandoned.delivery_count()), (1, 2));
    assert_empty(&client, "settled").await;
}

pub async fn receiving_can_delete(product: Product) {
    let node = Node::shared(product).await;
    let client = node.client();
    client.sender("deleted").send_all(["first", "second"]).await.unwrap();
    let receiver = client.receiver_with_mode("deleted", ReceiveMode::ReceiveAndDelete);
    for expected in ["first", "second"] {
        assert_eq!(next(&receiver).await.text().unwrap(), expected);
    }
    receiver.close().await;
    assert_empty(&client, "deleted").await;
}

pub async fn a_batch_arrives_in_order_on_a_queue_whose_name_is_no_plain_word(product: Product) {
    let node = Node::shared(product).await;
    let (client, queue) = (node.client(), "odd name-größe");
    // Artemis grants a sender 1,000 credits at a time.
    let numbers = || (0..2_500).map(|number| number.to_string());
    client.sender(queue).send_all(numbers()).await.unwrap();

    let receiver = client.receiver(queue);
    let mut received = Vec::new();
    while received.len() < numbers().len() {
        let messages = receiver.receive(1_000, PATIENCE).await.unwrap();
        assert!(!messages.is_empty(), "only {} arrived", received.len());
        for message in messages {
            receiver.complete(&message).await.unwrap();
            received.push(message.text().unwrap().to_owned());
        }
    }
    assert!(received.into_iter().eq(numbers()));
    assert_empty(&client, queue).await;
}
