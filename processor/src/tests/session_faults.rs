use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_failed_settlement_gives_the_session_up() {
    let rig = Rig::new("a1 a2");
    let _processor = rig.start(rig.sessions()).await;
    rig.world().faults.settle.push_back(error(Broker));
    rig.end("a1", End::Ok).await;
    rig.pass(secs(1)).await;
    assert_eq!((rig.seconds_of("close").len(), rig.running()), (1, "a1".into()));
    assert_eq!(rig.reported(), [(Source::Complete, Broker)]);
}

#[tokio::test(start_paused = true)]
async fn a_session_accepted_again_waits_for_its_old_handler() {
    let rig = Rig::new("a1 a2");
    let processor = rig.start(rig.sessions().max_concurrent_sessions(2)).await;
    let old = rig.context("a1");
    rig.break_links(Connection).await;
    rig.pass(secs(100)).await;
    assert_eq!((old.lock_lost().await.kind(), processor.health().sessions), (SessionLockLost, 2));
    assert_eq!(old.set_session_state("stale").await.unwrap_err().kind(), SessionLockLost);
    assert_eq!((rig.running(), rig.seconds_of("set state")), ("a1".into(), vec![]));

    rig.end("a1", End::Ok).await;
    assert_eq!((rig.running(), processor.health().lost), ("a1".into(), 1));
    assert_eq!(
        rig.reported(),
        [(Source::RenewLock, SessionLockLost), (Source::Complete, SessionLockLost)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_refused_renewal_loses_one_session_and_is_no_outage() {
    let rig = Rig::new("a1 b1");
    let processor = rig.start(rig.sessions().max_concurrent_sessions(2)).await;
    rig.world().faults.renew.push_back(error(SessionLockLost));
    rig.pass(secs(52)).await;
    assert_eq!(
        (rig.seconds_of("close").len(), rig.reported()),
        (1, vec![(Source::RenewLock, SessionLockLost)])
    );
    assert_eq!(
        (processor.health().state, processor.health().reconnects),
        (HealthState::Running, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn one_outage_of_many_idle_sessions_counts_once_and_is_probed_by_one_accept() {
    let rig = Rig::new("a1 b1 c1");
    let processor =
        rig.start(rig.sessions().max_concurrent_sessions(3).session_idle_timeout(secs(100))).await;
    for word in ["a1", "b1", "c1"] {
        rig.end(word, End::Ok).await;
    }
    rig.asked();
    rig.world().faults.open.extend(vec![error(Unauthorized); 3]);
    rig.break_links(Connection).await;
    rig.pass(secs(45)).await;

    assert_eq!(rig.seconds_of("open"), [0, 10, 20, 30]);
    assert_eq!(
        (rig.reported(), processor.health().reconnects),
        (vec![(Source::AcceptSession, Unauthorized); 3], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn accepts_are_bounded_in_number_and_in_rate() {
    let rig = Rig::new("");
    let _processor = rig.start(rig.sessions().max_concurrent_sessions(1000)).await;
    rig.pass(secs(30)).await;
    assert_eq!(rig.seconds_of("open").len(), 16);

    let rig = Rig::new("");
    rig.world().accept_patience = secs(0);
    let processor = rig.start(rig.sessions().max_concurrent_sessions(1000)).await;
    rig.pass(ms(4950)).await;
    assert_eq!(
        (rig.seconds_of("open").len(), processor.health().state),
        (10, HealthState::Running)
    );
}

#[tokio::test(start_paused = true)]
async fn a_throttled_session_gets_its_credit_late_and_does_not_count_as_idle_meanwhile() {
    let rig = Rig::new("a1 a2");
    let _processor = rig.start(rig.sessions()).await;
    rig.world().faults.settle.push_back(error(Busy));
    rig.end("a1", failure()).await;
    rig.pass(secs(4)).await;
    assert_eq!(
        (rig.seconds_of("grant"), rig.seconds_of("close"), rig.running()),
        (vec![0, 3], vec![], "a1".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_always_fails_is_paced_and_one_that_cannot_be_sent_counts_as_a_delivery()
{
    for (kind, charges) in [(NotAllowed, 0), (InvalidArgument, 4)] {
        let rig = Rig::new("a1");
        let world = rig.clone();
        let builder = rig.sessions().process_message(move |context| async move {
            world.world().faults.settle.push_back(error(kind));
            Ok(context.defer().await?)
        });
        let _processor = rig.start_as_is(builder).await;
        rig.pass(ms(3500)).await;
        assert_eq!((rig.seconds_of("defer"), rig.charges()), (vec![0, 1, 2, 3], vec![charges]));
    }
}

#[tokio::test(start_paused = true)]
async fn accepts_that_were_already_waiting_do_not_hold_up_recovery() {
    let rig = Rig::new("a1");
    let processor =
        rig.start(rig.sessions().max_concurrent_sessions(8).session_idle_timeout(secs(100))).await;
    rig.end("a1", End::Ok).await;
    rig.break_links(Connection).await;
    rig.pass(secs(2)).await;
    assert_eq!((processor.health().state, rig.seconds_of("open").len()), (HealthState::Running, 9));
}

#[tokio::test(start_paused = true)]
async fn a_late_grant_from_before_a_fault_does_not_hide_it() {
    let rig = Rig::new("a1");
    let processor = rig.start(rig.sessions().max_concurrent_sessions(2)).await;
    rig.break_links(EntityDisabled).await;
    rig.pass(secs(1)).await;
    assert_eq!(
        (processor.health().sessions, processor.health().state),
        (2, HealthState::Recovering)
    );
}

#[tokio::test(start_paused = true)]
async fn closing_detaches_a_session_whose_settlement_is_never_answered() {
    let rig = Rig::new("a1");
    let processor = rig.start(rig.sessions()).await;
    rig.world().faults.latency = secs(1000);
    processor.close().await;
    assert_eq!(rig.seconds_of("close"), [33]);
}
