use std::future::pending;
use std::time::Duration;

use serde_json::json;
use servicebus_broker::{Broker, Condition, EntityHandle, Fault, Operation, Queue, Status};
use servicebus_processor::testing::TestBus;
use servicebus_processor::{ErrorKind, HealthState, Host, ProcessorAsyncClient, ProcessorBuilder};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

struct Shop {
    bus: TestBus,
    orders: EntityHandle,
    refunds: EntityHandle,
}

impl Shop {
    async fn open() -> Self {
        let sagas = Queue::new("sagas").requires_session();
        let broker = Broker::builder().queue("orders").queue("refunds").queue(sagas);
        let bus = TestBus::start(broker).await.unwrap();
        let [orders, refunds] =
            ["orders", "refunds"].map(|name| bus.broker().entity(name).unwrap());
        Self { bus, orders, refunds }
    }

    fn processor(&self, queue: &str) -> ProcessorAsyncClient {
        sleeper(self.bus.client().processor(queue))
    }

    fn host(&self) -> Host {
        Host::new().with(self.processor("orders")).with(self.processor("refunds"))
    }
}

/// Its handler takes as many seconds as the body says.
fn sleeper(builder: ProcessorBuilder) -> ProcessorAsyncClient {
    let builder = builder.process_json(|seconds: u32, _| async move {
        sleep(SECOND * seconds).await;
        Ok(())
    });
    builder.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn all_drain_side_by_side_and_give_one_report() {
    let shop = Shop::open().await;
    shop.orders.send_all(["100", "1"]).unwrap();
    shop.refunds.send_all(["21", "1"]).unwrap();
    let started = Instant::now();
    let report = shop.host().run_until(sleep(SECOND)).await.unwrap();

    assert_eq!(started.elapsed().as_secs(), 1 + 30);
    assert_eq!(
        report.to_string(),
        "orders: while closing: 0 finished, 0 released, 1 cut off, 0 lost, 0 unconfirmed\n\
         refunds: while closing: 1 finished, 0 released, 0 cut off, 0 lost, 0 unconfirmed"
    );
    assert!(!report.is_clean());
    assert_eq!(shop.refunds.ledger().completed, 1);
}

#[tokio::test(start_paused = true)]
async fn one_processor_that_closes_ends_the_service() {
    let shop = Shop::open().await;
    let orders = shop.processor("orders");
    let host = Host::new().with(orders.clone()).with(shop.processor("refunds"));
    shop.refunds.send("10").unwrap();
    let close_one = async {
        sleep(SECOND).await;
        orders.close().await;
        sleep(SECOND).await;
        host.health()
    };
    let (report, while_draining) = tokio::join!(host.run_until(pending::<()>()), close_one);

    assert!(report.unwrap().is_clean());
    assert_eq!((while_draining.live, while_draining.ready), (true, false));
    assert!(!host.health().live);
    let error = host.start().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Closed && error.to_string().starts_with("orders: "));
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_in_readiness_with_its_cause_and_leaves_the_service_live() {
    let shop = Shop::open().await;
    let host = shop.host();
    assert_eq!((host.health().live, host.health().ready), (true, false));
    shop.orders.send("0").unwrap();
    host.start().await.unwrap();
    sleep(SECOND).await;
    assert!(host.health().ready);

    shop.refunds.set_status(Status::Disabled).unwrap();
    sleep(SECOND).await;
    let health = serde_json::to_value(host.health()).unwrap();
    for (pointer, expected) in [
        ("/live", json!(true)),
        ("/ready", json!(false)),
        ("/processors/0/entity", json!("orders")),
        ("/processors/0/ready", json!(true)),
        ("/processors/0/state", json!("running")),
        ("/processors/0/cause", json!(null)),
        ("/processors/0/completed", json!(1)),
        ("/processors/1/state", json!("recovering")),
        ("/processors/1/cause/kind", json!("entity_disabled")),
    ] {
        assert_eq!(health.pointer(pointer), Some(&expected), "{pointer} in {health:#}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stuck_handler_fails_liveness_until_it_ends() {
    let shop = Shop::open().await;
    let host = shop.host().stuck_after(60 * SECOND);
    shop.refunds.send("100").unwrap();
    host.start().await.unwrap();

    for (wait, live) in [(59, true), (2, false), (40, true)] {
        sleep(wait * SECOND).await;
        let health = host.health();
        assert_eq!((health.live, health.processors[1].stuck), (live, !live));
    }
}

#[tokio::test(start_paused = true)]
async fn fail_fast_ends_it_with_a_first_failure_that_will_not_pass() {
    for round_trip in [Duration::ZERO, 2 * SECOND] {
        let shop = Shop::open().await;
        shop.bus.broker().set_latency(round_trip);
        let client = shop.bus.client();
        for (mistaken, kind) in [
            (client.processor("ordres"), ErrorKind::EntityNotFound),
            (client.session_processor("ordres"), ErrorKind::EntityNotFound),
            (client.processor("sagas"), ErrorKind::NotAllowed),
        ] {
            let mistaken = sleeper(mistaken);
            let host = shop.host().with(mistaken.clone()).fail_fast();
            let error = host.run_until(sleep(3600 * SECOND)).await.unwrap_err();

            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().starts_with(mistaken.entity_path()), "{error}");
            let closed = host.health().processors;
            assert!(closed.iter().all(|it| it.health.state == HealthState::Closed));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn fail_fast_outlasts_an_outage_at_the_start_and_any_later_fault() {
    let shop = Shop::open().await;
    let outage = Fault::refuse(Operation::Attach, Condition::InternalError).lasting(60 * SECOND);
    shop.bus.broker().inject(outage);
    let host = shop.host().fail_fast();
    let later = async {
        sleep(200 * SECOND).await;
        assert!(host.health().ready);
        shop.orders.delete().unwrap();
        sleep(100 * SECOND).await;
    };
    assert!(host.run_until(later).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn without_fail_fast_it_waits_for_a_missing_queue() {
    let shop = Shop::open().await;
    let host = Host::new().with(shop.processor("late"));
    let arrives = async {
        sleep(100 * SECOND).await;
        let late = shop.bus.broker().add_queue("late").unwrap();
        late.send("0").unwrap();
        late.drained().await;
    };
    host.run_until(arrives).await.unwrap();
    assert_eq!(host.health().processors[0].health.completed, 1);
}

#[tokio::test]
async fn a_host_without_processors_is_refused() {
    let error = Host::new().run_until(pending::<()>()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfiguration);
}

#[tokio::test(start_paused = true)]
async fn a_handler_learns_of_a_close_and_not_of_a_stop() {
    let shop = Shop::open().await;
    shop.orders.send("a long export").unwrap();
    let processor = shop.bus.client().processor("orders").process_message(|context| async move {
        context.stopping().await;
        Ok(context.release().await?)
    });
    let processor = processor.build().unwrap();
    processor.start().await.unwrap();
    sleep(SECOND).await;
    processor.stop().await;
    sleep(100 * SECOND).await;
    assert_eq!(processor.health().in_handlers, 1);

    let closing = Instant::now();
    assert!(processor.close().await.is_clean());
    assert_eq!((closing.elapsed().as_secs(), shop.orders.ledger().released), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn hosts_that_are_built_from_one_clone_close_apart() {
    let (shop, base) = (Shop::open().await, Host::new().fail_fast());
    base.clone().with(shop.processor("orders")).close().await;
    shop.refunds.send("1").unwrap();
    base.with(shop.processor("refunds")).run_until(shop.refunds.drained()).await.unwrap();
    assert_eq!(shop.refunds.ledger().completed, 1);
}
