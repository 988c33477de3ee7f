//! Transactions that do not simply commit.

use std::time::Duration;

use servicebus_amqp_connection::LinkKind;
use servicebus_processor::admin::{Queue, Status};
use servicebus_processor::{Message, ServiceBusClient};

use super::{A_MOMENT, SHORT_LOCK, Survey, answer, delivery};
use crate::namespace::{left_in, next};

#[tokio::test]
async fn work_across_entities_is_rolled_back_and_then_committed() {
    let Some(survey) = Survey::begin().await else { return };
    let out = survey.new_queue(|queue| queue).await.unwrap();
    let other = survey.queue_with(["order"]).await;
    let (receiver, results) =
        (survey.client.transactional_receiver(survey.queue()), survey.client.receiver(&*out));
    let order = next(&receiver).await;
    let transaction = receiver.transaction().await.unwrap();
    transaction.complete(&order).await.unwrap();
    transaction.send(&*out, "void").await.unwrap();
    transaction.rollback().await.unwrap();
    let seen = delivery(survey.any(&other).await.as_ref());
    survey.compare("another receiver, after a rollback", "nothing", seen);
    survey.compare("the message is then abandoned", "ok", answer(&receiver.abandon(&order).await));
    let order = next(&receiver).await;
    survey.compare("it comes again", "order, delivery 2", delivery(Some(&order)));

    // As an atomic processor does it: declared ahead, with steps that do not wait for each other.
    let transaction = receiver.transaction().await.unwrap();
    survey.pass(Duration::from_secs(30)).await;
    let steps = tokio::join!(transaction.complete(&order), transaction.send(&*out, "invoice"));
    survey.compare("steps of a transaction that is 30 s old", "ok", answer(&steps.0.and(steps.1)));
    let seen = answer(&receiver.renew_lock(&order).await);
    survey.compare("a lock is renewed between settlement and commit", "ok", seen);
    survey.compare("the commit", "ok", answer(&transaction.commit().await));
    let seen = delivery(survey.any(&results).await.as_ref());
    survey.compare("what arrives", "invoice, delivery 1", seen);
}

#[tokio::test]
async fn a_lock_runs_out_before_or_after_its_settlement() {
    let Some(survey) = Survey::begin().await else { return };
    let queue = survey.new_queue(|queue| queue.lock_duration(SHORT_LOCK)).await.unwrap();
    survey.client.sender(&*queue).send("order").await.unwrap();
    let receiver = survey.client.transactional_receiver(&*queue);
    let (transaction, order) = (receiver.transaction().await.unwrap(), next(&receiver).await);
    survey.pass(SHORT_LOCK + A_MOMENT).await;
    let seen = answer(&transaction.complete(&order).await);
    survey.compare(
        "a lost lock is settled in a transaction",
        "com.microsoft:message-lock-lost",
        seen,
    );
    drop(transaction);

    let (transaction, order) = (receiver.transaction().await.unwrap(), next(&receiver).await);
    transaction.complete(&order).await.unwrap();
    survey.pass(SHORT_LOCK + A_MOMENT).await;
    let seen = answer(&transaction.commit().await);
    survey.compare("a lock runs out between settlement and commit", "ok", seen);
    survey.compare("messages left after that", 0, left_in(&receiver).await.len());
}

#[tokio::test]
async fn a_connection_is_lost_before_the_commit() {
    let Some(survey) = Survey::begin().await else { return };
    let lock = Duration::from_secs(15);
    let queue = &*survey.new_queue(|queue| queue.lock_duration(lock)).await.unwrap();
    survey.client.sender(queue).send("order").await.unwrap();
    let all_but_commit = async |client: &ServiceBusClient| {
        let receiver = client.transactional_receiver(queue);
        let (transaction, order) = (receiver.transaction().await.unwrap(), next(&receiver).await);
        transaction.complete(&order).await.unwrap();
        transaction
    };
    survey.crash_after(all_but_commit).await;

    survey.pass(lock).await;
    let seen = delivery(survey.any(&survey.client.receiver(queue)).await.as_ref());
    survey.compare(
        "one lock after an open transaction's connection is lost",
        "order, delivery 2",
        seen,
    );
}

#[tokio::test]
async fn some_of_the_work_is_refused() {
    let Some(survey) = Survey::begin().await else { return };
    let node = survey.node(survey.sessions());
    let (link, _events) = node.attach(LinkKind::Sender).await.unwrap();
    let transaction = node.declare().await.unwrap();
    let send = |message: Message| {
        link.send(vec![message.encode().unwrap()].into(), 0, Some(transaction.id()))
    };
    send(Message::new("sound").with_session_id("a")).await.unwrap();
    let seen = answer(&send(Message::new("no session")).await);
    survey.compare("a send in a transaction lacks its session id", "amqp:not-allowed", seen);
    let seen = answer(&transaction.commit().await);
    survey.compare("the commit after that", "amqp:transaction:rollback", seen);
}

/// Azure may well commit it, and dead-letter it at the source as it does in forwarding.
#[tokio::test]
async fn a_send_via_another_queue_lacks_its_session_id() {
    let Some(survey) = Survey::begin().await else { return };
    let receiver = survey.client.transactional_receiver(survey.queue());
    let transaction = receiver.transaction().await.unwrap();
    let seen = answer(&transaction.send(survey.sessions(), "no session").await);
    survey.compare("a send via another queue lacks its session id", "amqp:not-allowed", seen);
    let _ = transaction.commit().await;

    survey.pass(SHORT_LOCK).await;
    let counts = survey.client.admin().counts(survey.queue()).await.unwrap();
    survey.compare(
        "dead letters at the source",
        0,
        counts.dead_letters + counts.transfer_dead_letters,
    );
}

#[tokio::test]
async fn a_transaction_passes_its_time_limit() {
    let Some(survey) = Survey::begin().await else { return };
    let receiver = survey.client.transactional_receiver(survey.queue());
    let transaction = receiver.transaction().await.unwrap();
    transaction.send(survey.queue(), "late").await.unwrap();
    survey.pass(Duration::from_secs(125)).await;
    let seen = answer(&transaction.commit().await);
    survey.compare("a commit after two minutes", "amqp:transaction:timeout", seen);
    survey.compare("messages that it sent", 0, left_in(&receiver).await.len());
}

#[tokio::test]
async fn a_destination_is_disabled_before_the_commit() {
    let Some(survey) = Survey::begin().await else { return };
    let (admin, out) = (survey.client.admin(), survey.new_queue(|queue| queue).await.unwrap());
    let receiver = survey.client.transactional_receiver(survey.queue());
    let transaction = receiver.transaction().await.unwrap();
    transaction.send(&*out, "invoice").await.unwrap();
    admin.ensure(Queue::new(out).status(Status::Disabled)).await.unwrap();
    survey.compare("a commit to a disabled queue", "ok", answer(&transaction.commit().await));

    survey.pass(SHORT_LOCK).await;
    let counts = admin.counts(survey.queue()).await.unwrap();
    survey.compare("transfer dead letters after that", 1, counts.transfer_dead_letters);
}
