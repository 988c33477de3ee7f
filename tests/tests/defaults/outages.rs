//! What handlers need is down, and no message dies of that.

use crate::rig::*;

const HANDLERS: usize = 8;
const WORK: Duration = ms(100);
/// Messages a second.
const FULL_RATE: usize = 80;

#[derive(Clone, Copy, Debug)]
struct Outage {
    lasting: Duration,
    /// How long a call takes to fail.
    timeout: Duration,
    /// Whether one call gets through, half way.
    is_lucky: bool,
}

impl Outage {
    fn each_kind(lasting: Duration) -> impl Iterator<Item = Self> {
        let kinds = [(secs(0), false), (secs(0), true), (MINUTE, false), (MINUTE, true)];
        kinds.into_iter().map(move |(timeout, is_lucky)| Self { lasting, timeout, is_lucky })
    }

    /// Handlers that meet it after a quarter of a second, and the time at which it ends.
    fn strike(self, rig: &Rig) -> (ProcessorBuilder, Instant) {
        let begins = Instant::now() + ms(250);
        let (ends, has_luck) = (begins + self.lasting, Arc::new(AtomicBool::new(self.is_lucky)));
        let builder = rig.single(HANDLERS, move |_| async move {
            let now = Instant::now();
            let is_lucky = || now >= begins + self.lasting / 2 && has_luck.swap(false, Relaxed);
            let is_down = (begins..ends).contains(&now) && !is_lucky();
            sleep(if is_down { self.timeout } else { WORK }).await;
            fail_if(is_down)
        });
        (builder, ends)
    }

    /// The queue has the longest lock, since most of this test's time goes into renewals.
    async fn spares_a_backlog(self, messages: usize) {
        let queue = Queue::new("jobs").lock_duration(5 * MINUTE);
        let rig = Rig::on(Broker::builder(), queue, 0, messages).await;
        let (builder, ends) = self.strike(&rig);
        let _processor = start(builder).await;
        rig.drained_within(self.lasting + HOUR).await;
        assert_eq!((rig.dead(), rig.successes.count()), (vec![], messages), "{self:?}");
        let rate = rig.successes.count_within(ends + secs(15)..ends + secs(16));
        assert!(!self.timeout.is_zero() || rate >= FULL_RATE * 95 / 100, "{rate} after {self:?}");
    }

    async fn skips_no_step(self, sessions: usize, messages: usize) {
        let rig = Rig::sessions(sessions, messages).await;
        let _processor = start(self.strike(&rig).0).await;
        rig.drained_within(self.lasting + HOUR).await;
        assert_eq!(rig.dead(), NONE, "{self:?}");
        let mut steps = rig.successes.numbers();
        steps.sort_by_key(|number| number % sessions);
        let in_order = (0..sessions).flat_map(|first| (first..messages).step_by(sessions));
        assert_eq!(steps, Vec::from_iter(in_order), "{self:?}");
    }
}

// The backlogs are far smaller than the 100,000 of the full test, but overfill the parking.
#[tokio::test(start_paused = true)]
async fn five_seconds_spare_a_backlog_and_the_rate_comes_back() {
    for outage in Outage::each_kind(secs(5)) {
        outage.spares_a_backlog(1_500).await;
    }
}

#[tokio::test(start_paused = true)]
async fn half_an_hour_spares_a_backlog_and_the_rate_comes_back() {
    for outage in Outage::each_kind(30 * MINUTE) {
        outage.spares_a_backlog(2_000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn six_hours_spare_a_backlog_and_the_rate_comes_back() {
    Outage { lasting: 6 * HOUR, timeout: secs(0), is_lucky: true }.spares_a_backlog(4_000).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "it takes minutes in a debug build"]
async fn every_outage_spares_a_backlog_of_100_000() {
    for outage in [secs(5), 30 * MINUTE, 6 * HOUR].into_iter().flat_map(Outage::each_kind) {
        outage.spares_a_backlog(100_000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn half_an_hour_spares_a_backlog_of_100() {
    for outage in Outage::each_kind(30 * MINUTE) {
        let rig = Rig::plain(100).await;
        let _processor = start(outage.strike(&rig).0).await;
        rig.drained_within(HOUR).await;
        assert_eq!((rig.dead(), rig.successes.count()), (vec![], 100), "{outage:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_or_half_an_hour_skips_no_step_of_one_session() {
    for outage in [secs(1), 30 * MINUTE].into_iter().flat_map(Outage::each_kind) {
        outage.skips_no_step(1, 20).await;
    }
}

#[tokio::test(start_paused = true)]
async fn half_an_hour_skips_no_step_of_50_sessions() {
    for outage in Outage::each_kind(30 * MINUTE) {
        outage.skips_no_step(50, 200).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_it_ready_and_shows_that_it_is_not_working() {
    let rig = Rig::plain(100).await;
    let outage = Outage { lasting: 10 * MINUTE, timeout: secs(0), is_lucky: false };
    let processor = start(outage.strike(&rig).0).await;
    sleep(5 * MINUTE).await;
    let health = processor.health();
    assert_eq!(health.state, HealthState::CircuitOpen);
    assert_eq!((health.is_ready(), health.is_working()), (true, false));
    rig.drained_within(6 * MINUTE).await;
    assert!(processor.health().is_working());
}

#[tokio::test(start_paused = true)]
async fn a_dependency_that_throttles_is_asked_once_a_wait_and_costs_no_delivery() {
    let rig = Rig::plain(1_000).await;
    let ends = Instant::now() + 2 * MINUTE;
    let _processor = start(rig.single(HANDLERS, move |_| async move {
        sleep(ms(10)).await;
        match Instant::now() < ends {
            true => Err(Failure::throttled("too many requests", secs(1)).into()),
            false => Ok(()),
        }
    }))
    .await;
    rig.drained_within(2 * MINUTE + secs(5)).await;
    assert_eq!((rig.dead(), rig.queue.ledger().abandoned), (vec![], 0));
    let refused = rig.calls.count() - 1_000;
    assert!((100..=120 + HANDLERS).contains(&refused), "{refused} calls were refused");
}

#[tokio::test(start_paused = true)]
async fn a_session_whose_step_would_expire_while_it_waits_loses_nothing_in_silence() {
    for (expiring, life) in [0, 3].into_iter().flat_map(|it| [(it, secs(20)), (it, 10 * MINUTE)]) {
        let rig = Rig::sessions(1, 0).await;
        let step = |number| match rig.message(number) {
            step if number == expiring => step.with_time_to_live(life),
            step => step,
        };
        rig.queue.send_all((0..5).map(step)).unwrap();
        let ends = Instant::now() + 30 * MINUTE;
        let _processor =
            start(rig.single(1, move |_| async move { fail_if(Instant::now() < ends) })).await;
        rig.drained_within(HOUR).await;
        let mut accounted_for = [rig.successes.numbers(), rig.dead()].concat();
        accounted_for.sort_unstable();
        assert_eq!(accounted_for, all(0..5), "step {expiring} had {life:?} to live");
    }
}

/// Steps 0 to 7 wait behind a failure, and step 6 has 20 s to live.
async fn outlive_a_short_step(rig: &Rig, builder: ProcessorBuilder) {
    let _processor = start(builder).await;
    sleep(5 * MINUTE + secs(1)).await;
    let step = |number| numbered(number).with_session_id("0");
    let steps =
        (1..8).map(|it| if it == 6 { step(it).with_time_to_live(secs(20)) } else { step(it) });
    rig.queue.send_all(steps).unwrap();
    rig.drained_within(HOUR).await;
}

#[tokio::test(start_paused = true)]
async fn a_short_lived_step_that_arrives_during_a_wait_takes_no_other_along() {
    for wait in [None, Some(secs(5)), Some(10 * MINUTE)] {
        let rig = Rig::sessions(1, 1).await;
        let ends = Instant::now() + 6 * MINUTE;
        let builder = rig.single(1, move |_| async move {
            match wait.filter(|_| Instant::now() < ends) {
                Some(wait) => Err(Failure::throttled("too many requests", wait).into()),
                None => fail_if(Instant::now() < ends),
            }
        });
        outlive_a_short_step(&rig, builder).await;
        assert_eq!((rig.dead(), rig.successes.numbers()), (all(0..7), vec![7]), "{wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn good_steps_run_once_a_bad_one_has_made_way_for_a_short_lived_one() {
    let rig = Rig::sessions(1, 1).await;
    let builder = rig.single(1, |context| async move { fail_if(number(&context) == 0) });
    outlive_a_short_step(&rig, builder).await;
    assert_eq!((rig.dead(), rig.successes.numbers()), (vec![0], all(1..8)));
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_remembered_when_its_messages_have_gone_elsewhere() {
    let rig = Rig::plain(5).await;
    let ends = Instant::now() + 30 * MINUTE;
    let processor =
        start(rig.single(8, move |_| async move { fail_if(Instant::now() < ends) })).await;
    sleep(MINUTE).await;
    processor.stop().await;
    let other = rig.bus.client().receiver_with_mode("jobs", ReceiveMode::ReceiveAndDelete);
    while !other.receive(5, secs(1)).await.unwrap().is_empty() {}
    other.close().await;
    processor.start().await.unwrap();
    sleep(MINUTE).await;
    assert_eq!(processor.health().state, HealthState::Running);

    rig.send(5..6);
    rig.drained_within(HOUR).await;
    assert_eq!((rig.dead(), rig.successes.numbers()), (vec![], vec![5]));
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_nothing_is_no_busy_loop() {
    for failure in [Failure::throttled, Failure::retry_after] {
        let rig = Rig::sessions(1, 1).await;
        let fail = move |_| async move { Err(failure("not now", Duration::ZERO).into()) };
        let processor = start(rig.single(1, fail)).await;
        sleep(secs(10)).await;
        assert!((90..=102).contains(&processor.health().failed), "{}", processor.health());
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_hangs_when_its_batch_runs_again_is_stuck() {
    let rig = Rig::sessions(1, 3).await;
    rig.inject(Fault::refuse(Operation::Send, Condition::NotAllowed).times(1));
    let has_run = Arc::new(AtomicBool::new(false));
    let builder = rig.builder(1).process_batch(3, secs(1), move |batch| {
        let is_rerun = has_run.swap(true, Relaxed);
        async move {
            sleep(HOUR * u32::from(is_rerun)).await;
            Ok(batch.iter().try_for_each(forward)?)
        }
    });
    let host = Host::new().with(builder.build().unwrap()).stuck_after(secs(30));
    host.start().await.unwrap();
    sleep(MINUTE).await;
    assert!(!host.health().live);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_would_expire_while_all_slots_are_taken_is_dead_lettered() {
    let rig = Rig::plain(0).await;
    rig.queue.send(numbered(0).with_time_to_live(MINUTE)).unwrap();
    let _processor = start(rig.single(1, |context| async move {
        sleep(10 * MINUTE * number(&context) as u32).await;
        fail_if(number(&context) == 0)
    }))
    .await;
    sleep(secs(20)).await;
    rig.send(1..2);
    sleep(secs(39)).await;
    assert_eq!(rig.dead(), [0]);
}
