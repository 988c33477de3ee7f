//! What each settlement does to a message.

use std::time::Duration;

use servicebus_processor::{AbandonOptions, DeadLetterOptions, DeferOptions, Entity, ErrorKind};

use crate::namespace::{Namespace, left_in, next};

#[tokio::test]
async fn a_completed_message_is_gone_and_cannot_be_settled_again() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with(["done"]).await;
    let message = next(&receiver).await;
    let renewed_until = receiver.renew_lock(&message).await.unwrap();
    assert!(renewed_until >= message.locked_until().unwrap());
    receiver.complete(&message).await.unwrap();

    assert!(left_in(&receiver).await.is_empty());
    assert!(receiver.receive(1, Duration::from_millis(100)).await.unwrap().is_empty());
    assert_eq!(receiver.abandon(&message).await.unwrap_err().kind(), ErrorKind::LockLost);
}

#[tokio::test]
async fn an_abandon_counts_as_a_delivery_and_a_release_does_not() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with(["again"]).await;
    receiver.release(&next(&receiver).await).await.unwrap();
    let released = next(&receiver).await;
    let options = AbandonOptions::new().with_property("tried", true);
    receiver.abandon_with(&released, options).await.unwrap();
    let abandoned = next(&receiver).await;
    receiver.complete(&abandoned).await.unwrap();

    assert_eq!((released.delivery_count(), abandoned.delivery_count()), (1, 2));
    assert_eq!(abandoned.property("tried"), Some(&true.into()));
}

#[tokio::test]
async fn a_dead_letter_keeps_its_reason_and_properties() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with(["poison"]).await;
    let options =
        DeadLetterOptions::from("unreadable").with_description("no total").with_property("line", 3);
    receiver.dead_letter(&next(&receiver).await, options).await.unwrap();

    let dead_letters =
        namespace.client.receiver(Entity::queue(namespace.queue()).dead_letter_queue());
    let dead = next(&dead_letters).await;
    dead_letters.complete(&dead).await.unwrap();
    assert_eq!(dead.dead_letter_reason(), Some("unreadable"));
    assert_eq!(dead.dead_letter_description(), Some("no total"));
    assert_eq!(dead.property("line"), Some(&3.into()));
}

#[tokio::test]
async fn a_deferred_message_is_fetched_by_its_number_and_settled_by_its_token() {
    let namespace = Namespace::new().await;
    let receiver = namespace.queue_with(["later", "now"]).await;
    let later = next(&receiver).await;
    let options = DeferOptions::new().with_property("waits for", "now");
    receiver.defer_with(&later, options).await.unwrap();
    let now = next(&receiver).await;
    receiver.complete(&now).await.unwrap();
    assert_eq!(now.text().unwrap(), "now");

    let number = [later.sequence_number()];
    let fetched = receiver.receive_deferred(&number).await.unwrap().remove(0);
    receiver.complete(&fetched).await.unwrap();
    assert_eq!(fetched.property("waits for"), Some(&"now".into()));
    let again = receiver.receive_deferred(&number).await;
    assert_eq!(again.unwrap_err().kind(), ErrorKind::MessageNotFound);
}
