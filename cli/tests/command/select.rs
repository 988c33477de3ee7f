use std::time::{Duration, SystemTime};

use servicebus_broker::{Message, Queue};

use crate::harness::{World, bodies, numbers};

const HOUR: Duration = Duration::from_secs(3600);

fn assorted() -> [Message; 5] {
    let copy = Message::new("copy").with_property("retry-original-message-id", "order-17");
    [
        Message::new("tea").with_message_id("order-17").with_subject("drink"),
        copy.with_session_id("table-4").with_subject("drink"),
        Message::new("cake").with_property("failure-kind", "Permanent").with_session_id("table-4"),
        Message::new(b"\xff tea".to_vec()).with_property("DeadLetterReason", "Stale"),
        Message::new("scone").with_property("with", "tea"),
    ]
}

#[tokio::test]
async fn every_command_selects_the_same_messages() {
    let cases: [(&str, &[i64]); 8] = [
        ("--message-id order-17", &[1, 2]),
        ("--session-id table-4", &[2, 3]),
        ("--subject drink --session-id table-4", &[2]),
        ("--kind Permanent", &[3]),
        ("--reason Stale", &[4]),
        ("--match tea", &[1, 4, 5]),
        ("--match cake --match scone", &[3, 5]),
        ("--match tea --limit 2", &[1, 4]),
    ];
    let world = World::new().await;
    world.orders.send_all(assorted()).unwrap();
    let later = world.broker.add_queue("later").unwrap();
    later
        .send_all(assorted().map(|it| it.with_scheduled_enqueue_time(SystemTime::now() + HOUR)))
        .unwrap();
    let commands = [
        "peek --queue orders",
        "move --queue orders --to later --dry-run",
        "purge --queue orders --dry-run",
        "cancel --queue later --dry-run",
    ];
    for (options, expected) in cases {
        for command in commands {
            let lines = world.command(&format!("{command} {options}")).run().await.ok().json();
            let selected: Vec<_> = lines.iter().map(|it| it["sequence_number"].clone()).collect();
            assert_eq!(selected, expected, "{command} {options}");
        }
    }
}

#[tokio::test]
async fn a_time_is_an_age_or_a_date() {
    let world = World::with(Queue::new("orders")).await;
    for (body, pause) in [("old", 2 * HOUR), ("recent", HOUR), ("new", Duration::ZERO)] {
        world.orders.send(body).unwrap();
        world.broker.fast_forward(pause);
    }
    world.broker.set_clock_behind(3 * HOUR);
    let peek =
        async |times: &str| world.command(&format!("peek --queue orders {times}")).run().await;
    assert_eq!(peek("--since 2h").await.bodies(), ["recent", "new"]);
    assert_eq!(peek("--since 2h --until 30m").await.bodies(), ["recent"]);

    let recent = peek("--from 2").await.json()[0]["enqueued_time"].as_str().unwrap().to_owned();
    assert_eq!(peek(&format!("--until {recent}")).await.bodies(), ["old"]);
    assert_eq!(peek(&format!("--since {recent}")).await.bodies(), ["recent", "new"]);
    assert_eq!(peek("--since 2001-01-01T00:00:00+02:00").await.bodies().len(), 3);
}

#[tokio::test]
async fn a_selection_that_is_ambiguous_or_empty_is_refused() {
    let world = World::new().await;
    world.orders.send("1").unwrap();
    let purge = || world.command("purge --queue orders --yes");
    for option in ["--until=2030-01-31T12:00:00", "--since=yesterday", "--since=5", "--match="] {
        assert_eq!(purge().arg(option).run().await.code, Some(2), "{option}");
    }
    purge().arg("--since=1h").arg("--until=2h").run().await.failed_with(&["must be earlier"]);
    assert_eq!(bodies(world.orders.messages()), ["1"]);
}

#[tokio::test]
async fn peek_looks_through_every_page_and_says_when_none_is_selected() {
    let world = World::new().await;
    world.orders.send_all(numbers(600)).unwrap();
    let found = world.command("peek --queue orders --match 599 --limit 1").run().await;
    assert_eq!(found.bodies(), ["599"]);
    let none = world.command("peek --queue orders --subject tea").run().await.ok();
    assert_eq!(none.stderr, "servicebus: orders has 600 messages, and none is selected\n");
}
