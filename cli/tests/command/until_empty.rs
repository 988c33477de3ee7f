//! `--until-empty`.

use std::time::{Duration, SystemTime};

use servicebus_broker::{Fault, Message, Operation, Queue};

use crate::harness::{World, bodies, numbers, soon};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn it_ends_with_only_scheduled_and_deferred_messages_left() {
    let world = World::new().await;
    let later = Message::new("later").with_scheduled_enqueue_time(SystemTime::now() + 60 * MINUTE);
    world.orders.send("deferred").unwrap();
    let receiver = world.client().receiver("orders");
    receiver.defer(&receiver.receive(1, MINUTE).await.unwrap()[0]).await.unwrap();
    world.orders.send_all(vec![later; 300]).unwrap();
    world.orders.send_all(numbers(200)).unwrap();

    let receive = || world.command("receive --queue orders --prefetch auto --until-empty").run();
    assert_eq!(receive().await.ok().bodies(), numbers(200));
    assert_eq!(receive().await.ok().stdout, "");
    assert_eq!((world.orders.ledger().completed, world.orders.messages().len()), (200, 301));
}

#[tokio::test]
async fn a_broker_that_is_slow_to_deliver_is_not_taken_for_empty() {
    let world = World::new().await;
    world.orders.send("held by another").unwrap();
    let other = world.client().receiver("orders");
    let held = other.receive(1, MINUTE).await.unwrap();
    let peeks = world.broker.inject(Fault::delay(Operation::Request, Duration::from_millis(1)));
    let receive = world.command("receive --queue orders --until-empty").start();
    soon(peeks.wait_for_hits(3)).await;
    other.abandon(&held[0]).await.unwrap();
    assert_eq!(receive.end().await.ok().bodies(), ["held by another"]);
}

#[tokio::test]
async fn it_goes_through_every_session() {
    let world = World::with(Queue::new("orders").requires_session()).await;
    world
        .orders
        .send_all(numbers(8).iter().map(|n| Message::new(&**n).with_session_id(n)))
        .unwrap();
    let words = "receive --queue orders --sessions 1 --session-idle-timeout 20ms --until-empty";
    assert_eq!(world.command(words).run().await.ok().bodies(), numbers(8));
}

#[tokio::test]
async fn it_waits_for_every_retry() {
    for how in ["in-place", "parked", "rescheduled"] {
        let world = World::new().await;
        world.orders.send("poison").unwrap();
        let retry = format!("--retry {how} --max-attempts 2 --retry-delay 400ms");
        world
            .command(&format!("run --queue orders --until-empty {retry} -- false"))
            .run()
            .await
            .ok();
        assert_eq!(bodies(world.orders.dead_letters()), ["poison"], "{how}");
    }
}

#[tokio::test]
async fn a_fault_that_will_not_pass_ends_it() {
    let world = World::new().await;
    world.orders.send("stays").unwrap();
    for (words, cause) in [
        ("--queue absent", "no such entity"),
        ("--queue orders --sessions 1", "leave out --sessions"),
    ] {
        let ended = world.command(&format!("receive --until-empty {words}")).run().await;
        assert!(!ended.failed_with(&[cause]).stderr.contains("processor"));
    }
}
