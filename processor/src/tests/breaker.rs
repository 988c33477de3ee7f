use super::rig::*;

fn breaker(failures: usize, calls: usize) -> CircuitBreaker {
    CircuitBreaker::default().open_after(failures, calls).pause(secs(20))
}

#[tokio::test(start_paused = true)]
async fn it_opens_probes_with_one_message_and_resumes_by_itself() {
    let rig = Rig::new("1 2 3 4");
    let builder =
        rig.plain().max_concurrent_calls(2).prefetch_count(2).circuit_breaker(breaker(2, 2));
    let processor = rig.start(builder).await;
    rig.end("1", failure()).await;
    rig.end("2", failure()).await;
    rig.end("3", End::Ok).await;
    rig.pass(secs(19)).await;
    assert_eq!(
        (processor.health().to_string(), processor.health().is_ready()),
        ("circuit open".into(), false)
    );
    assert_eq!((rig.running(), rig.charges()), ("".into(), vec![1, 1, 0]));

    rig.pass(secs(1)).await;
    assert_eq!((rig.running(), processor.health().state), ("1".into(), HealthState::CircuitOpen));
    rig.end("1", failure()).await;
    rig.pass(secs(19)).await;
    assert_eq!((rig.running(), rig.charges()), ("".into(), vec![1, 1, 0]));
    rig.pass(secs(5)).await;
    rig.end("1", End::Ok).await;
    assert_eq!((rig.running(), processor.health().state), ("2 4".into(), HealthState::Running));
}

#[tokio::test(start_paused = true)]
async fn only_recent_failures_count_and_permanent_ones_never_do() {
    let rig = Rig::new("1 2 3 4 5");
    let processor = rig.start(rig.plain().circuit_breaker(breaker(2, 3))).await;
    rig.end("1", failure()).await;
    rig.end("1", End::Ok).await;
    rig.end("2", End::Err(Failure::permanent("bad message").into())).await;
    rig.end("3", failure()).await;
    rig.end("3", End::Ok).await;
    assert_eq!(processor.health().state, HealthState::Running);
    rig.end("4", End::Panic).await;
    assert_eq!(processor.health().state, HealthState::CircuitOpen);

    rig.pass(secs(20)).await;
    rig.end("4", End::Err(Failure::permanent("bad message").into())).await;
    rig.end("5", failure()).await;
    assert_eq!(
        (processor.health().state, processor.health().dead_lettered),
        (HealthState::Running, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn bad_messages_at_the_head_of_the_queue_cannot_keep_it_open() {
    let rig = Rig::new("1 2 3");
    let processor = rig.start(rig.plain().circuit_breaker(breaker(1, 1))).await;
    for round in ["1", "1", "1 2", "1 2"] {
        rig.pass(secs(20)).await;
        for word in round.split(' ') {
            rig.end(word, failure()).await;
        }
    }
    rig.pass(secs(100)).await;
    assert_eq!((rig.running(), rig.charges()), ("3".into(), vec![1, 0, 0]));
    rig.end("3", End::Ok).await;
    assert_eq!((processor.health().state, processor.health().lost), (HealthState::Running, 0));
}

#[tokio::test(start_paused = true)]
async fn a_failed_probe_is_handed_back_when_no_other_message_comes_or_on_a_stop() {
    for stop in [false, true] {
        let rig = Rig::new("1");
        let processor = rig.start(rig.plain().circuit_breaker(breaker(1, 1))).await;
        for _ in 0..3 {
            rig.pass(secs(20)).await;
            rig.end("1", failure()).await;
        }
        if stop {
            processor.stop().await;
        }
        rig.pass(secs(5)).await;
        assert_eq!(
            (rig.seconds_of("release"), rig.running()),
            (vec![40, if stop { 60 } else { 61 }], "".into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_from_before_the_pause_does_not_end_a_round_of_probes() {
    let rig = Rig::new("1 2");
    let processor =
        rig.start(rig.plain().max_concurrent_calls(2).circuit_breaker(breaker(1, 1))).await;
    for _ in 0..2 {
        rig.end("1", failure()).await;
        rig.pass(secs(20)).await;
    }
    rig.end("2", failure()).await;
    rig.end("1", failure()).await;
    rig.end("2", End::Ok).await;
    assert_eq!(processor.health().state, HealthState::Running);
}

#[tokio::test(start_paused = true)]
async fn with_sessions_it_gives_them_up_and_probes_with_one() {
    let rig = Rig::new("a1 b1");
    let processor =
        rig.start(rig.sessions().max_concurrent_sessions(2).circuit_breaker(breaker(1, 1))).await;
    rig.end("a1", failure()).await;
    rig.end("b1", failure()).await;
    assert_eq!(
        (processor.health().state, processor.health().sessions),
        (HealthState::CircuitOpen, 0)
    );
    rig.pass(secs(20)).await;
    assert_eq!((rig.running(), processor.health().sessions), ("a1".into(), 1));
    rig.end("a1", failure()).await;
    rig.pass(secs(20)).await;
    rig.end("b1", End::Ok).await;
    assert_eq!((rig.running(), rig.charges()), ("a1".into(), vec![1]));
}

#[tokio::test(start_paused = true)]
async fn a_bad_message_that_keeps_opening_it_from_its_retries_uses_up_its_deliveries() {
    let rig = Rig::new(&format!("bad {}", "1 ".repeat(10)));
    let builder = rig.plain().retry(RetryPolicy::in_place()).circuit_breaker(CircuitBreaker::new());
    let handler =
        |context| async move { if text(&context) == "bad" { Err("no".into()) } else { Ok(()) } };
    let processor = rig.start_as_is(builder.process_message(handler)).await;
    rig.pass(secs(500)).await;
    assert!(rig.charges()[0] >= 2, "{:?}", rig.charges());
    assert!(processor.health().completed >= 1);
}

#[tokio::test(start_paused = true)]
async fn a_round_waits_for_a_slow_probe_and_ends_after_one_that_gives_no_verdict() {
    for next in ["2", "malformed"] {
        let rig = Rig::new(&format!("1 {next}"));
        let processor = rig.start(rig.plain().circuit_breaker(breaker(1, 1))).await;
        for _ in 0..3 {
            rig.pass(secs(20)).await;
            rig.end("1", failure()).await;
        }
        rig.pass(secs(5)).await;
        if next == "2" {
            rig.end("2", End::Ok).await;
        }
        assert_eq!(processor.health().is_ready(), next == "2");
        assert_eq!(rig.seconds_of("release"), [40, if next == "2" { 65 } else { 61 }]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_from_before_the_pause_does_not_overrule_the_probe() {
    let rig = Rig::new("1 2");
    let processor =
        rig.start(rig.plain().max_concurrent_calls(2).circuit_breaker(breaker(1, 1))).await;
    rig.end("1", failure()).await;
    rig.pass(secs(20)).await;
    rig.end("2", failure()).await;
    rig.pass(secs(2)).await;
    rig.end("1", End::Ok).await;
    assert_eq!(processor.health().state, HealthState::Running);
}

#[tokio::test(start_paused = true)]
async fn with_sessions_a_pause_shows_even_over_a_fault_that_it_keeps_from_clearing() {
    let rig = Rig::new("a1 b1");
    let processor =
        rig.start(rig.sessions().max_concurrent_sessions(2).circuit_breaker(breaker(1, 1))).await;
    rig.end("a1", failure()).await;
    rig.break_links(Connection).await;
    assert_eq!(processor.health().state, HealthState::CircuitOpen);
}
