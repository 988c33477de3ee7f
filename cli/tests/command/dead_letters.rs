use std::time::Duration;

use serde_json::{Value, json};
use servicebus_broker::Message;

use crate::harness::{World, bodies};

/// Each message dies a minute after the one before, with its kind and its reason.
async fn bury(world: &World, deaths: &[(Option<&str>, &str)]) {
    let receiver = world.client().receiver("orders");
    for &(kind, reason) in deaths {
        let mut message = Message::new(reason);
        if let Some(kind) = kind {
            message = message.with_property("failure-kind", kind);
        }
        world.orders.send(message).unwrap();
        let received = receiver.receive(1, Duration::from_secs(60)).await.unwrap();
        receiver.dead_letter(&received[0], reason).await.unwrap();
        world.broker.fast_forward(Duration::from_secs(60));
    }
}

#[tokio::test]
async fn they_are_grouped_by_kind_or_else_by_reason_with_the_largest_group_first() {
    let (world, exhausted) = (World::new().await, Some("RetriesExhausted"));
    let deaths = [
        (None, "Expired"),
        (exhausted, "timeout on 10.0.0.1"),
        (None, "RetriesExhausted"),
        (exhausted, "timeout on 10.0.0.2"),
        (exhausted, "timeout on 10.0.0.3"),
        (None, "Expired"),
    ];
    bury(&world, &deaths).await;
    let groups = world.command("dead-letters --queue orders").run().await.ok().json();
    let brief = |group: &Value| json!([group["kind"], group["reason"], group["count"]]);
    assert_eq!(
        Value::from_iter(groups.iter().map(brief)),
        json!([
            ["RetriesExhausted", "timeout on 10.0.0.3", 3],
            [null, "Expired", 2],
            [null, "RetriesExhausted", 1]
        ])
    );
    let time = |name: &str| humantime::parse_rfc3339(groups[0][name].as_str()?).ok();
    let dead = world.orders.dead_letters();
    assert_eq!([time("oldest"), time("newest")], [1, 4].map(|index| dead[index].enqueued_time()));

    let command = world.command("dead-letters --queue orders --dead-letter --match 10.0.0.2");
    assert_eq!(command.run().await.ok().json()[0]["count"], 1);
    assert_eq!(bodies(world.orders.dead_letters()), deaths.map(|(_, reason)| reason));
    assert_eq!(world.orders.dead_letter_queue().ledger().delivered, 0);
}

#[tokio::test]
async fn none_are_said_to_be_none_and_a_reason_cannot_command_the_terminal() {
    let world = World::new().await;
    let ended = world.command("dead-letters --queue orders").run().await.ok();
    assert!(ended.stdout.is_empty() && ended.stderr.contains("no messages in"), "{ended:?}");

    bury(&world, &[(None, "\x1b[2J\u{202e}\n")]).await;
    for (format, shown) in [("table", r"\u{1b}[2J\u{202e}\n"), ("json", r"\u001b[2J\u202e\n")] {
        let command = world.command("dead-letters --queue orders --format").arg(format);
        let printed = command.run().await.ok().stdout;
        assert!(printed.contains(shown), "{printed}");
    }
}
