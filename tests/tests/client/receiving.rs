use std::time::Duration;

use futures::future::try_join_all;
use servicebus_broker::{Condition, Fault, Operation, Queue};
use servicebus_processor::{AbandonOptions, ErrorKind, ReceiveMode, Value};

use crate::setting::{PATIENCE, Setting, failure, next, soon, texts};

#[tokio::test]
async fn no_message_is_locked_beyond_those_asked_for_or_after_the_call() {
    let setting = Setting::new().await;
    let none = setting.receiver.receive(5, Duration::from_millis(10)).await;
    assert!(none.unwrap().is_empty());
    assert_eq!(setting.orders.ledger().credit, 0);

    setting.orders.send_all(["1", "2", "3"]).unwrap();
    let two = setting.receiver.receive(2, PATIENCE).await.unwrap();
    assert_eq!(texts(&two), ["1", "2"]);
    assert_eq!(setting.orders.counts().available, 1);
}

#[tokio::test]
async fn the_largest_arguments_work_and_no_messages_at_all_is_refused() {
    let setting = Setting::new().await;
    for _ in 0..5 {
        setting.orders.send("one").unwrap();
        let received = soon(setting.receiver.receive(usize::MAX, Duration::MAX)).await;
        assert_eq!(received.unwrap().len(), 1);
    }
    assert_eq!(setting.receiver.peek(usize::MAX).await.unwrap().len(), 5);
    failure(setting.receiver.receive(0, PATIENCE).await, ErrorKind::InvalidArgument);
}

/// Drops a call to receive while the broker's delivery of "on its way" is still on the wire.
async fn drop_a_call_too_late(setting: &Setting, receiver: &servicebus_processor::Receiver) {
    tokio::select! {
        _ = receiver.receive(5, PATIENCE) => unreachable!(),
        () = setting.until(|it| it.orders.ledger().credit == 5) => {}
    }
    // This runtime has one thread, so the drain has not left yet.
    setting.orders.send("on its way").unwrap();
}

#[tokio::test]
async fn what_was_on_its_way_to_a_dropped_call_goes_to_the_next() {
    let setting = Setting::new().await;
    let receiver = setting.client.receiver_with_mode("orders", ReceiveMode::ReceiveAndDelete);
    drop_a_call_too_late(&setting, &receiver).await;
    setting.until(|it| it.orders.ledger().credit == 0).await;
    assert_eq!(next(&receiver).await.text().unwrap(), "on its way");
}

#[tokio::test]
async fn closing_releases_what_no_call_was_given() {
    let setting = Setting::new().await;
    drop_a_call_too_late(&setting, &setting.receiver).await;
    setting.receiver.close().await;
    assert_eq!(setting.orders.ledger().released, 1);
    assert_eq!(next(&setting.client.receiver("orders")).await.delivery_count(), 1);
    failure(setting.receiver.receive(1, PATIENCE).await, ErrorKind::Closed);
}

#[tokio::test]
async fn closing_ends_a_waiting_call() {
    let setting = Setting::new().await;
    let closing = async {
        setting.until(|it| it.orders.ledger().credit == 1).await;
        soon(setting.receiver.close()).await;
    };
    let (received, ()) = tokio::join!(setting.receiver.receive(1, Duration::MAX), closing);
    failure(received, ErrorKind::Closed);
}

#[tokio::test]
async fn a_waiting_call_holds_up_neither_settlements_nor_renewals() {
    let setting = Setting::new().await;
    setting.orders.send_all(["held"; 200]).unwrap();
    let (receiver, mut held) = (&setting.receiver, Vec::new());
    while held.len() < 200 {
        held.extend(receiver.receive(200, PATIENCE).await.unwrap());
    }
    let settling = try_join_all(held.iter().map(|message| async move {
        receiver.renew_lock(message).await?;
        receiver.complete(message).await
    }));
    tokio::select! {
        biased;
        _ = receiver.receive(1, Duration::MAX) => unreachable!(),
        settled = soon(settling) => drop(settled.unwrap()),
    }
    let ledger = setting.orders.ledger();
    assert_eq!((ledger.renewals, ledger.completed), (200, 200));
}

#[tokio::test]
async fn a_lock_that_ran_out_can_be_neither_renewed_nor_settled() {
    let setting = Setting::new().await;
    let message = setting.held_message().await;
    setting.orders.expire_locks();
    failure(setting.receiver.renew_lock(&message).await, ErrorKind::LockLost);
    failure(setting.receiver.complete(&message).await, ErrorKind::LockLost);
    assert_eq!(next(&setting.receiver).await.delivery_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_settlement_is_repeated_by_lock_token() {
    let setting = Setting::on_bus("orders").await;
    let message = setting.held_message().await;
    setting.broker.inject(Fault::refuse(Operation::Settle, Condition::ServerBusy).times(2));
    setting.receiver.complete(&message).await.unwrap();
    assert_eq!(setting.orders.ledger().completed, 1);
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_its_link_ignores_is_made_by_lock_token() {
    let setting =
        Setting::on_bus(Queue::new("orders").lock_duration(Duration::from_secs(300))).await;
    let message = setting.held_message().await;
    setting.broker.inject(Fault::ignore(Operation::SettleOnLink));
    setting.receiver.complete(&message).await.unwrap();
    assert_eq!(setting.orders.ledger().completed, 1);
}

#[tokio::test]
async fn a_settlement_with_a_bad_property_leaves_the_message_to_be_settled() {
    let setting = Setting::new().await;
    let message = setting.held_message().await;
    let options = AbandonOptions::new().with_property("tags", Value::List(Vec::new()));
    let abandoned = setting.receiver.abandon_with(&message, options).await;
    assert!(failure(abandoned, ErrorKind::InvalidArgument).contains("\"tags\""));
    setting.receiver.release(&message).await.unwrap();
}

#[tokio::test]
async fn a_malformed_message_is_dead_lettered_and_hides_no_other() {
    let setting = Setting::new().await;
    setting.orders.send_raw(vec![0; 1000], None).unwrap();
    setting.orders.send("sound").unwrap();
    assert_eq!(texts(&setting.receiver.peek(10).await.unwrap()), ["sound"]);
    assert_eq!(next(&setting.receiver).await.text().unwrap(), "sound");
    setting.until(|it| it.orders.counts().dead_lettered == 1).await;
    assert_eq!(setting.broker.traffic().attaches, 1);
    assert_eq!(setting.orders.dead_letters()[0].dead_letter_reason(), Some("MalformedMessage"));
}

#[tokio::test]
async fn peeking_passes_malformed_messages_and_comes_to_an_end() {
    let setting = Setting::new().await;
    let send_malformed = |number: Option<u16>| {
        let mut bytes = Vec::new();
        if let Some(number) = number {
            bytes.extend(b"\x00\x53\x72\xc1\x1b\x02\xa3\x15x-opt-sequence-number\x61");
            bytes.extend(number.to_be_bytes());
        }
        bytes.extend([0; 100]);
        setting.orders.send_raw(bytes, None).unwrap();
    };
    // More than a page that can be passed by their numbers, and then some that have none.
    (1..=300).map(Some).chain([None; 2]).for_each(send_malformed);
    setting.orders.send_all(["first", "second"]).unwrap();
    send_malformed(None);
    for expected in [&["first"][..], &["second"], &[]] {
        assert_eq!(texts(&setting.receiver.peek(1).await.unwrap()), expected);
    }
}
