use futures::FutureExt;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_lock_is_renewed_from_its_arrival_through_a_stop_and_until_it_is_settled() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().prefetch_count(1)).await;
    rig.pass(secs(120)).await;
    processor.stop().await;
    rig.pass(secs(60)).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(600)).await;

    assert_eq!(
        (rig.seconds_of("renew 1"), rig.seconds_of("renew 2")),
        (vec![50, 100, 150], vec![50, 100])
    );
    assert_eq!((processor.health().completed, rig.charges(), rig.reported()), (1, vec![0], vec![]));
}

#[tokio::test(start_paused = true)]
async fn renewal_covers_the_error_handler_and_a_slow_settlement() {
    let rig = Rig::new("1");
    rig.world().lock = secs(10);
    let builder = rig.plain().process_error(|_| async {
        tokio::time::sleep(secs(25)).await;
        Ok(())
    });
    let processor = rig.start(builder).await;
    rig.world().faults.settle.extend(vec![error(Busy); 20]);
    rig.end("1", failure()).await;
    rig.pass(secs(80)).await;
    assert_eq!((processor.health().abandoned, processor.health().lost), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn renewal_ends_on_every_way_out_even_while_a_context_is_kept() {
    for way in ["settled early", "left", "failed", "panicked", "timed out"] {
        let rig = Rig::new("1");
        let limit = secs(if way == "timed out" { 10 } else { 1000 });
        let processor = rig.start(rig.plain().disable_auto_complete().handler_timeout(limit)).await;
        let kept = rig.context("1");
        processor.stop().await;
        match way {
            "settled early" => kept.complete().await.unwrap(),
            "left" => rig.end("1", End::Ok).await,
            "failed" => rig.end("1", failure()).await,
            "panicked" => rig.end("1", End::Panic).await,
            _ => {}
        }
        rig.pass(secs(400)).await;
        assert!(
            rig.seconds_of("renew").is_empty() && kept.lock_lost().now_or_never().is_none(),
            "{way}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_cap_runs_from_dispatch_and_a_message_that_waits_it_out_is_released() {
    let rig = Rig::new("1 2");
    let processor =
        rig.start(rig.plain().prefetch_count(1).max_auto_lock_renew_duration(secs(120))).await;
    rig.pass(secs(110)).await;
    rig.send("3");
    rig.end("1", End::Ok).await;
    let lost = tokio::spawn({
        let context = rig.context("2");
        async move { (context.lock_lost().await.kind(), tokio::time::Instant::now()) }
    });

    rig.pass(secs(160)).await;
    assert_eq!(
        (rig.seconds_of("renew 2"), rig.seconds_of("release 3")),
        (vec![50, 100, 150, 200], vec![230])
    );
    let (kind, at) = lost.await.unwrap();
    assert_eq!((kind, (at - rig.started + ms(100)).as_secs()), (LockLost, 260));
    assert_eq!(rig.context("2").renew_lock().await.unwrap_err().kind(), LockLost);
    rig.end("2", End::Ok).await;
    assert_eq!(rig.reported(), [(Source::RenewLock, LockLost), (Source::Complete, LockLost)]);
    assert_eq!(
        (processor.health().completed, processor.health().lost, rig.seconds_of("complete 2")),
        (1, 1, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn with_renewal_off_only_the_handler_renews_and_no_handler_starts_on_a_lost_lock() {
    let rig = Rig::new("1 2");
    let processor =
        rig.start(rig.plain().prefetch_count(1).max_auto_lock_renew_duration(secs(0))).await;
    rig.pass(secs(40)).await;
    rig.context("1").renew_lock().await.unwrap();
    rig.pass(secs(50)).await;
    rig.end("1", End::Ok).await;

    assert_eq!(
        (rig.seconds_of("renew"), rig.context("2").message().delivery_count()),
        (vec![40], 2)
    );
    assert_eq!((processor.health().completed, processor.health().lost), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn failed_and_unanswered_renewals_are_tried_again_while_the_lock_lasts() {
    let rig = Rig::new("1");
    let processor = rig.start(rig.plain()).await;
    rig.world().faults.renew.extend([Unauthorized, Unauthorized, Busy, Connection].map(error));
    rig.pass(secs(53)).await;
    assert_eq!(processor.health().state, HealthState::Throttled);
    rig.pass(secs(7)).await;
    rig.world().faults.ignore_renewals = true;
    rig.pass(secs(48)).await;
    rig.world().faults.ignore_renewals = false;
    rig.pass(secs(20)).await;
    rig.end("1", End::Ok).await;

    assert_eq!(rig.seconds_of("renew"), [50, 51, 52, 54, 56, 106, 110]);
    assert_eq!(
        (processor.health().completed, rig.reported()),
        (1, vec![(Source::RenewLock, Unauthorized)])
    );
}

#[tokio::test(start_paused = true)]
async fn a_lock_whose_renewals_all_vanish_is_lost_only_after_its_longest_possible_length() {
    for (age, lost_after) in [(0, 60), (100, 160), (1000, 300)] {
        let rig = Rig::new("1");
        rig.world().faults.ignore_renewals = true;
        rig.pass(secs(age)).await;
        let _processor = rig.start(rig.plain()).await;
        rig.context("1").lock_lost().await;
        assert_eq!((rig.started.elapsed() + ms(100)).as_secs(), age + lost_after);
        assert!(rig.seconds_of("renew").len() < 60);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_waited_through_a_broken_link_starts_only_if_its_lock_was_not_voided() {
    for (answer, running) in [(None, "2"), (Some(Connection), "2"), (Some(LockLost), "")] {
        let rig = Rig::new("1 2");
        let _processor = rig.start(rig.plain().prefetch_count(1)).await;
        rig.break_links(Connection).await;
        rig.world().faults.renew.extend(answer.map(error));
        rig.end("1", End::Ok).await;
        rig.pass(secs(2)).await;
        assert_eq!((rig.seconds_of("renew 2")[0], rig.running()), (0, running.into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_went_unrenewed_for_longer_than_locks_last_does_not_start() {
    for (waited, delivery_count) in [(59, 1), (61, 2)] {
        let rig = Rig::new("1 2");
        rig.world().faults.ignore_renewals = true;
        rig.pass(secs(1000)).await;
        // Only a fresh message shows how long the entity's locks are.
        rig.world().messages.get_mut(&1).unwrap().enqueued = tokio::time::Instant::now();
        let processor = rig.start(rig.plain().prefetch_count(1).disable_auto_complete()).await;
        rig.context("1").complete().await.unwrap();
        rig.pass(secs(waited)).await;
        rig.end("1", End::Ok).await;
        rig.pass(ms(10_500) * (delivery_count - 1)).await;

        assert_eq!(rig.context("2").message().delivery_count(), delivery_count);
        assert_eq!(processor.health().lost, u64::from(delivery_count - 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_renewal_refused_behind_a_settlement_is_no_loss() {
    let rig = Rig::new("1");
    let processor = rig.start(rig.plain()).await;
    rig.pass(secs(48)).await;
    rig.world().faults.latency = secs(8);
    rig.end("1", End::Ok).await;
    rig.pass(secs(20)).await;

    assert_eq!((rig.seconds_of("renew"), rig.reported()), (vec![50], vec![]));
    assert_eq!((processor.health().completed, processor.health().lost), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_whose_lock_is_refused_runs_on_unless_it_is_to_be_cancelled() {
    for cancel in [false, true] {
        let rig = Rig::new("1");
        let builder = if cancel { rig.plain().cancel_on_lock_loss() } else { rig.plain() };
        let processor = rig.start(builder).await;
        rig.world().faults.renew.push_back(error(LockLost));
        rig.pass(secs(51)).await;

        assert_eq!(
            (rig.running().is_empty(), processor.health().lost),
            (cancel, u64::from(cancel))
        );
        assert!(
            rig.errors
                .lock()
                .iter()
                .all(|error| error.kind() == LockLost && error.message().is_some())
        );
        assert_eq!(
            (rig.reported().len(), rig.seconds_of("abandon")),
            (1 + usize::from(cancel), vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_lock_outlives_a_failed_and_an_unanswered_renewal() {
    let rig = Rig::new("1");
    rig.world().lock = secs(2);
    let processor = rig.start(rig.plain()).await;
    rig.world().faults.renew.push_back(error(Unauthorized));
    rig.pass(ms(1500)).await;
    rig.world().faults.ignore_renewals = true;
    rig.pass(ms(700)).await;
    rig.world().faults.ignore_renewals = false;
    rig.pass(secs(5)).await;
    rig.end("1", End::Ok).await;
    assert_eq!(
        (processor.health().completed, rig.reported()),
        (1, vec![(Source::RenewLock, Unauthorized)])
    );
}
