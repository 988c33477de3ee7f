use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_sessions_next_message_starts_only_once_the_last_settlement_is_confirmed() {
    let rig = Rig::new("a1 a2 a3");
    let _processor = rig.start(rig.sessions().max_concurrent_calls(4)).await;
    rig.asked();
    rig.world().faults.latency = secs(2);
    rig.end("a1", End::Ok).await;
    assert_eq!((rig.asked(), rig.running()), ("complete a1, grant 1".into(), "".into()));
    rig.pass(secs(2)).await;

    rig.end("a2", failure()).await;
    assert_eq!(rig.asked(), "abandon a2");
    rig.pass(secs(2)).await;
    assert_eq!((rig.asked(), rig.running()), ("grant 1".into(), "a2".into()));
    assert_eq!(rig.errors.lock()[0].session_id(), Some("a"));
}

#[tokio::test(start_paused = true)]
async fn credit_follows_a_handlers_own_abandon_only_once_that_is_confirmed() {
    let rig = Rig::new("a1 a2");
    let _processor = rig.start(rig.sessions()).await;
    rig.asked();
    rig.world().faults.latency = secs(2);
    futures::FutureExt::now_or_never(rig.context("a1").abandon());
    rig.end("a1", End::Ok).await;
    assert_eq!(rig.asked(), "abandon a1");
}

#[tokio::test(start_paused = true)]
async fn with_prefetch_an_abandon_gives_the_session_up_and_releases_nothing() {
    let rig = Rig::new("a1 a2 a3");
    let processor = rig.start(rig.sessions().prefetch_count(2)).await;
    rig.end("a1", failure()).await;
    assert_eq!(rig.asked(), "open, grant 3, abandon a1, close, open, grant 3");
    assert_eq!(
        (rig.running(), rig.charges(), processor.health().released),
        ("a1".into(), vec![1, 0, 0], 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_message_left_unsettled_is_abandoned_and_a_released_one_returns_with_its_session() {
    let rig = Rig::new("a1 a2");
    let _processor = rig.start(rig.sessions().disable_auto_complete()).await;
    rig.asked();
    rig.end("a1", End::Ok).await;
    rig.context("a1").release().await.unwrap();
    rig.end("a1", End::Ok).await;
    assert_eq!(
        (rig.asked(), rig.charges()),
        ("abandon a1, grant 1, close, open, grant 1".into(), vec![1, 0])
    );
}

#[tokio::test(start_paused = true)]
async fn messages_of_all_sessions_take_the_slots_in_the_order_of_arrival() {
    let rig = Rig::new("a1 b1 c1 a2 b2");
    let builder = rig.sessions().max_concurrent_sessions(3).max_concurrent_calls(1);
    let processor = rig.start(builder).await;
    assert_eq!(processor.health().sessions, 3);
    for word in ["a1", "b1", "c1", "a2", "b2"] {
        rig.pass(secs(70)).await;
        assert_eq!(rig.running(), word);
        rig.end(word, End::Ok).await;
    }
    assert_eq!((processor.health().completed, rig.reported()), (5, vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_idle_session_is_given_up_counting_from_when_its_work_was_settled() {
    let rig = Rig::new("a1");
    let processor = rig.start(rig.sessions().prefetch_count(1).session_idle_timeout(secs(5))).await;
    rig.pass(secs(20)).await;
    rig.end("a1", End::Ok).await;
    rig.pass(secs(4)).await;
    rig.send("a2");
    rig.pass(secs(4)).await;
    rig.end("a2", End::Ok).await;
    rig.pass(secs(200)).await;

    assert_eq!(
        (rig.seconds_of("close"), rig.seconds_of("open")),
        (vec![33], vec![0, 33, 93, 153, 213])
    );
    assert_eq!((processor.health().state, rig.reported()), (HealthState::Running, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_used_up_turn_makes_way_only_while_all_session_slots_are_taken() {
    for (slots, order) in [(1, "a1 a2 b1"), (3, "a1 a2 a3")] {
        let rig = Rig::new("a1 a2 a3 b1");
        let builder =
            rig.sessions().max_concurrent_sessions(slots).max_messages_per_session_turn(2);
        let _processor = rig.start(builder).await;
        for word in order.split(' ') {
            rig.end(word, End::Ok).await;
        }
        assert_eq!(rig.seconds_of("close").len(), usize::from(slots == 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_or_a_stop_gives_the_session_up_only_after_its_work() {
    for stop in [false, true] {
        let rig = Rig::new("a1 a2");
        let processor = rig.start(rig.sessions().prefetch_count(3)).await;
        rig.asked();
        match stop {
            true => processor.stop().await,
            false => rig.context("a1").release_session(),
        }
        rig.pass(secs(100)).await;
        assert_eq!(rig.asked(), "probe");
        rig.end("a1", End::Ok).await;
        assert_eq!(
            rig.asked(),
            if stop { "complete a1, close" } else { "complete a1, close, open, grant 4" }
        );
        assert_eq!(rig.charges(), [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn stop_returns_once_idle_sessions_are_given_up() {
    let rig = Rig::new("a1");
    let processor = rig.start(rig.sessions()).await;
    rig.end("a1", End::Ok).await;
    rig.world().faults.latency = secs(2);
    processor.stop().await;
    assert_eq!((processor.health().sessions, rig.started.elapsed().as_secs()), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn the_cap_on_renewal_is_for_each_message_and_zero_renews_nothing() {
    let rig = Rig::new("a1 a2 a3");
    let builder =
        rig.sessions().max_auto_lock_renew_duration(secs(120)).session_idle_timeout(secs(1000));
    let processor = rig.start(builder).await;
    for word in ["a1", "a2", "a3"] {
        rig.pass(secs(110)).await;
        rig.end(word, End::Ok).await;
    }
    rig.pass(secs(500)).await;
    assert_eq!((processor.health().completed, rig.reported()), (3, vec![]));
    rig.send("a4");
    rig.pass(secs(200)).await;
    assert_eq!(rig.reported(), [(Source::RenewLock, SessionLockLost)]);

    let rig = Rig::new("a1");
    let _processor = rig.start(rig.sessions().max_auto_lock_renew_duration(secs(0))).await;
    rig.pass(secs(61)).await;
    assert_eq!(
        (rig.seconds_of("renew"), rig.reported()),
        (vec![], vec![(Source::RenewLock, SessionLockLost)])
    );
}

#[tokio::test(start_paused = true)]
async fn named_sessions_take_turns_and_one_held_elsewhere_is_quietly_asked_for_again() {
    let rig = Rig::new("a1 b1 c1");
    let rival = rig.start(rig.sessions().session_ids(["b"])).await;
    let processor = rig.start(rig.sessions().session_ids(["b", "c", "c"])).await;
    assert_eq!(rig.running(), "b1 c1");
    rig.end("c1", End::Ok).await;
    rig.end("b1", failure()).await;
    rig.reported();
    drop(rival);

    rig.pass(secs(3)).await;
    assert_eq!(
        (rig.running(), rig.reported(), processor.health().is_ready()),
        ("b1".into(), vec![], true)
    );

    let rig = Rig::new("");
    rig.world()
        .faults
        .open
        .extend([SessionCannotBeLocked, SessionCannotBeLocked, Connection].map(error));
    let _processor =
        rig.start(rig.sessions().session_ids(["a"]).session_idle_timeout(secs(9))).await;
    rig.pass(secs(5)).await;
    assert_eq!(rig.seconds_of("open"), [0, 1, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn deleted_messages_of_a_session_are_all_processed_in_order_before_it_is_given_up() {
    let rig = Rig::new("a1");
    let processor = rig
        .start(rig.sessions().receive_mode(ReceiveMode::ReceiveAndDelete).prefetch_count(3))
        .await;
    rig.world().faults.stalled = true;
    rig.send("a2 a3");
    processor.request_close();
    rig.end("a1", failure()).await;
    rig.pass(secs(2)).await;
    rig.world().faults.stalled = false;
    rig.pass(secs(1)).await;
    rig.end("a2", End::Ok).await;
    assert_eq!((rig.running(), rig.asked()), ("a3".into(), "open, grant 4, drain".into()));
    assert_eq!(
        processor.close().await.to_string(),
        "2 finished, 0 released, 1 cut off, 1 lost, 0 unconfirmed"
    );
}

#[tokio::test(start_paused = true)]
async fn closing_counts_a_sessions_waiting_messages_as_released() {
    let rig = Rig::new("a1 a2 a3");
    let processor = rig.start(rig.sessions().prefetch_count(2)).await;
    assert_eq!(
        processor.close().await.to_string(),
        "0 finished, 2 released, 1 cut off, 0 lost, 0 unconfirmed"
    );
    assert_eq!(rig.charges(), [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_named_session_is_taken_again_after_it_was_given_up() {
    let rig = Rig::new("");
    let _processor = rig.start(rig.sessions().session_ids(["a"])).await;
    rig.pass(secs(5)).await;
    rig.send("a1");
    rig.pass(secs(10)).await;
    assert_eq!(rig.running(), "a1");
}
