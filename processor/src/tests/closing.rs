use std::{future::pending, sync::Arc};

use super::rig::*;

fn report(
    finished: usize,
    released: usize,
    cut_off: usize,
    lost: usize,
    unconfirmed: usize,
) -> CloseReport {
    CloseReport { finished, released, cut_off, lost, unconfirmed, possibly_lost: 0 }
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_handlers_and_their_answers_before_it_detaches() {
    let rig = Rig::new("1 2 3");
    rig.world().lock = secs(6);
    let processor = rig.start(rig.plain().max_concurrent_calls(2).prefetch_count(2)).await;
    rig.asked();
    processor.request_close();
    rig.pass(secs(20)).await;
    assert_eq!(processor.health().state, HealthState::Closing);
    rig.world().faults.latency = secs(1);
    rig.end("1", End::Ok).await;
    rig.end("2", failure()).await;
    assert_eq!(rig.asked(), "drain, release 3, complete 1, abandon 2");

    let (first, second) = tokio::join!(processor.close(), processor.close());
    assert_eq!((first, second, first.is_clean()), (report(2, 1, 0, 0, 0), first, true));
    assert_eq!((rig.asked(), rig.started.elapsed().as_secs()), ("close".into(), 22));
}

#[tokio::test(start_paused = true)]
async fn at_the_drain_timeout_handlers_are_cut_off_and_abandoned() {
    let rig = Rig::new("1");
    let processor = rig.start(rig.plain()).await;
    let closed = processor.close().await;
    assert_eq!((closed, closed.is_clean()), (report(0, 0, 1, 0, 0), false));
    assert_eq!(
        (rig.seconds_of("abandon"), rig.seconds_of("close"), rig.running()),
        (vec![30], vec![30], "".into())
    );
}

#[tokio::test(start_paused = true)]
async fn close_returns_within_five_seconds_of_the_drain_timeout_whatever_hangs() {
    let rig = Rig::new("1 2 3 4");
    let builder =
        rig.plain().max_concurrent_calls(3).prefetch_count(2).process_error(|_| pending());
    let processor = rig.start(builder.drain_timeout(secs(10))).await;
    rig.world().faults.renew.push_back(error(Unauthorized));
    rig.pass(secs(55)).await;
    rig.world().faults.latency = secs(1000);
    rig.end("1", End::Ok).await;

    let closed = processor.close().await;
    assert_eq!((closed, closed.is_clean()), (report(1, 0, 2, 0, 4), false));
    assert_eq!((rig.seconds_of("close"), rig.started.elapsed().as_secs()), (vec![68], 69));
    rig.settle().await;
    assert_eq!(tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn deleted_messages_are_processed_while_there_is_time_and_the_rest_reported_lost() {
    let rig = Rig::new("1 2 3 4");
    let processor =
        rig.start(rig.plain().receive_mode(ReceiveMode::ReceiveAndDelete).prefetch_count(3)).await;
    processor.request_close();
    rig.end("1", End::Ok).await;

    assert_eq!(processor.close().await, report(1, 0, 1, 3, 0));
    assert_eq!(processor.health().lost, 3);
    assert!(!report(0, 0, 1, 1, 0).is_clean() && !report(0, 0, 0, 1, 0).is_clean());
}

#[tokio::test(start_paused = true)]
async fn refused_settlements_and_releases_are_reported_as_unconfirmed() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().prefetch_count(1)).await;
    rig.world().faults.settle.extend([LockLost, LockLost].map(error));
    processor.request_close();
    rig.end("1", End::Ok).await;
    let closed = processor.close().await;
    assert_eq!(
        (closed.to_string().as_str(), closed.is_clean()),
        ("1 finished, 0 released, 0 cut off, 0 lost, 2 unconfirmed", false)
    );
}

#[tokio::test(start_paused = true)]
async fn close_is_final_and_ends_run_until() {
    let rig = Rig::new("1");
    let builder = rig.plain().process_message(|context| async move {
        assert_eq!(context.processor().close().await, CloseReport::default());
        tokio::time::sleep(secs(1)).await;
        Ok(())
    });
    let processor = builder.build().unwrap();
    assert_eq!(processor.run_until(pending::<()>()).await.unwrap(), report(1, 0, 0, 0, 0));
    assert_eq!(processor.start().await.unwrap_err().kind(), Closed);
    processor.stop().await;
    assert!(processor.wait_for_health(Health::is_ready).await.is_none());
    assert_eq!((processor.health().completed, rig.started.elapsed().as_secs()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_closes_another_processor_waits_for_it() {
    let (rig, other_rig) = (Rig::new("1"), Rig::new("1"));
    let other = other_rig.start(other_rig.plain()).await;
    let builder = rig.plain().process_message(|_| async move {
        assert_eq!(other.close().await.cut_off, 1);
        Ok(())
    });
    let _processor = rig.start_as_is(builder).await;
    rig.pass(secs(31)).await;
    assert_eq!(rig.seconds_of("complete"), [30]);
}

#[tokio::test(start_paused = true)]
async fn a_processor_that_never_started_closes_at_once() {
    let rig = Rig::new("1");
    let processor = rig.with_handler(rig.plain()).build().unwrap();
    assert!(processor.close().await.is_clean());
    assert_eq!((processor.start().await.unwrap_err().kind(), rig.asked()), (Closed, "".into()));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_clone_cuts_handlers_off_and_leaves_nothing_behind() {
    for already_closing in [false, true] {
        let rig = Rig::new("1 2");
        let processor = rig.start(rig.plain().prefetch_count(1)).await;
        drop(processor.clone());
        rig.pass(secs(100)).await;
        assert_eq!(rig.running(), "1");
        if already_closing {
            processor.request_close();
            rig.settle().await;
        }

        drop(processor);
        rig.settle().await;
        assert_eq!((rig.running(), rig.charges(), tasks()), ("".into(), vec![1, 0], 0));
        assert_eq!(Arc::strong_count(&rig.world), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_users_drop_costs_only_its_own_message() {
    #[derive(Debug, thiserror::Error)]
    #[error("volatile")]
    struct Volatile;

    impl Drop for Volatile {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    let rig = Rig::new("1 2");
    let processor =
        rig.start(rig.plain().disable_auto_complete().process_error(|_| async { Ok(()) })).await;
    rig.end("1", End::Err(Volatile.into())).await;
    rig.end("2", End::Ok).await;
    assert!(processor.close().await.is_clean());
}

#[tokio::test(start_paused = true)]
async fn close_starts_no_waiting_message_even_if_a_slot_has_just_come_free() {
    let rig = Rig::new("1 2");
    let processor =
        rig.with_handler(rig.plain().max_concurrent_calls(2).prefetch_count(1)).build().unwrap();
    processor.set_concurrency(1).unwrap();
    processor.start().await.unwrap();
    rig.settle().await;
    processor.set_concurrency(2).unwrap();
    processor.request_close();
    rig.settle().await;
    assert_eq!((rig.running(), processor.health().released), ("1".into(), 1));
}
