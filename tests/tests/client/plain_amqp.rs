//! What a plain AMQP broker cannot do is refused before anything is sent.

use std::time::{Duration, SystemTime};

use servicebus_broker::Broker;
use servicebus_processor::{Entity, ErrorKind, Message, ServiceBusClient};

use crate::setting::failure;

#[tokio::test]
async fn each_refusal_names_the_missing_ability() {
    let broker = Broker::start().await.unwrap();
    let client =
        ServiceBusClient::from_connection_string(&format!("amqp://{}", broker.address())).unwrap();
    let (sender, receiver) = (client.sender("orders"), client.receiver("orders"));
    let receive = async |entity| client.receiver(entity).receive(1, Duration::ZERO).await.map(drop);
    let timed = Message::new("later").with_scheduled_enqueue_time(SystemTime::now());
    let cases = [
        (sender.schedule("later", SystemTime::now()).await.map(drop), "scheduled messages"),
        (sender.send(timed).await, "scheduled messages"),
        (sender.send(Message::new("").with_property("span", Duration::ZERO)).await, "time spans"),
        (sender.cancel_scheduled(1).await, "scheduled messages"),
        (receiver.peek(1).await.map(drop), "peeking"),
        (receiver.receive_deferred(&[1]).await.map(drop), "deferral"),
        (receiver.accept_session("a").await.map(drop), "sessions"),
        (receive(Entity::subscription("events", "audit")).await, "subscriptions"),
        (receive(Entity::queue("orders").dead_letter_queue()).await, "dead-letter"),
    ];
    for (result, ability) in cases {
        let text = failure(result, ErrorKind::Unsupported);
        assert!(text.contains(ability), "{text}");
    }
    assert_eq!(broker.traffic().connections, 0);
}
