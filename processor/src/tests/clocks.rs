//! Renewal when the broker's clock and ours disagree.

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_wrong_clock_renews_early_without_spinning_or_losing_the_lock() {
    for skew in [-600, -59, -20, 20, 59, 600] {
        let rig = Rig::new("1");
        rig.world().skew = skew;
        let processor = rig.start(rig.plain()).await;
        rig.pass(secs(240)).await;
        rig.end("1", End::Ok).await;

        let renewals = rig.seconds_of("renew");
        assert!(renewals[0] <= 10 && renewals.len() <= 2 * 240, "skew {skew}: {renewals:?}");
        assert_eq!((processor.health().completed, rig.reported()), (1, vec![]), "skew {skew}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_message_does_not_vouch_for_a_clock_that_was_seen_to_be_wrong() {
    let rig = Rig::new("1 2");
    rig.world().skew = 20;
    let _processor = rig.start(rig.plain()).await;
    rig.pass(secs(20)).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(7)).await;
    assert_eq!(rig.seconds_of("renew 2"), [23, 26]);

    rig.world().skew = 0;
    rig.end("2", End::Ok).await;
    rig.pass(secs(600)).await;
    rig.send("3");
    rig.pass(secs(55)).await;
    assert_eq!(rig.seconds_of("renew 3"), [677]);
}

#[tokio::test(start_paused = true)]
async fn after_a_backlog_locks_are_renewed_early_until_fresh_messages_have_kept_coming() {
    let rig = Rig::new("1");
    rig.pass(secs(1000)).await;
    let _processor = rig.start(rig.plain().max_concurrent_calls(4)).await;
    for word in ["2", "3", "4"] {
        rig.pass(secs(7)).await;
        rig.send(word);
    }
    rig.pass(secs(55)).await;
    assert_eq!(rig.seconds_of("renew 3"), [1017, 1020, 1023, 1073]);
    assert_eq!(rig.seconds_of("renew 4"), [1071]);
}

#[tokio::test(start_paused = true)]
async fn a_draining_backlog_does_not_make_a_wrong_clock_look_right() {
    let rig = Rig::new("1");
    rig.world().skew = 20;
    rig.pass(secs(30)).await;
    rig.send("2");
    rig.pass(secs(20)).await;
    let processor = rig.start(rig.plain()).await;
    rig.end("1", End::Ok).await;
    rig.pass(secs(100)).await;
    rig.end("2", End::Ok).await;
    assert_eq!((processor.health().completed, rig.reported()), (2, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_very_short_lock_is_kept_whatever_the_clock_says() {
    let rig = Rig::new("1");
    rig.world().lock = ms(200);
    rig.world().skew = -600;
    let processor = rig.start(rig.plain()).await;
    rig.pass(secs(5)).await;
    rig.end("1", End::Ok).await;
    assert_eq!(processor.health().completed, 1);
}

#[tokio::test(start_paused = true)]
async fn the_longest_lock_is_believed_and_one_that_looks_longer_is_not() {
    let rig = Rig::new("1");
    rig.world().lock = secs(300);
    let _processor = rig.start(rig.plain().max_auto_lock_renew_duration(secs(1000))).await;
    rig.world().skew = 20;
    rig.pass(secs(297)).await;
    assert_eq!(rig.seconds_of("renew"), [290, 293, 296]);
}

#[tokio::test(start_paused = true)]
async fn a_sessions_messages_show_that_the_clocks_agree() {
    let rig = Rig::new("a1");
    let _processor = rig.start(rig.sessions()).await;
    rig.pass(secs(60)).await;
    assert_eq!(rig.seconds_of("renew"), [3, 53]);
}
