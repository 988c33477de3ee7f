//! A namespace with empty entities for one test.

use std::cell::RefCell;
use std::time::Duration;

use servicebus_broker::{Broker, BrokerBuilder, Queue, Topic};
use servicebus_processor::{
    Entity, ErrorKind, Message, MessageState, ReceiveMode, ReceivedMessage, Receiver,
    ServiceBusClient,
};
use tokio::sync::{Mutex, MutexGuard};

pub const SUBSCRIPTION: &str = "all";
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Long enough for a distant namespace to deliver what it has.
const A_ROUND_TRIP: Duration = Duration::from_millis(500);
/// The service deletes what a killed test leaves behind, after this long.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub struct Namespace {
    pub client: ServiceBusClient,
    connection_string: String,
    /// Of the queue, the queue with sessions and the topic.
    names: [String; 3],
    further_names: RefCell<Vec<String>>,
    /// Held while the test uses the entities that all tests share.
    turn: Option<MutexGuard<'static, ()>>,
    broker: Option<Broker>,
}

fn names(prefix: &str) -> [String; 3] {
    ["queue", "sessions", "topic"].map(|kind| format!("{prefix}-{kind}"))
}

impl Namespace {
    pub async fn new() -> Self {
        Self::or_embedded(Broker::builder()).await
    }

    pub async fn or_embedded(broker: BrokerBuilder) -> Self {
        if let Ok(connection_string) = std::env::var("SERVICEBUS_TEST_CONNECTION_STRING") {
            return Self::at(&connection_string).await;
        }
        let broker = broker.start().await.unwrap();
        let mut namespace = Self::at(broker.connection_string()).await;
        namespace.broker = Some(broker);
        namespace
    }

    /// Makes entities of its own if it may, and else waits its turn for the shared ones.
    pub async fn at(connection_string: &str) -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let client = ServiceBusClient::from_connection_string(connection_string).unwrap();
        let own = names(&format!("check-{:016x}", fastrand::u64(..)));
        let (names, turn) = match client.admin().queue(&own[0]).await {
            Ok(_) => (own, None),
            Err(error) => {
                eprintln!("using the shared entities: {error}");
                (names("check"), Some(TURN.lock().await))
            }
        };
        let connection_string = connection_string.to_owned();
        let namespace = Self {
            client,
            connection_string,
            names,
            further_names: RefCell::default(),
            turn,
            broker: None,
        };
        match namespace.turn {
            None => namespace.create_entities().await,
            Some(_) => namespace.empty_entities().await,
        }
        namespace
    }

    pub fn queue(&self) -> &str {
        &self.names[0]
    }

    pub fn sessions(&self) -> &str {
        &self.names[1]
    }

    pub fn topic(&self) -> &str {
        &self.names[2]
    }

    pub fn connection_string(&self) -> &str {
        &self.connection_string
    }

    /// The broker, unless this is a real namespace.
    pub fn embedded(&self) -> Option<&Broker> {
        self.broker.as_ref()
    }

    pub fn delete_at_end(&self, name: &str) {
        self.further_names.borrow_mut().push(name.to_owned());
    }

    /// Whether the key has the Manage right, and the entities belong to this test alone.
    pub fn is_managed(&self) -> bool {
        self.turn.is_none()
    }

    async fn create_entities(&self) {
        let admin = self.client.admin();
        let queue = |name: &str| Queue::new(name).auto_delete_on_idle(ABANDONED_AFTER);
        let topic = Topic::new(self.topic()).auto_delete_on_idle(ABANDONED_AFTER);
        admin.ensure(queue(self.queue())).await.unwrap();
        admin.ensure(queue(self.sessions()).requires_session()).await.unwrap();
        admin.ensure(topic.subscription(SUBSCRIPTION)).await.unwrap();
    }

    async fn empty_entities(&self) {
        let deleting =
            |entity: Entity| self.client.receiver_with_mode(entity, ReceiveMode::ReceiveAndDelete);
        empty(&deleting(self.queue().into())).await;
        empty(&deleting(Entity::queue(self.queue()).dead_letter_queue())).await;
        empty(&deleting(Entity::subscription(self.topic(), SUBSCRIPTION))).await;
        let sessions = deleting(self.sessions().into());
        while let Some(left) = sessions.peek_from(0, 1).await.unwrap().pop() {
            let session = sessions.accept_session(left.session_id().unwrap()).await.unwrap();
            empty(&session).await;
            session.close().await;
        }
    }

    /// Sends messages to the queue, and gives a receiver of it.
    pub async fn queue_with(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Receiver {
        self.client.sender(self.queue()).send_all(messages).await.unwrap();
        self.client.receiver(self.queue())
    }

    /// Sends messages to a session.
    pub async fn session_with(&self, id: &str, bodies: &[&str]) {
        let messages = bodies.iter().map(|body| Message::new(*body).with_session_id(id));
        self.client.sender(self.sessions()).send_all(messages).await.unwrap();
    }
}

/// Also after a panic. The test's runtime can't be awaited here, so a thread brings its own.
impl Drop for Namespace {
    fn drop(&mut self) {
        let (connection_string, further_names) =
            (&self.connection_string, self.further_names.take());
        let names = further_names.iter().chain(&self.names);
        let delete = async {
            let client = ServiceBusClient::from_connection_string(connection_string).unwrap();
            let admin = client.admin();
            for name in names {
                if let Err(error) = admin.delete(&**name).await
                    && error.kind() != ErrorKind::EntityNotFound
                {
                    eprintln!("{error}");
                }
            }
        };
        if self.is_managed() {
            let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
            std::thread::scope(|scope| _ = scope.spawn(|| runtime().unwrap().block_on(delete)));
        }
    }
}

/// What a failed test left locked or scheduled is waited for.
async fn empty(receiver: &Receiver) {
    while let Some(left) = receiver.peek_from(0, 1).await.unwrap().pop() {
        let taken = match left.state() {
            MessageState::Deferred => receiver.receive_deferred(&[left.sequence_number()]).await,
            _ => receiver.receive(1000, A_ROUND_TRIP).await,
        };
        taken.unwrap();
    }
}

pub async fn next(receiver: &Receiver) -> ReceivedMessage {
    servicebus_tests::next_within(PATIENCE, receiver).await
}

pub async fn left_in(receiver: &Receiver) -> Vec<String> {
    let peeked = receiver.peek_from(0, 100).await.unwrap();
    peeked.iter().map(|it| it.text().unwrap().to_owned()).collect()
}
