use std::time::{Duration, UNIX_EPOCH};

use fe2o3_amqp_types::messaging::message::__private::Deserializable;
use fe2o3_amqp_types::messaging::{self as amqp, Data, MessageId};
use fe2o3_amqp_types::primitives::SimpleValue;
use proptest::collection::vec;
use proptest::prelude::*;
use servicebus_message::{Body, ErrorKind, Message, ReceivedMessage, Value};
use uuid::Uuid;

use crate::values::{any_value, seeded, simple};

fn arrived(message: &Message) -> ReceivedMessage {
    ReceivedMessage::delivered(message.encode().unwrap(), None).unwrap()
}

fn any_body() -> impl Strategy<Value = Body> {
    prop_oneof![
        vec(any::<u8>(), 0..300).prop_map(Body::from),
        any_value().prop_map(Body::Value),
        vec(vec(any_value(), 0..3), 1..3).prop_map(Body::Sequence),
    ]
}

fn any_id() -> impl Strategy<Value = Value> {
    prop_oneof![
        Just(Value::Null),
        ".{0,20}".prop_map(Value::String),
        any::<u64>().prop_map(Value::U64),
        any::<u128>().prop_map(|n| Uuid::from_u128(n).into()),
        vec(any::<u8>(), 0..20).prop_map(Value::from),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_arrives_as_it_was_sent(
        body in any_body(),
        ids in [any_id(), any_id()],
        properties in vec((".{0,8}", simple()), 0..5),
    ) {
        let [message_id, correlation_id] = ids;
        let mut sent = Message::new(body).with_message_id(message_id).with_correlation_id(correlation_id);
        *sent.properties_mut() = properties.into_iter().collect();
        prop_assert_eq!(Message::from(arrived(&sent)), sent);
    }
}

#[test]
fn fe2o3_finds_each_field_in_its_place() {
    let message = Message::new("body")
        .with_message_id("id")
        .with_correlation_id(7u64)
        .with_session_id("session")
        .with_reply_to_session_id("reply session")
        .with_subject("subject")
        .with_content_type("text/plain")
        .with_content_encoding("identity")
        .with_to("to")
        .with_reply_to("reply to")
        .with_time_to_live(Duration::from_secs(90))
        .with_scheduled_enqueue_time(UNIX_EPOCH + Duration::from_secs(5))
        .with_property("table", 4u8);
    let Deserializable::<amqp::Message<Data>>(read) =
        serde_amqp::from_slice(&message.encode().unwrap()).unwrap();

    let fields = read.properties.unwrap();
    let created = fields.creation_time.clone().unwrap();
    let expected = amqp::Properties::builder()
        .message_id(MessageId::String("id".into()))
        .correlation_id(MessageId::Ulong(7))
        .group_id("session".to_owned())
        .reply_to_group_id("reply session".to_owned())
        .subject("subject")
        .content_type("text/plain")
        .content_encoding("identity")
        .to("to")
        .reply_to("reply to")
        .absolute_expiry_time(Some((created.milliseconds() + 90_000).into()))
        .creation_time(created);
    assert_eq!(fields, expected.build());
    assert_eq!(read.header.unwrap().ttl, Some(90_000));
    let scheduled = serde_amqp::Value::Timestamp(5000.into());
    let annotations =
        amqp::MessageAnnotations::builder().insert("x-opt-scheduled-enqueue-time", scheduled);
    assert_eq!(read.message_annotations, Some(annotations.build()));
    let properties = read.application_properties.unwrap();
    assert_eq!(properties.get("table"), Some(&SimpleValue::Ubyte(4)));
    assert_eq!(&read.body.0[..], b"body");
}

#[test]
fn a_time_to_live_too_long_for_the_header_arrives_whole() {
    let a_year = Duration::from_secs(365 * 24 * 60 * 60);
    let message = Message::new("").with_time_to_live(a_year);
    assert_eq!(arrived(&message).time_to_live(), Some(a_year));
    let for_ever = Message::new("").with_time_to_live(Duration::MAX);
    assert!(arrived(&for_ever).time_to_live().unwrap() > a_year * 7000);
}

#[test]
fn json_sets_the_content_type_and_comes_back() {
    let received = arrived(&Message::json(&("tea", 2)).unwrap());
    assert_eq!(received.content_type(), Some("application/json"));
    assert_eq!(received.json::<(&str, u8)>().unwrap(), ("tea", 2));
}

#[test]
fn what_service_bus_would_refuse_is_refused_with_its_name() {
    let (blank, long) = (Message::default, || "é".repeat(129));
    let cases = [
        (blank().with_message_id(long()), "message id is longer than 128"),
        (blank().with_session_id(long()), "session id is longer than 128"),
        (blank().with_partition_key(long()), "partition key is longer than 128"),
        (blank().with_session_id("a").with_partition_key("b"), "is not the session id"),
        (blank().with_property("tags", Value::List(vec![])), "\"tags\" is a list"),
    ];
    for (message, fault) in cases {
        let error = message.encode().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains(fault), "{error}");
    }
    blank().with_message_id("é".repeat(128)).encode().unwrap();
}

#[test]
fn a_body_is_refused_at_the_very_depth_that_a_receiver_would_refuse() {
    let nested = |depth| (0..depth).fold(Value::Null, |inner, _| Value::List(vec![inner]));
    let deepest = Body::Value(nested(31));
    assert_eq!(*arrived(&Message::new(deepest.clone())).body(), deepest);
    let error = Message::new(Body::Value(nested(32))).encode().unwrap_err();
    assert!(error.to_string().contains("32 deep"), "{error}");
}

#[test]
fn an_array_is_refused_at_the_very_size_that_a_receiver_would_refuse() {
    let nulls = |count| Value::Array(vec![Value::Null; count]);
    let largest = Body::Value(nulls(1 << 18));
    assert!(*arrived(&Message::new(largest.clone())).body() == largest);

    let too_many = || nulls((1 << 18) + 1);
    let described = Value::Described(Box::new(1_u64.into()), Box::new(too_many()));
    let mut annotated = Message::new("");
    annotated.annotations_mut().insert("x", too_many());
    for message in [
        Message::new(Body::Value(too_many())),
        Message::new(Body::Sequence(vec![vec![too_many()]])),
        Message::new("").with_property("x", described),
        annotated,
    ] {
        let error = message.encode().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("an array expands"), "{error}");
    }
}

#[test]
fn a_copys_partition_key_follows_its_new_session() {
    let received = arrived(&Message::new("step").with_session_id("a").with_partition_key("a"));
    let copy = arrived(&Message::from(&received).with_session_id("b"));
    assert_eq!(copy.session_id(), Some("b"));
    assert!(copy.partition_key().is_none_or(|key| key == "b"));
}
