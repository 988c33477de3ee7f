use futures::FutureExt;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn the_first_settlement_polled_claims_the_message_and_goes_on_when_dropped() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain()).await;
    rig.asked();
    rig.world().faults.latency = secs(1);
    let context = rig.context("1");
    drop(context.complete());
    assert!(context.defer().now_or_never().is_none());
    assert_eq!(context.abandon().await.unwrap_err().kind(), AlreadySettled);

    rig.end("1", End::Ok).await;
    assert_eq!((rig.asked(), rig.running()), ("defer 1, grant 1".into(), "".into()));
    rig.pass(secs(1)).await;
    assert_eq!((processor.health().deferred, rig.running()), (1, "2".into()));
    assert_eq!(context.complete().await.unwrap_err().kind(), AlreadySettled);
}

#[tokio::test(start_paused = true)]
async fn a_refused_settlement_is_reported_once_and_nothing_follows_it() {
    for way in ["automatic", "returned", "dropped"] {
        let rig = Rig::new("1");
        let processor = rig.start(rig.plain()).await;
        rig.asked();
        rig.world().faults.settle.push_back(error(NotAllowed));
        let end = match way {
            "returned" => End::Err(rig.context("1").complete().await.unwrap_err().into()),
            "dropped" => rig.context("1").complete().now_or_never().map_or(End::Ok, |_| End::Panic),
            _ => End::Ok,
        };
        rig.end("1", end).await;

        assert_eq!(rig.asked(), "complete 1, grant 1", "{way}");
        assert_eq!(
            (rig.reported(), processor.health().completed),
            (vec![(Source::Complete, NotAllowed)], 0),
            "{way}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttled_settlement_is_retried_by_token_and_holds_intake_back() {
    let rig = Rig::new("1");
    let processor = rig.start(rig.plain().max_concurrent_calls(2)).await;
    rig.world().faults.settle.extend(vec![error(Busy); 6]);
    rig.end("1", End::Ok).await;
    rig.send("2 3");
    rig.pass(secs(1)).await;
    assert_eq!(
        (processor.health().state, processor.health().is_ready()),
        (HealthState::Throttled, true)
    );
    rig.end("2", End::Ok).await;
    assert_eq!(rig.running(), "");

    rig.pass(secs(13)).await;
    let pauses = rig.times_of("complete 1");
    assert!(pauses.windows(2).all(|pair| pair[1] - pair[0] >= secs(2)), "{pauses:?}");
    assert_eq!((processor.health().state, processor.health().completed), (HealthState::Running, 2));
    assert_eq!((rig.running(), rig.reported()), ("3".into(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_is_throttled_for_ever_ends_with_its_lock() {
    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain().max_auto_lock_renew_duration(secs(100))).await;
    rig.world().faults.settle.extend(vec![error(Busy); 1000]);
    rig.end("1", End::Ok).await;

    rig.pass(secs(200)).await;
    assert!((100..=160).contains(rig.seconds_of("complete").last().unwrap()));
    assert!(rig.reported().contains(&(Source::Complete, LockLost)));
}

#[tokio::test(start_paused = true)]
async fn a_lost_lock_after_an_unanswered_attempt_is_reported_as_unknown() {
    for unanswered in [vec![OutcomeUnknown], vec![Broker, Timeout, Busy]] {
        let rig = Rig::new("1");
        let processor = rig.start(rig.plain()).await;
        rig.world().faults.settle.extend(unanswered.into_iter().chain([LockLost]).map(error));
        rig.end("1", End::Ok).await;

        rig.pass(secs(4)).await;
        assert_eq!(rig.reported(), [(Source::Complete, OutcomeUnknown)]);
        assert_eq!((processor.health().completed, processor.health().lost), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn without_auto_complete_a_kept_context_can_still_settle() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().disable_auto_complete()).await;
    let kept = rig.context("1");
    rig.end("1", End::Ok).await;
    rig.end("2", failure()).await;
    assert_eq!(
        (rig.asked(), rig.reported()),
        ("open, grant 1, grant 1, grant 1".into(), vec![(Source::Handler, Handler)])
    );

    rig.world().faults.settle.push_back(error(Busy));
    kept.complete().await.unwrap();
    assert_eq!(processor.health().completed, 1);
}

#[tokio::test(start_paused = true)]
async fn where_locks_never_expire_a_message_left_unsettled_is_abandoned() {
    let rig = Rig::new("1");
    rig.world().is_service_bus = false;
    let _processor = rig.start(rig.plain().disable_auto_complete()).await;
    rig.pass(secs(600)).await;
    assert_eq!(rig.context("1").renew_lock().await.unwrap_err().kind(), Unsupported);
    rig.end("1", End::Ok).await;
    rig.world().faults.settle.push_back(error(Unsupported));
    assert!(rig.context("1").defer().await.is_err());
    rig.end("1", End::Ok).await;
    assert_eq!((rig.charges(), rig.seconds_of("renew")), (vec![2], vec![]));

    let orphan = rig.context("1");
    rig.break_links(Connection).await;
    assert_eq!(orphan.lock_lost().now_or_never().unwrap().kind(), LockLost);
}

#[tokio::test(start_paused = true)]
async fn a_settlement_by_token_starts_at_once_and_then_backs_off() {
    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain()).await;
    rig.break_links(Connection).await;
    rig.world().faults.settle.extend(vec![error(Connection); 4]);
    rig.end("1", End::Ok).await;
    rig.pass(secs(5)).await;
    let times = rig.times_of("complete");
    assert!(times[0] < ms(10) && times[4] - times[3] >= ms(400), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_finds_its_sessions_link_gone_says_that_the_lock_is_lost() {
    let rig = Rig::new("a1");
    let _processor = rig.start(rig.sessions()).await;
    rig.world().faults.stalled = true;
    rig.break_links(Connection).await;
    assert_eq!(rig.context("a1").complete().await.unwrap_err().kind(), SessionLockLost);
}
