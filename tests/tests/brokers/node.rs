//! A RabbitMQ or Artemis node on loopback.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use servicebus_processor::{ReceivedMessage, Receiver, ServiceBusClient};
use tempfile::TempDir;
use tokio::sync::Mutex;

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Each test has a queue to itself. Artemis makes them on demand.
const QUEUES: [&str; 8] =
    ["typed", "settled", "deleted", "failing", "paused", "drained", "crashing", "odd name-größe"];

#[derive(Clone, Copy, Debug)]
pub enum Product {
    RabbitMq,
    Artemis,
}

pub struct Node {
    product: Product,
    process: Child,
    folder: TempDir,
    ports: [u16; 2],
}

impl Node {
    /// A node takes seconds to start, so tests that overlap share one.
    pub async fn shared(product: Product) -> Arc<Self> {
        static RUNNING: [Mutex<Weak<Node>>; 2] = [const { Mutex::const_new(Weak::new()) }; 2];
        let mut running = RUNNING[product as usize].lock().await;
        let node = match running.upgrade() {
            Some(node) => node,
            None => Arc::new(Self::start(product).await),
        };
        *running = Arc::downgrade(&node);
        node
    }

    pub async fn start(product: Product) -> Self {
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = free.map(|listener| listener.local_addr().unwrap().port());
        let folder = TempDir::new().unwrap();
        let process = spawn(product, folder.path(), ports);
        let mut node = Self { product, process, folder, ports };
        node.wait_until_listening().await;
        node
    }

    pub async fn crash_and_restart(&mut self) {
        self.kill();
        self.process = spawn(self.product, self.folder.path(), self.ports);
        self.wait_until_listening().await;
    }

    pub fn url(&self) -> String {
        format!("amqp://tester:secret@127.0.0.1:{}", self.ports[0])
    }

    pub fn client(&self) -> ServiceBusClient {
        ServiceBusClient::from_connection_string(&self.url()).unwrap()
    }

    async fn wait_until_listening(&mut self) {
        soon(async {
            while std::net::TcpStream::connect(("127.0.0.1", self.ports[0])).is_err() {
                assert_eq!(self.process.try_wait().unwrap(), None, "{:?} has exited", self.product);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        })
        .await;
    }

    fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(product: Product, folder: &Path, ports: [u16; 2]) -> Child {
    let tools = std::env::var("SERVICEBUS_TOOLS").expect("run this through tests/interop/run");
    let program = format!("bin/{product:?}-node").to_lowercase();
    let mut command = Command::new(Path::new(&tools).join(program));
    command.arg(folder).arg(ports[0].to_string());
    if let Product::RabbitMq = product {
        command.arg(ports[1].to_string()).args(QUEUES);
    }
    command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap()
}

#[track_caller]
pub fn soon<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    servicebus_tests::within(PATIENCE, future)
}

pub async fn next(receiver: &Receiver) -> ReceivedMessage {
    servicebus_tests::next_within(PATIENCE, receiver).await
}

/// Sends one more message, and sees that nothing is ahead of it.
pub async fn assert_empty(client: &ServiceBusClient, queue: &str) {
    client.sender(queue).send("last").await.unwrap();
    assert_eq!(next(&client.receiver(queue)).await.text().unwrap(), "last");
}
