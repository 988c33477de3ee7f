//! ActiveMQ Artemis, with its default settings.

use servicebus_processor::{ErrorKind, ServiceBusClient};

use crate::node::{Node, Product, next};

shared_tests!(Artemis);

#[tokio::test]
async fn a_wrong_password_is_named() {
    let node = Node::shared(Product::Artemis).await;
    let client = ServiceBusClient::from_connection_string(&node.url().replace("secret", "wrong"));
    let error = client.unwrap().sender("typed").send("lost").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unauthorized);
    assert!(error.to_string().contains("password"), "{error}");
}

/// Without the `queue` capability Artemis would make a topic, and drop what no one subscribes to.
#[tokio::test]
async fn a_send_makes_a_queue_that_keeps_the_message_for_a_later_receiver() {
    let node = Node::shared(Product::Artemis).await;
    let sending = node.client();
    sending.sender("unheard-of").send("kept").await.unwrap();
    sending.close().await;

    // Artemis's own name for the queue "unheard-of" at the address "unheard-of".
    let message = next(&node.client().receiver("unheard-of::unheard-of")).await;
    assert_eq!(message.text().unwrap(), "kept");
}
