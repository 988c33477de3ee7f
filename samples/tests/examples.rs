//! Runs the examples that `cargo test` has built beside this test.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

fn example(name: &str) -> Command {
    let program = env::current_exe().unwrap().with_file_name("../examples").join(name);
    let program = program.with_extension(env::consts::EXE_EXTENSION);
    assert!(program.exists(), "run `cargo test` without `--test`, so that it builds the examples");
    let mut command = Command::new(program);
    command.env_remove("SERVICEBUS_CONNECTION_STRING").env_remove("OTEL_EXPORTER_OTLP_ENDPOINT");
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
        &["Billed order 3 on delivery 2", "Received 6, completed 5, abandoned 1", "Closed cleanly"],
    );
}

#[test]
fn sessions_keeps_the_order_of_a_workflow_with_a_failed_step() {
    assert_prints(
        "sessions",
        &["the card was declined", "order-2: reserve > charge > pack > ship"],
    );
}

#[test]
fn retry_outlasts_the_outage_and_dead_letters_the_bad_payment() {
    assert_prints(
        "retry",
        &["Booked 1200 cents for \"good\"", "Dead letter \"bad\": invalid digit"],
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
    let mut lines = BufReader::new(service.stdout.take().unwrap()).lines().map(Result::unwrap);
    let announcement = lines.find(|line| line.starts_with("Health")).unwrap();
    lines.find(|line| line.starts_with("Starting")).unwrap();

    let mut probe = TcpStream::connect(announcement.split('/').nth(2).unwrap()).unwrap();
    probe.write_all(b"GET /ready HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    probe.read_to_string(&mut response).unwrap();
    Command::new("sh").args(["-c", "kill -TERM $0", &service.id().to_string()]).status().unwrap();

    let report = lines.last().unwrap();
    assert!(service.wait().unwrap().success());
    assert!(response.contains("200 OK") && response.ends_with("running\n"), "{response}");
    assert!(report.ends_with("0 cut off, 0 lost, 0 unconfirmed"), "{report}");
}

#[test]
fn forwarding_prints_one_trace_over_both_hops() {
    assert_prints("forwarding", &["\n│  └─ process orders", "\n│     │  └─ process invoices"]);
}

#[test]
fn forwarding_exports_spans_and_metrics_to_a_collector() {
    let collector = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let (request, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut socket in collector.incoming().map(Result::unwrap) {
            let mut reader = BufReader::new(&socket);
            let lines = reader.by_ref().lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            reader.read_exact(&mut body).unwrap();
            request.send(format!("{} {}", head[0], String::from_utf8_lossy(&body))).unwrap();
            socket.write_all(b"HTTP/1.0 200 OK\r\n\r\n").unwrap();
        }
    });
    // A proxy or another endpoint in the caller's environment would lead elsewhere.
    let mut forwarding = example("forwarding");
    let output =
        forwarding.env_clear().env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let requests: Vec<_> = requests.try_iter().collect();
    for (path, content) in [
        ("POST /v1/traces", "process invoices"),
        ("POST /v1/metrics", "messaging.process.duration"),
    ] {
        assert!(
            requests.iter().any(|request| request.starts_with(path) && request.contains(content)),
            "{path}"
        );
    }
}
