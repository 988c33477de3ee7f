//! Sessions, their locks and their state.

use std::time::Duration;

use servicebus_processor::ErrorKind;

use crate::namespace::{Namespace, PATIENCE, next};

#[tokio::test]
async fn a_session_has_one_holder_and_returns_in_order_and_uncharged() {
    let namespace = Namespace::new().await;
    namespace.session_with("a", &["first", "second"]).await;
    let receiver = namespace.client.receiver(namespace.sessions());
    let held = receiver.accept_next_session(PATIENCE).await.unwrap().unwrap();
    assert_eq!(held.session_id(), "a");
    next(&held).await;

    let taken = receiver.accept_session("a").await.unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::SessionCannotBeLocked);
    assert!(receiver.accept_next_session(Duration::from_secs(1)).await.unwrap().is_none());
    held.close().await;

    let session = receiver.accept_session("a").await.unwrap();
    for expected in ["first", "second"] {
        let message = next(&session).await;
        session.complete(&message).await.unwrap();
        assert_eq!((message.text().unwrap(), message.delivery_count()), (expected, 1));
    }
    session.close().await;
}

#[tokio::test]
async fn state_outlives_the_lock_until_it_is_cleared() {
    let namespace = Namespace::new().await;
    let receiver = namespace.client.receiver(namespace.sessions());
    let first = receiver.accept_session("stateful").await.unwrap();
    let locked_until = first.locked_until().unwrap();
    assert!(first.renew_session_lock().await.unwrap() >= locked_until);
    first.set_session_state("step 2").await.unwrap();
    first.close().await;

    let second = receiver.accept_session("stateful").await.unwrap();
    assert_eq!(second.session_state().await.unwrap().unwrap(), "step 2");
    second.clear_session_state().await.unwrap();
    assert_eq!(second.session_state().await.unwrap(), None);
    second.close().await;
}

#[tokio::test]
async fn a_session_queue_refuses_a_plain_receiver() {
    let namespace = Namespace::new().await;
    let received = namespace.client.receiver(namespace.sessions()).receive(1, PATIENCE).await;
    assert_eq!(received.unwrap_err().kind(), ErrorKind::NotAllowed);
}
