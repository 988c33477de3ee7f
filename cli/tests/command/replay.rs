use std::time::Duration;

use rustix::process::Signal;
use servicebus_broker::{
    Condition, Fault, Message, Operation, Queue, Rule, Subscription, Topic, Value,
};

use crate::harness::{TRACEPARENT, World, bodies, kill_all, numbers, soon};

const REPLAY: &str = "replay --queue orders";

async fn with_dead_letters(count: usize) -> World {
    let world =
        World::with(Queue::new("orders").duplicate_detection(Duration::from_secs(600))).await;
    let message = |number: String| Message::new(&*number).with_message_id(number);
    world.orders.send_all(numbers(count).into_iter().map(message)).unwrap();
    kill_all(&world, "orders").await;
    world
}

#[tokio::test]
async fn all_go_back_in_order_past_duplicate_detection() {
    let world = with_dead_letters(600).await;
    let screen = world.command(REPLAY).on_terminal("").await;
    assert!(screen.contains("replayed 0 of 600 "), "{screen:?}");
    assert!(screen.ends_with("servicebus: replayed 600 messages to orders\n"), "{screen:?}");
    assert_eq!(bodies(world.orders.messages()), numbers(600));
    assert_eq!(world.orders.counts().dead_lettered, 0);
}

#[tokio::test]
async fn a_copy_keeps_its_first_id_and_trace_and_sheds_the_marks_of_failure() {
    let world = World::new().await;
    let message = Message::new("1").with_message_id("first").with_subject("order");
    let message = message.with_property("retry-attempt", 9).with_property("size", 3_u8);
    let message = message.with_property("failure-kind", "Old").with_property("failure-attempts", 9);
    world.orders.send(message.with_property("traceparent", TRACEPARENT)).unwrap();
    for _ in 0..2 {
        kill_all(&world, "orders").await;
        world.command(REPLAY).run().await.ok();
    }
    let copy = &world.orders.messages()[0];
    assert_ne!(copy.message_id(), Some("first"));
    assert_eq!(copy.subject(), Some("order"));
    let names = ["replay-original-message-id", "size", "traceparent", "Diagnostic-Id"];
    let values = ["first".into(), Value::U8(3), TRACEPARENT.into(), TRACEPARENT.into()];
    assert_eq!(names.map(|name| copy.property(name).unwrap().clone()), values);
    assert_eq!(copy.original_message_id(), Some("first"));
    assert_eq!(copy.property("replay-original-sequence-number"), Some(&Value::I64(1)));
    let others = copy.properties().iter().filter(|(name, _)| !name.starts_with("replay-"));
    assert_eq!(others.count(), 3);
}

#[tokio::test]
async fn a_reason_and_a_limit_leave_the_others_as_they_were() {
    let world = with_dead_letters(8).await;
    let peek = || world.command("peek --queue orders --dead-letter").run();
    let mut expected = peek().await.json();
    world.command(REPLAY).arg("--reason=Even").arg("--limit=3").run().await.ok();

    assert_eq!(bodies(world.orders.messages()), ["2", "4", "6"]);
    expected.retain(|line| !["2", "4", "6"].contains(&line["body"].as_str().unwrap()));
    assert_eq!(peek().await.json(), expected);
    assert_eq!(world.orders.dead_letter_queue().counts().locked, 0);

    let none = world.command(REPLAY).arg("--reason=even").run().await.ok();
    assert!(none.stderr.contains("has 5 messages, and none has that reason"), "{none:?}");
}

#[tokio::test]
async fn a_dry_run_prints_them_and_locks_nothing() {
    let world = with_dead_letters(4).await;
    let ended = world.command(REPLAY).arg("--dry-run").arg("--reason=Odd").run().await.ok();
    assert_eq!(ended.bodies(), ["1", "3"]);
    assert_eq!(ended.stderr, "servicebus: would replay 2 messages to orders\n");
    assert_eq!(world.orders.dead_letter_queue().ledger().delivered, 0);
}

#[tokio::test]
async fn peeking_at_dead_letters_shows_each_reason() {
    let world = with_dead_letters(2).await;
    let screen = world.command("peek --queue orders --dead-letter").on_terminal("").await;
    let mut rows = screen.lines().zip(["REASON", "Odd", "Even"]);
    assert!(
        screen.lines().count() == 3 && rows.all(|(row, reason)| row.contains(reason)),
        "{screen}"
    );
}

#[tokio::test]
async fn it_ends_though_every_copy_dies_again() {
    let world = World::with(Queue::new("orders").dead_letter_on_expiration()).await;
    let doomed = |number| Message::new(number).with_time_to_live(Duration::from_millis(1));
    world.orders.send_all(numbers(600).into_iter().map(doomed)).unwrap();
    let all_dead = || world.orders.wait_until(|orders| orders.counts().dead_lettered == 600);
    soon(all_dead()).await;

    let ended = world.command(REPLAY).run().await.ok();
    assert_eq!(ended.stderr, "servicebus: replayed 600 messages to orders\n");
    soon(all_dead()).await;
    assert_eq!(world.orders.ledger().enqueued, 1200);
}

#[tokio::test]
async fn killed_at_either_step_it_loses_nothing_and_a_second_run_finishes() {
    for step in [Operation::Send, Operation::Settle] {
        let world = with_dead_letters(5).await;
        let unanswered = world.broker.inject(Fault::ignore(step));
        let replay = world.command(REPLAY).start();
        soon(unanswered.wait_for_hits(1)).await;
        replay.signal(Signal::KILL);
        replay.end().await;
        soon(world.broker.wait_until(|| world.broker.traffic().open_connections == 0)).await;
        assert_eq!(bodies(world.orders.dead_letters()), numbers(5));
        unanswered.clear();

        world.command(REPLAY).run().await.failed_with(&["locked by another", "replayed 0 of 5"]);
        world.orders.dead_letter_queue().expire_locks();
        world.command(REPLAY).run().await.ok();
        assert_eq!(bodies(world.orders.messages()), numbers(5));
    }
}

#[tokio::test]
async fn a_refused_copy_leaves_its_dead_letter() {
    let world = with_dead_letters(3).await;
    world.broker.inject(Fault::refuse(Operation::Send, Condition::ResourceLimitExceeded));
    world
        .command(REPLAY)
        .run()
        .await
        .failed_with(&["cannot send dead letter 1", "replayed 0 of 3"]);
    assert_eq!(world.orders.dead_letter_queue().counts().available, 3);
}

#[tokio::test]
async fn from_a_subscription_they_go_where_they_are_told() {
    let world = World::new().await;
    let topic = Topic::new("events").subscription("audit");
    world.broker.add_topic(topic).unwrap().send("1").unwrap();
    kill_all(&world, "events/Subscriptions/audit").await;
    world.command("replay --topic events --subscription audit --to orders").run().await.ok();
    assert_eq!(bodies(world.orders.messages()), ["1"]);
}

#[tokio::test]
async fn a_topic_that_may_drop_the_copies_is_named_with_its_rules_and_saving_keeps_them() {
    let (world, folder) = (with_dead_letters(2).await, tempfile::tempdir().unwrap());
    let eu = Subscription::new("eu").rule(Rule::sql("only-eu", "region = 'eu'"));
    world.broker.add_topic(Topic::new("events").subscription(eu)).unwrap();
    let replay = || world.command("replay --queue orders --to events");

    let warning = "none of these rules selects: events/eu/only-eu (region = 'eu');";
    replay().run().await.failed_with(&[warning, "--save FILE", "nothing was changed"]);

    let file = folder.path().join("dead.jsonl");
    let saved = replay().arg("--save").arg(&file).run().await.ok();
    assert!(saved.stderr.contains("eu/only-eu"), "{saved:?}");
    let parked = world.broker.add_queue("parked").unwrap();
    world.command("send --queue parked").run_with(std::fs::read(file).unwrap()).await.ok();
    assert_eq!(bodies(parked.messages()), ["1", "2"]);
}

#[tokio::test]
async fn a_topic_that_takes_everything_needs_no_warning_and_one_that_takes_nothing_is_refused() {
    let world = with_dead_letters(2).await;
    world.broker.add_topic("events").unwrap();
    let replay = || world.command("replay --queue orders --to events").run();
    replay().await.failed_with(&["would drop every copy", "nothing was changed"]);
    assert_eq!(world.orders.dead_letter_queue().ledger().delivered, 0);

    world.broker.add_subscription("events", "audit").unwrap();
    assert_eq!(replay().await.ok().stderr, "servicebus: replayed 2 messages to events\n");
}

#[tokio::test]
async fn a_copy_that_is_too_large_does_not_hold_up_the_rest() {
    let world = World::new().await;
    let barely_fits = format!("2{}", " ".repeat(262_040));
    world.orders.send_all(["1", &barely_fits, "3", "4"]).unwrap();
    kill_all(&world, "orders").await;

    let ended = world.command(REPLAY).run().await;
    let said = ["cannot send dead letter 2: the message is", "replayed 3 of 4"];
    assert!(
        ended.code == Some(1) && said.iter().all(|part| ended.stderr.contains(part)),
        "{ended:?}"
    );
    assert_eq!(bodies(world.orders.messages()), ["1", "3", "4"]);
    assert_eq!(world.orders.dead_letter_queue().counts().available, 1);
}
