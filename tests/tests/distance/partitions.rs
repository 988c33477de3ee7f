//! The client on partitioned entities.

use std::sync::{Arc, Mutex};

use servicebus_processor::{MessageState, ReceiveMode, ReceivedMessage, Receiver, RetryPolicy};

use crate::rig::*;

async fn partitioned() -> (TestBus, EntityHandle) {
    bus_with(Queue::new("q").partitioned(), ms(40)).await
}

fn ids(messages: &[ReceivedMessage]) -> Vec<usize> {
    messages.iter().map(|message| message.message_id().unwrap().parse().unwrap()).collect()
}

/// The ids of all that `peek` shows until it is empty, in ascending order.
async fn peek_to_the_end(receiver: &Receiver) -> Vec<usize> {
    let mut all = Vec::new();
    while let page @ [_, ..] = &receiver.peek(100).await.unwrap()[..] {
        all.extend(ids(page));
    }
    all.sort_unstable();
    all
}

/// Defers messages that lie in different partitions, and gives their numbers in the order sent.
async fn deferred(bus: &TestBus, queue: &EntityHandle, count: usize) -> Vec<i64> {
    let numbers = numbered(count).map(|message| queue.send(message).unwrap()).collect();
    let receiver = bus.client().receiver("q");
    for message in receiver.receive(count, secs(1)).await.unwrap() {
        receiver.defer(&message).await.unwrap();
    }
    assert_eq!(queue.counts().deferred, count);
    numbers
}

#[tokio::test(start_paused = true)]
async fn peek_shows_each_message_once_also_those_that_arrive_in_a_partition_it_has_passed() {
    let (bus, queue) = partitioned().await;
    let (receiver, mut messages, mut sent) = (bus.client().receiver("q"), numbered(1000), 0);
    for count in [5, 100, 1, 0, 40] {
        queue.send_all(messages.by_ref().take(count)).unwrap();
        assert_eq!(peek_to_the_end(&receiver).await, (sent..sent + count).collect::<Vec<_>>());
        sent += count;
    }
}

#[tokio::test(start_paused = true)]
async fn finding_nothing_new_costs_a_request_for_each_partition_and_one_without_partitions() {
    for (queue, most) in [(Queue::new("q").partitioned(), 18), (Queue::new("q"), 1)] {
        let (bus, queue) = bus_with(queue, ms(40)).await;
        queue.send_all(numbered(500)).unwrap();
        let receiver = bus.client().receiver("q");
        assert_eq!(peek_to_the_end(&receiver).await.len(), 500);
        let before = bus.broker().usage().peeks;
        assert!(receiver.peek(100).await.unwrap().is_empty());
        assert_eq!(bus.broker().usage().peeks - before, most);
    }
}

#[tokio::test(start_paused = true)]
async fn peek_does_not_go_back_before_the_number_that_it_was_started_from() {
    let (bus, queue) = partitioned().await;
    let numbers: Vec<_> = numbered(4).map(|message| queue.send(message).unwrap()).collect();
    let receiver = bus.client().receiver("q");
    assert_eq!(ids(&receiver.peek_from(numbers[1], 10).await.unwrap()), [1]);
    assert_eq!(peek_to_the_end(&receiver).await, [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn deferred_messages_of_many_partitions_come_in_one_call_and_in_the_order_asked() {
    let (bus, queue) = partitioned().await;
    let mut numbers = deferred(&bus, &queue, 40).await;
    numbers.reverse();
    let receiver = bus.client().receiver("q");
    let messages = receiver.receive_deferred(&numbers).await.unwrap();
    assert_eq!(ids(&messages), (0..40).rev().collect::<Vec<_>>());
    for message in &messages {
        receiver.complete(message).await.unwrap();
    }
    assert!(queue.messages().is_empty());
}

#[tokio::test(start_paused = true)]
async fn when_one_partition_fails_the_messages_of_the_others_are_not_left_locked_or_lost() {
    let (bus, queue) = partitioned().await;
    let mut numbers = deferred(&bus, &queue, 3).await;
    numbers[1] += 100;
    let error = bus.client().receiver("q").receive_deferred(&numbers).await.unwrap_err();
    assert_eq!((error.kind(), queue.counts().deferred), (ErrorKind::MessageNotFound, 3));

    let log = Log::capture();
    let deleting = bus.client().receiver_with_mode("q", ReceiveMode::ReceiveAndDelete);
    assert_eq!(ids(&deleting.receive_deferred(&numbers).await.unwrap()), [0, 2]);
    assert!(log.text().contains(&numbers[1].to_string()), "{}", log.text());
    assert_eq!(ids(&queue.messages()), [1]);
}

#[tokio::test(start_paused = true)]
async fn messages_with_many_keys_are_sent_scheduled_and_cancelled_in_one_call_each() {
    for queue in [Queue::new("q"), Queue::new("q").duplicate_detection(HOUR)] {
        let (bus, queue) = bus_with(queue.partitioned(), ms(40)).await;
        let sender = bus.client().sender("q");
        let mixed = |from: usize| {
            numbered(from + 30).enumerate().skip(from).map(|(n, message)| match n % 3 {
                0 => message,
                key => message.with_partition_key(key.to_string()),
            })
        };
        let numbers = sender.schedule_all(mixed(0), bus.now() + HOUR).await.unwrap();
        let stored = queue.messages();
        let find = |number| stored.iter().find(|it| it.sequence_number() == number).cloned();
        let in_order: Vec<_> = numbers.iter().copied().filter_map(find).collect();
        assert_eq!(ids(&in_order), (0..30).collect::<Vec<_>>());
        assert!(stored.iter().all(|message| message.state() == MessageState::Scheduled));
        sender.cancel_all_scheduled(&numbers).await.unwrap();

        sender.send_all(mixed(30)).await.unwrap();
        let mut stored = queue.messages();
        assert_eq!(stored.len(), 30);
        stored.retain(|message| message.partition_key() == Some("1"));
        assert_eq!(ids(&stored), (31..60).step_by(3).collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn a_processor_renews_and_reschedules_in_every_partition() {
    let queue = Queue::new("q").partitioned().duplicate_detection(HOUR);
    let (bus, queue) = bus_with(queue, ms(40)).await;
    queue.send_all(numbered(64)).unwrap();
    let builder = bus.client().processor("q").max_concurrent_calls(64);
    let processor =
        builder.retry(RetryPolicy::rescheduled()).process_message(|context| async move {
            sleep(2 * MINUTE).await;
            if context.attempt() == 1 { Err("not yet".into()) } else { Ok(()) }
        });
    let processor = processor.build().unwrap();
    processor.run_until(drained_within(HOUR, &queue)).await.unwrap();
    let ledger = queue.ledger();
    assert_eq!((ledger.completed, ledger.locks_lost, ledger.duplicates), (128, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn sessions_keep_their_order() {
    let (bus, queue) = bus_with(Queue::new("q").partitioned().requires_session(), ms(40)).await;
    let in_session = |(n, message): (usize, Message)| message.with_session_id((n % 20).to_string());
    bus.client().sender("q").send_all(numbered(200).enumerate().map(in_session)).await.unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let builder = bus.client().session_processor("q").max_concurrent_sessions(8);
    let processor = builder.process_message(move |context| {
        log.lock().unwrap().push(context.message().clone());
        async { Ok(()) }
    });
    processor.build().unwrap().run_until(drained_within(HOUR, &queue)).await.unwrap();

    let mut seen = ids(&seen.lock().unwrap());
    seen.sort_by_key(|id| id % 20);
    assert_eq!(seen, (0..20).flat_map(|first| (first..200).step_by(20)).collect::<Vec<_>>());
}
