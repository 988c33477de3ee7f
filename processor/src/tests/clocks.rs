//! Renewal when the broker's clock and ours disagree.

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_wrong_clock_changes_nothing_once_it_is_measured() {
    for skew in [-600, -59, -20, 0, 20, 59, 600] {
        let rig = Rig::new("1");
        rig.world().skew = skew;
        rig.pass(secs(1000)).await;
        let processor = rig.start(rig.plain()).await;
        rig.pass(secs(240)).await;
        rig.end("1", End::Ok).await;

        let mut renewals = rig.seconds_of("renew");
        // A lock that looks over as it arrives is checked at once.
        renewals.retain(|second| *second > 1000 || skew > -59);
        assert_eq!(renewals.len(), 4, "skew {skew}: {renewals:?}");
        assert_eq!((processor.health().completed, rig.reported()), (1, vec![]), "skew {skew}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_jumps_either_way_is_measured_again_and_costs_no_lock() {
    for jump in [-600, -20, 20, 600] {
        let rig = Rig::new("1");
        let processor = rig.start(rig.plain().max_auto_lock_renew_duration(secs(1000))).await;
        rig.pass(secs(20)).await;
        rig.world().skew = jump;
        rig.pass(secs(400)).await;
        rig.end("1", End::Ok).await;

        let renewals = rig.seconds_of("renew");
        assert!(renewals.len() <= 9, "jump {jump}: {renewals:?}");
        assert_eq!((processor.health().completed, rig.reported()), (1, vec![]), "jump {jump}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lock_duration_that_is_lowered_or_raised_is_followed() {
    let rig = Rig::new("1");
    let processor = rig.start(rig.plain().max_auto_lock_renew_duration(secs(1000))).await;
    rig.world().lock = secs(10);
    rig.pass(secs(57)).await;
    rig.world().lock = secs(40);
    rig.pass(secs(70)).await;
    rig.end("1", End::Ok).await;

    let renewals = rig.seconds_of("renew");
    assert_eq!(renewals[..3], [50, 55, 60]);
    assert!(renewals.len() <= 7, "{renewals:?}");
    assert_eq!((processor.health().completed, rig.reported()), (1, vec![]));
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
async fn a_sessions_lock_goes_by_the_measured_clock_too() {
    let rig = Rig::new("a1");
    rig.world().skew = 600;
    let _processor = rig.start(rig.sessions()).await;
    rig.pass(secs(110)).await;
    assert_eq!(rig.seconds_of("renew"), [50, 100]);
}
