//! Messages whose encoding is invalid, which no command can copy or save.

use servicebus_broker::{Message, Queue};

use crate::harness::{World, bodies};

const PURGE: &str = "purge --queue orders --dead-letter --yes";
const NOT_AMQP: &[u8] = b"\xff not AMQP";

/// The broker's annotations, an id and the session "s", a failure kind, and a body that is cut short.
fn cut_short(sequence_number: u8) -> Vec<u8> {
    let parts: [&[u8]; 5] = [
        b"\x00\x53\x72\xc1\x1a\x02\xa3\x15x-opt-sequence-number\x55",
        &[sequence_number],
        b"\x00\x53\x73\xc0\x10\x0b\xa1\x01m@@@@@@@@@\xa1\x01s",
        b"\x00\x53\x74\xc1\x1a\x02\xa1\x0cfailure-kind\xa1\x09Malformed",
        b"\x00\x53\x75\xa0\xff",
    ];
    parts.concat()
}

/// Five dead letters, of which the first, the third and the last are malformed.
async fn with_dead_letters(malformed: fn(u8) -> Vec<u8>) -> World {
    let world = World::new().await;
    let receiver = world.client().receiver("orders");
    for number in 1..=5 {
        match number % 2 {
            0 => world.orders.send(number.to_string()).unwrap(),
            _ => world.orders.send_raw(malformed(number), None).unwrap(),
        };
    }
    world.orders.send("end").unwrap();
    let mut messages = receiver.messages();
    while let Some(Ok(message)) = futures::StreamExt::next(&mut messages).await {
        if message.text().unwrap() == "end" {
            receiver.complete(&message).await.unwrap();
            break;
        }
        receiver.dead_letter(&message, "Even").await.unwrap();
    }
    receiver.close().await;
    assert_eq!(world.orders.counts().dead_lettered, 5);
    world
}

#[tokio::test]
async fn a_job_takes_the_others_and_fails_and_then_a_purge_removes_them() {
    let folder = tempfile::tempdir().unwrap();
    let saving = format!("{PURGE} --save {}", folder.path().join("dead.jsonl").display());
    let moving = "move --queue orders --dead-letter --to orders";
    for (job, copies) in [("replay --queue orders", 2), (moving, 2), (&saving, 0)] {
        let world = with_dead_letters(cut_short).await;
        world.command(job).run().await.failed_with(&["2 of 5 messages", "3 left: malformed"]);
        assert_eq!(bodies(world.orders.messages()), ["2", "4"][..copies]);
        world.command(job).run().await.failed_with(&["0 of 3 messages", "3 left: malformed"]);

        assert!(world.command(PURGE).run().await.ok().stderr.contains("purged 3 messages"));
        assert_eq!(world.orders.counts().dead_lettered, 0);
    }
}

#[tokio::test]
async fn those_without_a_sequence_number_hide_no_other_and_are_purged_too() {
    let world = with_dead_letters(|_| NOT_AMQP.to_vec()).await;
    let peeked = world.command("peek --queue orders --dead-letter").run().await;
    assert_eq!((peeked.code, peeked.bodies()), (Some(1), vec!["2".into(), "4".into()]));

    world.command("replay --queue orders --reason Even").run().await.failed_with(&["malformed"]);
    assert_eq!(bodies(world.orders.messages()), ["2", "4"]);
    assert!(world.command(PURGE).run().await.ok().stderr.contains("purged 3 messages"));
    assert_eq!(world.orders.counts().dead_lettered, 0);
}

#[tokio::test]
async fn they_are_counted_and_fail_a_peek_that_may_select_them() {
    let world = with_dead_letters(cut_short).await;
    let groups = world.command("dead-letters --queue orders").run().await.ok().json();
    assert_eq!((&groups[0]["kind"], &groups[0]["count"]), (&"Malformed".into(), &3.into()));
    assert_eq!((&groups[1]["reason"], &groups[1]["count"]), (&"Even".into(), &2.into()));

    let peek = |flags| world.command(&format!("peek --queue orders --dead-letter {flags}")).run();
    let all = peek("").await;
    assert_eq!(all.bodies(), ["2", "4"]);
    assert!(
        all.code == Some(1) && all.stderr.contains("left out 3 messages: malformed"),
        "{all:?}"
    );
    assert_eq!(peek("--reason Even").await.ok().bodies(), ["2", "4"]);
}

#[tokio::test]
async fn they_fail_only_a_job_that_may_select_them_and_a_selective_purge_spares_them() {
    let world = with_dead_letters(cut_short).await;
    let purge = |flags| world.command(&format!("{PURGE} {flags}")).run();
    purge("--limit 1").await.ok();
    purge("--reason Even").await.ok();
    purge("--kind Malformed").await.failed_with(&["3 left: malformed"]);
    purge("--match anything").await.failed_with(&["3 left: malformed"]);
    assert_eq!(world.orders.dead_letter_queue().counts().available, 3);
}

#[tokio::test]
async fn a_dry_run_that_cannot_save_them_fails() {
    let (world, folder) = (with_dead_letters(cut_short).await, tempfile::tempdir().unwrap());
    let saving = world.command(&format!("{PURGE} --dry-run --save")).arg(folder.path().join("f"));
    saving.run().await.failed_with(&["saved 2 messages; 3 left: malformed"]);
}

#[tokio::test]
async fn a_purge_fails_if_another_receiver_has_one() {
    let world = with_dead_letters(cut_short).await;
    let other = world.client().receiver(world.orders.dead_letter_queue().path());
    let sound = other.receive(1, std::time::Duration::from_secs(30)).await.unwrap();
    other.release(&sound[0]).await.unwrap();
    world.command(PURGE).run().await.failed_with(&["purged 4 of 5", "1 left: locked"]);
}

#[tokio::test]
async fn a_purge_removes_a_live_one_with_or_without_sessions() {
    for queue in [Queue::new("orders"), Queue::new("orders").requires_session()] {
        let world = World::with(queue).await;
        world.orders.send_raw(cut_short(1), Some("s")).unwrap();
        world.orders.send(Message::new("2").with_session_id("s")).unwrap();
        let purged = world.command("purge --queue orders --yes").run().await.ok();
        assert!(purged.stderr.contains("purged 2 messages"), "{purged:?}");
        assert_eq!(world.orders.ledger().completed, 2);
    }
}

#[tokio::test]
async fn until_empty_dead_letters_a_live_one_and_fails_for_a_dead_one() {
    let world = World::new().await;
    world.orders.send_raw(cut_short(1), None).unwrap();
    world.command("receive --queue orders --until-empty").run().await.ok();
    assert_eq!(world.orders.counts().dead_lettered, 1);

    let world = with_dead_letters(cut_short).await;
    let ended = world.command("receive --queue orders --dead-letter --until-empty").run().await;
    assert!(ended.code == Some(1) && ended.stderr.contains("message is left"), "{ended:?}");
    assert_eq!(ended.bodies(), ["2", "4"]);
}
