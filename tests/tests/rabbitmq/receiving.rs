use std::time::Duration;

use servicebus_processor::{ErrorKind, Message, ReceiveMode, ServiceBusClient, Value};

use crate::node::{Node, PATIENCE, assert_empty, next};

#[tokio::test]
async fn a_large_message_keeps_its_fields_and_property_types() {
    let node = Node::shared().await;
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

#[tokio::test]
async fn an_abandon_counts_as_a_delivery_and_a_release_does_not() {
    let node = Node::shared().await;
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

#[tokio::test]
async fn receiving_can_delete() {
    let node = Node::shared().await;
    let client = node.client();
    client.sender("deleted").send_all(["first", "second"]).await.unwrap();
    let receiver = client.receiver_with_mode("deleted", ReceiveMode::ReceiveAndDelete);
    for expected in ["first", "second"] {
        assert_eq!(next(&receiver).await.text().unwrap(), expected);
    }
    receiver.close().await;
    assert_empty(&client, "deleted").await;
}

#[tokio::test]
async fn a_wrong_password_virtual_host_or_queue_is_named() {
    let node = Node::shared().await;
    let cases = [
        (node.url().replace("secret", "wrong"), "typed", ErrorKind::Unauthorized, "password"),
        (node.url() + "/elsewhere", "typed", ErrorKind::Connection, "elsewhere"),
        (node.url(), "missing", ErrorKind::EntityNotFound, "missing"),
    ];
    for (url, queue, kind, fault) in cases {
        let client = ServiceBusClient::builder().connection_string(&url);
        let client = client.max_retries(0).build().unwrap();
        let errors = [
            client.sender(queue).send("lost").await.unwrap_err(),
            client.receiver(queue).receive(1, PATIENCE).await.unwrap_err(),
        ];
        for error in errors {
            assert!(error.kind() == kind && error.to_string().contains(fault), "{url}: {error:?}");
        }
    }
}

#[tokio::test]
async fn a_batch_that_overflows_its_queue_stores_nothing_twice_and_says_how_much_was_stored() {
    let node = Node::shared().await;
    let client = ServiceBusClient::builder().connection_string(&node.url());
    let client = client.retry_delay(Duration::from_millis(100)).build().unwrap();
    let (sender, receiver) = (client.sender("holds-five"), client.receiver("holds-five"));
    let numbers = || (0..8).map(|number| number.to_string());
    let error = sender.send_all(numbers()).await.unwrap_err();
    assert!(error.to_string().starts_with("5 of a batch of 8 were stored"), "{error}");
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);

    let mut received = Vec::new();
    let receiving = async {
        while received.len() < 5 + 8 {
            let message = next(&receiver).await;
            receiver.complete(&message).await.unwrap();
            received.push(message.text().unwrap().to_owned());
        }
    };
    let patient = ServiceBusClient::builder().connection_string(&node.url()).max_retries(20);
    let patient = patient.build().unwrap().sender("holds-five");
    tokio::join!(patient.send_all(numbers()), receiving).0.unwrap();
    received[5..].sort();
    assert_eq!(received, numbers().take(5).chain(numbers()).collect::<Vec<_>>());
    assert_empty(&client, "holds-five").await;
}
