//! `Receiver::receive` when the broker is slow, silent or far.

use futures::future::join_all;
use servicebus_processor::{ReceiveMode, Receiver};

use crate::rig::*;

async fn attached(receiver: Receiver) -> Receiver {
    assert!(receiver.receive(1, Duration::ZERO).await.unwrap().is_empty());
    receiver
}

async fn timed(receiver: &Receiver, max: usize, wait: Duration) -> (Vec<String>, Duration) {
    let started = Instant::now();
    let messages = receiver.receive(max, wait).await.unwrap();
    (messages.iter().map(|it| it.message_id().unwrap().to_owned()).collect(), started.elapsed())
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_is_late_or_never_answered_neither_holds_up_nor_repeats_messages() {
    let faults = [Fault::delay(Operation::Drain, secs(90)), Fault::ignore(Operation::Drain)];
    for fault in faults {
        let (bus, queue) = bus_with(Queue::new("q").lock_duration(secs(30)), ms(50)).await;
        let receiver = attached(bus.client().receiver("q")).await;
        queue.send_all(numbered(1)).unwrap();
        bus.broker().inject(fault);

        let (ids, took) = timed(&receiver, 10, secs(1)).await;
        assert_eq!(ids, ["0"]);
        assert!(took <= secs(4), "{took:?}");
        for _ in 0..60 {
            let (ids, took) = timed(&receiver, 10, secs(1)).await;
            assert!(ids.len() <= 1 && took <= secs(4) + ms(200), "{ids:?} after {took:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_link_is_replaced_though_every_call_is_short() {
    let (bus, queue) = bus_with("q", ms(50)).await;
    let receiver = attached(bus.client().receiver("q")).await;
    queue.forget_links();
    queue.send_all(numbered(1)).unwrap();
    let started = Instant::now();
    while timed(&receiver, 1, secs(1)).await.0.is_empty() {
        assert!(started.elapsed() < secs(70));
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_whose_lock_is_voided_during_a_call_is_given_once_and_can_be_settled() {
    let (bus, queue) = bus_with("q", ms(2)).await;
    let receiver = attached(bus.client().receiver("q")).await;
    queue.send_all(numbered(1)).unwrap();
    let voiding = async {
        sleep(ms(5)).await;
        queue.expire_locks();
    };
    let (messages, ()) = tokio::join!(receiver.receive(10, secs(1)), voiding);
    let [message] = &messages.unwrap()[..] else { panic!("not one message") };
    assert_eq!(message.delivery_count(), 2);
    receiver.complete(message).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn what_a_dropped_call_leaves_goes_to_the_next_or_else_back_to_the_queue() {
    for (pause, released) in [(secs(1), 0), (secs(100), 3)] {
        let (bus, queue) = bus_with("q", ms(200)).await;
        let receiver = attached(bus.client().receiver("q")).await;
        queue.send_all(numbered(3)).unwrap();
        sleep(HOUR).await;
        receiver.peek(1).await.unwrap();
        receiver.receive(1, secs(1)).await.map(drop).unwrap();
        queue.expire_locks();
        timeout(ms(150), receiver.receive(10, secs(5))).await.unwrap_err();
        sleep(pause).await;

        let messages = receiver.receive(10, secs(5)).await.unwrap();
        assert_eq!((messages.len(), queue.ledger().released), (3, released));
        for message in &messages {
            receiver.complete(message).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn closing_over_deleted_messages_that_no_call_took_names_them() {
    let log = Log::capture();
    let (bus, queue) = bus_with("q", ms(200)).await;
    let receiver = bus.client().receiver_with_mode("q", ReceiveMode::ReceiveAndDelete);
    let receiver = attached(receiver).await;
    queue.send_all(numbered(2)).unwrap();
    timeout(ms(150), receiver.receive(10, secs(5))).await.unwrap_err();
    receiver.close().await;
    assert!(log.text().contains(r#"lost=2 message_ids=["0", "1"]"#), "{}", log.text());
}

#[tokio::test(start_paused = true)]
async fn deleted_messages_that_come_late_wait_for_the_next_call() {
    let (bus, queue) = bus_with("q", ms(20)).await;
    let receiver = bus.client().receiver_with_mode("q", ReceiveMode::ReceiveAndDelete);
    let receiver = attached(receiver).await;
    queue.send_all(numbered(2)).unwrap();
    bus.broker().set_latency(secs(14));
    assert!(timed(&receiver, 10, secs(1)).await.0.is_empty());
    sleep(HOUR).await;
    assert_eq!(timed(&receiver, 10, secs(1)).await.0, ["0", "1"]);
}

#[tokio::test(start_paused = true)]
async fn a_short_call_keeps_its_own_wait_beside_a_clones_long_one() {
    let (bus, queue) = bus_with("q", ms(20)).await;
    let receiver = attached(bus.client().receiver("q")).await;
    let (long, short) = tokio::join!(timed(&receiver, 1, secs(8)), async {
        sleep(ms(400)).await;
        let short = timed(&receiver.clone(), 1, ms(100)).await;
        queue.send_all(numbered(1)).unwrap();
        short
    });
    assert!(short.0.is_empty() && short.1 < ms(150), "{short:?}");
    assert!(long.0 == ["0"] && long.1 < secs(1), "{long:?}");
}

#[tokio::test(start_paused = true)]
async fn concurrent_calls_each_get_their_share_of_a_backlog_and_lock_no_more() {
    let (bus, queue) = bus_with("q", secs(2)).await;
    let receiver = attached(bus.client().receiver("q")).await;
    queue.send_all(numbered(100)).unwrap();
    let calls = join_all((0..8).map(|_| timed(&receiver, 2, Duration::ZERO))).await;
    assert_eq!(calls.iter().map(|call| call.0.len()).sum::<usize>(), queue.counts().locked);
    assert!(calls.iter().any(|call| !call.0.is_empty()));

    let calls = join_all((0..8).map(|_| timed(&receiver, 2, secs(10)))).await;
    assert!(calls.iter().all(|call| call.0.len() == 2), "{calls:?}");
}
