use std::future::pending;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn every_slot_fills_and_no_more() {
    let rig = Rig::new("1 2 3 4 5 6");
    let processor = rig.start(rig.plain().max_concurrent_calls(3).prefetch_count(1)).await;
    assert_eq!((rig.running(), rig.asked()), ("1 2 3".into(), "open, grant 4".into()));

    rig.pass(secs(2)).await;
    rig.end("2", End::Ok).await;
    assert_eq!((rig.running(), rig.asked()), ("1 3 4".into(), "complete 2, grant 1".into()));
    let health = processor.health();
    assert_eq!(
        (health.received, health.completed, health.in_handlers, health.sessions),
        (5, 1, 3, 0)
    );
    assert_eq!(health.oldest_handler.unwrap().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_error_or_a_panic_goes_to_the_error_handler_and_then_abandons() {
    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain()).await;
    rig.asked();
    rig.end("1", End::Err(std::fmt::Error.into())).await;
    rig.end("1", End::Panic).await;

    assert_eq!(rig.asked(), "abandon 1, grant 1, abandon 1, grant 1");
    let errors = rig.errors.lock();
    assert!(errors[0].error().is::<std::fmt::Error>());
    assert_eq!((errors[0].entity_path(), errors[0].namespace()), ("jobs", "memory"));
    assert_eq!(errors[1].to_string(), "jobs: the handler failed for message \"1\": panicked: boom");
}

#[tokio::test(start_paused = true)]
async fn credit_leaves_with_the_settlement_and_the_slot_waits_for_its_answer() {
    let rig = Rig::new("1 2 3");
    let processor = rig.start(rig.plain()).await;
    rig.world().faults.latency = secs(1);
    rig.end("1", End::Ok).await;

    assert_eq!(
        (rig.asked(), rig.running()),
        ("open, grant 1, complete 1, grant 1".into(), "".into())
    );
    assert_eq!((processor.health().completed, processor.health().settling), (0, 1));
    rig.pass(secs(1)).await;
    assert_eq!((processor.health().completed, rig.running()), (1, "2".into()));
}

#[tokio::test(start_paused = true)]
async fn an_error_handler_that_hangs_fails_or_panics_does_not_stop_the_abandon() {
    let rig = Rig::new("1");
    let builder = rig.plain().process_error(|error| async move {
        match error.message().unwrap().delivery_count() {
            1 => pending().await,
            2 => Err("no".into()),
            _ => std::panic::resume_unwind(Box::new(())),
        }
    });
    let _processor = rig.start(builder).await;
    rig.end("1", failure()).await;
    rig.pass(secs(30)).await;
    rig.end("1", failure()).await;
    rig.end("1", failure()).await;
    assert_eq!(rig.seconds_of("abandon"), [30, 30, 30]);
}

#[tokio::test(start_paused = true)]
async fn a_hung_error_handler_never_delays_recovery() {
    let rig = Rig::new("1");
    rig.world().faults.open.extend(vec![error(Unauthorized); 1000]);
    let _processor =
        rig.start(rig.plain().monitor_interval(ms(10)).process_error(|_| pending())).await;
    rig.pass(secs(11)).await;
    assert_eq!(rig.running(), "1");
}

#[tokio::test(start_paused = true)]
async fn a_malformed_message_is_dead_lettered_where_that_is_possible() {
    let cases = [
        (Entity::queue("jobs"), ReceiveMode::PeekLock, 1, 0),
        (Entity::queue("jobs").dead_letter_queue(), ReceiveMode::PeekLock, 0, 0),
        (Entity::queue("jobs"), ReceiveMode::ReceiveAndDelete, 0, 1),
    ];
    for (entity, mode, dead_lettered, lost) in cases {
        let rig = Rig::new("malformed 2");
        let processor = rig.start(rig.builder(entity, false).receive_mode(mode)).await;
        assert_eq!(
            (rig.running(), rig.reported()),
            ("2".into(), vec![(Source::Receive, InvalidEncoding)])
        );
        assert_eq!(
            (processor.health().dead_lettered, processor.health().lost),
            (dead_lettered, lost)
        );
        assert!(
            rig.world()
                .dead_letters
                .iter()
                .all(|dead| dead.reason.as_deref() == Some("MalformedMessage"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_past_its_timeout_is_cancelled_and_fails() {
    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain().handler_timeout(secs(5))).await;
    rig.pass(secs(6)).await;
    assert_eq!(
        (rig.seconds_of("abandon"), rig.reported()),
        (vec![5], vec![(Source::Handler, Timeout)])
    );
    assert_eq!(rig.contexts().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn concurrency_can_be_lowered_without_cancelling_and_raised_again() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().max_concurrent_calls(3)).await;
    processor.set_concurrency(1).unwrap();
    rig.settle().await;
    rig.send("3 4 5");
    rig.end("1", End::Ok).await;
    assert_eq!(
        (rig.running(), processor.health().received, processor.health().concurrency),
        ("2".into(), 2, 1)
    );
    rig.end("2", End::Ok).await;
    assert_eq!(rig.running(), "3");

    processor.set_concurrency(3).unwrap();
    rig.settle().await;
    assert_eq!(rig.running(), "3 4 5");
    assert!([0, 4].iter().all(|bad| {
        processor.set_concurrency(*bad).is_err_and(|error| error.kind() == InvalidArgument)
    }));
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_messages_takes_no_more_and_lets_the_last_handler_finish() {
    let rig = Rig::new("1 2 3 4");
    let builder = rig.plain().max_concurrent_calls(2).prefetch_count(5).max_messages(3);
    let processor = rig.start(builder.drain_timeout(secs(1))).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(20)).await;
    rig.end("2", End::Ok).await;
    rig.end("3", End::Ok).await;

    let health = processor.health();
    assert_eq!((health.state, health.received, health.completed), (HealthState::Closed, 3, 3));
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_messages_holds_for_sessions_and_their_prefetch() {
    let rig = Rig::new("a1 a2 b1");
    let processor = rig
        .start(rig.sessions().max_concurrent_sessions(2).prefetch_count(3).max_messages(1))
        .await;
    assert_eq!(rig.running(), "a1");
    rig.end("a1", End::Ok).await;
    assert_eq!((processor.health().state, rig.charges()), (HealthState::Closed, vec![0, 0]));
}
