use std::time::Duration;

use servicebus_broker::{Broker, Fault, Operation, Rights};
use servicebus_processor::testing::TestBus;
use servicebus_processor::{ErrorKind, HealthState};
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(60);
const ROOT: &str = "RootManageSharedAccessKey";

async fn bus() -> TestBus {
    TestBus::start(Broker::builder().queue("orders").queue("refunds")).await.unwrap()
}

fn with_key(bus: &TestBus, name: &str, key: &str) -> String {
    bus.broker().connection_string().replace(ROOT, name).replace(Broker::DEFAULT_KEY, key)
}

/// Adds a key to the broker, and gives its connection string.
fn add_key(bus: &TestBus, name: &str) -> String {
    bus.broker().set_shared_access_key(name, format!("secret-of-{name}"), Rights::Manage);
    with_key(bus, name, &format!("secret-of-{name}"))
}

#[tokio::test(start_paused = true)]
async fn keys_come_and_go_for_hours_with_no_failed_send_and_no_new_link() {
    let bus = bus().await;
    bus.broker().set_latency(Duration::from_millis(50));
    let (client, orders) = (bus.client(), bus.broker().entity("orders").unwrap());
    let processor = client.processor("orders").process_message(|_| async { Ok(()) });
    let (processor, sender) = (processor.build().unwrap(), client.sender("orders"));
    processor.start().await.unwrap();

    let mut old = ROOT.to_owned();
    for minute in 0..240 {
        sender.send("order").await.unwrap();
        if minute % 80 == 10 {
            let new = format!("key-{minute}");
            client.rotate_key(&add_key(&bus, &new)).unwrap();
            bus.broker().remove_shared_access_key(&std::mem::replace(&mut old, new));
        }
        sleep(MINUTE).await;
    }
    let traffic = bus.broker().traffic();
    assert_eq!((orders.ledger().completed, processor.health().reconnects), (240, 0));
    assert_eq!((traffic.tokens_refused, traffic.connections, traffic.attaches), (0, 1, 2));

    bus.broker().cut_connections();
    client.sender("refunds").send("a new entity, on a new connection").await.unwrap();
    assert_eq!(client.admin().counts("refunds").await.unwrap().active, 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_revoked_while_its_token_is_on_the_way_fails_no_send() {
    let bus = bus().await;
    let client = bus.client_builder().max_retries(0).build().unwrap();
    let slow = bus.broker().inject(Fault::delay(Operation::PutToken, MINUTE / 10).times(1));
    let rotating = async {
        slow.wait_for_hits(1).await;
        client.rotate_key(&add_key(&bus, "new")).unwrap();
        bus.broker().remove_shared_access_key(ROOT);
    };
    let sender = client.sender("orders");
    tokio::join!(sender.send("order"), rotating).0.unwrap();
    assert_eq!(bus.broker().traffic().tokens_refused, 1);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_key_costs_no_link_and_the_same_key_no_request() {
    let bus = bus().await;
    let client = bus.client();
    let sender = client.sender("orders");
    sender.send("before").await.unwrap();
    client.rotate_key(bus.broker().connection_string()).unwrap();
    sleep(MINUTE).await;
    assert_eq!(bus.broker().traffic().tokens_accepted, 1);

    client.rotate_key(&with_key(&bus, ROOT, "mistyped")).unwrap();
    sleep(MINUTE).await;
    sender.send("on the old token").await.unwrap();
    assert!((1..20).contains(&bus.broker().traffic().tokens_refused));

    client.rotate_key(&add_key(&bus, "right")).unwrap();
    sleep(Duration::from_millis(10)).await;
    assert_eq!(bus.broker().traffic().tokens_accepted, 2);
}

#[tokio::test(start_paused = true)]
async fn a_processor_that_was_locked_out_recovers_with_the_new_key() {
    let bus = bus().await;
    let (client, orders) = (bus.client(), bus.broker().entity("orders").unwrap());
    let regenerated = add_key(&bus, ROOT);
    orders.send("waiting").unwrap();
    let processor = client.processor("orders").process_message(|_| async { Ok(()) });
    let processor = processor.build().unwrap();
    processor.start().await.unwrap();
    sleep(MINUTE).await;
    assert_eq!(processor.health().cause.map(|cause| cause.kind()), Some(ErrorKind::Unauthorized));

    client.rotate_key(&regenerated).unwrap();
    sleep(MINUTE / 4).await;
    assert_eq!((processor.health().state, orders.ledger().completed), (HealthState::Running, 1));
}

#[tokio::test(start_paused = true)]
async fn a_connection_string_that_does_not_fit_is_refused_and_changes_nothing() {
    let bus = bus().await;
    let (client, ours) = (bus.client(), with_key(&bus, ROOT, "hunter2"));
    let cases = [
        (String::new(), "it is empty"),
        (ours.replace("sb://", "sb://other."), "another namespace"),
        (format!("{ours};EntityPath=orders"), "`EntityPath`"),
        (ours.split(';').next().unwrap().to_owned(), "has no key"),
    ];
    for (text, cause) in cases {
        let error = client.rotate_key(&text).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    client.sender("orders").send("as before").await.unwrap();
}
