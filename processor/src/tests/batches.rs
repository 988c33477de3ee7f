use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_batch_goes_out_when_it_is_full_or_has_waited_with_its_locks_kept() {
    let rig = Rig::new("1 2 3 4");
    let processor =
        rig.start_as_is(rig.with_batches(rig.plain().max_concurrent_calls(2), 3, secs(100))).await;
    assert_eq!((rig.running(), rig.asked()), ("1+2+3".into(), "open, grant 6".into()));
    rig.pass(secs(90)).await;
    rig.send("5");
    rig.pass(secs(9)).await;
    assert_eq!(rig.running(), "1+2+3");
    rig.pass(secs(1)).await;
    assert_eq!(rig.running(), "1+2+3 4+5");

    rig.end("4", End::Ok).await;
    assert_eq!(
        (processor.health().completed, processor.health().in_handlers, rig.reported()),
        (2, 3, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn each_message_can_have_its_own_outcome_and_the_rest_follow_the_result() {
    let rig = Rig::new("1 malformed 2 3");
    let _processor = rig.start_as_is(rig.with_batches(rig.plain(), 4, secs(1))).await;
    rig.asked();
    rig.context("2").complete().await.unwrap();
    rig.end("1", failure()).await;
    assert_eq!(rig.asked(), "complete 2, abandon 1, dead-letter malformed, abandon 3, grant 4");
    assert!(rig.errors.lock().iter().all(|error| error.message().is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_retry_in_place_runs_again_with_what_is_still_unsettled() {
    let rig = Rig::new("1 2 3");
    let builder = rig.plain().retry(RetryPolicy::in_place());
    let processor = rig.start_as_is(rig.with_batches(builder, 3, secs(1))).await;
    rig.context("1").defer().await.unwrap();
    rig.end("1", failure()).await;
    rig.pass(secs(2)).await;
    assert_eq!(rig.running(), "2+3");
    rig.end("2", End::Ok).await;
    assert_eq!((processor.health().completed, processor.health().deferred), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn close_flushes_a_partial_batch_and_stop_releases_it() {
    let rig = Rig::new("1 2");
    let processor = rig.start_as_is(rig.with_batches(rig.plain(), 5, secs(100))).await;
    processor.stop().await;
    assert_eq!((rig.running(), processor.health().released), ("".into(), 2));
    processor.start().await.unwrap();
    rig.settle().await;

    processor.request_close();
    rig.settle().await;
    assert_eq!(rig.running(), "1+2");
    rig.end("1", End::Ok).await;
    assert_eq!(processor.close().await.finished, 2);
}

#[tokio::test(start_paused = true)]
async fn deleted_messages_on_their_way_at_a_stop_join_the_last_batch() {
    let rig = Rig::new("1");
    let builder = rig.plain().receive_mode(ReceiveMode::ReceiveAndDelete);
    let processor = rig.start_as_is(rig.with_batches(builder, 5, secs(100))).await;
    rig.world().faults.stalled = true;
    rig.send("2");
    processor.request_stop();
    rig.pass(secs(1)).await;
    rig.world().faults.stalled = false;
    rig.pass(secs(1)).await;
    assert_eq!(rig.running(), "1+2");
}
