//! What becomes of messages, where Microsoft's articles are silent.

use std::time::{Duration, Instant, SystemTime};

use servicebus_amqp_connection::{Event, LinkKind, SettleMode};
use servicebus_processor::admin::{Queue, Status};
use servicebus_processor::{AbandonOptions, Entity, Message, ReceivedMessage};
use servicebus_tests::within;

use super::{A_MOMENT, SHORT_LOCK, Survey, answer, delivery, say};
use crate::namespace::{PATIENCE, left_in, next};

#[tokio::test]
async fn a_locked_message_is_shown_renewed_and_returned() {
    let Some(survey) = Survey::begin().await else { return };
    let receiver = survey.queue_with(["first", "second"]).await;
    let started = Instant::now();
    let first = next(&receiver).await;
    let shown = left_in(&receiver).await.join(" ");
    survey.compare("a peek meets a locked message", "first second", shown);

    survey.pass(A_MOMENT).await;
    let end = receiver.renew_lock(&first).await.unwrap();
    let gained = end.duration_since(first.locked_until().unwrap()).unwrap_or_default();
    let is_from_now = (A_MOMENT / 2..=2 * A_MOMENT + started.elapsed()).contains(&gained);
    let seen = if is_from_now { "from now".to_owned() } else { format!("{gained:?} more") };
    survey.compare("a renewed lock lasts its duration", "from now", seen);

    let options = AbandonOptions::new().with_property("tried", true);
    receiver.abandon_with(&first, options).await.unwrap();
    let after = [next(&receiver).await, next(&receiver).await];
    survey.compare("next after an abandon", "first, delivery 2", delivery(after.first()));
    let is_property = after.iter().any(|message| message.property("tried").is_some());
    survey.compare("a property changed in a settlement is the application's", true, is_property);
}

#[tokio::test]
async fn a_deferred_message_is_counted_and_stays_until_it_expires() {
    let Some(survey) = Survey::begin().await else { return };
    let life = Duration::from_secs(15);
    let receiver = survey.queue_with([Message::new("later").with_time_to_live(life)]).await;
    let message = next(&receiver).await;
    receiver.defer(&message).await.unwrap();
    let number = [message.sequence_number()];
    let fetched = receiver.receive_deferred(&number).await.unwrap();
    survey.compare("a deferred message is fetched", "later, delivery 2", delivery(fetched.first()));

    receiver.abandon(&fetched[0]).await.unwrap();
    let state = receiver.peek_from(0, 1).await.unwrap().first().map(ReceivedMessage::state);
    survey.compare("it is abandoned", "Some(Deferred)", format!("{state:?}"));
    survey.pass(life + A_MOMENT).await;
    let seen = answer(&receiver.receive_deferred(&number).await);
    survey.compare("it is fetched after its time to live", "com.microsoft:message-not-found", seen);
}

#[tokio::test]
async fn sequence_numbers_are_unknown_or_change() {
    let Some(survey) = Survey::begin().await else { return };
    let (sender, receiver) =
        (survey.client.sender(survey.queue()), survey.client.receiver(survey.queue()));
    let seen = answer(&receiver.receive_deferred(&[999]).await);
    survey.compare(
        "an unknown sequence number is received",
        "com.microsoft:message-not-found",
        seen,
    );
    let seen = answer(&sender.cancel_scheduled(999).await);
    survey.compare("an unknown sequence number is cancelled", "amqp:not-allowed", seen);

    let number = sender.schedule("due", SystemTime::now() + A_MOMENT).await.unwrap();
    survey.pass(A_MOMENT).await;
    let is_new = next(&receiver).await.sequence_number() != number;
    survey.compare("a scheduled message that comes due gets a new number", true, is_new);
}

#[tokio::test]
async fn a_message_is_sent_as_this_client_never_would() {
    let Some(survey) = Survey::begin().await else { return };
    let (node, receiver) = (survey.node(survey.queue()), survey.client.receiver(survey.queue()));
    let (link, _events) = node.attach(LinkKind::Sender).await.unwrap();
    link.send(vec![Message::new("nameless").encode().unwrap()].into(), 0, None).await.unwrap();
    let has_id = next(&receiver).await.message_id().is_some();
    survey.compare("a message without an id is given one", true, has_id);

    // Properties, then message annotations, then the body.
    let disordered = b"\x00\x53\x73\x45\x00\x53\x72\xc1\x01\x00\x00\x53\x75\xa0\x01x";
    let seen = answer(&link.send(vec![disordered[..].into()].into(), 0, None).await);
    survey.compare("sections come out of order", "ok", seen);
    survey.any(&receiver).await;

    // Delivery annotations with `x-hop` = true, then the body.
    let annotated = b"\x00\x53\x71\xc1\x09\x02\xa3\x05x-hop\x41\x00\x53\x75\xa0\x01x";
    link.send(vec![annotated[..].into()].into(), 0, None).await.unwrap();
    let (taker, mut events) = node.attach(LinkKind::Receiver(SettleMode::OnSend)).await.unwrap();
    taker.grant(1);
    let Some(Event::Delivery(delivery)) = within(PATIENCE, events.recv()).await else {
        panic!("no message came");
    };
    let has_them = delivery.payload.windows(5).any(|bytes| bytes == b"x-hop");
    survey.compare("a sender's delivery annotations reach the receiver", true, has_them);
}

#[tokio::test]
async fn messages_and_dead_letters_are_forwarded_or_cannot_be() {
    let Some(survey) = Survey::begin().await else { return };
    let (client, target) = (&survey.client, survey.queue());
    let source_of = |message: Option<ReceivedMessage>| match message {
        Some(message) if message.dead_letter_source().is_some() => "it names its source",
        Some(_) => "it names no source",
        None => "nothing",
    };
    let rejecting = survey.new_queue(|it| it.forward_dead_letters_to(target)).await.unwrap();
    client.sender(&*rejecting).send("poison").await.unwrap();
    let receiver = client.receiver(&*rejecting);
    receiver.dead_letter(&next(&receiver).await, "poison").await.unwrap();
    let seen = source_of(survey.any(&client.receiver(target)).await);
    survey.compare("a dead letter is forwarded", "it names its source", seen);

    let source = survey.new_queue(|queue| queue.forward_to(target)).await.unwrap();
    client.admin().ensure(Queue::new(target).status(Status::Disabled)).await.unwrap();
    client.sender(&*source).send("stuck").await.unwrap();
    survey.pass(SHORT_LOCK).await;
    let counts = client.admin().counts(&*source).await.unwrap();
    let seen = format!("{} and {}", counts.transfer_dead_letters, counts.dead_letters);
    survey.compare("transfer and other dead letters, if the target is disabled", "1 and 0", seen);
    let transfers = client.receiver(Entity::queue(source).transfer_dead_letter_queue());
    let seen = source_of(survey.any(&transfers).await);
    survey.compare("a transfer dead letter is received", "it names no source", seen);
}

#[tokio::test]
async fn a_peek_goes_through_the_partitions() {
    let Some(survey) = Survey::begin().await else { return };
    let queue = match survey.new_queue(Queue::partitioned).await {
        Err(error) if survey.embedded().is_none() => return say(&format!("skipped  {error}")),
        queue => queue.unwrap(),
    };
    let keyed = (0..40).map(|key| Message::new("work").with_partition_key(key.to_string()));
    survey.client.sender(&*queue).send_all(keyed).await.unwrap();
    let (receiver, mut shown) = (survey.client.receiver(&*queue), 0);
    while let (page @ [_, ..], ..=100) = (&receiver.peek(100).await.unwrap()[..], shown) {
        shown += page.len();
    }
    survey.compare("of 40 messages in many partitions, peeking shows", 40, shown);
}
