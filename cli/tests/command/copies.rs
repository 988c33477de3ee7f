//! What the copies of `move`, `replay` and `send` keep, and the ways to choose their originals.

use std::time::Duration;

use servicebus_broker::{Broker, Message, Queue, Rights, Status, Subscription, Topic};
use servicebus_processor::Entity;

use crate::harness::{World, bodies, kill_all, numbers, soon};

const HOUR: Duration = Duration::from_secs(3600);
const AUDIT: &str = "events/Subscriptions/audit";

fn with_ids(count: usize) -> impl Iterator<Item = Message> {
    numbers(count).into_iter().map(|number| Message::new(&*number).with_message_id(number))
}

#[tokio::test]
async fn a_moved_dead_letter_does_not_expire_and_a_moved_live_message_does() {
    let world = World::new().await;
    let quarantine = world.broker.add_queue("quarantine").unwrap();
    world.orders.send(Message::new("1").with_time_to_live(HOUR)).unwrap();
    kill_all(&world, "orders").await;
    world.orders.send(Message::new("2").with_time_to_live(HOUR)).unwrap();
    for source in ["--dead-letter", ""] {
        world.command(&format!("move --queue orders {source} --to quarantine")).run().await.ok();
    }
    assert_eq!(bodies(quarantine.messages()), ["1", "2"]);
    world.broker.fast_forward(2 * HOUR);
    assert_eq!(bodies(quarantine.messages()), ["1"]);
}

#[tokio::test]
async fn a_target_in_which_dead_letters_would_expire_is_refused() {
    let world = World::new().await;
    world.broker.add_queue(Queue::new("brief").time_to_live(HOUR)).unwrap();
    world.orders.send("1").unwrap();
    kill_all(&world, "orders").await;
    let ended = world.command("move --queue orders --dead-letter --to brief").run().await;
    ended.failed_with(&["brief would drop a copy that waits for 1h", "nothing was changed"]);
}

#[tokio::test]
async fn saved_messages_get_past_duplicate_detection_once_under_their_identity() {
    let queue = Queue::new("orders").duplicate_detection(HOUR);
    let broker = Broker::builder().queue(queue).shared_access_key("sender", "key", Rights::Send);
    let broker = broker.start().await.unwrap();
    let world = World { orders: broker.entity("orders").unwrap(), broker };
    let only_send = (world.broker.connection_string())
        .replace("RootManageSharedAccessKey", "sender")
        .replace("SAS_KEY_VALUE", "key");
    world.orders.send_all(with_ids(50)).unwrap();

    for key in [world.broker.connection_string(), &only_send] {
        let file = tempfile::NamedTempFile::new().unwrap();
        world.command("purge --queue orders --yes --save").arg(file.path()).run().await.ok();
        for _ in 0..2 {
            let send = world.command("send --queue orders --connection-string").arg(key);
            send.run_with(std::fs::read(&file).unwrap()).await.ok();
        }
        let restored = world.orders.messages();
        assert!(restored.iter().all(|it| it.original_message_id() == it.text().ok()));
        assert_eq!(bodies(restored), numbers(50));
    }
    let typed = r#"{"message_id":"7","body":"a repeat"}"#;
    world.command("send --queue orders").run_with(typed).await.ok();
    assert_eq!(world.orders.messages().len(), 50);
}

#[tokio::test]
async fn a_subscriptions_dead_letter_is_handled_from_its_retry_queue_and_spares_the_others() {
    let world = World::new().await;
    let topic = Topic::new("events").subscription("audit").subscription("billing");
    world.broker.add_topic(topic).unwrap().send("1").unwrap();
    kill_all(&world, AUDIT).await;
    let replay = || world.command("replay --topic events --subscription audit --to");
    replay().arg("events").run().await.failed_with(&["billing may get these messages a second"]);

    replay().arg("orders").run().await.ok();
    let builder = world.client().processor(Entity::from(AUDIT)).retry_queue("orders");
    let builder = builder.process_message(|_| async { Ok(()) });
    soon(builder.build().unwrap().run_until(world.orders.drained())).await.unwrap();
    assert_eq!((world.orders.ledger().completed, world.orders.counts().dead_lettered), (1, 0));
}

#[tokio::test]
async fn what_was_set_aside_from_a_subscription_does_not_reach_the_others_again() {
    let world = World::new().await;
    world.broker.add_topic(Topic::new("aside").subscription("all")).unwrap();
    let topic = Topic::new("events").subscription("audit").subscription("billing");
    world.broker.add_topic(topic).unwrap().send("1").unwrap();
    let shift = |from, to| world.command(&format!("move --queue {from} --to {to}")).run();
    let aside = "aside/Subscriptions/all";
    for (from, to, place) in [(AUDIT, "orders", "orders"), ("orders", "aside", aside)] {
        shift(from, to).await.ok();
        shift(place, "events").await.failed_with(&["billing may get these messages a second"]);
    }

    world.orders.send("2").unwrap();
    shift("orders", "events").await.ok();
    let billing = world.broker.entity("events/Subscriptions/billing").unwrap();
    assert_eq!(bodies(billing.messages()), ["1", "2"]);
}

#[tokio::test]
async fn a_saved_line_that_is_edited_is_no_repeat_of_its_restore() {
    let world = World::with(Queue::new("orders").duplicate_detection(HOUR)).await;
    world.orders.send(Message::new("wrong").with_time_to_live(HOUR)).unwrap();
    let saved = world.command("receive --queue orders --max-messages 1").run().await.ok().stdout;
    for line in [&saved, &saved, &saved.replace("wrong", "mended")] {
        world.command("send --queue orders").run_with(&**line).await.ok();
    }
    assert_eq!(bodies(world.orders.messages()), ["wrong", "mended"]);
}

#[tokio::test]
async fn transfer_dead_letters_are_found_and_go_where_they_are_told() {
    let world = World::new().await;
    let audit = Subscription::new("audit").forward_to("orders");
    let events = world.broker.add_topic(Topic::new("events").subscription(audit)).unwrap();
    world.orders.send("1").unwrap();
    kill_all(&world, "orders").await;
    world.orders.set_status(Status::SendDisabled).unwrap();
    events.send_all(["2", "3"]).unwrap();
    world.orders.set_status(Status::Active).unwrap();

    let groups = world.command("dead-letters").run().await.ok().json();
    let places =
        groups.iter().map(|it| format!("{} {}", it["count"], it["entity"].as_str().unwrap()));
    assert_eq!(
        Vec::from_iter(places),
        [&format!("2 {AUDIT}/$Transfer/$DeadLetterQueue"), "1 orders/$DeadLetterQueue"]
    );
    let source = "--topic events --subscription audit --transfer-dead-letter";
    assert_eq!(world.command(&format!("peek {source}")).run().await.ok().bodies(), ["2", "3"]);
    world.command(&format!("replay {source} --to orders")).run().await.ok();
    assert_eq!(bodies(world.orders.messages()), ["2", "3"]);
}

#[tokio::test]
async fn what_a_subscriptions_transaction_could_not_deliver_waits_in_its_topic() {
    let world = World::new().await;
    world.broker.add_topic(Topic::new("events").subscription("audit")).unwrap().send("").unwrap();
    let receiver = world.client().transactional_receiver(AUDIT);
    let event = &receiver.receive(1, HOUR).await.unwrap()[0];
    let transaction = receiver.transaction().await.unwrap();
    transaction.complete(event).await.unwrap();
    world.orders.set_status(Status::SendDisabled).unwrap();
    transaction.send("orders", "invoice").await.unwrap();
    transaction.commit().await.unwrap();
    world.orders.set_status(Status::Active).unwrap();

    let groups = world.command("dead-letters").run().await.ok().json();
    assert_eq!(groups[0]["entity"], "events/$Transfer/$DeadLetterQueue");
    world.command("replay --topic events --transfer-dead-letter --to orders").run().await.ok();
    assert_eq!(bodies(world.orders.messages()), ["invoice"]);
}

#[tokio::test]
async fn a_mended_body_goes_to_exactly_one_message_under_its_identity() {
    let (world, file) = (World::new().await, tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "mended").unwrap();
    world.orders.send_all(with_ids(2)).unwrap();
    kill_all(&world, "orders").await;
    let replay = || world.command("replay --queue orders --body-file").arg(file.path());
    replay().run().await.failed_with(&["exactly one message, and 2 are selected"]);

    replay().arg("--message-id=2").run().await.ok();
    let copy = &world.orders.messages()[0];
    assert_eq!((copy.text().unwrap(), copy.original_message_id()), ("mended", Some("2")));
    assert_eq!(bodies(world.orders.dead_letters()), ["1"]);
}

#[tokio::test]
async fn messages_are_chosen_by_sequence_number_or_for_being_deferred() {
    let world = World::new().await;
    let parked = world.broker.add_queue("parked").unwrap();
    world.orders.send_all(numbers(5)).unwrap();
    let receiver = world.client().receiver("orders");
    receiver.defer(&receiver.receive(1, HOUR).await.unwrap()[0]).await.unwrap();
    for selection in ["--sequence-number 4 --sequence-number 3", "--deferred"] {
        let peeked = world.command(&format!("peek --queue orders {selection}")).run().await.ok();
        world.command(&format!("move --queue orders --to parked {selection}")).run().await.ok();
        assert!(bodies(parked.messages()).ends_with(&peeked.bodies()));
    }
    assert_eq!(bodies(parked.messages()), ["3", "4", "1"]);
    assert_eq!(bodies(world.orders.messages()), ["2", "5"]);
}
