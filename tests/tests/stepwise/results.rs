//! What follows from each way that a handler can end.

use crate::rig::*;

fn steady(policy: RetryPolicy, delay: u64) -> RetryPolicy {
    policy.max_attempts(3).initial_delay(secs(delay)).max_delay(secs(delay))
}

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_and_a_timeout_go_to_the_error_handler_and_then_abandon() {
    let rig = Rig::plain("1 2 3").await;
    let _processor = start(rig.single().max_concurrent_calls(3).handler_timeout(secs(5))).await;
    rig.end("1", End::Err(std::fmt::Error.into())).await;
    rig.end("2", End::Panic).await;
    rig.end("1", End::Ok).await;
    rig.end("2", End::Ok).await;
    sleep(secs(6)).await;

    assert_eq!((rig.seconds_of(Abandoned), rig.running()), (vec![0, 0, 5], "3".into()));
    let [error, panic, timeout] = &rig.errors()[..] else { panic!("not three errors") };
    assert!(error.error().is::<std::fmt::Error>());
    assert_eq!(panic.to_string(), "jobs: the handler failed for message \"2\": panicked: boom");
    assert_eq!((timeout.source(), timeout.kind()), (ErrorSource::Handler, ErrorKind::Timeout));
}

#[derive(Debug, thiserror::Error)]
#[error("volatile")]
struct Volatile;

impl Drop for Volatile {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new(()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_users_drop_costs_only_its_own_message() {
    let rig = Rig::plain("1 2").await;
    let builder = rig.single().disable_auto_complete().process_error(|_| async { Ok(()) });
    let processor = start(builder).await;
    rig.end("1", End::Err(Volatile.into())).await;
    rig.end("2", End::Ok).await;
    assert!(processor.close().await.is_clean());
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_users_drop_does_not_break_the_close_that_hands_its_message_back() {
    let rig = Rig::plain("1").await;
    let builder = rig.single().process_error(|_| async { Ok(()) });
    let processor = start(builder.retry(steady(RetryPolicy::in_place(), 60))).await;
    rig.end("1", End::Err(Volatile.into())).await;
    let report = processor.close().await;
    assert_eq!((report.released, report.is_clean(), rig.charged()), (1, true, 0));
}

#[tokio::test(start_paused = true)]
async fn a_malformed_message_is_left_out_of_its_batch_and_is_lost_if_it_was_deleted() {
    for (mode, dead, lost) in [(ReceiveMode::PeekLock, 1, 0), (ReceiveMode::ReceiveAndDelete, 0, 1)]
    {
        let rig = Rig::plain("1 malformed 2").await;
        let processor = start(rig.batches(3, secs(1)).receive_mode(mode)).await;
        rig.end("1", End::Ok).await;
        assert_eq!((rig.running(), rig.reported()), ("".into(), "Receive InvalidEncoding".into()));
        assert_eq!((rig.queue.counts().dead_lettered, processor.health().lost), (dead, lost));
        assert_eq!(rig.queue.messages().len(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_split_without_the_messages_that_its_handler_settled() {
    let rig = Rig::plain("1 2 3 4 5").await;
    let processor = start(rig.batches(5, secs(1))).await;
    rig.context("1").defer().await.unwrap();
    rig.end("1", failure()).await;
    for half in ["2+3", "4+5"] {
        assert_eq!(rig.running(), half);
        rig.end(&half[..1], End::Ok).await;
    }
    assert_eq!(
        (processor.health().completed, processor.health().deferred, rig.charged()),
        (4, 1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn with_manual_settlement_a_failed_batch_is_split_only_on_request() {
    for (splits, next) in [(false, ""), (true, "1")] {
        let rig = Rig::plain("1 2").await;
        let builder = rig.batches(2, secs(1)).disable_auto_complete();
        let _processor = start(if splits { builder.split_failed_batches() } else { builder }).await;
        rig.end("1", failure()).await;
        assert_eq!(rig.running(), next);
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_failures_never_open_the_circuit() {
    let rig = Rig::plain("1 2").await;
    let processor =
        start(rig.single().circuit_breaker(CircuitBreaker::new().open_after(1, 1))).await;
    rig.end("1", End::Err(Failure::permanent("bad").into())).await;
    assert_eq!(
        (processor.health().state, processor.health().dead_lettered),
        (HealthState::Running, 1)
    );
    rig.end("2", End::Panic).await;
    assert_eq!(processor.health().state, HealthState::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_retry_in_place_keeps_its_lock_past_the_cap_and_goes_back_uncharged_on_a_close() {
    for sessions in [false, true] {
        let rig = Rig::new(sessions, secs(60), "a1 a2").await;
        let builder = rig.single().max_auto_lock_renew_duration(secs(100));
        let processor = start(builder.retry(steady(RetryPolicy::in_place(), 1000))).await;
        rig.end("a1", failure()).await;
        sleep(secs(999)).await;
        assert_eq!(rig.running(), "");
        sleep(secs(1)).await;
        assert_eq!(
            (rig.context("a1").attempt(), rig.context("a1").message().delivery_count()),
            (2, 1)
        );

        rig.end("a1", failure()).await;
        let report = processor.close().await;
        assert_eq!(
            report.to_string(),
            "while closing: 0 finished, 1 released, 0 cut off, 0 lost, 0 unconfirmed"
        );
        assert_eq!((rig.charged(), rig.second()), (0, 1000));
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_runs_on_a_lost_lock_or_on_a_message_that_the_handler_settled() {
    let rig = Rig::plain("1 2").await;
    let processor = start(rig.single().retry(steady(RetryPolicy::in_place(), 100))).await;
    rig.context("1").complete().await.unwrap();
    rig.end("1", failure()).await;
    rig.end("2", failure()).await;
    rig.queue.expire_locks();
    sleep(secs(61)).await;
    assert_eq!((rig.context("2").attempt(), rig.context("2").message().delivery_count()), (1, 2));
    assert_eq!((processor.health().lost, rig.queue.ledger().released), (1, 0));
}

/// These names are stored on messages, so they can never change.
#[tokio::test(start_paused = true)]
async fn the_attempt_count_of_a_stored_copy_holds_only_in_its_own_entity() {
    for (entity, count, attempt, id) in
        [("JOBS", 2_i64, 2, "first"), ("jobs", -5, 1, "first"), ("other", 2, 1, "copy")]
    {
        let rig = Rig::plain("").await;
        let copy = (Message::new("1").with_message_id("copy"))
            .with_property("retry-attempt", count)
            .with_property("retry-original-message-id", "first")
            .with_property("retry-entity", entity);
        rig.queue.send(copy).unwrap();
        let _processor = start(rig.single().retry(RetryPolicy::rescheduled())).await;
        let context = rig.context("1");
        assert_eq!((context.attempt(), context.original_message_id()), (attempt, Some(id)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_ask_for_its_own_delay_with_or_without_a_policy() {
    for policy in [Some(RetryPolicy::in_place()), Some(RetryPolicy::rescheduled()), None] {
        let rig = Rig::plain("1").await;
        let _processor =
            start(policy.into_iter().fold(rig.single(), ProcessorBuilder::retry)).await;
        rig.end("1", End::Err(Failure::retry_after("later", secs(500)).into())).await;
        sleep(secs(499)).await;
        assert_eq!(rig.running(), "");
        sleep(secs(2)).await;
        assert_eq!((rig.context("1").attempt(), rig.errors().len()), (2, 1), "{policy:?}");

        rig.end("1", End::Err(Failure::retry_after("never", Duration::MAX).into())).await;
        sleep(secs(100)).await;
        assert_eq!((rig.running(), rig.queue.messages().len()), ("".into(), 1), "{policy:?}");
    }
}
