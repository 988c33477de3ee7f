use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use servicebus_message::{BoxError, Entity};
use servicebus_tracing_glue::{
    EntityTelemetry, MetricCollection, MetricPublisher, Operation, Subject, Telemetry,
};

use crate::logs::{Log, PATIENCE};

type Published = Result<(), BoxError>;

/// A client whose collections are numbered by their duration in seconds.
struct Client {
    telemetry: Telemetry,
    orders: EntityTelemetry,
    log: Log,
}

impl Client {
    fn new(namespace: &str, capacity: usize, publishers: Vec<Arc<dyn MetricPublisher>>) -> Self {
        let log = Log::of(namespace);
        let telemetry = Telemetry::new(namespace, 5671, publishers, capacity);
        let orders = telemetry.entity(&Entity::queue("orders"));
        Self { telemetry, orders, log }
    }

    fn submit(&self, numbers: impl IntoIterator<Item = u64>) {
        for number in numbers {
            self.orders.measure(Operation::Send, Duration::from_secs(number), None);
        }
    }

    fn close_and_drain(&self) {
        self.telemetry.close();
        self.log.wait_for("metric publishing has ended");
    }
}

#[derive(Default)]
struct Recorder(Mutex<Vec<MetricCollection>>);

impl Recorder {
    fn numbers(&self) -> Vec<u64> {
        self.0.lock().iter().map(|metrics| metrics.duration().as_secs()).collect()
    }
}

impl MetricPublisher for Recorder {
    fn publish(&self, metrics: &MetricCollection) -> Published {
        self.0.lock().push(metrics.clone());
        Ok(())
    }
}

/// Holds the publishers' thread in its first call, until it is dropped.
struct Gate {
    entered: mpsc::Receiver<()>,
    _held: mpsc::Sender<()>,
}

/// A client that is stuck in publishing collection 0, and the publisher behind the stuck one.
fn blocked(namespace: &str, capacity: usize) -> (Client, Gate, Arc<Recorder>) {
    let (enter, entered) = mpsc::channel();
    let (_held, opened) = mpsc::channel();
    let opened = Mutex::new(opened);
    let blocker = move |_: &MetricCollection| -> Published {
        let _ = enter.send(());
        let _ = opened.lock().recv();
        Ok(())
    };
    let recorder = Arc::new(Recorder::default());
    let client = Client::new(namespace, capacity, vec![Arc::new(blocker), recorder.clone()]);
    let gate = Gate { entered, _held };
    client.submit([0]);
    gate.entered.recv_timeout(PATIENCE).unwrap();
    (client, gate, recorder)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn publishers_run_outside_the_runtime_and_get_the_figures() {
    let (tell, told) = mpsc::channel();
    let publisher = move |metrics: &MetricCollection| -> Published {
        let on_runtime = tokio::runtime::Handle::try_current().is_ok();
        Ok(tell.send((on_runtime, metrics.clone()))?)
    };
    let client = Client::new("outside", 8, vec![Arc::new(publisher)]);

    let call = async { Ok(()) };
    let observed = client.orders.observe(Operation::CancelScheduled, Subject::Count(3), call);
    tokio::spawn(observed).await.unwrap().unwrap();

    let (on_runtime, metrics) = told.recv_timeout(PATIENCE).unwrap();
    assert!(!on_runtime);
    assert_eq!(metrics.operation(), Operation::CancelScheduled);
    assert_eq!((metrics.namespace(), metrics.entity_path()), ("outside", "orders"));
    assert_eq!((metrics.message_count(), metrics.error_type()), (3, None));
}

#[test]
fn a_call_that_is_dropped_is_published_as_cancelled() {
    let recorder = Arc::new(Recorder::default());
    let client = Client::new("cancelled", 8, vec![recorder.clone()]);
    drop(client.orders.observe(Operation::Peek, Subject::Entity, async {}));
    client.close_and_drain();
    assert_eq!(recorder.0.lock()[0].error_type(), Some("cancelled"));
}

#[test]
fn collections_and_publishers_keep_their_order() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let named = |name: char| -> Arc<dyn MetricPublisher> {
        let calls = Arc::clone(&calls);
        Arc::new(move |metrics: &MetricCollection| -> Published {
            calls.lock().push(format!("{name}{}", metrics.duration().as_secs()));
            Ok(())
        })
    };
    let client = Client::new("order", 8, vec![named('a'), named('b')]);
    client.submit(1..=3);
    client.close_and_drain();
    assert_eq!(*calls.lock(), ["a1", "b1", "a2", "b2", "a3", "b3"]);
}

#[test]
fn a_full_queue_drops_the_newest_for_all_and_logs_at_powers_of_two() {
    let (client, gate, recorder) = blocked("full", 3);
    client.submit(1..=23);
    assert_eq!(client.telemetry.dropped_collections(), 20);
    assert_eq!(client.log.values("dropped"), [1, 2, 4, 8, 16]);

    drop(gate);
    client.close_and_drain();
    assert_eq!(recorder.numbers(), [0, 1, 2, 3]);
}

#[test]
fn a_failing_or_panicking_publisher_costs_only_its_own_call() {
    let failing = |_: &MetricCollection| -> Published { Err("the disk is full".into()) };
    let panicking = |_: &MetricCollection| -> Published { panic!("a publisher's bug") };
    let recorder = Arc::new(Recorder::default());
    let client =
        Client::new("faulty", 8, vec![Arc::new(failing), Arc::new(panicking), recorder.clone()]);
    client.submit(1..=4);
    client.close_and_drain();

    assert_eq!(recorder.numbers(), [1, 2, 3, 4]);
    assert_eq!(client.log.values("failures"), [1, 1, 2, 2, 4, 4]);
    client.log.wait_for("the disk is full");
}

#[test]
fn close_returns_while_a_publisher_blocks_and_the_queue_then_drains() {
    let (client, gate, recorder) = blocked("drain", 8);
    client.submit(1..=5);
    client.telemetry.close();
    assert_eq!(recorder.numbers(), [0; 0]);

    drop(gate);
    client.log.wait_for("metric publishing has ended");
    assert_eq!(recorder.numbers(), [0, 1, 2, 3, 4, 5]);
    assert_eq!(client.telemetry.dropped_collections(), 0);
}

#[test]
fn a_drain_that_times_out_reports_what_it_discarded() {
    let (client, gate, recorder) = blocked("stuck", 8);
    client.submit(1..=5);
    let closed = Instant::now();
    client.telemetry.close();
    client.log.wait_for("discarded=5");
    client.log.wait_for("still queued 5s after close");
    assert!(closed.elapsed() >= Duration::from_secs(5));
    assert_eq!(client.telemetry.dropped_collections(), 5);

    drop(gate);
    client.log.wait_for("metric publishing has ended");
    assert_eq!(recorder.numbers(), [0]);
}

#[test]
fn a_collection_after_close_is_dropped_and_counted() {
    let recorder = Arc::new(Recorder::default());
    let client = Client::new("late", 8, vec![recorder.clone()]);
    client.submit([1]);
    client.close_and_drain();
    client.submit([2, 3]);

    assert_eq!(recorder.numbers(), [1]);
    assert_eq!(client.telemetry.dropped_collections(), 2);
    assert_eq!(client.log.values("dropped"), [1, 2]);
}

#[test]
fn the_queue_stays_open_until_no_more_metrics_can_come() {
    let recorder = Arc::new(Recorder::default());
    let Client { telemetry, orders, log } = Client::new("dropped", 8, vec![recorder.clone()]);
    drop(telemetry);
    orders.measure(Operation::Send, Duration::from_secs(7), None);
    drop(orders);
    log.wait_for("metric publishing has ended");
    assert_eq!(recorder.numbers(), [7]);
}

#[test]
fn no_thread_starts_if_nothing_is_published() {
    let recorder = Arc::new(Recorder::default());
    let client = Client::new("unused", 8, vec![recorder.clone()]);
    client.telemetry.close();
    let log = Log::of("unused");
    drop(client);

    // A thread would either still hold the publisher, or have logged its end before letting go.
    assert_eq!(Arc::strong_count(&recorder), 1);
    assert_eq!(log.values("published"), [0; 0]);
}

#[test]
fn a_publisher_outlives_its_client_and_can_serve_another() {
    let recorder = Arc::new(Recorder::default());
    for (namespace, number) in [("first owner", 1), ("second owner", 2)] {
        let client = Client::new(namespace, 8, vec![recorder.clone()]);
        client.submit([number]);
        client.close_and_drain();
        assert_eq!(client.log.values("published"), [1]);
    }
    assert_eq!(recorder.numbers(), [1, 2]);
}

#[test]
fn drops_after_close_are_logged_however_many_a_full_queue_caused() {
    let (client, gate, _recorder) = blocked("causes", 1);
    client.submit(1..=6);
    drop(gate);
    client.close_and_drain();
    client.submit([7]);

    client.log.wait_for("the client is closed");
    assert_eq!(client.log.values("dropped"), [1, 2, 4, 1]);
    assert_eq!(client.telemetry.dropped_collections(), 6);
}

#[tokio::test]
async fn closing_leaves_the_queue_open_for_a_call_under_way() {
    let recorder = Arc::new(Recorder::default());
    let client = Client::new("under way", 8, vec![recorder.clone()]);
    let call = client.orders.observe(Operation::Peek, Subject::Entity, async { Ok(()) });
    client.telemetry.close();
    call.await.unwrap();

    client.log.wait_for("metric publishing has ended");
    assert_eq!((recorder.numbers().len(), client.telemetry.dropped_collections()), (1, 0));
}

#[tokio::test]
async fn a_stuck_publisher_does_not_keep_the_process_alive() {
    const IS_CHILD: &str = "LEAVE_A_PUBLISHER_STUCK";
    if std::env::var_os(IS_CHILD).is_some() {
        let (client, gate, _recorder) = blocked("exit", 8);
        client.submit([1]);
        return std::mem::forget(gate);
    }
    let child = tokio::process::Command::new(std::env::current_exe().unwrap())
        .arg("a_stuck_publisher_does_not_keep_the_process_alive")
        .env(IS_CHILD, "1")
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(PATIENCE, child).await.expect("it lives on").unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}
