use std::future::pending;

use super::rig::*;

/// Each hook takes 2 s, and leaves a line among the broker's calls.
fn with_hooks(rig: &Rig) -> ProcessorBuilder {
    let hook = |name: &'static str| {
        let rig = rig.clone();
        move |session: SessionContext| async move {
            tokio::time::sleep(secs(2)).await;
            rig.world().call(format!("{name} {} held={}", session.session_id(), session.is_held()));
            Ok(())
        }
    };
    rig.sessions().on_session_open(hook("opened")).on_session_close(hook("closing"))
}

#[tokio::test(start_paused = true)]
async fn hooks_run_before_the_first_message_and_before_the_session_is_given_up() {
    let rig = Rig::new("a1");
    let processor = rig.start(with_hooks(&rig)).await;
    rig.pass(secs(2)).await;
    rig.end("a1", End::Ok).await;
    processor.close().await;
    assert_eq!(
        rig.asked(),
        "open, opened a held=true, grant 1, complete a1, grant 1, closing a held=true, close"
    );
}

#[tokio::test(start_paused = true)]
async fn the_closing_hook_of_a_lost_session_runs_before_it_is_opened_again() {
    let rig = Rig::new("a1");
    let _processor = rig.start(with_hooks(&rig).max_concurrent_sessions(2)).await;
    rig.pass(secs(2)).await;
    rig.break_links(Connection).await;
    rig.end("a1", End::Ok).await;
    rig.pass(secs(5)).await;
    assert_eq!(
        (rig.seconds_of("closing a held=false"), rig.seconds_of("opened")),
        (vec![4], vec![2, 6])
    );
}

#[tokio::test(start_paused = true)]
async fn a_failing_opening_hook_is_reported_paced_and_charges_no_message() {
    let rig = Rig::new("a1");
    let processor =
        rig.start(with_hooks(&rig).on_session_open(|_| async { Err("no".into()) })).await;
    rig.pass(secs(30)).await;
    assert!((5..15).contains(&rig.seconds_of("open").len()));
    assert_eq!(
        (rig.charges(), rig.seconds_of("grant"), rig.seconds_of("closing")),
        (vec![0], vec![], vec![])
    );
    assert_eq!(
        (rig.reported()[0], processor.health().is_ready()),
        ((Source::AcceptSession, Handler), false)
    );
}

#[tokio::test(start_paused = true)]
async fn a_hung_closing_hook_is_ended_by_its_own_limit_or_by_the_drain_timeout() {
    for (drain_timeout, closed_after, kind) in [(100, 30, Timeout), (10, 10, Closed)] {
        let rig = Rig::new("a1");
        let processor = rig
            .start(
                rig.sessions().on_session_close(|_| pending()).drain_timeout(secs(drain_timeout)),
            )
            .await;
        rig.end("a1", End::Ok).await;
        processor.close().await;
        assert_eq!(
            (rig.seconds_of("close"), rig.reported()),
            (vec![closed_after], vec![(Source::CloseSession, kind)])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_closing_hook_starts_past_the_drain_timeout() {
    let rig = Rig::new("a1");
    let processor = rig.start(with_hooks(&rig)).await;
    rig.pass(secs(2)).await;
    processor.close().await;
    assert_eq!((rig.seconds_of("closing"), rig.reported()), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn state_is_retried_when_throttled_and_refused_without_sessions() {
    let rig = Rig::new("a1");
    let _processor = rig.start(rig.sessions()).await;
    rig.world().faults.state.extend([Busy, Busy].map(error));
    assert_eq!(rig.context("a1").session_state().await.unwrap().unwrap(), "state");
    assert_eq!(rig.context("a1").session_state_json::<u8>().await.unwrap_err().kind(), InvalidBody);

    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain()).await;
    assert_eq!(rig.context("1").session_state().await.unwrap_err().kind(), NotAllowed);
}
