//! `auto_prefetch` keeps handlers busy at a distance, and hoards nothing.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use crate::rig::*;

const KIB: usize = 1024;

/// Handlers that take as long as the test says, and count how many run at once.
#[derive(Clone, Default)]
struct Work {
    millis: Arc<AtomicU64>,
    running: Arc<AtomicUsize>,
    most_running: Arc<AtomicUsize>,
}

impl Work {
    fn of(millis: u64) -> Self {
        Self { millis: Arc::new(millis.into()), ..Self::default() }
    }

    async fn run(self) -> Result<(), BoxError> {
        self.most_running.fetch_max(self.running.fetch_add(1, Relaxed) + 1, Relaxed);
        sleep(ms(self.millis.load(Relaxed))).await;
        self.running.fetch_sub(1, Relaxed);
        Ok(())
    }

    async fn start(&self, builder: ProcessorBuilder, handlers: usize) -> ProcessorAsyncClient {
        let work = self.clone();
        let builder = builder.max_concurrent_calls(handlers).auto_prefetch();
        start(builder.process_message(|_| work.run())).await
    }
}

async fn backlog(messages: usize, bytes: usize, latency: Duration) -> Rig {
    let rig = Rig::plain("").await;
    rig.queue.send_all(vec![Message::new(vec![b'x'; bytes]); messages]).unwrap();
    rig.bus.broker().set_latency(latency);
    rig
}

/// Completions a second, over the next `time`.
async fn rate(rig: &Rig, time: Duration) -> f64 {
    let before = rig.queue.ledger().completed;
    sleep(time).await;
    (rig.queue.ledger().completed - before) as f64 / time.as_secs_f64()
}

#[track_caller]
fn assert_keeps_up(rate: f64, bound: f64) {
    println!("{rate:.0} of {bound:.0} a second");
    assert!(rate >= 0.9 * bound, "{rate} of {bound}");
}

#[tokio::test(start_paused = true)]
async fn few_fast_handlers_keep_their_rate_at_any_distance_and_hold_one_round_trip_of_messages() {
    for (latency, work) in [(0, 4), (30, 4), (100, 4), (2000, 100)] {
        let (rig, bound) = (backlog(6000, 1, ms(latency)).await, 8000.0 / work as f64);
        let handlers = Work::of(work);
        let processor = handlers.start(rig.builder(), 8).await;
        processor.wait_for_health(|health| health.completed > 0).await;
        sleep(ms(6 * latency)).await;
        assert_keeps_up(rate(&rig, ms(250 * work)).await, bound);

        let (health, needed) = (processor.health(), (8 * latency / work) as usize);
        assert!((needed..=needed * 13 / 10).contains(&health.prefetch), "{health:?}");
        assert_eq!((handlers.most_running.load(Relaxed), rig.queue.ledger().drains), (8, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn it_follows_a_round_trip_that_changes_or_jitters() {
    let rig = backlog(8000, 1, ms(0)).await;
    let processor = Work::of(10).start(rig.builder(), 4).await;
    for (latency, jitter) in [(30, 0), (100, 0), (10, 0), (200, 0), (20, 60)] {
        rig.bus.broker().set_latency(ms(latency));
        rig.bus.broker().set_jitter(ms(jitter));
        sleep(ms(12 * (latency + jitter))).await;
        assert_keeps_up(rate(&rig, secs(2)).await, 400.0);
        assert!(processor.health().prefetch as u64 <= (latency + jitter) * 6 / 10);
    }
    assert_eq!(rig.queue.ledger().released, 0);
}

#[tokio::test(start_paused = true)]
async fn slow_handlers_get_nothing_ahead() {
    for latency in [30, 100] {
        let rig = backlog(200, 1, ms(latency)).await;
        let processor = Work::of(3000).start(rig.builder(), 8).await;
        sleep(secs(60)).await;
        assert_eq!((processor.health().prefetch, rig.queue.ledger().peak_claimed), (0, 8));
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_fetched_ahead_goes_back_uncharged_when_handlers_turn_slow() {
    let (rig, work) = (backlog(5000, 1, ms(100)).await, Work::of(10));
    let _processor = work.start(rig.builder(), 8).await;
    sleep(secs(3)).await;
    assert!(rig.queue.counts().locked > 80);

    work.millis.store(20_000, Relaxed);
    sleep(secs(2)).await;
    assert_eq!(rig.queue.counts().locked, 8, "before any slow handler has ended");
    let released = rig.queue.ledger().released;
    for _ in 0..100 {
        sleep(secs(1)).await;
        assert!(rig.queue.counts().locked <= 16);
    }
    assert_eq!((rig.queue.ledger().released, rig.charged()), (released, 0));

    work.millis.store(10, Relaxed);
    sleep(secs(20)).await;
    assert_keeps_up(rate(&rig, secs(1)).await, 800.0);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_is_ten_times_slower_takes_only_its_share() {
    let rig = backlog(1000, 1, ms(30)).await;
    let fast = Work::of(4).start(rig.builder(), 8).await;
    let slow = Work::of(40).start(rig.builder(), 8).await;
    rig.queue.drained().await;

    rig.send(&numbered("", 4400));
    let began = Instant::now();
    rig.queue.drained().await;
    assert_keeps_up(4400.0 / began.elapsed().as_secs_f64(), 2200.0);
    assert!(slow.health().prefetch * 8 <= fast.health().prefetch);
    assert_eq!((rig.queue.ledger().delivered, rig.charged()), (5400, 0));
}

/// The most messages that the processor has at once, the unconfirmed ones too, until it has done `count`.
async fn most_in_memory(processor: &ProcessorAsyncClient, count: u64) -> u64 {
    let mut most = 0;
    let done = processor.wait_for_health(|health| {
        most = most.max(health.received - health.completed - health.released);
        health.completed >= count
    });
    done.await.unwrap();
    most
}

#[tokio::test(start_paused = true)]
async fn large_messages_are_held_only_up_to_the_limit_in_bytes() {
    for (limit, ahead) in [(2048 * KIB, 40), (1, 4)] {
        let rig = backlog(300, 50 * KIB, ms(100)).await;
        let processor = Work::of(1).start(rig.builder().max_prefetch_bytes(limit), 4).await;
        let most = most_in_memory(&processor, 300).await;
        assert!((ahead / 2..=4 + ahead).contains(&most), "{most}");
        assert!(rig.queue.ledger().peak_claimed <= 4 + (limit / (50 * KIB)) as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn credit_that_was_given_for_small_messages_is_taken_back_when_large_ones_come() {
    let rig = backlog(1000, 1, ms(100)).await;
    let processor = Work::of(10).start(rig.builder().max_prefetch_bytes(200 * KIB), 8).await;
    rig.queue.drained().await;
    assert!(rig.queue.ledger().credit > 80);

    rig.queue.send(vec![b'x'; 50 * KIB]).unwrap();
    sleep(secs(1)).await;
    assert_eq!((processor.health().prefetch, rig.queue.ledger().credit), (3, 11));
}

#[tokio::test(start_paused = true)]
async fn large_messages_that_come_on_credit_meant_for_small_ones_go_back_as_they_arrive() {
    let (rig, work) = (backlog(1000, 1, ms(100)).await, Work::of(10));
    let processor = work.start(rig.builder().max_prefetch_bytes(200 * KIB), 8).await;
    rig.queue.drained().await;
    work.millis.store(1000, Relaxed);
    rig.bus.broker().set_bandwidth(2500 * KIB as u64);
    rig.queue.send_all(vec![Message::new(vec![b'x'; 50 * KIB]); 100]).unwrap();
    // A release's answer queues behind what the broker has written already.
    let most = most_in_memory(&processor, 1030).await;
    assert!(most <= 50, "{most} of 100");
    assert_eq!(rig.charged(), 0);
}

#[tokio::test(start_paused = true)]
async fn where_bandwidth_is_the_limit_the_window_does_not_creep() {
    let rig = backlog(6500, KIB, ms(100)).await;
    rig.bus.broker().set_bandwidth(100 * KIB as u64);
    let _processor = Work::of(0).start(rig.builder(), 1).await;
    sleep(secs(2)).await;
    let rate = rate(&rig, secs(60)).await;
    let peak = rig.queue.ledger().peak_claimed;
    assert!(rate >= 75.0 && peak <= 60, "{rate} a second, {peak} claimed");
}

#[tokio::test(start_paused = true)]
async fn intake_stops_when_confirmations_do() {
    let rig = backlog(4000, 1, ms(100)).await;
    let processor = Work::of(10).start(rig.builder(), 8).await;
    sleep(secs(3)).await;
    let window = processor.health().prefetch;
    rig.bus.broker().inject(Fault::ignore(Operation::Settle));
    sleep(secs(20)).await;
    let health = processor.health();
    assert!((window..=3 * window + 16).contains(&health.settling), "{health:?}");
    assert_eq!(health.completed, rig.queue.ledger().completed);
}

#[tokio::test(start_paused = true)]
async fn throttling_closes_the_window_and_hands_nothing_back() {
    let rig = backlog(5000, 1, ms(100)).await;
    let processor = Work::of(10).start(rig.builder(), 8).await;
    sleep(secs(3)).await;
    rig.bus.broker().inject(Fault::refuse(Operation::Settle, Condition::ServerBusy).times(20));
    sleep(secs(1)).await;
    let health = processor.health();
    assert_eq!((health.state, health.prefetch), (HealthState::Throttled, 0));
    assert_eq!(rig.queue.ledger().credit, 0);

    sleep(secs(3)).await;
    assert_keeps_up(rate(&rig, secs(1)).await, 800.0);
    assert_eq!((rig.queue.ledger().released, rig.charged()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_stop_or_a_close_leaves_nothing_locked_charged_or_unconfirmed() {
    let rig = backlog(4000, 1, ms(100)).await;
    let processor = Work::of(10).start(rig.builder(), 8).await;
    sleep(secs(3)).await;
    processor.stop().await;
    sleep(ms(100)).await;
    assert_eq!((rig.queue.counts().locked, rig.queue.ledger().credit), (0, 0));

    processor.start().await.unwrap();
    sleep(secs(1)).await;
    let report = processor.close().await;
    assert!(report.is_clean() && report.released > 50, "{report}");
    assert_eq!((rig.queue.counts().locked, rig.charged()), (0, 0));
    assert_eq!(processor.health().completed, rig.queue.ledger().completed);
}

#[tokio::test(start_paused = true)]
async fn batches_are_fetched_ahead_whole() {
    let (rig, work) = (backlog(3000, 1, ms(100)).await, Work::of(200));
    let builder = rig.builder().auto_prefetch().process_batch(50, secs(1), |_| work.run());
    let processor = start(builder).await;
    sleep(secs(2)).await;
    assert_keeps_up(rate(&rig, secs(8)).await, 250.0);
    assert_eq!(processor.health().prefetch, 50);
}

#[tokio::test(start_paused = true)]
async fn a_session_waits_for_each_answer_while_other_sessions_use_its_slot() {
    let rig = Rig::sessions(&["a", "b", "c", "d"].map(|id| numbered(id, 50)).join(" ")).await;
    rig.bus.broker().set_latency(ms(100));
    let work = Work::of(10);
    let _processor = work.start(rig.builder().max_concurrent_sessions(4), 1).await;
    sleep(secs(1)).await;
    assert_keeps_up(rate(&rig, secs(4)).await, 4.0 / 0.11);
    assert_eq!((work.most_running.load(Relaxed), rig.queue.ledger().peak_claimed), (1, 4));
}

#[tokio::test(start_paused = true)]
async fn options_that_contradict_it_are_refused_by_name() {
    let rig = Rig::plain("").await;
    let auto = || rig.single().auto_prefetch();
    for (builder, name) in [
        (auto().prefetch_count(5), "prefetch_count"),
        (auto().receive_mode(ReceiveMode::ReceiveAndDelete), "ReceiveAndDelete"),
        (auto().max_prefetch_bytes(0), "max_prefetch_bytes"),
        (rig.single().max_prefetch_bytes(KIB), "max_prefetch_bytes needs auto_prefetch"),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfiguration);
        assert!(error.to_string().contains(name), "{error}");
    }
}
