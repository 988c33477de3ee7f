use futures::FutureExt;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn commands_are_lazy_idempotent_and_go_on_when_dropped() {
    let rig = Rig::new("1");
    let processor = rig.with_handler(rig.plain()).build().unwrap();
    drop((processor.start(), processor.close()));
    processor.stop().await;
    rig.pass(secs(60)).await;
    assert_eq!(
        (rig.asked(), processor.health().state, tasks()),
        ("".into(), HealthState::Stopped, 0)
    );

    assert!(processor.start().now_or_never().is_none());
    rig.settle().await;
    let (first, second) = tokio::join!(processor.start(), processor.start());
    assert!(first.and(second).is_ok());
    assert_eq!((rig.asked(), rig.running()), ("open, grant 1".into(), "1".into()));

    assert!(processor.stop().now_or_never().is_none());
    rig.settle().await;
    assert_eq!(processor.health().state, HealthState::Stopped);
    assert!(processor.close().now_or_never().is_none());
    rig.end("1", End::Ok).await;
    assert_eq!(processor.health().state, HealthState::Closed);
}

#[tokio::test(start_paused = true)]
async fn stop_drains_then_releases_and_start_resumes_on_the_same_link() {
    let rig = Rig::new("1 2 3");
    let processor = rig.start(rig.plain().prefetch_count(4)).await;
    rig.asked();
    rig.world().faults.latency = secs(1);
    processor.stop().await;
    assert_eq!(
        (rig.asked(), rig.started.elapsed().as_secs()),
        ("drain, release 2, release 3".into(), 1)
    );
    assert_eq!((processor.health().released, rig.charges()), (2, vec![0, 0, 0]));

    rig.end("1", End::Ok).await;
    rig.pass(secs(600)).await;
    assert_eq!((rig.asked(), processor.health().completed), ("complete 1".into(), 1));
    processor.start().await.unwrap();
    rig.settle().await;
    assert_eq!((rig.asked(), rig.running()), ("grant 5".into(), "2".into()));
}

#[tokio::test(start_paused = true)]
async fn messages_that_arrive_after_a_stop_are_released_or_if_deleted_processed() {
    for (mode, running, released) in
        [(ReceiveMode::PeekLock, "", 2), (ReceiveMode::ReceiveAndDelete, "1", 0)]
    {
        let rig = Rig::new("");
        let processor = rig.start(rig.plain().prefetch_count(2).receive_mode(mode)).await;
        rig.world().faults.stalled = true;
        rig.send("1 2");
        processor.request_stop();
        rig.pass(secs(1)).await;
        rig.world().faults.stalled = false;
        rig.pass(secs(400)).await;
        assert_eq!((rig.running(), processor.health().released), (running.into(), released));
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_ignores_its_drain_still_releases_and_is_replaced_on_resuming() {
    let rig = Rig::new("1 2");
    rig.world().faults.ignore_drains = true;
    let processor = rig.start(rig.plain().prefetch_count(2)).await;
    rig.asked();
    processor.stop().await;
    rig.settle().await;
    assert_eq!(
        (rig.asked(), rig.started.elapsed().as_secs()),
        ("drain, release 2, release 2".into(), 3)
    );

    processor.start().await.unwrap();
    rig.settle().await;
    assert_eq!((rig.asked(), rig.reported()), ("close, open, grant 2".into(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn stop_gives_up_waiting_for_a_silent_broker_and_for_a_later_start() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().prefetch_count(1)).await;
    rig.world().faults.latency = secs(50);
    processor.stop().await;
    assert_eq!(rig.started.elapsed().as_secs(), 4);
    let ((), started) = tokio::join!(processor.stop(), processor.start());
    assert_eq!((started.is_ok(), rig.started.elapsed().as_secs()), (true, 4));
}

#[tokio::test(start_paused = true)]
async fn the_monitor_never_starts_a_stopped_processor() {
    let rig = Rig::new("");
    let processor = rig.start(rig.plain()).await;
    processor.stop().await;
    rig.break_links(Connection).await;
    rig.asked();
    rig.send("1");
    rig.pass(secs(600)).await;
    assert_eq!((rig.asked(), processor.health().state), ("".into(), HealthState::Stopped));

    processor.start().await.unwrap();
    rig.settle().await;
    assert_eq!(rig.running(), "1");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_message_whose_link_is_gone_is_abandoned_by_token_on_a_stop() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().prefetch_count(1)).await;
    rig.break_links(Connection).await;
    rig.asked();
    processor.stop().await;
    assert_eq!((rig.asked(), processor.health().released), ("abandon 2 by token".into(), 0));
}
