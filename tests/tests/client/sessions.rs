//! A receiver that holds a session.

use std::time::Duration;

use servicebus_broker::{Fault, Operation, Queue};
use servicebus_processor::{ErrorKind, Message};

use crate::setting::{PATIENCE, Setting, failure, next, soon};

async fn with_a_session() -> Setting {
    let setting = Setting::of(Queue::new("orders").requires_session()).await;
    setting.orders.send(Message::new("first").with_session_id("a")).unwrap();
    setting
}

#[tokio::test]
async fn a_session_that_is_lost_is_never_taken_again_silently() {
    let faults: [fn(&Setting); 2] =
        [|it| it.broker.cut_connections(), |it| it.orders.expire_locks()];
    for fault in faults {
        let setting = with_a_session().await;
        let session = setting.receiver.accept_session("a").await.unwrap();
        let message = next(&session).await;
        fault(&setting);
        failure(session.receive(1, PATIENCE).await, ErrorKind::SessionLockLost);
        failure(session.complete(&message).await, ErrorKind::SessionLockLost);
        failure(session.set_session_state("late").await, ErrorKind::SessionLockLost);
        failure(session.renew_session_lock().await, ErrorKind::SessionLockLost);
        assert_eq!(setting.orders.ledger().sessions_accepted, 1);
    }
}

#[tokio::test]
async fn a_session_that_is_granted_after_its_caller_gave_up_is_let_go() {
    let setting = with_a_session().await;
    let late =
        setting.broker.inject(Fault::delay_reply(Operation::AcceptSession, PATIENCE * 2).times(1));
    tokio::select! {
        _ = setting.receiver.accept_next_session(PATIENCE) => unreachable!(),
        () = soon(late.wait_for_hits(1)) => {}
    }
    let session = setting.receiver.accept_next_session(PATIENCE).await.unwrap();
    assert_eq!(next(&session.unwrap()).await.delivery_count(), 1);
    assert_eq!(setting.broker.traffic().connections, 1);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_session_outlasts_the_deadline_of_one_attempt() {
    let queue = Queue::new("orders").requires_session();
    let setting = Setting::on_bus_with(queue, |it| it.max_retries(0)).await;
    let arriving = async {
        setting.until(|it| it.broker.traffic().attaches == 3).await;
        setting.orders.send(Message::new("late").with_session_id("b")).unwrap();
    };
    let (session, ()) = tokio::join!(setting.receiver.accept_next_session(Duration::MAX), arriving);
    assert_eq!(session.unwrap().unwrap().session_id(), "b");
}

#[tokio::test]
async fn closing_the_receiver_ends_its_wait_for_a_session() {
    let setting = Setting::of(Queue::new("orders").requires_session()).await;
    let closing = async {
        setting.until(|it| it.broker.traffic().attaches == 1).await;
        setting.receiver.close().await;
    };
    let waiting = soon(setting.receiver.accept_next_session(Duration::MAX));
    failure(tokio::join!(waiting, closing).0, ErrorKind::Closed);
}

#[tokio::test]
async fn dropping_a_session_gives_it_up() {
    let setting = with_a_session().await;
    drop(setting.receiver.accept_session("a").await.unwrap());
    setting.until(|it| it.orders.ledger().sessions_held == 0).await;
}

#[tokio::test]
async fn only_a_deferred_message_of_a_session_is_settled_by_token() {
    let setting = with_a_session().await;
    let session = setting.receiver.accept_session("a").await.unwrap();
    let first = next(&session).await;
    session.defer(&first).await.unwrap();
    let fetched = session.receive_deferred(&[first.sequence_number()]).await.unwrap();
    session.complete(&fetched[0]).await.unwrap();

    setting.orders.send(Message::new("second").with_session_id("a")).unwrap();
    let second = next(&session).await;
    setting.broker.cut_connections();
    failure(session.receive(1, PATIENCE).await, ErrorKind::SessionLockLost);
    for _ in 0..2 {
        failure(session.complete(&second).await, ErrorKind::SessionLockLost);
    }
    assert_eq!(setting.broker.traffic().requests, 2);
}
