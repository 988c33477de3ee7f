//! Transactions, with the frames that Microsoft's .NET and Java SDKs send.

mod across;
mod endings;
mod partitions;
mod sending;
mod settling;

use servicebus_broker::{Broker, Message, Queue, Topic, Value};

use crate::paused::Paused;
use crate::peer::*;
use crate::wire::*;

const NOT_ALLOWED: &str = "amqp:not-allowed";
const ROLLED_BACK: &str = "amqp:transaction:rollback";
const UNKNOWN: &str = "amqp:transaction:unknown-id";
const LOCK_LOST: &str = "com.microsoft:message-lock-lost";
const SESSION_LOST: &str = "com.microsoft:session-lock-lost";

/// The queues `a` and `b`, the queue `s` with sessions, and the topic `t` with `x` and `y`.
fn namespace() -> Paused {
    let builder = Broker::builder().queue("a").queue("b").queue(Queue::new("s").requires_session());
    Paused::start(builder.topic(Topic::new("t").subscription("x").subscription("y")))
}

fn bodies(broker: &Broker, path: &str) -> Vec<String> {
    crate::bodies(&broker.entity(path).unwrap())
}

/// Puts a message into an entity. It has the session `1`, which most entities ignore.
fn seed(broker: &Broker, path: &str, body: &str) {
    broker.entity(path).unwrap().send(in_session(body, "1")).unwrap();
}

fn in_session(body: &str, session: &str) -> Message {
    Message::new(body).with_session_id(session)
}

fn coordinator() -> Attach {
    Attach { target: composite![COORDINATOR], ..Attach::sender("") }
}

/// A peer whose senders reach their entities directly, since a sender came before its coordinator.
fn ordinary(broker: &Paused) -> (Peer, Link) {
    let mut peer = Peer::connect(broker);
    peer.sender("b");
    let coordinator = peer.attach(coordinator()).unwrap();
    (peer, coordinator)
}

/// A peer that attaches its coordinator first, and so asks for send-via.
fn cross_entity(broker: &Paused) -> (Peer, Link) {
    let mut peer = Peer::connect(broker);
    let coordinator = peer.attach(coordinator()).unwrap();
    (peer, coordinator)
}

fn control(body: Value) -> Vec<u8> {
    encode(&described(0x77, body))
}

impl Peer {
    fn declare(&mut self, coordinator: &Link) -> Answer<Value> {
        let id = self.start_transfer(coordinator, 0, false, &control(composite![DECLARE]));
        let answer = self.outcome(true, &id.into())?;
        assert_eq!(answer.code(), DECLARED);
        Ok(answer.field(0).clone())
    }

    /// Declares a transaction, and puts all that follows into it.
    fn begin(&mut self, coordinator: &Link) -> Value {
        let id = self.declare(coordinator).unwrap();
        self.transaction.insert(id).clone()
    }

    fn discharge(&mut self, coordinator: &Link, id: Value, fail: bool) -> Answer<()> {
        self.transaction = None;
        self.transfer(coordinator, 0, &control(composite![DISCHARGE, id, fail]))
    }

    fn commit(&mut self, coordinator: &Link) -> Answer<()> {
        self.discharge(coordinator, self.transaction.clone().unwrap(), false)
    }

    fn roll_back(&mut self, coordinator: &Link) {
        self.discharge(coordinator, self.transaction.clone().unwrap(), true).unwrap();
    }

    /// Schedules a message for an hour after the broker's start, and gives its sequence number.
    fn schedule(&mut self, entity: &str, message: Message) -> Answer<Value> {
        let due = std::time::UNIX_EPOCH + crate::paused::START + crate::HOUR;
        let bytes = message.with_scheduled_enqueue_time(due).encode().unwrap();
        let body = map!["messages" => Value::List(vec![map!["message" => bytes]])];
        let reply = self.manage(entity, "schedule-message", body)?;
        Ok(reply.get("sequence-numbers").unwrap().as_slice().unwrap()[0].clone())
    }

    fn cancel(&mut self, entity: &str, number: &Value) -> Answer<()> {
        let body = map!["sequence-numbers" => array([number.clone()])];
        self.manage(entity, "cancel-scheduled-message", body).map(drop)
    }

    fn set_state(&mut self, state: &[u8]) -> Answer<()> {
        let body = map!["session-id" => "1", "session-state" => state.to_vec()];
        self.manage("s", "set-session-state", body).map(drop)
    }

    /// Attaches to `path`, or to its session `1` if it is `s`, and takes one message.
    fn take_from(&mut self, path: &str) -> (Link, Delivery) {
        let attach = if path == "s" { Attach::session(path, "1") } else { Attach::receiver(path) };
        let mut link = self.attach(attach).unwrap();
        let delivery = self.receive(&mut link);
        (link, delivery)
    }
}
