//! A namespace whose entities are empty.

use std::time::Duration;

use servicebus_broker::{Broker, Queue, Topic};
use servicebus_processor::{
    Entity, Message, MessageState, ReceiveMode, ReceivedMessage, Receiver, ServiceBusClient,
};
use tokio::sync::{Mutex, MutexGuard};

pub const QUEUE: &str = "check-queue";
pub const SESSIONS: &str = "check-sessions";
pub const TOPIC: &str = "check-topic";
pub const SUBSCRIPTION: &str = "all";
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Long enough for a distant namespace to deliver what it has.
const A_ROUND_TRIP: Duration = Duration::from_millis(500);

pub struct Namespace {
    pub client: ServiceBusClient,
    _broker: Option<Broker>,
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Namespace {
    pub async fn new() -> Self {
        match std::env::var("SERVICEBUS_TEST_CONNECTION_STRING") {
            Ok(connection_string) => Self::shared(&connection_string).await,
            Err(_) => Self::embedded().await,
        }
    }

    async fn embedded() -> Self {
        let broker = Broker::builder()
            .queue(QUEUE)
            .queue(Queue::new(SESSIONS).requires_session())
            .topic(Topic::new(TOPIC).subscription(SUBSCRIPTION));
        let broker = broker.start().await.unwrap();
        Self {
            client: ServiceBusClient::from_connection_string(broker.connection_string()).unwrap(),
            _broker: Some(broker),
            _turn: None,
        }
    }

    async fn shared(connection_string: &str) -> Self {
        static TURN: Mutex<()> = Mutex::const_new(());
        let turn = TURN.lock().await;
        let client = ServiceBusClient::from_connection_string(connection_string).unwrap();
        let deleting =
            |entity: Entity| client.receiver_with_mode(entity, ReceiveMode::ReceiveAndDelete);
        empty(&deleting(QUEUE.into())).await;
        empty(&deleting(Entity::queue(QUEUE).dead_letter_queue())).await;
        empty(&deleting(Entity::subscription(TOPIC, SUBSCRIPTION))).await;
        let sessions = deleting(SESSIONS.into());
        while let Some(left) = sessions.peek(1).await.unwrap().pop() {
            let session = sessions.accept_session(left.session_id().unwrap()).await.unwrap();
            empty(&session).await;
            session.close().await;
        }
        Self { client, _broker: None, _turn: Some(turn) }
    }

    /// Sends messages to the queue, and gives a receiver of it.
    pub async fn queue_with(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> Receiver {
        self.client.sender(QUEUE).send_all(messages).await.unwrap();
        self.client.receiver(QUEUE)
    }

    /// Sends messages to a session.
    pub async fn session_with(&self, id: &str, bodies: &[&str]) {
        let messages = bodies.iter().map(|body| Message::new(*body).with_session_id(id));
        self.client.sender(SESSIONS).send_all(messages).await.unwrap();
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
