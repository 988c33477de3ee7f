//! Running a driver, which is given nothing but the broker's connection string.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use servicebus_broker::{Broker, Queue, Rule, Subscription, Topic};
use tokio::process::{Child, Command};

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sdk {
    Python,
    JavaScript,
    Java,
    Go,
    DotNet,
}

/// A broker with every entity that the drivers use.
pub async fn broker() -> Broker {
    let red = Subscription::new("red").rule(Rule::sql("red", "sys.Label = 'red'"));
    Broker::builder()
        .queue("orders")
        .queue("to-sdk")
        .queue("from-sdk")
        .queue(Queue::new("brief-locks").lock_duration(Duration::from_secs(2)))
        .queue(Queue::new("workflows").requires_session())
        .topic(Topic::new("events").subscription("all").subscription(red))
        .start()
        .await
        .unwrap()
}

impl Sdk {
    /// The name by which `tests/interop/run` knows it.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Runs a scenario to its end, and gives what it printed.
    pub async fn run(self, scenario: &str, broker: &Broker) -> String {
        finish(self.start(scenario, broker)).await
    }

    pub fn start(self, scenario: &str, broker: &Broker) -> Child {
        self.command(scenario, broker).spawn().expect("the driver has been built")
    }

    pub fn command(self, scenario: &str, broker: &Broker) -> Command {
        let tools =
            std::env::var_os("SERVICEBUS_TOOLS").expect("run this through tests/interop/run");
        let name = format!("bin/{}-driver", self.name());
        let mut command = Command::new(PathBuf::from(tools).join(name));
        command
            .arg(scenario)
            .env("SERVICEBUS_CONNECTION_STRING", broker.connection_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }
}

/// Closes a driver's input, and waits for it to succeed.
pub async fn finish(driver: Child) -> String {
    let output = in_time(driver.wait_with_output()).await.unwrap();
    let (printed, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the driver failed:\n{printed}{errors}");
    printed.into_owned()
}

pub async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("no result in time")
}
