//! `receiver.transaction()`.

use super::*;

async fn next(receiver: &Receiver) -> ReceivedMessage {
    receiver.receive(1, secs(5)).await.unwrap().remove(0)
}

#[tokio::test(start_paused = true)]
async fn sends_and_the_four_settlements_take_effect_at_the_commit() {
    let chain = Chain::new(false, "a b c d").await;
    let receiver = chain.bus.client().transactional_receiver("jobs");
    let messages = receiver.receive(4, secs(5)).await.unwrap();
    let transaction = receiver.transaction().await.unwrap();
    transaction.send("invoices", "invoice").await.unwrap();
    transaction.complete(&messages[0]).await.unwrap();
    transaction.abandon(&messages[1]).await.unwrap();
    transaction.defer(&messages[2]).await.unwrap();
    transaction.dead_letter(&messages[3], "Why").await.unwrap();
    assert_eq!((chain.queue.counts().locked, chain.invoices.counts().available), (4, 0));

    transaction.commit().await.unwrap();
    assert_eq!(chain.contents(), ["b c", "invoice", ""]);
    assert_eq!((chain.queue.counts().deferred, chain.charged()), (1, 1));
    assert_eq!(chain.queue.dead_letters()[0].dead_letter_reason(), Some("Why"));
    assert_eq!(receiver.complete(&messages[0]).await.unwrap_err().kind(), ErrorKind::LockLost);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_or_a_drop_undoes_all_and_leaves_the_message_to_settle_again() {
    for is_dropped in [false, true] {
        let chain = Chain::new(false, "a").await;
        let receiver = chain.bus.client().transactional_receiver("jobs");
        let (message, transaction) = (next(&receiver).await, receiver.transaction().await.unwrap());
        transaction.complete(&message).await.unwrap();
        transaction.send("invoices", "invoice").await.unwrap();
        match is_dropped {
            true => drop(transaction),
            false => transaction.rollback().await.unwrap(),
        }
        receiver.dead_letter(&message, "Why").await.unwrap();
        assert_eq!((chain.dead(), bodies(&chain.invoices)), ("a".into(), "".into()));
        assert_eq!(chain.bus.broker().traffic().rollbacks, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_receiver_reaches_only_its_own_entity_and_names_the_cure() {
    let chain = Chain::new(false, "a").await;
    let receiver = chain.bus.client().receiver("jobs");
    let (message, transaction) = (next(&receiver).await, receiver.transaction().await.unwrap());
    let refusal = transaction.send("invoices", "invoice").await.unwrap_err();
    assert!(refusal.to_string().contains("transactional_receiver"), "{refusal}");
    let refusal = transaction.set_session_state("state").await.unwrap_err();
    assert!(refusal.to_string().contains("accept_session"), "{refusal}");
    transaction.rollback().await.unwrap();

    let transaction = receiver.transaction().await.unwrap();
    transaction.send("jobs", "b").await.unwrap();
    transaction.complete(&message).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(chain.contents(), ["b", "", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_may_send_before_anything_was_received() {
    let chain = Chain::new(false, "a").await;
    let receiver = chain.bus.client().transactional_receiver("jobs");
    let transaction = receiver.transaction().await.unwrap();
    for _ in 0..50 {
        tokio::try_join!(transaction.send("invoices", "x"), transaction.send("audit", "x"))
            .unwrap();
    }
    transaction.complete(&next(&receiver).await).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!([&chain.queue, &chain.audit].map(|it| it.counts().available), [0, 50]);
}

#[tokio::test(start_paused = true)]
async fn after_a_step_has_failed_the_commit_is_a_rollback() {
    use ErrorKind::*;
    for kind in [LockLost, EntityNotFound, AlreadySettled, QuotaExceeded] {
        let chain = Chain::new(false, "a").await;
        let receiver = chain.bus.client().transactional_receiver("jobs");
        let (message, transaction) = (next(&receiver).await, receiver.transaction().await.unwrap());
        transaction.send("invoices", "invoice").await.unwrap();
        let failure = match kind {
            LockLost => {
                chain.queue.expire_locks();
                transaction.complete(&message).await
            }
            EntityNotFound => transaction.send("nowhere", "x").await,
            AlreadySettled => {
                transaction.complete(&message).await.unwrap();
                transaction.complete(&message).await
            }
            _ => {
                let sends = (0..120).map(|_| transaction.send("audit", "x"));
                futures::future::join_all(sends).await.into_iter().collect()
            }
        };
        assert_eq!(failure.unwrap_err().kind(), kind);
        assert_eq!(transaction.commit().await.unwrap_err().kind(), kind);
        assert_eq!(chain.contents(), ["a", "", ""]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_state_that_is_set_after_the_session_is_closed_is_a_failed_step() {
    let chain = Chain::new(true, "s1").await;
    let receiver = chain.bus.client().transactional_receiver("jobs");
    let session = receiver.accept_session("s").await.unwrap();
    let transaction = session.transaction().await.unwrap();
    transaction.send("audit", "seen").await.unwrap();
    session.close().await;
    transaction.set_session_state("done").await.unwrap_err();
    let error = transaction.commit().await.unwrap_err();
    assert!(error.to_string().contains("a step failed"), "{error}");
    assert_eq!(chain.contents(), ["s1", "", ""]);
}

#[tokio::test(start_paused = true)]
async fn a_sessions_state_and_a_deferred_message_join_a_transaction() {
    let chain = Chain::new(true, "s1").await;
    let receiver = chain.bus.client().transactional_receiver("jobs");
    let session = receiver.accept_session("s").await.unwrap();
    let message = next(&session).await;
    session.defer(&message).await.unwrap();
    let deferred = session.receive_deferred(&[message.sequence_number()]).await.unwrap();

    let transaction = session.transaction().await.unwrap();
    transaction.set_session_state("done").await.unwrap();
    transaction.complete(&deferred[0]).await.unwrap();
    transaction.send("audit", "seen").await.unwrap();
    assert_eq!(chain.queue.session_state("s"), None);
    transaction.commit().await.unwrap();
    assert_eq!(chain.queue.session_state("s").unwrap(), "done");
    assert_eq!(chain.contents(), ["", "", "seen"]);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_needs_a_lock_and_a_service_bus() {
    let chain = Chain::new(false, "").await;
    let deleting = chain.bus.client().receiver_with_mode("jobs", ReceiveMode::ReceiveAndDelete);
    assert_eq!(deleting.transaction().await.unwrap_err().kind(), ErrorKind::NotAllowed);
    let plain = ServiceBusClient::from_connection_string("amqp://guest:guest@127.0.0.1").unwrap();
    for receiver in [plain.receiver("jobs"), plain.transactional_receiver("jobs")] {
        assert_eq!(receiver.transaction().await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
