//! Runs the examples that `cargo test` has built beside this test.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

fn example(name: &str) -> Command {
    let program = env::current_exe()
        .unwrap()
        .with_file_name("../examples")
        .join(name);
    let program = program.with_extension(env::consts::EXE_EXTENSION);
    assert!(
        program.exists(),
        "run `cargo test` without `--test`, so that it builds the examples"
    );
    let mut command = Command::new(program);
    command
        .env_remove("SERVICEBUS_CONNECTION_STRING")
        .env_remove("OTEL_EXPORTER_OTLP_ENDPOINT");
    command
}

fn assert_prints(name: &str, expected: &[&str]) {
    let output = example(name).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    for line in expected {
        assert!(printed.contains(line), "no {line:?} in:\n{printed}");
    }
}

#[test]
fn queue_retries_its_one_failure() {
    assert_prints(
        "queue",
        &[
            "Billed order 3 on delivery 2",
            "Received 6, completed 5, abandoned 1",
            "Closed cleanly",
        ],
    );
}

#[test]
fn sessions_keeps_the_order_of_a_workflow_with_a_failed_step() {
    assert_prints(
        "sessions",
        &[
            "the card was declined",
            "order-2: reserve > charge > pack > ship",
        ],
    );
}

#[test]
fn retry_outlasts_the_outage_and_dead_letters_the_bad_payment() {
    assert_prints(
        "retry",
        &[
            "Booked 1200 cents for \"good\"",
            "Dead letter \"bad\": invalid digit",
        ],
    );
}

#[test]
fn batches_dead_letters_one_reading() {
    assert_prints("batches", &["Completed 249, dead-lettered 1"]);
}

#[cfg(unix)]
#[test]
fn service_serves_its_health_and_drains_on_sigterm() {
    let mut service = example("service")
        .env("HEALTH_ADDRESS", "127.0.0.1:0")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(service.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let announcement = lines.find(|line| line.starts_with("Health")).unwrap();
    lines.find(|line| line.starts_with("Starting")).unwrap();

    let mut probe = TcpStream::connect(announcement.split('/').nth(2).unwrap()).unwrap();
    probe.write_all(b"GET /ready HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    probe.read_to_string(&mut response).unwrap();
    Command::new("sh")
        .args(["-c", "kill -TERM $0", &service.id().to_string()])
        .status()
        .unwrap();

    let report = lines.last().unwrap();
    assert!(service.wait().unwrap().success());
    assert!(
        response.contains("200 OK") && response.ends_with("running\n"),
        "{response}"
    );
    assert!(
        report.ends_with("0 cut off, 0 lost, 0 unconfirmed"),
        "{report}"
    );
}
