use futures::StreamExt;

use super::{fake::PROBE_DEADLINE, rig::*};

#[tokio::test(start_paused = true)]
async fn a_transient_fault_is_retried_at_once_and_then_backs_off_up_to_the_monitor_interval() {
    let rig = Rig::new("");
    let processor = rig.start(rig.plain()).await;
    rig.world().faults.open.extend(vec![error(Connection); 12]);
    rig.break_links(Connection).await;
    assert_eq!(processor.health().to_string(), "recovering: connection");
    rig.pass(secs(100)).await;

    let pauses: Vec<_> = rig.times_of("open").windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(pauses[0] <= ms(2), "{pauses:?}");
    for (pause, least) in pauses[1..].iter().zip([100, 200, 400, 800, 1600, 3200, 5000, 5000, 5000])
    {
        assert!((ms(least)..=ms(2 * least + 2)).contains(pause), "{pauses:?}");
    }
    assert_ne!(pauses[8..10], pauses[10..12], "no jitter");
    assert_eq!(
        (processor.health().to_string(), processor.health().reconnects),
        ("running".into(), 1)
    );
    assert_eq!(rig.reported(), [(Source::Receive, Connection); 12]);
}

#[tokio::test(start_paused = true)]
async fn the_back_off_resets_only_after_a_delivery_or_a_healthy_interval() {
    for (remedy, resets) in [("attaching", false), ("a delivery", true), ("an interval", true)] {
        let rig = Rig::new("");
        rig.world().faults.open.extend(vec![error(Connection); 3]);
        let processor = rig.start(rig.plain()).await;
        rig.pass(secs(if remedy == "an interval" { 11 } else { 2 })).await;
        rig.send(if remedy == "a delivery" { "1" } else { "" });
        rig.settle().await;
        rig.reported();

        rig.break_links(Connection).await;
        assert_eq!(
            (processor.health().is_ready(), rig.reported().is_empty()),
            (resets, resets),
            "{remedy}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_is_retried_once_every_interval_for_ever() {
    let rig = Rig::new("1");
    rig.world().faults.open.extend(vec![error(EntityDisabled); 360]);
    let processor = rig.start(rig.plain().max_concurrent_calls(100)).await;
    rig.pass(secs(3599)).await;
    assert_eq!(processor.health().cause.unwrap().kind(), EntityDisabled);
    rig.pass(secs(2)).await;
    assert_eq!(rig.seconds_of("open"), (0..=3600).step_by(10).collect::<Vec<_>>());
    assert_eq!((rig.running(), rig.reported().len()), ("1".into(), 360));
}

#[tokio::test(start_paused = true)]
async fn a_restart_tries_at_once_and_a_close_interrupts_the_wait() {
    let rig = Rig::new("");
    rig.world().faults.open.extend(vec![error(Unauthorized); 9]);
    let processor = rig.start(rig.plain()).await;
    processor.start().await.unwrap();
    rig.pass(secs(2)).await;
    processor.stop().await;
    processor.start().await.unwrap();
    rig.settle().await;
    processor.close().await;
    assert_eq!((rig.seconds_of("open"), rig.started.elapsed().as_secs()), (vec![0, 2], 2));
}

#[tokio::test(start_paused = true)]
async fn running_handlers_survive_recovery_and_still_count_towards_the_bound() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().max_concurrent_calls(3)).await;
    rig.asked();
    rig.break_links(Connection).await;
    rig.end("1", End::Ok).await;

    assert_eq!(rig.asked(), "close, open, grant 1, complete 1 by token, grant 1");
    assert_eq!(
        (rig.running(), processor.health().completed, rig.reported()),
        ("2".into(), 1, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_with_credit_is_probed_every_minute_and_a_full_one_is_not() {
    let rig = Rig::new("");
    let _processor = rig.start(rig.plain()).await;
    rig.pass(secs(150)).await;
    rig.send("1");
    rig.pass(secs(200)).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(70)).await;
    assert_eq!(
        (rig.seconds_of("probe"), rig.seconds_of("open"), rig.reported()),
        (vec![60, 120, 410], vec![0], vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn deliveries_put_the_probe_off() {
    let rig = Rig::new("");
    let _processor = rig.start(rig.plain().max_concurrent_calls(2)).await;
    rig.pass(secs(30)).await;
    rig.send("1");
    rig.pass(secs(30)).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(40)).await;
    assert_eq!(rig.seconds_of("probe"), [90]);
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_replaced_and_its_late_events_leave_the_new_one_alone() {
    let rig = Rig::new("");
    let processor = rig.start(rig.plain()).await;
    rig.world().links[0].silent = true;
    rig.world().faults.ignore_detaches = true;
    rig.pass(secs(61) + PROBE_DEADLINE).await;
    assert_eq!(
        (rig.asked(), rig.reported()),
        ("open, grant 1, probe, close, open, grant 1".into(), vec![(Source::Receive, Timeout)])
    );

    rig.world().links[0].silent = false;
    rig.world().drain(0);
    rig.world().end_link(0, error(Unauthorized));
    rig.pass(secs(10)).await;
    assert_eq!(
        (rig.asked(), rig.reported(), processor.health().reconnects),
        ("".into(), vec![], 1)
    );
    rig.send("1");
    rig.settle().await;
    assert_eq!(rig.running(), "1");
}

#[tokio::test(start_paused = true)]
async fn a_link_whose_detach_is_never_answered_is_let_go() {
    let rig = Rig::new("");
    let processor = rig.start(rig.plain()).await;
    rig.world().links[0].silent = true;
    rig.world().faults.ignore_detaches = true;
    rig.pass(secs(80)).await;
    assert!(!rig.world().links[0].open);
    rig.world().faults.ignore_detaches = false;
    processor.close().await;
    assert_eq!(rig.started.elapsed().as_secs(), 80);
}

#[tokio::test(start_paused = true)]
async fn the_stream_of_health_follows_every_state_and_ends_with_the_processor() {
    let rig = Rig::new("1");
    rig.world().faults.latency = secs(1);
    rig.world().faults.open.extend([Unauthorized, Unauthorized, EntityNotFound].map(error));
    let processor = rig.with_handler(rig.plain()).build().unwrap();
    let states = tokio::spawn(
        processor.health_changes().map(|health| health.to_string()).collect::<Vec<_>>(),
    );
    rig.settle().await;
    processor.run_until(rig.pass(secs(40))).await.unwrap();

    let expected = "stopped, connecting, recovering: unauthorized, recovering: entity_not_found, running, closing, closed";
    assert_eq!(states.await.unwrap().join(", "), expected);
}

#[tokio::test(start_paused = true)]
async fn only_one_attach_is_under_way_whatever_happens_meanwhile() {
    let rig = Rig::new("");
    rig.world().faults.latency = secs(5);
    let processor = rig.start(rig.plain()).await;
    processor.start().await.unwrap();
    rig.pass(secs(6)).await;
    assert_eq!(rig.asked(), "open, grant 1");
}
