//! Senders and receivers after a fault of the link or the connection.

use std::time::Duration;

use futures::future::{join, join_all, try_join_all};
use servicebus_broker::{Broker, Condition, Fault, Operation};
use servicebus_processor::{DeadLetterOptions, ErrorKind};
use tokio::task::unconstrained;

use crate::setting::{PATIENCE, Setting, failure, next, soon};

#[tokio::test]
async fn all_users_of_a_client_recover_through_one_reconnect() {
    let setting = Setting::new().await;
    let senders: Vec<_> = (0..10).map(|_| setting.client.sender("orders")).collect();
    let receivers: Vec<_> = (0..10).map(|_| setting.client.receiver("orders")).collect();
    let faults: [fn(&Broker); 3] = [
        |_| {},
        Broker::cut_connections,
        |broker| broker.close_connections(Condition::ConnectionForced),
    ];
    for (fault, connections) in faults.into_iter().zip(1..) {
        let sending = async {
            setting.until(|it| it.orders.ledger().credit == 10).await;
            fault(&setting.broker);
            try_join_all(senders.iter().map(|sender| sender.send("one"))).await.unwrap();
        };
        tokio::join!(join_all(receivers.iter().map(next)), sending);
        assert_eq!(setting.broker.traffic().connections, connections);
    }
}

#[tokio::test]
async fn detached_links_are_attached_again_on_the_same_connection() {
    let setting = Setting::new().await;
    for _ in 0..20 {
        setting.round_trip().await;
        setting.receiver.peek(1).await.unwrap();
        setting.broker.detach_links(Condition::DetachForced);
    }
    assert_eq!(setting.broker.traffic().connections, 1);
}

#[tokio::test(start_paused = true)]
async fn links_that_the_broker_forgot_are_replaced() {
    let setting = Setting::on_bus("orders").await;
    setting.round_trip().await;
    setting.receiver.peek(1).await.unwrap();
    setting.broker.forget_links();
    let receiving = setting.receiver.receive(1, Duration::from_secs(180));
    let (sent, peeked, received) =
        tokio::join!(setting.sender.send("found"), setting.receiver.peek(1), receiving);
    sent.and(peeked).unwrap();
    assert_eq!(received.unwrap().len(), 1);
    assert_eq!(setting.broker.traffic().connections, 1);
}

#[tokio::test(start_paused = true)]
async fn a_socket_that_swallows_everything_is_replaced_and_a_healthy_idle_one_is_not() {
    let setting = Setting::on_bus("orders").await;
    let idling = setting.receiver.receive(1, Duration::from_secs(300)).await;
    assert!(idling.unwrap().is_empty());
    assert_eq!(setting.broker.traffic().connections, 1);

    setting.broker.black_hole_connections();
    setting.round_trip().await;
    assert_eq!(setting.broker.traffic().connections, 2);
}

#[tokio::test]
async fn a_refused_connection_is_tried_in_one_series_for_all_callers() {
    let setting = Setting::with_client(|client| client.max_retries(1)).await;
    setting.broker.inject(Fault::refuse(Operation::Connect, Condition::ServerBusy).times(1));
    // Only callers that overlap an attempt share it, so the retry is held until all have joined it.
    let retry = setting.broker.inject(Fault::hold(Operation::Connect));
    let sending = unconstrained(join_all((0..100).map(|_| setting.sender.send("no"))));
    let refusing = async {
        retry.wait_for_hits(1).await;
        // A timer set after the callers' pauses ends no sooner than they do.
        tokio::time::sleep(Duration::ZERO).await;
        setting.broker.cut_connections();
    };
    for sent in soon(join(sending, refusing)).await.0 {
        assert!(failure(sent, ErrorKind::Connection).starts_with("can't connect to localhost:"));
    }
    assert_eq!(setting.broker.traffic().connections, 2);
    retry.clear();
    setting.round_trip().await;
}

#[tokio::test]
async fn closing_the_client_cuts_a_pause_between_retries_short() {
    let setting = Setting::with_client(|client| client.retry_delay(PATIENCE * 2)).await;
    let busy = setting.broker.inject(Fault::refuse(Operation::Send, Condition::ServerBusy));
    let closing = async {
        busy.wait_for_hits(1).await;
        setting.client.close().await;
    };
    let (sent, ()) = soon(async { tokio::join!(setting.sender.send("no"), closing) }).await;
    assert!(sent.unwrap_err().to_string().contains("closed"));
}

#[tokio::test]
async fn a_message_whose_link_is_gone_is_settled_by_lock_token() {
    let setting = Setting::new().await;
    let (done, dead) = (setting.held_message().await, setting.held_message().await);
    setting.broker.cut_connections();
    setting.receiver.renew_lock(&done).await.unwrap();
    setting.receiver.complete(&done).await.unwrap();
    let options = DeadLetterOptions::from("stale").with_property("age", 9);
    setting.receiver.dead_letter(&dead, options).await.unwrap();

    let [dead] = &setting.orders.dead_letters()[..] else { panic!() };
    assert_eq!(dead.dead_letter_reason(), Some("stale"));
    assert_eq!(dead.property("age"), Some(&9.into()));
    assert_eq!(setting.orders.ledger().delivered, 2);
}

#[tokio::test]
async fn a_settlement_that_a_dying_link_swallowed_is_made_by_lock_token() {
    let setting = Setting::new().await;
    let message = setting.held_message().await;
    // The client does not know yet, so it settles on the dead link.
    setting.orders.detach_links(Condition::DetachForced);
    setting.receiver.complete(&message).await.unwrap();
    assert_eq!(setting.orders.ledger().completed, 1);
}

#[tokio::test]
async fn a_settlement_that_worked_just_before_its_link_died_is_unknown_and_not_a_lost_lock() {
    let setting = Setting::new().await;
    let message = setting.held_message().await;
    let unanswered = setting.broker.inject(Fault::lose_reply(Operation::SettleOnLink));
    let cutting = async {
        soon(unanswered.wait_for_hits(1)).await;
        setting.broker.cut_connections();
    };
    let (completed, ()) = tokio::join!(setting.receiver.complete(&message), cutting);
    failure(completed, ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn a_lock_that_went_with_its_connection_is_reported_lost() {
    let setting = Setting::new().await;
    setting.broker.void_locks_on_disconnect(true);
    let message = setting.held_message().await;
    setting.broker.cut_connections();
    next(&setting.receiver).await;
    failure(setting.receiver.complete(&message).await, ErrorKind::LockLost);
}

#[tokio::test]
async fn reconnects_leave_no_task_or_link_behind() {
    let setting = Setting::new().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    for _ in 0..50 {
        setting.round_trip().await;
        setting.receiver.peek(1).await.unwrap();
        setting.broker.cut_connections();
    }
    soon(async {
        while tasks() > before {
            tokio::task::yield_now().await;
        }
    })
    .await;
    assert_eq!(setting.broker.traffic().open_links, 0);
}
