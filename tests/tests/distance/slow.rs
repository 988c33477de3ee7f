//! A network that is narrow, or that pauses.

use futures::future::try_join_all;
use servicebus_processor::ReceiveMode;
use tokio::sync::mpsc;

use crate::rig::*;

async fn narrow(queue: Queue, bytes_per_second: u64) -> (TestBus, EntityHandle) {
    let bus = TestBus::start(Broker::builder().max_message_size(100 << 20)).await.unwrap();
    bus.broker().set_latency(ms(50));
    bus.broker().set_bandwidth(bytes_per_second);
    let queue = bus.broker().add_queue(queue).unwrap();
    (bus, queue)
}

#[tokio::test(start_paused = true)]
async fn large_messages_for_one_processor_cost_another_no_lock() {
    let (bus, bulk) = narrow(Queue::new("bulk").lock_duration(5 * MINUTE), 256 << 10).await;
    let small = bus.broker().add_queue(Queue::new("small").lock_duration(secs(30))).unwrap();
    let client = bus.client();
    let _bulk = start_working(client.processor("bulk").max_concurrent_calls(4), ms(10)).await;
    let _small = start_working(client.processor("small").max_concurrent_calls(4), secs(100)).await;
    small.send_all(numbered(4)).unwrap();
    sleep(ms(100)).await;
    // Each takes longer to arrive than the other processor's locks last.
    bulk.send_all(vec![vec![0; 10 << 20]; 3]).unwrap();

    drained_within(3 * MINUTE, &small).await;
    drained_within(3 * MINUTE, &bulk).await;
    assert_eq!((small.ledger().locks_lost, bulk.ledger().locks_lost), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn sends_that_queue_for_longer_than_their_deadline_are_each_stored_once() {
    let (bus, queue) = narrow(Queue::new("q"), 256 << 10).await;
    let (sender, started) = (bus.client().sender("q"), Instant::now());
    try_join_all((0..2800).map(|_| sender.send(vec![0; 10 << 10]))).await.unwrap();

    assert!(started.elapsed() > secs(100), "{:?}", started.elapsed());
    assert_eq!((queue.ledger().enqueued, bus.broker().traffic().attaches), (2800, 1));
}

#[tokio::test(start_paused = true)]
async fn a_sessions_message_that_takes_longer_than_the_idle_timeout_to_arrive_is_completed() {
    let cases = [(20 << 20, 12_500_000, secs(1)), (2 << 20, 20_000, secs(1)), (1, 0, ms(40))];
    for (size, bytes_per_second, idle_timeout) in cases {
        let (bus, queue) = narrow(Queue::new("q").requires_session(), bytes_per_second).await;
        queue.send(Message::new(vec![0; size]).with_session_id("a")).unwrap();
        let builder = bus.client().session_processor("q").session_idle_timeout(idle_timeout);
        let _processor = start_working(builder, Duration::ZERO).await;

        drained_within(2 * MINUTE, &queue).await;
        assert_eq!((queue.ledger().delivered, queue.ledger().sessions_accepted), (1, 1), "{size}");
    }
}

#[tokio::test(start_paused = true)]
async fn receive_and_delete_handles_all_that_a_pause_of_the_network_holds_up_at_close() {
    for sessions in [false, true] {
        let queue = if sessions { Queue::new("q").requires_session() } else { Queue::new("q") };
        let (bus, queue) = bus_with(queue, ms(20)).await;
        let builder = match sessions {
            true => bus.client().session_processor("q").session_ids(["a"]),
            false => bus.client().processor("q"),
        };
        let builder = builder.receive_mode(ReceiveMode::ReceiveAndDelete).prefetch_count(50);
        let (handled, seen) = mpsc::unbounded_channel();
        let processor = builder.process_message(|_| async move { Ok(handled.send(())?) });
        let processor = processor.build().unwrap();
        processor.start().await.unwrap();
        queue.wait_until(|queue| queue.ledger().credit >= 50).await;

        bus.broker().set_latency(secs(14));
        queue.send_all(numbered(50).map(|message| message.with_session_id("a"))).unwrap();
        sleep(ms(1)).await;
        bus.broker().set_latency(ms(20));
        let started = Instant::now();
        let report = processor.close().await;
        assert!(report.is_clean() && started.elapsed() > secs(6), "{report}");
        assert_eq!((seen.len(), queue.messages().len()), (50, 0));
    }
}
