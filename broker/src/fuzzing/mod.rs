//! The parsers of this crate, for a fuzzer. None may panic, hang or exhaust memory on any input.

#[cfg(test)]
mod tests;

use std::time::Duration;

use servicebus_amqp_proto::codec::{Item, encoded};
use servicebus_amqp_proto::frame::{
    self, AMQP_HEADER, Attach, Begin, Composite, Flow, Open, Role, SASL_HEADER, SaslInit, Source,
    Symbol, Target, Transfer, code,
};

use crate::clock::Clock;
use crate::entities::content::View;
use crate::entities::sections::Sections;
use crate::server::auth::Credentials;
use crate::server::{ConnectionId, Server, Settings};
use crate::{Message, Queue, Rights, Rule, Subscription, Topic};

/// The address of each link that is attached before the input, by handle, and whether it receives.
const LINKS: [(&str, bool); 10] = [
    ("q", false),
    ("q", true),
    ("t", false),
    ("s", true),
    ("q/$management", false),
    ("s/$management", false),
    ("t/Subscriptions/a/$management", false),
    ("$cbs", false),
    ("q/$management", true),
    ("$cbs", true),
];

const OPERATIONS: [&str; 14] = [
    "renew-lock",
    "update-disposition",
    "peek-message",
    "receive-by-sequence-number",
    "schedule-message",
    "cancel-scheduled-message",
    "batch-delete-messages",
    "renew-session-lock",
    "get-session-state",
    "set-session-state",
    "get-message-sessions",
    "add-rule",
    "remove-rule",
    "enumerate-rules",
];

/// What a client sends from its first byte on.
pub fn connection(bytes: &[u8]) {
    let mut peer = Peer::connect();
    peer.server.receive(peer.id, bytes);
    peer.finish();
}

/// Frame bodies on an open connection with links of every kind, each after a byte with its length.
pub fn frames(mut bytes: &[u8]) {
    let mut peer = Peer::attached();
    while let Some(&length) = bytes.split_off_first() {
        let (body, rest) = bytes.split_at(bytes.len().min(length.into()));
        let size = (body.len() as u32 + 8).to_be_bytes();
        peer.server.receive(peer.id, &[&size[..], &[2, 0, 0, 0], body].concat());
        bytes = rest;
    }
    peer.finish();
}

/// An encoded message, sent alone and as a batch, and then filtered and delivered.
pub fn message(bytes: &[u8]) {
    let mut peer = Peer::attached();
    for (handle, format) in [(0, 0), (2, 0), (0, 0x8001_3700)] {
        peer.transfer(handle, format, bytes);
    }
    peer.finish();
}

/// A byte that picks a `$management` operation and its entity, and then the request's body.
pub fn request(bytes: &[u8]) {
    let Some((&choice, body)) = bytes.split_first() else {
        return;
    };
    let operation = OPERATIONS[usize::from(choice) % OPERATIONS.len()];
    let request = encoded(|writer| {
        writer.descriptor(code::APPLICATION_PROPERTIES).map(|map| {
            map.string("operation").string(&format!("com.microsoft:{operation}"));
        });
        writer.descriptor(code::VALUE).raw(body);
    });
    let mut peer = Peer::attached();
    peer.transfer(4 + u32::from(choice / 16 % 3), 0, &request);
    peer.finish();
}

/// A SQL filter or action, which is also run on a message.
pub fn sql(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut server = server();
    let rules = [Rule::sql("r", &*text), Rule::sql("r", "1=1").action(&*text)];
    for (name, rule) in ["filter", "action"].into_iter().zip(rules) {
        let topic = Topic::new(name).subscription(Subscription::new("a").rule(rule));
        if server.namespace.add_topic(topic).is_ok() {
            seed(&mut server, name);
        }
    }
    check_messages(&server);
}

/// The bytes of a `Config.json`.
pub fn config(bytes: &[u8]) {
    let _ = crate::config::parse(bytes);
}

/// A shared access signature, or a SASL PLAIN response.
pub fn token(bytes: &[u8]) {
    let token = format!("SharedAccessSignature {}", String::from_utf8_lossy(bytes));
    let server = server();
    let _ = server.check_token(&token, Some("q"));
    let _ = server.check_plain(bytes);
}

/// A method, a space, a path with its query, a line break, and a body for the administration API.
#[cfg(feature = "admin")]
pub fn administration(bytes: &[u8]) {
    let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let body = bytes::Bytes::copy_from_slice(bytes.get(line.len() + 1..).unwrap_or_default());
    let mut words = line.splitn(2, |&byte| byte == b' ');
    let (method, uri) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let request = hyper::Request::builder().method(method).uri(uri).header("Authorization", "t");
    let Ok((mut head, ())) = request.body(()).map(hyper::Request::into_parts) else {
        return;
    };
    let mut peer = Peer::attached();
    peer.server.credentials.bearer_tokens.insert("t".to_owned(), i64::MAX);
    // Once as it is, and once as an update.
    for _ in 0..2 {
        peer.server.administer(head.clone(), Ok(body.clone()), false, |answer| {
            let (status, body) = (answer.status(), answer.body().as_bytes());
            assert!(!status.is_server_error());
            assert!(match status.is_success() {
                true => body.is_empty() || servicebus_message::atom::read(body).is_ok(),
                false => servicebus_message::atom::read_error(body).is_some(),
            });
        });
        head.headers.insert("if-match", hyper::header::HeaderValue::from_static("*"));
    }
    peer.finish();
}

fn credentials() -> Credentials {
    let mut credentials = Credentials::default();
    credentials.keys.insert("n".to_owned(), ("k".to_owned(), Rights::Manage));
    credentials
}

fn server() -> Server {
    let rule = Rule::sql("r", "n > 0 OR t LIKE 'a%' OR sys.Label = 'l'").action("SET n = n + 1");
    let topic = Topic::new("t").subscription(Subscription::new("a").rule(rule));
    let mut server = Server::new(Settings::default(), credentials(), Clock::real());
    let namespace = &mut server.namespace;
    namespace.add_queue(Queue::new("q").max_delivery_count(2)).expect("a valid queue");
    namespace.add_queue(Queue::new("s").requires_session()).expect("a valid queue");
    namespace.add_topic(topic).expect("a valid topic");
    for path in ["q", "q", "s", "s", "t"] {
        seed(&mut server, path);
    }
    server
}

fn seed(server: &mut Server, path: &str) {
    let message = Message::new("body").with_session_id("a").with_subject("l");
    let message = message.with_property("n", 1).with_property("t", "text").with_property("f", 0.5);
    let entity = server.namespace.find(path).expect("the entity was added");
    server.seed(entity, message.encode().expect("a valid message")).expect("a valid message");
}

/// Whatever the broker has taken in, it can hand out as a sound message.
fn check_messages(server: &Server) {
    let namespace = &server.namespace;
    for path in namespace.paths() {
        let entity = namespace.find(&path).and_then(|id| namespace.get(id));
        for message in entity.expect("a listed entity").store.browse(0, None) {
            let mut bytes = Vec::new();
            message.encode(View::Delivery, 0, &mut bytes);
            assert!(Sections::read(&bytes).is_ok());
        }
    }
}

struct Peer {
    server: Server,
    id: ConnectionId,
}

impl Peer {
    fn connect() -> Self {
        let mut server = server();
        let id = server.connect().id;
        Self { server, id }
    }

    fn attached() -> Self {
        let mut peer = Self::connect();
        peer.server.receive(peer.id, SASL_HEADER);
        let initial_response = Some(&b"\0n\0k"[..]);
        peer.frame(SaslInit { mechanism: Symbol("PLAIN"), initial_response, hostname: None }, &[]);
        peer.server.receive(peer.id, AMQP_HEADER);
        peer.frame(Open { max_frame_size: Some(512), ..Open::default() }, &[]);
        peer.frame(Begin { incoming_window: 100, ..Begin::default() }, &[]);
        for (handle, (address, receives)) in (0..).zip(LINKS) {
            peer.attach(handle, address, receives);
        }
        assert_eq!(peer.server.traffic().open_links, LINKS.len() as u64);
        peer
    }

    fn attach(&mut self, handle: u32, address: &str, receives: bool) {
        let session = encoded(|writer| {
            writer.map(|map| _ = map.symbol("com.microsoft:session-filter").string("a"));
        });
        let filter = if address == "s" { Item::first(&session) } else { Item::NULL };
        let source = Source { address: Some(address), filter, ..Source::default() }.to_bytes();
        let target = Target { address: Some(address), ..Target::default() }.to_bytes();
        let (source, target) = (Item::first(&source), Item::first(&target));
        let role = if receives { Role::Receiver } else { Role::Sender };
        let name = &handle.to_string();
        self.frame(Attach { name, handle, role, source, target, ..Attach::default() }, &[]);
        if receives {
            let (handle, link_credit) = (Some(handle), Some(3));
            self.frame(Flow { incoming_window: 100, handle, link_credit, ..Flow::default() }, &[]);
        }
    }

    fn transfer(&mut self, handle: u32, format: u32, payload: &[u8]) {
        let (delivery_id, message_format) = (Some(0), Some(format));
        self.frame(
            Transfer { handle, delivery_id, message_format, ..Transfer::default() },
            payload,
        );
    }

    fn frame<'a>(&mut self, performative: impl Composite<'a>, payload: &[u8]) {
        let mut bytes = Vec::new();
        frame::write_with(&mut bytes, 0, &performative, |bytes| bytes.extend(payload));
        self.server.receive(self.id, &bytes);
    }

    /// Runs every timer, and checks that the connection leaves nothing behind.
    fn finish(mut self) {
        self.server.dispatch();
        check_messages(&self.server);
        self.server.fast_forward(Duration::from_secs(3600));
        self.server.disconnect(self.id);
        let traffic = self.server.traffic();
        assert_eq!((traffic.open_connections, traffic.open_links), (0, 0));
    }
}
