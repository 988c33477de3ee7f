//! Tower layers around batches, and layers that several processors share.

use std::sync::Arc;

use servicebus_processor::unit_of_work::*;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::limit::{GlobalConcurrencyLimitLayer, RateLimitLayer};
use tower::timeout::TimeoutLayer;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn idle_processors_hold_none_of_a_shared_limit() {
    let limit = GlobalConcurrencyLimitLayer::new(2);
    let (idle, busy) = (Rig::plain("1 2").await, Rig::plain(&numbered("", 10)).await);
    let mut processors = Vec::new();
    for _ in 0..3 {
        processors.push(start(idle.single().layer(limit.clone())).await);
    }
    let builder = busy.builder().max_concurrent_calls(8).layer(limit).process_message(|_| async {
        sleep(secs(1)).await;
        Ok(())
    });
    let processor = start(builder).await;
    sleep(ms(4100)).await;
    assert_eq!(processor.health().completed, 8);
}

#[tokio::test(start_paused = true)]
async fn a_batch_layer_wraps_each_call_and_holds_the_backlog_back() {
    for sessions in [false, true] {
        let rig = Rig::new(sessions, &numbered("a", 90)).await;
        let builder =
            rig.builder().max_concurrent_calls(8).batch_layer(RateLimitLayer::new(1, secs(10)));
        let processor = start(rig.handlers.one_by_one(builder, 5)).await;
        sleep(secs(25)).await;
        assert_eq!(rig.calls(), "a1+a2+a3+a4+a5 a6+a7+a8+a9+a10 a11+a12+a13+a14+a15");
        assert!(processor.health().received <= 25, "{:?}", processor.health());
    }
}

#[tokio::test(start_paused = true)]
async fn a_layers_error_is_split_like_the_handlers_own() {
    let rig = Rig::plain("1 slow 3 4").await;
    let builder = rig.builder().batch_layer(TimeoutLayer::new(secs(5)));
    let builder = builder.retry(RetryPolicy::parked().max_attempts(1));
    let processor = start(builder.process_batch(4, secs(1), |batch| async move {
        if batch.iter().any(|context| text(context) == "slow") {
            sleep(HOUR).await;
        }
        Ok(())
    }))
    .await;
    sleep(secs(16)).await;
    assert_eq!((rig.dead(), processor.health().completed), ("slow".into(), 3));
}

/// It has so many connections, and the claim of "waiting" takes an hour.
#[derive(Clone)]
struct SlowInbox(Arc<Semaphore>);

struct Transaction {
    _connection: OwnedSemaphorePermit,
}

fn with_connections(count: usize) -> SlowInbox {
    SlowInbox(Arc::new(Semaphore::new(count)))
}

#[async_trait]
impl UnitOfWork for SlowInbox {
    async fn begin(&self, inputs: &[Input]) -> Result<(Arc<dyn Work>, Vec<Claim>), BoxError> {
        let _connection = self.0.clone().acquire_owned().await?;
        sleep(if inputs[0].message().text()? == "waiting" { HOUR } else { ms(5) }).await;
        Ok((Arc::new(Transaction { _connection }), vec![Claim::First]))
    }

    fn completed(&self, _: &Input) {}

    async fn pending_state(&self, _: &Session) -> Result<Option<PendingState>, BoxError> {
        Ok(None)
    }

    async fn state_stored(&self, _: &Session, _: &PendingState) -> Result<(), BoxError> {
        Ok(())
    }
}

#[async_trait]
impl Work for Transaction {
    async fn commit(&self, _: &[Effects]) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn behind_a_layer_a_claim_that_waits_holds_up_no_other_message() {
    for (messages, others) in [("1 2 waiting 3 4 5", 5), ("waiting 1 2", 2)] {
        let rig = Rig::plain(messages).await;
        let builder = rig.single().max_concurrent_calls(4).layer(TimeoutLayer::new(secs(5)));
        let processor = start(builder.unit_of_work(with_connections(4))).await;
        sleep(secs(1)).await;
        assert_eq!(processor.health().completed, others);
    }
}

#[tokio::test(start_paused = true)]
async fn processors_that_share_a_limit_and_a_connection_do_not_wait_for_each_other() {
    let (limit, inbox) = (GlobalConcurrencyLimitLayer::new(1), with_connections(1));
    let rigs = [Rig::plain(&numbered("", 10)).await, Rig::plain(&numbered("", 10)).await];
    let mut processors = Vec::new();
    for rig in &rigs {
        let builder = rig.builder().max_concurrent_calls(4).layer(limit.clone());
        let builder = builder.unit_of_work(inbox.clone()).process_message(|_| async {
            sleep(ms(50)).await;
            Ok(())
        });
        processors.push(start(builder).await);
    }
    sleep(secs(10)).await;
    assert!(processors.iter().all(|it| it.health().completed == 10));
}
