//! A processor that is busy and gets nothing done says so.

use crate::rig::*;

fn stall(processor: &ProcessorAsyncClient) -> Option<String> {
    processor.health().stalled.map(|cause| cause.to_string())
}

#[tokio::test(start_paused = true)]
async fn failing_sessions_that_take_every_slot_show_after_a_minute_until_a_success() {
    let rig = Rig::sessions("a1 b1").await.failing("a");
    let processor = start(rig.single().retry(every(HOUR, RetryPolicy::in_place()))).await;
    sleep(secs(59)).await;
    assert_eq!(stall(&processor), None);
    sleep(secs(2)).await;
    let cause = "no handler has succeeded for 60s or more: the handler failed: a1 is bad";
    assert_eq!(stall(&processor).as_deref(), Some(cause));
    let health = processor.health();
    assert_eq!(
        (health.state, health.is_ready(), health.is_working()),
        (HealthState::Stalled, true, false)
    );

    rig.handlers.fail("");
    sleep(HOUR).await;
    assert_eq!((stall(&processor), processor.health().completed), (None, 2));
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_failures_shows_and_clears_once_it_has_ended() {
    let rig = Rig::plain("").await;
    let refuse = |_| async { Err(Failure::permanent("no good").into()) };
    let processor = start(rig.builder().process_message(refuse)).await;
    for round in 0..8 {
        assert_eq!(stall(&processor).is_some(), round > 6);
        rig.send("bad");
        sleep(ms(10_100)).await;
    }
    sleep(secs(90)).await;
    assert_eq!(stall(&processor), None);
}

#[tokio::test(start_paused = true)]
async fn completions_that_are_always_refused_are_a_stall_though_the_handler_succeeds() {
    let rig = Rig::sessions("a1").await;
    rig.bus.broker().inject(Fault::refuse(Operation::Settle, Condition::NotAllowed));
    let processor = start(rig.single()).await;
    sleep(secs(65)).await;
    assert_eq!(processor.health().stalled.unwrap().kind(), ErrorKind::NotAllowed);
    processor.stop().await;
    assert_eq!(stall(&processor), None);
}

#[tokio::test(start_paused = true)]
async fn slow_handlers_one_dead_letter_and_empty_named_sessions_are_no_stall() {
    let (slow, poisoned) = (Rig::plain("1").await, Rig::plain("bad").await.failing("bad"));
    let named = Rig::sessions("").await;
    let processors = [
        start(slow.builder().max_concurrent_calls(2).process_message(|_| async {
            sleep(secs(280)).await;
            Ok(())
        }))
        .await,
        start(poisoned.single()).await,
        start(named.single().session_ids(["a"])).await,
    ];
    for second in 0..400 {
        if second == 100 {
            slow.send("2");
        }
        sleep(secs(1)).await;
        assert_eq!(processors.each_ref().map(stall), [None, None, None], "at {second} s");
    }
    assert_eq!(poisoned.dead(), "bad");
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_after_a_permanent_failure_is_no_stall() {
    for arrival in [5, 70] {
        let rig = Rig::plain("bad").await;
        let processor = start(rig.builder().process_message(|context| async move {
            if context.message().text()? == "bad" {
                return Err(Failure::permanent("it cannot be read").into());
            }
            sleep(secs(120)).await;
            Ok(())
        }))
        .await;
        for second in 0..200 {
            if second == arrival {
                rig.send("good");
            }
            sleep(secs(1)).await;
            assert_eq!(stall(&processor), None, "at {second} s");
        }
        assert_eq!((rig.dead(), processor.health().completed), ("bad".into(), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn several_failing_messages_a_failing_step_and_a_lone_refused_send_are_stalls() {
    let (several, step) =
        (Rig::plain("a b").await.failing("a b"), Rig::sessions("a1").await.failing("a"));
    let refused = Rig::plain("a").await;
    refused.bus.broker().add_queue("audit").unwrap();
    refused.bus.broker().inject(Fault::refuse(Operation::Send, Condition::EntityDisabled));
    let send = |context: MessageContext| async move { Ok(context.send("audit", "seen")?) };
    let processors = [
        start(several.single()).await,
        start(step.single()).await,
        start(refused.builder().process_message(send)).await,
    ];
    sleep(secs(130)).await;
    assert_eq!(processors.map(|it| it.health().state), [HealthState::Stalled; 3]);
}

#[tokio::test(start_paused = true)]
async fn credit_that_the_broker_loses_is_granted_again_though_probes_are_answered() {
    let rig = Rig::plain("a").await;
    rig.bus.broker().inject(Fault::ignore(Operation::Receive).times(1));
    let _processor = start(rig.single()).await;
    sleep(secs(290)).await;
    assert_eq!(rig.calls(), "");
    sleep(secs(20)).await;
    assert_eq!(rig.calls(), "a");
}
