use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use servicebus_broker::{Broker, Message, Rights, Value};
use servicebus_message::Body;

use crate::peer::*;
use crate::wire::*;
use crate::{HOUR, start, with_queue};

pub const SAS: &str = "servicebus.windows.net:sastoken";
pub const ROOT: (&str, &str) = ("RootManageSharedAccessKey", "SAS_KEY_VALUE");
pub const UNAUTHORIZED: &str = "amqp:unauthorized-access";

pub fn sign((name, key): (&str, &str), path: &str, expiry: SystemTime) -> String {
    let escape = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let resource = escape(&format!("sb://localhost/{path}"));
    let expiry = expiry.duration_since(UNIX_EPOCH).unwrap().as_secs();
    let mut mac = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes()).unwrap();
    mac.update(format!("{resource}\n{expiry}").as_bytes());
    let signature = base64::engine::general_purpose::STANDARD.encode(mac.finalize().into_bytes());
    format!("SharedAccessSignature skn={name}&se={expiry}&sig={}&sr={resource}", escape(&signature))
}

pub fn put(peer: &mut Peer, kind: &str, path: &str, token: &str) -> i32 {
    let request = Message::new(Body::Value(token.into()))
        .with_property("operation", "put-token")
        .with_property("type", kind)
        .with_property("name", format!("amqps://localhost:5671/{path}"));
    match peer.exchange("$cbs", request).unwrap().property("status-code") {
        Some(&Value::I32(status)) => status,
        other => panic!("the status is {other:?}"),
    }
}

fn anonymous(broker: &Broker) -> Peer {
    Peer::with_sasl(broker, "ANONYMOUS", b"")
}

#[test]
fn a_token_needs_the_right_signature_audience_and_expiry() {
    let (broker, _queue) = with_queue("orders");
    let mut peer = anonymous(&broker);
    let (later, earlier) = (SystemTime::now() + HOUR, SystemTime::now() - HOUR);
    for token in [
        sign((ROOT.0, "another key"), "orders", later),
        sign(("Unknown", ROOT.1), "orders", later),
        sign(ROOT, "order", later),
        sign(ROOT, "orders", earlier),
        "SharedAccessSignature sr=".to_owned(),
    ] {
        assert_eq!(put(&mut peer, SAS, "orders", &token), 401, "{token}");
    }
    assert_eq!(peer.attach(Attach::sender("orders")).unwrap_err(), UNAUTHORIZED);
    assert_eq!(put(&mut peer, SAS, "orders", &sign(ROOT, "", later)), 202);
    peer.sender("orders");
}

#[test]
fn a_signature_made_by_another_implementation_is_accepted() {
    let broker = start(Broker::builder().shared_access_key("name", "c2VjcmV0", Rights::Send));
    broker.set_clock_behind(UNIX_EPOCH.elapsed().unwrap() - Duration::from_secs(1_600_000_000));
    let token = "SharedAccessSignature sr=sb%3A%2F%2Fcontoso.servicebus.windows.net%2Forders\
                 &sig=WqKahrHKbLfNqB%2FExLHTo1P8YZJDlkTfNIqlDF0z0QI%3D&se=1700000000&skn=name";
    for kind in [SAS, "jwt"] {
        assert_eq!(put(&mut anonymous(&broker), kind, "orders", token), 202);
    }
}

#[test]
fn a_token_covers_what_lies_beneath_its_audience_with_its_keys_rights() {
    let builder = Broker::builder().queue("orders").queue("orders2");
    let broker = start(builder.shared_access_key("listener", "key", Rights::Listen));
    let mut peer = anonymous(&broker);
    put(&mut peer, SAS, "Orders", &sign(("listener", "key"), "", SystemTime::now() + HOUR));
    peer.receiver("orders");
    peer.receiver("orders/$DeadLetterQueue");
    for attach in [Attach::sender("orders"), Attach::receiver("orders2")] {
        assert_eq!(peer.attach(attach).unwrap_err(), UNAUTHORIZED);
    }
    assert_eq!(peer.manage("orders", "schedule-message", map![]), refused(UNAUTHORIZED));
}

#[test]
fn a_link_is_detached_when_its_token_expires_unless_a_new_one_came() {
    let (broker, _queue) = with_queue("stale");
    broker.add_queue("fresh").unwrap();
    let mut peer = anonymous(&broker);
    let [stale, fresh] = ["stale", "fresh"].map(|path| {
        put(&mut peer, SAS, path, &sign(ROOT, path, SystemTime::now() + HOUR));
        peer.sender(path)
    });
    put(&mut peer, SAS, "fresh", &sign(ROOT, "fresh", SystemTime::now() + 3 * HOUR));
    broker.fast_forward(2 * HOUR);
    assert_eq!(peer.detached(&stale), UNAUTHORIZED);
    assert_eq!(peer.send(&fresh, "a"), Ok(()));
}

#[test]
fn a_token_that_is_made_after_a_jump_has_its_whole_life() {
    let (broker, _queue) = with_queue("q");
    let in_an_hour = SystemTime::now() + HOUR;
    broker.accept_bearer_token("old", in_an_hour);
    broker.fast_forward(100 * HOUR);
    broker.accept_bearer_token("new", in_an_hour);
    let mut peer = anonymous(&broker);
    assert_eq!(["old", "new"].map(|token| put(&mut peer, "jwt", "q", token)), [401, 202]);
    assert_eq!(put(&mut peer, SAS, "q", &sign(ROOT, "q", in_an_hour - 2 * HOUR)), 401);
    assert_eq!(put(&mut peer, SAS, "q", &sign(ROOT, "q", in_an_hour)), 202);
    let link = peer.sender("q");
    broker.fast_forward(HOUR / 2);
    assert_eq!(peer.send(&link, "a"), Ok(()));
    broker.fast_forward(HOUR / 2);
    assert_eq!(peer.detached(&link), UNAUTHORIZED);
}

#[test]
fn only_a_registered_bearer_token_is_accepted() {
    let (broker, _queue) = with_queue("q");
    broker.accept_bearer_token("known", SystemTime::now() + HOUR);
    let mut peer = anonymous(&broker);
    assert_eq!(put(&mut peer, "jwt", "q", "unknown"), 401);
    assert_eq!(put(&mut peer, "amqp:jwt", "q", "known"), 400);
    assert_eq!(put(&mut peer, "jwt", "q", "known"), 202);
}

#[test]
fn a_wrong_password_ends_the_connection() {
    let (broker, _queue) = with_queue("q");
    let mut wire = Wire::connect(&broker);
    assert_eq!(wire.authenticate("PLAIN", b"\0RootManageSharedAccessKey\0wrong"), Value::U8(1));
    assert!(wire.read().is_none());
}

#[test]
fn a_connection_without_a_token_is_closed_after_20_seconds() {
    let (broker, _queue) = with_queue("q");
    let mut without_sasl = Peer::open(Wire::connect(&broker), composite![OPEN, "peer"], WINDOW);
    broker.fast_forward(Duration::from_secs(20));
    assert_eq!(without_sasl.closed(), UNAUTHORIZED);
}

#[test]
fn a_changed_key_refuses_new_tokens_and_leaves_accepted_ones() {
    let (broker, _queue) = with_queue("q");
    let (mut peer, later) = (anonymous(&broker), SystemTime::now() + HOUR);
    assert_eq!(put(&mut peer, SAS, "q", &sign(ROOT, "q", later)), 202);
    broker.set_shared_access_key(ROOT.0, "new", Rights::Manage);
    assert_eq!(put(&mut peer, SAS, "q", &sign(ROOT, "q", later)), 401);
    peer.sender("q");
    assert_eq!(put(&mut peer, SAS, "q", &sign((ROOT.0, "new"), "q", later)), 202);
    assert!(broker.remove_shared_access_key(ROOT.0));
    assert_eq!(put(&mut peer, SAS, "q", &sign((ROOT.0, "new"), "q", later)), 401);
}
