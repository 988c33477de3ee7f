use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use servicebus_broker::{Broker, Condition, EntityHandle, Fault, Message, Operation, Queue};
use servicebus_processor::ErrorKind;
use servicebus_processor::testing::TestBus;
use tokio::time::{Instant, sleep, timeout};

const HOUR: Duration = Duration::from_secs(3600);

async fn with_queue(queue: impl Into<Queue>) -> (TestBus, EntityHandle) {
    let bus = TestBus::start(Broker::builder().queue(queue)).await.unwrap();
    let orders = bus.broker().entity("orders").unwrap();
    (bus, orders)
}

#[tokio::test(start_paused = true)]
async fn it_locks_only_what_is_asked_for_outlasts_silence_and_ends_on_close() {
    let (bus, orders) = with_queue("orders").await;
    orders.send_all(["1", "2"]).unwrap();
    let receiver = bus.client().receiver("orders");
    let mut messages = receiver.messages();
    for (text, waiting) in [("1", 1), ("2", 0)] {
        let message = messages.try_next().await.unwrap().unwrap();
        sleep(Duration::from_secs(10)).await;
        assert_eq!((message.text().unwrap(), orders.counts().available), (text, waiting));
        receiver.complete(&message).await.unwrap();
    }
    assert!(timeout(HOUR, messages.next()).await.is_err());

    bus.broker().cut_connections();
    orders.send("3").unwrap();
    assert_eq!(messages.try_next().await.unwrap().unwrap().text().unwrap(), "3");
    assert!(tokio::join!(messages.next(), receiver.close()).0.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_no_longer_polled_holds_up_neither_another_call_nor_the_close() {
    for is_attached in [false, true] {
        let (bus, _orders) = with_queue("orders").await;
        let receiver = bus.client().receiver("orders");
        let mut messages = receiver.messages();
        match is_attached {
            true => assert!(timeout(HOUR, messages.next()).await.is_err()),
            false => assert!(futures::poll!(messages.next()).is_pending()),
        }
        let others = timeout(HOUR, receiver.receive(1, Duration::from_secs(1))).await;
        assert!(others.unwrap().unwrap().is_empty());
        timeout(HOUR, receiver.close()).await.unwrap();
        assert!(messages.next().await.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_each_dropped_before_the_broker_answers_still_get_a_message() {
    let (bus, orders) = with_queue("orders").await;
    bus.broker().set_latency(Duration::from_millis(100));
    orders.send("1").unwrap();
    let receiver = bus.client().receiver("orders");
    let impatient = async {
        loop {
            let call = timeout(Duration::from_millis(50), receiver.receive(1, HOUR));
            if let Ok(messages) = call.await {
                return messages.unwrap();
            }
        }
    };
    assert_eq!(timeout(Duration::from_secs(5), impatient).await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_sessions_lock_shows_its_end_after_a_renewal_through_its_message() {
    let (bus, orders) = with_queue(Queue::new("orders").requires_session()).await;
    orders.send(Message::new("1").with_session_id("a")).unwrap();
    let session = bus.client().receiver("orders").accept_session("a").await.unwrap();
    let (message, first) = (session.messages().next().await.unwrap(), session.locked_until());
    sleep(Duration::from_secs(10)).await;
    let end = Some(session.renew_lock(&message.unwrap()).await.unwrap());
    assert!(first < end && session.locked_until() == end);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_reported_at_a_pace_and_outlasted() {
    let (bus, orders) = with_queue("orders").await;
    orders.send("1").unwrap();
    let outage = Fault::refuse(Operation::Attach, Condition::InternalError);
    bus.broker().inject(outage.times(5));
    let receiver = bus.client_builder().max_retries(0).build().unwrap().receiver("orders");

    let started = Instant::now();
    let items: Vec<bool> = receiver.messages().map(|item| item.is_ok()).take(6).collect().await;
    assert_eq!(items, [false, false, false, false, false, true]);
    assert!(started.elapsed() >= Duration::from_secs(10));
}

#[tokio::test(start_paused = true)]
async fn an_error_that_will_not_pass_is_the_last_item() {
    let (bus, orders) = with_queue(Queue::new("orders").requires_session()).await;
    orders.send(Message::new("1").with_session_id("a")).unwrap();
    let session = bus.client().receiver("orders").accept_session("a").await.unwrap();
    let cases = [
        (bus.client().receiver("odrers").messages(), vec![Some(ErrorKind::EntityNotFound)]),
        (session.messages(), vec![None, Some(ErrorKind::SessionLockLost)]),
    ];
    for (messages, expected) in cases {
        let kinds = messages.map(|item| item.err().map(|error| error.kind()));
        assert_eq!(kinds.collect::<Vec<_>>().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_is_no_longer_polled_asks_for_nothing_more_until_it_is() {
    let (bus, orders) = with_queue("orders").await;
    let mut messages = bus.client().receiver("orders").messages();
    assert!(timeout(HOUR, messages.next()).await.is_err());
    orders.send("1").unwrap();
    sleep(HOUR).await;
    assert_eq!((orders.ledger().released, orders.counts().available), (1, 1));

    let (polled, message) = (Instant::now(), messages.try_next().await.unwrap().unwrap());
    assert_eq!((message.delivery_count(), polled.elapsed().as_secs()), (1, 0));
}
