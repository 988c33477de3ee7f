//! The commands that take many messages, where sequence numbers say nothing about age or order.

use std::time::{Duration, SystemTime};

use servicebus_broker::{Broker, EntityHandle, Message, Queue, Tier};

use crate::harness::{World, numbers};

const HOUR: Duration = Duration::from_secs(3600);

fn sorted_bodies(entity: &EntityHandle) -> Vec<usize> {
    let mut bodies: Vec<usize> = entity.messages().iter().map(|it| it.json().unwrap()).collect();
    bodies.sort_unstable();
    bodies
}

#[tokio::test]
async fn a_selection_moves_out_of_every_partition_and_into_ones_that_detect_duplicates() {
    let world = World::with(Queue::new("orders").partitioned()).await;
    let parked = Queue::new("parked").partitioned().duplicate_detection(HOUR);
    let parked = world.broker.add_queue(parked).unwrap();
    let message = |it: usize| Message::new(it.to_string()).with_subject(["go", "stay"][it % 3 % 2]);
    world.orders.send_all((0..300).map(message)).unwrap();

    world.command("move --queue orders --to parked --subject go").run().await.ok();
    let (stayed, moved): (Vec<_>, Vec<_>) = (0..300).partition(|it| it % 3 == 1);
    assert_eq!((sorted_bodies(&world.orders), sorted_bodies(&parked)), (stayed, moved));
    assert!(world.orders.messages().iter().all(|it| it.delivery_count() == 0));
}

#[tokio::test]
async fn a_limit_takes_the_oldest_and_not_the_lowest_numbers() {
    let world = World::with(Queue::new("orders").partitioned()).await;
    for body in numbers(40) {
        world.orders.send(body).unwrap();
        world.broker.fast_forward(Duration::from_secs(1));
    }
    world.command("purge --queue orders --yes --limit 20").run().await.ok();
    assert_eq!(sorted_bodies(&world.orders), Vec::from_iter(21..=40));
}

/// A peek's page ends before each scheduled message.
#[tokio::test]
async fn scheduled_messages_are_cancelled_in_every_partition_among_active_ones() {
    let broker = Broker::builder().tier(Tier::Premium).queue(Queue::new("orders").partitioned());
    let broker = broker.start().await.unwrap();
    let world = World { orders: broker.entity("orders").unwrap(), broker };
    let later = Message::new("0").with_scheduled_enqueue_time(SystemTime::now() + HOUR);
    for body in numbers(30) {
        world.orders.send_all([Message::new(body), later.clone(), later.clone()]).unwrap();
    }
    let ended = world.command("cancel --queue orders --yes").run().await.ok();
    assert_eq!(ended.stderr, "servicebus: cancelled 60 messages from orders\n");
    assert_eq!(sorted_bodies(&world.orders), Vec::from_iter(1..=30));
}

#[tokio::test]
async fn a_backup_that_lacks_what_the_broker_counts_is_a_failure() {
    let world = World::with(Queue::new("orders").partitioned()).await;
    world.orders.send_all(numbers(20)).unwrap();
    // Without sequence numbers, peeks can't show that these are two.
    for _ in 0..2 {
        world.orders.send_raw(&b"\xff not AMQP"[..], None).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let backup = world.command("purge --queue orders --dry-run --save").arg(file.path());
    let ended = backup.run().await;
    assert!(ended.code == Some(1) && ended.stderr.contains("has shown 1 more"), "{ended:?}");
}

#[tokio::test]
async fn all_are_found_whichever_partition_answers_a_peek() {
    for (seed, selection, left) in [(1, "", 0), (2, "--subject go", 100)] {
        let world = World::with(Queue::new("orders").partitioned()).await;
        for number in 0..300 {
            let message = Message::new("").with_subject(["stay", "go", "go"][number % 3]);
            world.orders.send(message.with_partition_key((number % 5).to_string())).unwrap();
        }
        world.broker.scatter_peeks(seed);
        assert_eq!(world.command("peek --queue orders").run().await.ok().json().len(), 300);
        world.command(&format!("purge --queue orders --yes {selection}")).run().await.ok();
        assert_eq!(world.orders.messages().len(), left, "seed {seed}");
    }
}

#[tokio::test]
async fn a_partition_with_only_scheduled_messages_hides_no_other_from_until_empty() {
    for seed in 0..4 {
        let world = World::with(Queue::new("orders").partitioned()).await;
        let later = Message::new("").with_scheduled_enqueue_time(SystemTime::now() + HOUR);
        world.orders.send("due").unwrap();
        for _ in 0..8 {
            world.orders.send(later.clone()).unwrap();
        }
        world.broker.scatter_peeks(seed);
        let ended = world.command("receive --queue orders --until-empty").run().await.ok();
        assert_eq!(ended.bodies(), ["due"], "seed {seed}");
    }
}
