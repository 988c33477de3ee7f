use std::time::Duration;

use super::rig::*;

#[test]
fn a_bad_configuration_is_refused_by_the_name_of_its_option() {
    let rig = Rig::new("");
    let plain = || rig.with_handler(rig.plain());
    let sessions = || rig.with_handler(rig.sessions());
    let on = |entity, sessions| rig.with_handler(rig.builder(entity, sessions));
    let (rescheduled, in_place) = (RetryPolicy::rescheduled(), RetryPolicy::in_place());
    let dead_letters = || Entity::queue("jobs").dead_letter_queue();
    let breaker = CircuitBreaker::new();
    let cases = [
        (rig.plain(), "needs a handler"),
        (rig.with_handler(plain()), "only one of"),
        (plain().max_concurrent_calls(0), "max_concurrent_calls"),
        (plain().max_concurrent_calls(usize::MAX), "max_concurrent_calls"),
        (plain().prefetch_count(usize::MAX), "prefetch_count"),
        (plain().max_messages(0), "max_messages"),
        (plain().monitor_interval(secs(0)), "monitor_interval"),
        (plain().idle_probe_interval(secs(0)), "idle_probe_interval"),
        (plain().handler_timeout(secs(0)), "handler_timeout"),
        (plain().max_concurrent_sessions(2), "max_concurrent_sessions needs"),
        (plain().session_idle_timeout(secs(1)), "session_idle_timeout needs"),
        (plain().max_messages_per_session_turn(1), "max_messages_per_session_turn needs"),
        (plain().session_ids(["a"]), "session_ids needs"),
        (plain().on_session_close(|_| async { Ok(()) }), "on_session_close needs"),
        (sessions().max_concurrent_sessions(0), "max_concurrent_sessions"),
        (sessions().session_idle_timeout(secs(0)), "session_idle_timeout"),
        (sessions().max_messages_per_session_turn(0), "max_messages_per_session_turn"),
        (sessions().session_ids([""; 0]), "session_ids"),
        (sessions().session_ids(["x".repeat(129)]), "session_ids"),
        (on(dead_letters(), true), "has no sessions"),
        (rig.with_batches(rig.plain(), 0, secs(1)), "process_batch"),
        (rig.with_batches(rig.plain().max_concurrent_calls(2000), 2000, secs(1)), "process_batch"),
        (rig.with_batches(rig.plain(), 2, secs(300)), "max_wait"),
        (
            rig.with_batches(rig.plain(), 2, secs(1)).layer(tower::layer::util::Identity::new()),
            "layer",
        ),
        (plain().retry(in_place.max_attempts(0)), "max_attempts"),
        (plain().retry(in_place.initial_delay(secs(61))), "initial_delay"),
        (plain().retry(in_place).disable_auto_complete(), "disable_auto_complete"),
        (plain().retry(in_place).receive_mode(ReceiveMode::ReceiveAndDelete), "ReceiveAndDelete"),
        (sessions().retry(rescheduled), "session's order"),
        (
            on(Entity::subscription("events", "audit"), false).retry(rescheduled),
            "every subscription",
        ),
        (on(dead_letters(), false).retry(rescheduled), "dead-letter queue"),
        (plain().circuit_breaker(breaker.open_after(0, 1)), "open_after"),
        (plain().circuit_breaker(breaker.open_after(2, 1)), "open_after"),
        (plain().circuit_breaker(breaker.open_after(2, 10_001)), "open_after"),
        (plain().circuit_breaker(breaker.pause(secs(0))), "pause"),
    ];
    for (builder, name) in cases {
        let error = builder.build().expect_err(name);
        assert!(
            error.kind() == InvalidConfiguration && error.to_string().contains(name),
            "{name}: {error}"
        );
    }

    rig.world().is_service_bus = false;
    for builder in [sessions(), plain().retry(rescheduled)] {
        assert_eq!(builder.build().unwrap_err().kind(), Unsupported);
    }
    assert!(plain().retry(in_place).circuit_breaker(breaker.open_after(1, 10_000)).build().is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_longest_durations_mean_for_ever_and_overflow_nothing() {
    for (word, sessions) in [("1", false), ("a1", true)] {
        let (rig, ever) = (Rig::new(word), Duration::MAX);
        let builder = (rig
            .builder("jobs", sessions)
            .prefetch_count(1)
            .drain_timeout(ever)
            .monitor_interval(ever))
        .max_auto_lock_renew_duration(ever)
        .idle_probe_interval(ever)
        .handler_timeout(ever)
        .circuit_breaker(CircuitBreaker::new().open_after(1, 1).pause(ever))
        .retry(RetryPolicy::in_place().initial_delay(ever).max_delay(ever));
        let processor =
            rig.start(if sessions { builder.session_idle_timeout(ever) } else { builder }).await;
        rig.pass(secs(1000)).await;
        rig.end(word, failure()).await;
        rig.break_links(Unauthorized).await;
        assert!(processor.close().await.is_clean());
        let health = processor.health();
        assert_eq!((health.abandoned, health.released), if sessions { (0, 1) } else { (1, 0) });
    }
}
