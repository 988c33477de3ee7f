//! Work that is slowed on purpose: by a rate, by care, or by a busy namespace.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use servicebus_broker::{Broker, Condition, Fault, Operation, Tier};
use servicebus_processor::Failure;

use crate::harness::{World, bodies, kill_all, numbers, soon};

#[tokio::test]
async fn a_rate_is_not_exceeded() {
    let (world, started) = (World::new().await, Instant::now());
    world.orders.send_all(numbers(21)).unwrap();
    world.command("purge --queue orders --yes --rate 10").run().await.ok();
    assert!(started.elapsed() >= Duration::from_secs(2) && world.orders.messages().is_empty());
}

#[tokio::test]
async fn a_signal_that_leaves_work_undone_gives_its_own_status() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let world = World::new().await;
        let parked = world.broker.add_queue("parked").unwrap();
        world.orders.send_all(numbers(500)).unwrap();
        let moving = world.command("move --queue orders --to parked --rate 2").start();
        soon(parked.wait_until(|parked| parked.counts().available > 0)).await;
        moving.signal(signal);
        let ended = moving.end().await;
        assert!(ended.code == Some(status) && ended.stderr.contains(" of 500 "), "{ended:?}");
        assert_eq!(bodies([parked.messages(), world.orders.messages()].concat()), numbers(500));

        let unanswered = world.broker.inject(Fault::ignore(Operation::Request));
        let peek = world.command("peek --queue orders").start();
        soon(unanswered.wait_for_hits(1)).await;
        peek.signal(signal);
        assert_eq!(peek.end().await.code, Some(status));
    }
}

#[tokio::test]
async fn a_careful_replay_stops_after_the_wave_in_which_a_copy_dies_again() {
    for (bad, status, summary) in [
        ("none", 0, "replayed 20 messages to orders; 0 came back dead"),
        ("2", 1, "replayed 3 of 20 messages to orders; 1 came back dead; 17 left: not tried"),
    ] {
        let world = World::new().await;
        world.orders.send_all(numbers(20)).unwrap();
        kill_all(&world, "orders").await;
        let consumer =
            world.client().processor("orders").process_message(move |context| async move {
                match context.message().text()? == bad {
                    true => Err(Failure::permanent("still bad").into()),
                    false => Ok(()),
                }
            });
        let consumer = consumer.build().unwrap();
        consumer.start().await.unwrap();
        let ended = world.command("replay --queue orders --careful").run().await;
        assert_eq!((ended.code, ended.stderr), (Some(status), format!("servicebus: {summary}\n")));
    }
}

#[tokio::test]
async fn a_careful_replay_with_no_consumer_sends_one_copy() {
    let world = World::new().await;
    world.orders.send_all(numbers(5)).unwrap();
    kill_all(&world, "orders").await;
    let ended = world.command("replay --queue orders --careful 100ms").run().await;
    ended.failed_with(&["is its consumer up?", "replayed 1 of 5"]);
}

#[tokio::test]
async fn after_a_busy_answer_counting_by_peeks_keeps_to_half_of_the_credits() {
    let broker = Broker::builder().tier(Tier::Standard).queue("orders").start().await.unwrap();
    let world = World { orders: broker.entity("orders").unwrap(), broker };
    world.orders.send_all(numbers(2500)).unwrap();
    world.broker.inject(Fault::refuse(Operation::Request, Condition::ServerBusy).times(1));
    let started = Instant::now();
    world.command("stats --queue orders --peek").run().await.ok();

    let usage = world.broker.usage();
    assert!(usage.credits as f64 / started.elapsed().as_secs_f64() <= 500.0, "{usage:?}");
}

#[tokio::test]
async fn after_a_busy_answer_it_keeps_to_half_of_the_credits() {
    let broker = Broker::builder().tier(Tier::Standard).queue("orders").queue("parked");
    let broker = broker.start().await.unwrap();
    let world = World { orders: broker.entity("orders").unwrap(), broker };
    world.orders.send_all(numbers(1200)).unwrap();
    world.broker.inject(Fault::refuse(Operation::Request, Condition::ServerBusy).times(1));
    let started = Instant::now();
    world.command("move --queue orders --to parked").run().await.ok();

    let usage = world.broker.usage();
    assert!(usage.credits as f64 / started.elapsed().as_secs_f64() <= 500.0, "{usage:?}");
    assert_eq!(bodies(world.broker.entity("parked").unwrap().messages()), numbers(1200));
}
