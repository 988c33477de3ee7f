use servicebus_broker::Message;

use crate::harness::{World, numbers};

#[tokio::test]
async fn it_prints_every_page_and_takes_nothing() {
    let world = World::new().await;
    world.orders.send_all(numbers(600)).unwrap();
    assert_eq!(world.command("peek --queue orders").run().await.ok().bodies(), numbers(600));

    let some = world.command("peek --queue orders --from 7 --max-messages 2").run().await;
    assert_eq!(some.bodies(), ["7", "8"]);
    assert_eq!(world.orders.ledger().delivered, 0);
}

#[tokio::test]
async fn an_empty_queue_is_said_to_be_so_outside_the_data() {
    let ended = World::new().await.command("peek --queue orders").run().await.ok();
    assert_eq!((&*ended.stdout, &*ended.stderr), ("", "servicebus: no messages in orders\n"));
}

#[tokio::test]
async fn a_terminal_gets_a_table_that_no_message_can_command() {
    let world = World::new().await;
    let odd = Message::new("one\ntwo\x1b[2J\u{202e}").with_message_id("id\x07").with_subject("\r");
    world
        .orders
        .send_all([odd, Message::new(vec![0xff, 0]), Message::new("é".repeat(100))])
        .unwrap();

    let screen = world.command("peek --queue orders").on_terminal("").await;
    let rows: Vec<_> = screen.lines().collect();
    assert!(rows[0].starts_with("SEQUENCE") && rows[0].ends_with("BODY"), "{screen}");
    assert!(
        rows[1].contains(r"id\u{7}") && rows[1].ends_with(r"one\ntwo\u{1b}[2J\u{202e}"),
        "{screen}"
    );
    assert_eq!(rows[2].trim(), r"subject: \r");
    assert!(rows[3].ends_with(r#"base64 "/wA=""#), "{screen}");
    assert!(rows[4].ends_with(&format!(" {}...", "é".repeat(60))), "{screen}");

    let json = world.command("peek --queue orders --format json").on_terminal("").await;
    assert!(json.starts_with('{') && !json.contains('\x1b'), "{json}");
}

#[tokio::test]
async fn a_reader_that_goes_away_ends_it_quietly() {
    let world = World::new().await;
    world.orders.send_all(vec!["x".repeat(1000); 1000]).unwrap();
    let mut peek = world.command("peek --queue orders").start();
    peek.line().await;
    peek.stdout = None;
    assert_eq!(peek.end().await.ok().stderr, "");
}

#[tokio::test]
async fn the_table_shows_what_is_scheduled_and_what_is_a_retry() {
    let world = World::new().await;
    let due = std::time::UNIX_EPOCH + std::time::Duration::from_secs(4_102_444_800);
    let copy = Message::new("").with_property("retry-attempt", 3).with_scheduled_enqueue_time(due);
    world.orders.send(copy.with_property("retry-original-message-id", "order-17")).unwrap();
    let table = world.command("peek --queue orders --format table").run().await.ok().stdout;
    let notes: Vec<_> = table.lines().skip(2).map(str::trim).collect();
    assert_eq!(
        notes,
        ["state: scheduled for 2100-01-01T00:00:00Z", "attempt: 3", "original id: order-17"]
    );
}
