use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use servicebus_broker::{Broker, Condition, Fault, Operation, Queue, Status};
use servicebus_processor::{Entity, ErrorKind, Message};

use crate::setting::{Setting, failure, soon, texts};

async fn taking_at_most(bytes: usize) -> Setting {
    Setting::with(Broker::builder().queue("orders").max_message_size(bytes), |client| client).await
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{n:0100}")).collect()
}

#[tokio::test]
async fn concurrent_sends_share_one_link_and_outlast_its_credit() {
    let setting = Setting::new().await;
    try_join_all((0..5000).map(|_| setting.sender.send("one"))).await.unwrap();
    assert_eq!(setting.orders.counts().available, 5000);
    assert_eq!(setting.broker.traffic().attaches, 1);
}

#[tokio::test]
async fn many_messages_are_split_into_batches_and_keep_their_order() {
    let setting = taking_at_most(4096).await;
    let transfers = setting.broker.inject(Fault::delay(Operation::Send, Duration::ZERO));
    setting.sender.send_all(numbered(100)).await.unwrap();
    assert_eq!(texts(&setting.orders.messages()), numbered(100));
    assert_eq!(transfers.hits(), 5);
}

#[tokio::test]
async fn a_batch_filled_to_its_limit_is_taken() {
    let setting = taking_at_most(4096).await;
    let mut batch = setting.sender.create_batch().await.unwrap();
    while batch.try_add(&Message::new("x")).unwrap() {}
    assert!((4000..=batch.max_size()).contains(&batch.size()), "{batch:?}");
    failure(batch.try_add(&Message::new(vec![0; 4096])), ErrorKind::MessageTooLarge);
    let count = batch.len();
    setting.sender.send_batch(batch).await.unwrap();
    assert_eq!(setting.orders.counts().available, count);
}

#[tokio::test]
async fn an_oversized_message_is_refused_with_both_sizes_and_none_of_its_company_is_sent() {
    let setting = taking_at_most(4096).await;
    let large = || Message::new(vec![0; 5000]);
    let later = SystemTime::now() + Duration::from_secs(60);
    let results = [
        setting.sender.send(large()).await,
        setting.sender.send_all([Message::new("small"), large()]).await,
        setting.sender.schedule(large(), later).await.map(drop),
    ];
    for result in results {
        let text = failure(result, ErrorKind::MessageTooLarge);
        assert!(text.contains("is 5") && text.contains("4096 bytes"), "{text}");
    }
    assert!(setting.orders.messages().is_empty());
}

#[tokio::test]
async fn a_message_larger_than_any_batch_travels_where_the_entity_takes_it() {
    let setting = taking_at_most(8 << 20).await;
    let bodies = ["a".to_owned(), "b".repeat(5 << 20), "c".to_owned()];
    setting.sender.send_all(bodies.clone()).await.unwrap();
    assert!(texts(&setting.orders.messages()) == bodies);
}

#[tokio::test]
async fn many_scheduled_messages_get_their_numbers_in_order() {
    let setting = taking_at_most(4096).await;
    let later = SystemTime::now() + Duration::from_secs(60);
    let numbers = setting.sender.schedule_all(numbered(50), later).await.unwrap();
    setting.sender.cancel_all_scheduled(&numbers[1..]).await.unwrap();
    assert_eq!(texts(&setting.orders.messages()), numbered(1));
}

#[tokio::test(start_paused = true)]
async fn a_send_whose_answer_is_lost_is_repeated_under_the_same_id() {
    let queue = Queue::new("orders").duplicate_detection(Duration::from_secs(600));
    let setting = Setting::on_bus(queue).await;
    setting.broker.inject(Fault::lose_reply(Operation::Send).times(1));
    setting.sender.send("once").await.unwrap();
    let ledger = setting.orders.ledger();
    assert_eq!((ledger.enqueued, ledger.duplicates), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_transient_refusal_is_retried_as_often_as_allowed_and_a_lasting_one_never() {
    let setting = Setting::on_bus_with("orders", |client| client.max_retries(2)).await;
    let refuse = |condition| Fault::refuse(Operation::Send, condition);
    setting.broker.inject(refuse(Condition::ServerBusy).times(2));
    setting.sender.send("third time").await.unwrap();

    for (condition, kind, attempts) in [
        (Condition::ServerBusy, ErrorKind::Busy, 3),
        (Condition::ResourceLimitExceeded, ErrorKind::QuotaExceeded, 1),
    ] {
        let fault = setting.broker.inject(refuse(condition));
        failure(setting.sender.send("never").await, kind);
        assert_eq!(fault.hits(), attempts);
        fault.clear();
    }
}

#[tokio::test]
async fn a_send_that_may_have_arrived_is_unknown_though_its_retries_never_left() {
    let setting = Setting::new().await;
    let unanswered = setting.broker.inject(Fault::lose_reply(Operation::Send));
    let outage = async {
        soon(unanswered.wait_for_hits(1)).await;
        setting.broker.inject(Fault::refuse(Operation::Connect, Condition::ServerBusy));
        setting.broker.cut_connections();
    };
    let (sent, ()) = tokio::join!(setting.sender.send("stored"), outage);
    failure(sent, ErrorKind::OutcomeUnknown);
    assert_eq!(setting.orders.counts().available, 1);
}

#[tokio::test]
async fn a_timeout_at_the_broker_leaves_a_send_in_doubt_whatever_follows() {
    let setting = Setting::with_client(|client| client.max_retries(1)).await;
    let refuse_once = |condition| Fault::refuse(Operation::Send, condition).times(1);
    for is_scheduled in [false, true] {
        setting.broker.inject(refuse_once(Condition::Timeout));
        setting.broker.inject(refuse_once(Condition::ServerBusy));
        let result = match is_scheduled {
            false => setting.sender.send("perhaps").await,
            true => setting.sender.schedule("perhaps", SystemTime::now()).await.map(drop),
        };
        failure(result, ErrorKind::OutcomeUnknown);
    }
}

#[tokio::test]
async fn messages_that_may_not_share_a_batch_go_one_by_one() {
    let setting = Setting::new().await;
    // As a partitioned entity answers a batch with several partition keys.
    let refusal = || Fault::refuse(Operation::Send, Condition::NotAllowed).times(1);
    setting.broker.inject(refusal());
    setting.sender.send_all(["1", "2"]).await.unwrap();
    setting.broker.inject(refusal());
    let later = SystemTime::now() + Duration::from_secs(60);
    let numbers = setting.sender.schedule_all(["3", "4"], later).await;
    assert_eq!(numbers.unwrap(), [3, 4]);
    assert_eq!(texts(&setting.orders.messages()), ["1", "2", "3", "4"]);

    setting.broker.inject(refusal().times(2));
    failure(setting.sender.send_all(["5", "6"]).await, ErrorKind::NotAllowed);
}

#[tokio::test]
async fn a_later_batch_that_fails_says_how_many_were_sent() {
    let setting = taking_at_most(4096).await;
    setting
        .broker
        .inject(Fault::refuse(Operation::Send, Condition::ResourceLimitExceeded).after(1));
    let text = failure(setting.sender.send_all(numbered(100)).await, ErrorKind::QuotaExceeded);
    let stored = setting.orders.counts().available;
    assert!(text.starts_with(&format!("the first {stored} of 100 messages were sent")), "{text}");
}

#[tokio::test]
async fn a_sender_works_again_once_its_entity_is_enabled() {
    let setting = Setting::new().await;
    setting.round_trip().await;
    setting.orders.set_status(Status::Disabled).unwrap();
    let refused = setting.sender.send("refused").await.unwrap_err();
    assert!(refused.to_string().contains("entity-disabled"), "{refused}");
    setting.orders.set_status(Status::Active).unwrap();
    setting.round_trip().await;
}

#[tokio::test]
async fn what_can_never_be_sent_to_is_refused_without_connecting() {
    let setting = Setting::new().await;
    let cases = [
        (Entity::subscription("events", "audit"), ErrorKind::NotAllowed),
        (Entity::queue("orders").dead_letter_queue(), ErrorKind::NotAllowed),
        (Entity::queue(""), ErrorKind::InvalidConfiguration),
    ];
    for (entity, kind) in cases {
        failure(setting.client.sender(entity).send("no").await, kind);
    }
    assert_eq!(setting.broker.traffic().connections, 0);
}
