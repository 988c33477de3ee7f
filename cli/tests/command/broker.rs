use std::net::TcpListener;

use rustix::process::Signal;

use crate::harness::servicebus;

const CONFIG: &str = r#"{"UserConfig": {"Namespaces": [{"Name": "local", "Topics": [
    {"Name": "events", "Subscriptions": [{"Name": "audit"}]}]}]}}"#;

#[tokio::test]
async fn it_prints_a_working_connection_string_and_ends_on_either_signal() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, CONFIG).unwrap();
    for signal in [Signal::INT, Signal::TERM] {
        let command = servicebus("broker --port 0 --queue a --session-queue s --config");
        let mut broker = command.arg(config.path()).start();
        let connection_string = broker.line().await;
        let listening = broker.error_line().await;
        assert!(listening.contains("listening on 127.0.0.1:"), "{listening}");
        let run =
            |words| servicebus(words).arg("--connection-string").arg(&connection_string).run();

        run("send --queue a one").await.ok();
        run("send --topic events two").await.ok();
        run("send --queue s three").await.failed_with(&["SessionId"]);
        assert_eq!(run("peek --queue a").await.bodies(), ["one"]);
        assert_eq!(run("peek --topic events --subscription audit").await.bodies(), ["two"]);

        broker.signal(signal);
        assert_eq!(broker.end().await.ok().stdout, "");
    }
}

#[tokio::test]
async fn a_port_in_use_or_a_missing_file_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let ended = servicebus("broker --port").arg(&port).run().await;
    assert_eq!(ended.failed_with(&["cannot listen", &port]).stdout, "");

    let ended = servicebus("broker --port 0 --config absent.json").run().await;
    ended.failed_with(&["absent.json"]);
}
