//! A client with one AMQP session, which does just what a test tells it to.

use std::collections::{HashMap, VecDeque};

use servicebus_broker::{Message, ReceivedMessage, Value};
use servicebus_message::Body;
use uuid::Uuid;

use crate::wire::*;

pub const SESSION_FILTER: &str = "com.microsoft:session-filter";
pub const WINDOW: u32 = 1 << 30;
const ROOT_KEY: &[u8] = b"\0RootManageSharedAccessKey\0SAS_KEY_VALUE";
pub const BATCH: u32 = 0x8001_3700;
const CHUNK: usize = 60_000;

/// Failure is the error's condition.
pub type Answer<T> = Result<T, String>;

/// The fields of an attach that tests vary.
#[derive(Clone)]
pub struct Attach {
    pub receives: bool,
    pub settle_modes: [Value; 2],
    pub source: Value,
    pub target: Value,
    pub properties: Value,
}

impl Attach {
    pub fn sender(address: &str) -> Self {
        Self {
            receives: false,
            settle_modes: [NULL, NULL],
            source: composite![SOURCE, "client"],
            target: composite![TARGET, address],
            properties: NULL,
        }
    }

    pub fn receiver(address: &str) -> Self {
        Self {
            receives: true,
            settle_modes: [0_u8.into(), 1_u8.into()],
            source: composite![SOURCE, address],
            target: composite![TARGET, "client"],
            properties: NULL,
        }
    }

    pub fn session(address: &str, id: impl Into<Value>) -> Self {
        let filter = map![symbol(SESSION_FILTER) => id];
        Self {
            source: composite![SOURCE, address, NULL, NULL, NULL, NULL, NULL, NULL, filter],
            ..Self::receiver(address)
        }
    }
}

#[derive(Debug)]
pub struct Link {
    pub handle: u32,
    /// The broker's attach.
    pub answer: Value,
    /// The deliveries taken so far.
    pub count: u32,
}

impl Link {
    pub fn session_id(&self) -> &Value {
        self.answer.field(5).field(7).get(SESSION_FILTER).unwrap()
    }
}

#[derive(Debug)]
pub struct Delivery {
    pub transfer: Value,
    pub bytes: Vec<u8>,
}

impl Delivery {
    pub fn token(&self) -> Uuid {
        Uuid::from_slice_le(self.transfer.field(2).as_bytes().unwrap()).unwrap()
    }

    pub fn message(&self) -> ReceivedMessage {
        ReceivedMessage::delivered(self.bytes.clone().into(), Some(self.token())).unwrap()
    }

    /// The body, and which delivery this is: `first#1`.
    pub fn label(&self) -> String {
        let message = self.message();
        format!("{}#{}", message.text().unwrap(), message.delivery_count())
    }
}

pub struct Peer {
    pub wire: Wire,
    /// Frames that came while another was awaited.
    pub unread: VecDeque<Frame>,
    /// The transaction that transfers and settlements are made in.
    pub transaction: Option<Value>,
    nodes: HashMap<String, (Link, Link)>,
    next_handle: u32,
    next_delivery: u32,
}

impl Peer {
    /// Connects with every right.
    pub fn connect(broker: &impl Dial) -> Self {
        Self::with_sasl(broker, "PLAIN", ROOT_KEY)
    }

    pub fn with_sasl(broker: &impl Dial, mechanism: &str, response: &[u8]) -> Self {
        let mut wire = Wire::connect(broker);
        assert_eq!(wire.authenticate(mechanism, response), Value::U8(0));
        Self::open(wire, composite![OPEN, "peer"], WINDOW)
    }

    pub fn with_limits(broker: &impl Dial, open: Value, window: u32) -> Self {
        let mut wire = Wire::connect(broker);
        wire.authenticate("PLAIN", ROOT_KEY);
        Self::open(wire, open, window)
    }

    pub fn open(mut wire: Wire, open: Value, window: u32) -> Self {
        assert_eq!(&wire.exchange_headers(AMQP), AMQP);
        wire.send(open);
        wire.expect(OPEN);
        wire.send(composite![BEGIN, NULL, 0_u32, window, WINDOW]);
        wire.expect(BEGIN);
        Self {
            wire,
            unread: VecDeque::new(),
            transaction: None,
            nodes: HashMap::new(),
            next_handle: 0,
            next_delivery: 0,
        }
    }

    /// The first frame of a kind that `is_meant` picks.
    pub fn find(&mut self, code: u64, is_meant: impl Fn(&Value) -> bool) -> Frame {
        let matches = |frame: &Frame| frame.body.code() == code && is_meant(&frame.body);
        if let Some(position) = self.unread.iter().position(matches) {
            return self.unread.remove(position).unwrap();
        }
        loop {
            match self.wire.read() {
                None => panic!("the connection ended after {:?}", self.unread.back()),
                Some(frame) if frame.body == NULL => {}
                Some(frame) if matches(&frame) => return frame,
                Some(frame) => self.unread.push_back(frame),
            }
        }
    }

    /// Waits until the broker has acted on all that was sent, and has answered it.
    pub fn catch_up(&mut self) {
        self.wire.send(composite![
            FLOW, 0_u32, WINDOW, 0_u32, WINDOW, NULL, NULL, NULL, NULL, NULL, true
        ]);
        self.find(FLOW, |flow| *flow.field(4) == NULL);
    }

    /// Whether a frame of this kind has come, or would have by now.
    pub fn has(&mut self, code: u64) -> bool {
        self.catch_up();
        self.unread.iter().any(|frame| frame.body.code() == code)
    }

    pub fn start_attach(&mut self, attach: Attach) -> u32 {
        let Attach {
            receives,
            settle_modes: [send_mode, receive_mode],
            source,
            target,
            properties,
        } = attach;
        let handle = self.next_handle;
        self.next_handle += 1;
        self.wire.send(composite![
            ATTACH,
            format!("link-{handle}"),
            handle,
            receives,
            send_mode,
            receive_mode,
            source,
            target,
            NULL,
            NULL,
            0_u32,
            NULL,
            NULL,
            NULL,
            properties
        ]);
        handle
    }

    pub fn finish_attach(&mut self, handle: u32) -> Answer<Link> {
        let name = Value::from(format!("link-{handle}"));
        let answer = self.find(ATTACH, |attach| *attach.field(0) == name).body;
        let is_refusal = *answer.field(5) == NULL && *answer.field(6) == NULL;
        let link = Link { handle, answer, count: 0 };
        if is_refusal { Err(self.detached(&link)) } else { Ok(link) }
    }

    pub fn attach(&mut self, attach: Attach) -> Answer<Link> {
        let handle = self.start_attach(attach);
        self.finish_attach(handle)
    }

    pub fn sender(&mut self, address: &str) -> Link {
        self.attach(Attach::sender(address)).unwrap()
    }

    pub fn receiver(&mut self, address: &str) -> Link {
        self.attach(Attach::receiver(address)).unwrap()
    }

    /// Waits for the broker's detach, answers it, and gives its condition.
    pub fn detached(&mut self, link: &Link) -> String {
        let detach = self.find(DETACH, |detach| detach.field(0) == link.answer.field(1)).body;
        assert_eq!(*detach.field(1), Value::Bool(true));
        self.wire.send(composite![DETACH, link.handle, true]);
        detach.field(2).condition()
    }

    pub fn detach(&mut self, link: Link) {
        self.wire.send(composite![DETACH, link.handle, true]);
        self.find(DETACH, |detach| detach.field(0) == link.answer.field(1));
    }

    /// Waits for the broker's close, and gives its condition.
    pub fn closed(&mut self) -> String {
        self.find(CLOSE, |_| true).body.field(0).condition()
    }

    pub fn flow(&mut self, link: &Link, credit: u32, drain: bool) {
        let (handle, count) = (link.handle, link.count);
        self.wire.send(composite![
            FLOW, 0_u32, WINDOW, 0_u32, WINDOW, handle, count, credit, NULL, drain
        ]);
    }

    pub fn delivery(&mut self, link: &mut Link) -> Delivery {
        let is_on_link = |transfer: &Value| transfer.field(0) == link.answer.field(1);
        let mut bytes = Vec::new();
        loop {
            let Frame { body: transfer, payload, .. } = self.find(TRANSFER, is_on_link);
            bytes.extend(payload);
            if *transfer.field(5) != Value::Bool(true) {
                link.count += 1;
                return Delivery { transfer, bytes };
            }
        }
    }

    pub fn receive(&mut self, link: &mut Link) -> Delivery {
        self.flow(link, 1, false);
        self.delivery(link)
    }

    /// Takes up to `credit` messages, without waiting for any.
    pub fn drain(&mut self, link: &mut Link, credit: u32) -> Vec<Delivery> {
        self.flow(link, credit, true);
        let handle = link.answer.field(1).clone();
        let answer =
            self.find(FLOW, |flow| *flow.field(4) == handle && *flow.field(8) == true.into());
        let is_waiting =
            |frame: &Frame| frame.body.code() == TRANSFER && *frame.body.field(0) == handle;
        let mut deliveries = Vec::new();
        while self.unread.iter().any(is_waiting) {
            deliveries.push(self.delivery(link));
        }
        link.count = answer.body.field(5).as_i64().unwrap() as u32;
        deliveries
    }

    pub fn start_transfer(&mut self, link: &Link, format: u32, settled: bool, bytes: &[u8]) -> u32 {
        let id = self.next_delivery;
        self.next_delivery += 1;
        let mut state = self.in_transaction(NULL);
        let mut chunks = bytes.chunks(CHUNK).peekable();
        while let Some(chunk) = chunks.next() {
            let (tag, more) = (id.to_be_bytes().to_vec(), chunks.peek().is_some());
            let transfer = encode(&composite![
                TRANSFER,
                link.handle,
                id,
                tag,
                format,
                settled,
                more,
                NULL,
                state
            ]);
            state = NULL;
            self.wire.write_body(0, &[&transfer, chunk].concat());
        }
        id
    }

    pub fn transfer(&mut self, link: &Link, format: u32, bytes: &[u8]) -> Answer<()> {
        let id = self.start_transfer(link, format, false, bytes);
        self.outcome(true, &id.into()).map(|outcome| assert_eq!(outcome.code(), ACCEPTED))
    }

    pub fn send(&mut self, link: &Link, message: impl Into<Message>) -> Answer<()> {
        self.transfer(link, 0, &message.into().encode().unwrap())
    }

    pub fn start_settlement(&mut self, delivery: &Delivery, outcome: Value) {
        let (id, outcome) = (delivery.transfer.field(1).clone(), self.in_transaction(outcome));
        self.wire.send(composite![DISPOSITION, true, id, NULL, false, outcome]);
    }

    pub fn finish_settlement(&mut self, delivery: &Delivery) -> Answer<Value> {
        self.outcome(false, delivery.transfer.field(1))
    }

    pub fn settle(&mut self, delivery: &Delivery, outcome: Value) -> Answer<Value> {
        self.start_settlement(delivery, outcome);
        self.finish_settlement(delivery)
    }

    pub fn complete(&mut self, delivery: &Delivery) -> Answer<()> {
        self.settle(delivery, composite![ACCEPTED]).map(drop)
    }

    pub fn abandon(&mut self, delivery: &Delivery) -> Answer<()> {
        self.settle(delivery, composite![MODIFIED]).map(drop)
    }

    fn in_transaction(&self, outcome: Value) -> Value {
        match &self.transaction {
            Some(id) => composite![TRANSACTIONAL_STATE, id.clone(), outcome],
            None => outcome,
        }
    }

    /// In a transaction, success has to be wrapped and failure bare, or Java's SDK misreads them.
    pub fn outcome(&mut self, from_receiver: bool, id: &Value) -> Answer<Value> {
        let is_meant =
            |answer: &Value| *answer.field(0) == from_receiver.into() && answer.field(1) == id;
        let answer = self.find(DISPOSITION, is_meant).body;
        let (is_settled, state) = (*answer.field(3) == true.into(), answer.field(4));
        let is_refusal = state.code() == REJECTED && *state.field(0) != NULL;
        assert_eq!(is_settled, from_receiver || is_refusal || self.transaction.is_none());
        match &self.transaction {
            _ if is_refusal => Err(state.field(0).condition()),
            Some(id) => {
                assert_eq!((state.code(), state.field(0)), (TRANSACTIONAL_STATE, id));
                Ok(state.field(1).clone())
            }
            None => Ok(state.clone()),
        }
    }

    /// Attaches the links that requests to `node` will use.
    pub fn open_node(&mut self, node: &str, requests: Attach, replies_from: &str) -> Answer<()> {
        let settled = |attach| Attach { settle_modes: [1_u8.into(), NULL], ..attach };
        let requests = self.attach(settled(requests))?;
        let replies = self.attach(settled(Attach::receiver(replies_from)))?;
        self.nodes.insert(node.to_owned(), (requests, replies));
        Ok(())
    }

    /// Sends a request to a node as .NET does, over links that are attached on first use.
    pub fn exchange(&mut self, node: &str, request: Message) -> Answer<ReceivedMessage> {
        if !self.nodes.contains_key(node) {
            self.open_node(node, Attach::sender(node), node)?;
        }
        let (requests, mut replies) = self.nodes.remove(node).unwrap();
        let request = request.with_reply_to("client").encode().unwrap();
        self.start_transfer(&requests, 0, true, &request);
        let reply = self.receive(&mut replies).message();
        self.nodes.insert(node.to_owned(), (requests, replies));
        Ok(reply)
    }

    /// Gives the body of the reply to a `$management` request.
    pub fn manage(&mut self, entity: &str, operation: &str, body: Value) -> Answer<Value> {
        let reply = self.exchange(&format!("{entity}/$management"), request(operation, body))?;
        match (reply.property("errorCondition"), reply.body()) {
            (Some(condition), _) => Err(condition.to_string()),
            (None, Body::Value(body)) => Ok(body.clone()),
            (None, other) => panic!("the reply's body is {other:?}"),
        }
    }

    pub fn renew(&mut self, entity: &str, delivery: &Delivery) -> Answer<Value> {
        self.manage(entity, "renew-lock", map!["lock-tokens" => array([delivery.token()])])
    }

    pub fn settle_by_token(&mut self, entity: &str, token: Uuid, status: &str) -> Answer<()> {
        let body = map!["lock-tokens" => array([token]), "disposition-status" => status];
        self.manage(entity, "update-disposition", body).map(drop)
    }
}

pub fn request(operation: &str, body: Value) -> Message {
    Message::new(Body::Value(body))
        .with_message_id("request")
        .with_property("operation", format!("com.microsoft:{operation}"))
}

pub fn batch(messages: impl IntoIterator<Item = Message>) -> Vec<u8> {
    let section = |message: Message| encode(&described(0x75, message.encode().unwrap().into()));
    messages.into_iter().flat_map(section).collect()
}

pub fn array(values: impl IntoIterator<Item = impl Into<Value>>) -> Value {
    Value::Array(values.into_iter().map(Into::into).collect())
}

/// The messages in the reply to a peek or to a receive by sequence number.
pub fn messages_in(reply: &Value) -> Vec<ReceivedMessage> {
    let entries = reply.get("messages").and_then(Value::as_slice).unwrap_or_default();
    let read = |entry: &Value| {
        ReceivedMessage::peeked(entry.get("message").unwrap().as_bytes().unwrap().clone())
    };
    entries.iter().map(|entry| read(entry).unwrap()).collect()
}

pub fn labels(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(Delivery::label).collect()
}

pub fn refused<T>(condition: &str) -> Answer<T> {
    Err(condition.to_owned())
}
