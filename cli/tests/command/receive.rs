use std::process::Stdio;

use rustix::process::Signal;
use servicebus_broker::{Condition, Fault, Message, Operation, Queue};

use crate::harness::{World, numbers, soon};

#[tokio::test]
async fn it_takes_exactly_as_many_as_it_is_told_and_charges_no_other() {
    let world = World::new().await;
    world.orders.send_all(numbers(50)).unwrap();
    let command = world.command("receive --queue orders --prefetch 20 --max-messages 5");
    assert_eq!(command.run().await.ok().bodies(), numbers(5));

    let (counts, ledger) = (world.orders.counts(), world.orders.ledger());
    assert_eq!(
        (counts.available, counts.locked, ledger.completed, ledger.abandoned),
        (45, 0, 5, 0)
    );
}

#[tokio::test]
async fn a_message_that_it_could_not_remove_is_work_undone() {
    let world = World::new().await;
    world.orders.send("stays").unwrap();
    world.broker.inject(Fault::refuse(Operation::Settle, Condition::NotAllowed));
    let command = world.command("receive --queue orders --max-messages 1");
    let ended = command.run().await;
    assert!(ended.stderr.ends_with("left 1 unconfirmed; such messages come again\n"), "{ended:?}");
    assert_eq!((ended.code, world.orders.messages().len()), (Some(1), 1));
}

#[tokio::test]
async fn concurrent_lines_stay_whole_and_a_signal_ends_it() {
    let world = World::new().await;
    let long: Vec<_> = (100..200).map(|number| number.to_string().repeat(5000)).collect();
    world.orders.send_all(long.clone()).unwrap();
    let mut receive = world.command("receive --queue orders --concurrency 16").start();
    let mut bodies = Vec::new();
    while bodies.len() < long.len() {
        let line: serde_json::Value = serde_json::from_str(&receive.line().await).unwrap();
        bodies.push(line["body"].as_str().unwrap().to_owned());
    }
    receive.signal(Signal::TERM);
    receive.end().await.ok();
    bodies.sort();
    assert_eq!((bodies, world.orders.ledger().completed), (long, 100));
}

#[tokio::test]
async fn a_closed_pipe_loses_nothing_and_charges_nothing() {
    for (queue, options) in [
        (Queue::new("orders"), "--concurrency 4"),
        (Queue::new("orders").requires_session(), "--sessions 2"),
    ] {
        let world = World::with(queue).await;
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // Too long for the pipe, in case another test's child has the reader for a moment.
        world
            .orders
            .send_all(vec![Message::new("x".repeat(100_000)).with_session_id("s"); 10])
            .unwrap();
        let command = world.command(&format!("receive --queue orders {options}"));
        command.stdout(writer).run().await.failed_with(&["cannot write to standard output"]);

        let ledger = world.orders.ledger();
        assert_eq!((world.orders.counts().available, ledger.abandoned), (10, 0));
    }
}

#[tokio::test]
async fn a_line_that_nobody_reads_is_not_completed() {
    let world = World::new().await;
    world.orders.send("x".repeat(200_000)).unwrap();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let receive =
        world.command("receive --queue orders --drain-timeout 50ms").stdout(writer).start();
    let first_byte = tokio::task::spawn_blocking(move || {
        std::io::Read::read_exact(&mut reader, &mut [0]).map(|()| reader)
    });
    let _still_open = soon(first_byte).await.unwrap().unwrap();
    receive.signal(Signal::INT);
    assert!(receive.end().await.ok().stderr.contains("cut off 1 message"));
    assert_eq!(world.orders.messages().len(), 1);
}

#[tokio::test]
async fn each_session_comes_out_in_order() {
    let world = World::with(Queue::new("orders").requires_session()).await;
    let step =
        |number: usize| Message::new(number.to_string()).with_session_id((number % 3).to_string());
    world.orders.send_all((0..60).map(step)).unwrap();
    let command = world.command("receive --queue orders --sessions 3 --max-messages 60");
    let mut seen: Vec<usize> =
        command.run().await.ok().bodies().iter().map(|body| body.parse().unwrap()).collect();
    seen.sort_by_key(|number| number % 3);
    assert_eq!(seen, Vec::from_iter((0..3).flat_map(|first| (first..60).step_by(3))));
}

#[tokio::test]
async fn a_terminal_is_shown_all_of_what_is_taken() {
    let (world, body) = (World::new().await, "long ".repeat(40));
    world.orders.send(Message::new(&*body).with_property("rush", true)).unwrap();
    let screen = world.command("receive --queue orders --max-messages 1").on_terminal("").await;
    assert!(screen.starts_with("SEQUENCE") && screen.contains(body.trim_end()), "{screen}");
    assert!(screen.contains(r#"properties: {"rush":true}"#), "{screen}");
}

#[tokio::test]
async fn an_output_that_keeps_nothing_needs_a_yes_or_a_limit() {
    let world = World::new().await;
    world.orders.send_all(numbers(5)).unwrap();
    let receive = |options| world.command(&format!("receive --queue orders {options}"));
    receive("--until-empty").stdout(Stdio::null()).run().await.failed_with(&["add --yes"]);
    let (code, screen) = receive("--until-empty").typing("n\n").await;
    assert!(screen.contains("delete every message from orders on "), "{screen}");
    assert_eq!((code, world.orders.ledger().delivered), (Some(1), 0));

    receive("--max-messages 2").stdout(Stdio::null()).run().await.ok();
    assert_eq!(world.orders.messages().len(), 3);
    receive("--until-empty --yes").stdout(Stdio::null()).run().await.ok();
    assert!(world.orders.messages().is_empty());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn only_the_lines_that_a_reader_takes_are_removed() {
    for (reader, taken) in [("head -n 1", 1), ("head -n 7", 7), ("sleep 0.5", 0)] {
        for options in ["", "--concurrency 16 --prefetch 50"] {
            let world = World::new().await;
            world.orders.send_all(numbers(200)).unwrap();
            let (input, output) = std::io::pipe().unwrap();
            let receive = world.command(&format!("receive --queue orders {options}"));
            let mut shell = tokio::process::Command::new("sh");
            let reading = shell.args(["-c", reader]).stdin(input).output();
            drop(shell);
            let (ended, read) = tokio::join!(receive.stdout(output).run(), reading);

            ended.failed_with(&["what was not taken stays"]);
            assert_eq!(String::from_utf8(read.unwrap().stdout).unwrap().lines().count(), taken);
            let (counts, ledger) = (world.orders.counts(), world.orders.ledger());
            assert_eq!(
                (counts.available, ledger.abandoned),
                (200 - taken, 0),
                "{reader} {options}"
            );
        }
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn what_a_reader_took_before_it_stalled_is_removed_meanwhile() {
    for next in [1, 100_000] {
        let world = World::new().await;
        world.orders.send_all(numbers(7)).unwrap();
        world.orders.send_all(vec!["x".repeat(next); 8]).unwrap();
        let (input, output) = std::io::pipe().unwrap();
        let _still_open = input.try_clone().unwrap();
        let receive = world.command("receive --queue orders --concurrency 16 --drain-timeout 50ms");
        let receive = receive.stdout(output).start();
        let mut head = tokio::process::Command::new("head");
        let read = soon(head.arg("-n7").stdin(input).output()).await.unwrap();
        assert_eq!(String::from_utf8(read.stdout).unwrap().lines().count(), 7);

        soon(world.orders.wait_until(|orders| orders.ledger().completed == 7)).await;
        receive.signal(Signal::INT);
        receive.end().await.ok();
        assert_eq!(world.orders.messages().len(), 8);
    }
}
