use super::rig::*;

fn steady(policy: RetryPolicy, delay: u64) -> RetryPolicy {
    policy.max_attempts(3).initial_delay(secs(delay)).max_delay(secs(delay))
}

#[tokio::test(start_paused = true)]
async fn delays_double_with_jitter_up_to_the_longest_and_the_last_error_is_the_reason() {
    let rig = Rig::new("1");
    let times = rig.clone();
    let builder =
        rig.plain().retry(RetryPolicy::in_place()).process_message(|context| async move {
            times.world().call("attempt");
            Err(format!("attempt {}", context.attempt()).into())
        });
    let _processor = rig.start_as_is(builder).await;
    rig.pass(secs(400)).await;

    let delays: Vec<_> = rig.times_of("attempt").windows(2).map(|pair| pair[1] - pair[0]).collect();
    for (delay, least) in delays.iter().zip([1, 2, 4, 8, 16, 30, 30, 30, 30]) {
        assert!((secs(least)..=secs(2 * least) + ms(1)).contains(delay), "{delays:?}");
    }
    assert_eq!((delays.len(), rig.reported()), (9, vec![(Source::Handler, Handler); 10]));
    let dead = &rig.world().dead_letters[0];
    assert_eq!(dead.reason.as_deref(), Some("attempt 10"));
    assert_eq!(dead.description.as_deref(), Some("Attempt 10 was the last: attempt 10"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_in_place_keeps_its_lock_past_the_cap_and_its_place_in_the_session() {
    let rig = Rig::new("a1 a2");
    let processor = rig
        .start(rig.sessions().prefetch_count(1).retry(steady(RetryPolicy::in_place(), 1000)))
        .await;
    rig.end("a1", failure()).await;
    rig.pass(secs(999)).await;
    assert_eq!(rig.running(), "");
    rig.pass(secs(1)).await;
    assert_eq!((rig.context("a1").attempt(), rig.context("a1").message().delivery_count()), (2, 1));
    rig.end("a1", End::Ok).await;
    assert_eq!((rig.running(), processor.health().completed), ("a2".into(), 1));
}

#[tokio::test(start_paused = true)]
async fn closing_cuts_the_wait_short_and_hands_the_message_back_uncharged() {
    for (word, sessions) in [("1", false), ("a1", true)] {
        let rig = Rig::new(word);
        let processor = rig
            .start(rig.builder("jobs", sessions).retry(steady(RetryPolicy::in_place(), 20)))
            .await;
        rig.end(word, failure()).await;
        assert_eq!(
            processor.close().await.to_string(),
            "0 finished, 1 released, 0 cut off, 0 lost, 0 unconfirmed"
        );
        assert_eq!((rig.charges(), rig.started.elapsed().as_secs()), (vec![0], 0));
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_runs_on_a_lost_lock_or_on_a_message_that_the_handler_settled() {
    let rig = Rig::new("1 2");
    let processor = rig.start(rig.plain().retry(steady(RetryPolicy::in_place(), 100))).await;
    rig.context("1").complete().await.unwrap();
    rig.end("1", failure()).await;
    rig.world().faults.renew.push_back(error(LockLost));
    rig.end("2", failure()).await;
    rig.pass(secs(61)).await;
    assert_eq!((rig.context("2").attempt(), rig.context("2").message().delivery_count()), (1, 2));
    assert_eq!((processor.health().lost, rig.seconds_of("release")), (1, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_rescheduled_copy_frees_the_slot_and_counts_its_attempts() {
    let rig = Rig::new("1 2");
    let _processor = rig.start(rig.plain().retry(steady(RetryPolicy::rescheduled(), 3600))).await;
    rig.asked();
    rig.end("1", failure()).await;
    assert_eq!(rig.asked(), "schedule 1, complete 1, grant 1");
    rig.end("2", End::Ok).await;

    for attempt in [2, 3] {
        rig.pass(secs(3590)).await;
        assert_eq!(rig.running(), "");
        rig.pass(secs(10)).await;
        let copy = rig.context("1");
        assert_eq!((copy.attempt(), copy.original_message_id()), (attempt, Some("1")));
        assert_ne!(copy.message().message_id(), Some("1"));
        rig.end("1", failure()).await;
    }
    assert_eq!((rig.charges(), rig.world().dead_letters.len()), (vec![], 1));
}

/// These names are stored on messages, so they can never change.
#[tokio::test(start_paused = true)]
async fn the_attempt_count_of_a_stored_copy_holds_only_in_its_own_entity() {
    for (entity, count, attempt, id) in
        [("JOBS", 2, 2, "first"), ("jobs", -5, 1, "first"), ("other", 2, 1, "copy")]
    {
        let rig = Rig::new("");
        let copy = (Message::new("1")
            .with_message_id("copy")
            .with_property("retry-attempt", i64::from(count)))
        .with_property("retry-original-message-id", "first")
        .with_property("retry-entity", entity);
        rig.world().enqueue(copy, secs(0));
        let _processor = rig.start(rig.plain().retry(RetryPolicy::rescheduled())).await;
        assert_eq!(
            (rig.context("1").attempt(), rig.context("1").original_message_id()),
            (attempt, Some(id))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_permanent_failure_is_dead_lettered_at_once_even_from_deep_in_a_chain() {
    #[derive(Debug, thiserror::Error)]
    #[error("billing failed")]
    struct Billing(#[source] Failure);

    let rig = Rig::new("1 2");
    let _processor = rig.start(rig.plain().retry(RetryPolicy::in_place())).await;
    rig.end("1", End::Err(Billing(Failure::permanent("no such customer")).into())).await;
    rig.end("2", End::Err(Failure::permanent(Error::new(NotAllowed, "😀".repeat(3000))).into()))
        .await;

    let dead = &rig.world().dead_letters.clone();
    assert_eq!(
        dead[0].description.as_deref(),
        Some("The failure is permanent: billing failed: no such customer")
    );
    assert_eq!(dead[1].reason, Some("😀".repeat(2048)));
    assert_eq!(rig.reported(), [(Source::Handler, Handler), (Source::Handler, NotAllowed)]);
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_ask_for_its_own_delay_with_or_without_a_policy() {
    for policy in [Some(RetryPolicy::in_place()), Some(RetryPolicy::rescheduled()), None] {
        let rig = Rig::new("1");
        let _processor =
            rig.start(policy.into_iter().fold(rig.plain(), ProcessorBuilder::retry)).await;
        rig.end("1", End::Err(Failure::retry_after("later", secs(500)).into())).await;
        rig.pass(secs(490)).await;
        assert_eq!(rig.running(), "");
        rig.pass(secs(10)).await;
        assert_eq!((rig.context("1").attempt(), rig.reported().len()), (2, 1), "{policy:?}");

        rig.end("1", End::Err(Failure::retry_after("never", std::time::Duration::MAX).into()))
            .await;
        assert_eq!((rig.running(), rig.charges().len()), ("".into(), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn advice_shows_through_a_transparent_wrapper_and_keeps_the_causes_behind_it() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Transparent(Failure);

    #[derive(Debug, thiserror::Error)]
    #[error("outer")]
    struct Outer(#[source] Error);

    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain()).await;
    rig.end("1", End::Err(Transparent(Failure::permanent(Outer(error(NotAllowed)))).into())).await;
    let description = rig.world().dead_letters[0].description.clone();
    assert_eq!(description.unwrap(), "The failure is permanent: outer: not_allowed");
}

#[test]
fn a_failure_reads_as_its_error_and_its_chain_tells_the_advice() {
    let told =
        |failure: Failure| format!("{failure}: {}", std::error::Error::source(&failure).unwrap());
    assert_eq!(told(Failure::permanent("no stock")), "no stock: not to be retried");
    assert_eq!(told(Failure::retry_after("busy", secs(5))), "busy: to be retried after 5s");
}
