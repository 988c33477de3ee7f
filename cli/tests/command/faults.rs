//! Wrong options, wrong keys and brokers that fail.

use futures::future::join_all;
use servicebus_broker::{Condition, Fault, Operation};

use crate::harness::{World, bodies, servicebus};

const ONE_SHOT: [&str; 3] = ["send hello", "peek", "replay"];

#[tokio::test]
async fn a_wrong_key_is_one_line_that_does_not_show_it() {
    let world = World::new().await;
    let wrong = world
        .broker
        .connection_string()
        .replace("SAS_KEY_VALUE", "hunter2");
    for words in ONE_SHOT {
        let command = world.command(words).arg("--queue=orders");
        let ended = command
            .env("SERVICEBUS_CONNECTION_STRING", &wrong)
            .run()
            .await;
        assert!(
            !ended
                .failed_with(&["the key is wrong"])
                .stderr
                .contains("hunter2")
        );
    }
}

#[tokio::test]
async fn a_missing_queue_is_one_line() {
    let world = World::new().await;
    for words in ONE_SHOT {
        let ended = world.command(words).arg("--queue=absent").run().await;
        ended.failed_with(&["no such entity", "absent"]);
    }
}

#[tokio::test]
async fn a_host_that_refuses_or_never_answers_is_one_line() {
    let faults = [
        Fault::refuse(Operation::Connect, Condition::InternalError),
        Fault::ignore(Operation::Connect),
    ];
    let cases = faults
        .iter()
        .flat_map(|fault| ONE_SHOT.map(|words| (fault.clone(), words)));
    join_all(cases.map(async |(fault, words)| {
        let world = World::new().await;
        world.broker.inject(fault);
        let ended = world
            .command(&format!("{words} --queue orders --try-timeout 300ms"))
            .run()
            .await;
        ended.failed_with(&[&format!("localhost:{}", world.broker.address().port())]);
    }))
    .await;
}

#[tokio::test]
async fn options_that_cannot_work_are_refused_before_connecting() {
    let world = World::new().await;
    for (words, cause) in [
        ("peek", "--queue or --topic"),
        ("peek --topic events", "add --subscription"),
        ("peek --queue=", "name is empty"),
        ("peek --queue orders --try-timeout 0s", "--try-timeout"),
        (
            "peek --queue orders --connection-string Endpoint=sb://localhost",
            "SharedAccess",
        ),
        (
            "send --queue orders --dead-letter hello",
            "only a queue or a topic",
        ),
        (
            "send --queue orders --body-file absent.bin",
            "cannot read absent.bin",
        ),
        ("replay --topic events --subscription audit", "needs --to"),
    ] {
        world.command(words).run().await.failed_with(&[cause]);
    }
    for words in [
        "peek --queue a --topic b",
        "send --queue a --message-id 1",
        "send --queue a --raw x",
    ] {
        assert_eq!(world.command(words).run().await.code, Some(2), "{words}");
    }
    servicebus("peek --queue orders")
        .run()
        .await
        .failed_with(&["SERVICEBUS_CONNECTION_STRING"]);
    assert_eq!(world.broker.traffic().connections, 0);
}

#[tokio::test]
async fn the_entity_may_come_from_the_connection_string() {
    let world = World::new().await;
    let limited = format!("{}EntityPath=orders", world.broker.connection_string());
    servicebus("send hello --connection-string")
        .arg(limited)
        .run()
        .await
        .ok();
    assert_eq!(bodies(world.orders.messages()), ["hello"]);
}

#[tokio::test]
async fn help_does_not_show_the_connection_string() {
    let help = World::new()
        .await
        .command("peek --help")
        .run()
        .await
        .ok()
        .stdout;
    assert!(help.contains("SERVICEBUS_CONNECTION_STRING") && !help.contains("SAS_KEY_VALUE"));
}
