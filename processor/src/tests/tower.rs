use std::task::{Context, Poll};

use futures::{FutureExt, future::BoxFuture};
use tower::{
    Service,
    limit::{ConcurrencyLimitLayer, RateLimitLayer},
    timeout::TimeoutLayer,
    util::MapRequestLayer,
};

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn towers_timeout_fails_the_handler_and_settlement_stays_outside_it() {
    let rig = Rig::new("1");
    let _processor = rig.start(rig.plain().layer(TimeoutLayer::new(secs(70)))).await;
    rig.pass(secs(71)).await;
    assert_eq!((rig.seconds_of("renew"), rig.seconds_of("abandon")), (vec![50], vec![70]));
    assert!(rig.errors.lock()[0].error().is::<tower::timeout::error::Elapsed>());
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_holds_credit_back() {
    let rig = Rig::new("1 2 3 4 5 6 7 8 9 10 11 12");
    let processor =
        rig.start(rig.plain().max_concurrent_calls(100).layer(ConcurrencyLimitLayer::new(2))).await;
    assert_eq!((rig.running(), processor.health().received), ("1 2".into(), 3));
    for done in 1..=8 {
        rig.end(&done.to_string(), End::Ok).await;
        assert_eq!(rig.contexts().len(), 2);
        assert!(processor.health().received <= done + 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_leaves_the_backlog_on_the_broker() {
    let rig = Rig::new(&"1 ".repeat(100));
    let builder = rig.plain().max_concurrent_calls(100).layer(RateLimitLayer::new(3, secs(10)));
    let processor = rig.start_as_is(builder.process_message(|_| async { Ok(()) })).await;
    rig.pass(secs(25)).await;
    assert_eq!(rig.seconds_of("complete"), [0, 0, 0, 10, 10, 10, 20, 20, 20]);
    assert!(processor.health().received <= 12);
}

#[tokio::test(start_paused = true)]
async fn layers_wrap_in_the_order_added_and_a_ready_service_fills_every_slot() {
    let rig = Rig::new(&"1 ".repeat(50));
    let mark = |name: &'static str| {
        let rig = rig.clone();
        MapRequestLayer::new(move |context: MessageContext| {
            rig.world().call(name);
            context
        })
    };
    let _processor = rig
        .start(rig.plain().max_concurrent_calls(40).layer(mark("outer")).layer(mark("inner")))
        .await;
    assert!(rig.asked().starts_with("open, grant 1, outer, inner"));
    assert_eq!(rig.contexts().len(), 40);
}

/// It is not `Clone`, has an error type of its own, and fails its first readiness checks.
struct Reluctant {
    refusals: usize,
}

impl Service<MessageContext> for Reluctant {
    type Response = ();
    type Error = std::io::Error;
    type Future = BoxFuture<'static, std::io::Result<()>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        self.refusals = self.refusals.saturating_sub(1);
        Poll::Ready(if self.refusals > 0 { Err(std::io::Error::other("not yet")) } else { Ok(()) })
    }

    fn call(&mut self, _: MessageContext) -> Self::Future {
        async { Ok(()) }.boxed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_whose_readiness_fails_is_reported_and_costs_no_delivery() {
    let rig = Rig::new("1");
    let _processor = rig.start_as_is(rig.plain().service(Reluctant { refusals: 3 })).await;
    rig.pass(secs(25)).await;
    assert_eq!((rig.seconds_of("complete"), rig.seconds_of("abandon")), (vec![20], vec![]));
    assert_eq!(rig.reported(), [(Source::Handler, Handler); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_waits_for_the_service_is_released_at_the_cap_and_on_a_stop() {
    let rig = Rig::new("");
    let builder = rig.plain().max_concurrent_calls(10).layer(ConcurrencyLimitLayer::new(2));
    let processor = rig.start(builder).await;
    for _ in 0..5 {
        rig.send("1");
        rig.settle().await;
        rig.end("1", End::Ok).await;
    }
    rig.send("2 3 4 5");
    rig.pass(secs(200)).await;
    processor.stop().await;
    rig.settle().await;
    assert_eq!((rig.running(), rig.seconds_of("release")), ("2 3".into(), vec![200, 200]));

    let rig = Rig::new("1 2 3");
    let builder = rig.plain().max_concurrent_calls(10).layer(RateLimitLayer::new(2, secs(1000)));
    let _processor = rig.start_as_is(builder.process_message(|_| async { Ok(()) })).await;
    rig.pass(secs(400)).await;
    assert_eq!((rig.seconds_of("release"), rig.charges()), (vec![300], vec![0]));
}
