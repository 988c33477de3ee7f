//! What one release stores, every later one has to read.

use std::time::{Duration, SystemTime};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use servicebus_outbox::stored::{self, decode};
use servicebus_processor::unit_of_work::Effects;
use servicebus_processor::{Body, Entity, Error, HostedRelay, Message, Uuid, Value};

use crate::common::rig::{Rig, bodies, until};

fn encode(effects: &Effects) -> Result<Vec<u8>, Error> {
    stored::encode(&effects.sends, effects.session_state.as_ref())
}

fn with_everything() -> Effects {
    let values = [
        Value::Null,
        true.into(),
        1_u8.into(),
        2_u16.into(),
        3_u32.into(),
        4_u64.into(),
        (-1_i8).into(),
        (-2_i16).into(),
        (-3_i32).into(),
        (-4_i64).into(),
        0.5_f32.into(),
        0.25_f64.into(),
        Value::Decimal32([1; 4]),
        Value::Decimal64([2; 8]),
        Value::Decimal128([3; 16]),
        Value::Char('é'),
        Value::Timestamp(5),
        Uuid::from_u128(6).into(),
        Value::Binary(vec![0, 255].into()),
        "text".into(),
        Value::Symbol("symbol".into()),
        Value::DateTimeOffset(7),
        Value::TimeSpan(8),
        Value::Uri("urn:x".into()),
    ];
    let message = Message::new(Body::Value(Value::List(vec![1_i32.into()])))
        .with_message_id(Uuid::from_u128(9))
        .with_correlation_id(10_u64)
        .with_session_id("s")
        .with_partition_key("s")
        .with_subject("subject")
        .with_reply_to("replies")
        .with_scheduled_enqueue_time(SystemTime::UNIX_EPOCH + Duration::from_secs(11))
        .with_property("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")
        .with_property("tracestate", "a=b");
    let named = values.into_iter().enumerate();
    let message = named.fold(message, |it, (n, value)| it.with_property(n.to_string(), value));
    let sends = vec![(Entity::queue("a"), message), (Entity::topic("b/c"), Message::new("plain"))];
    Effects { sends, session_state: Some(Some("state".into())) }
}

#[test]
fn every_field_and_property_type_is_kept() {
    for session_state in [None, Some(None), Some(Some("".into()))] {
        let effects = Effects { session_state, ..with_everything() };
        let read = decode(encode(&effects).unwrap().into()).unwrap();
        assert_eq!((read.sends, read.session_state), (effects.sends, effects.session_state));
    }
    let hour = Duration::from_secs(3600);
    let sends = vec![("a".into(), Message::new("x").with_time_to_live(hour))];
    let read = decode(encode(&Effects { sends, session_state: None }).unwrap().into()).unwrap();
    assert_eq!(read.sends[0].1.time_to_live(), Some(hour));
}

/// The rows were worked out from the manual, without this crate.
#[tokio::test]
async fn rows_of_format_1_are_understood() {
    let rig = Rig::with(|builder| builder.accept_old_messages()).await;
    rig.execute(include_str!("format-1.sql")).await;
    let first_enqueued = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    let payment = Message::new("a")
        .with_message_id("copy")
        .with_property("replay-message-id", "copy")
        .with_property("replay-original-message-id", "a")
        .with_property("replay-original-sequence-number", 17_i64)
        .with_property("replay-original-enqueued-time", first_enqueued);
    rig.payments.send(payment).unwrap();
    rig.drain(rig.bookkeeper().atomic()).await;
    let relay = rig.app.outbox.relay(&rig.client);
    relay.start().await.unwrap();
    until(async || rig.rows("outbox").await == 0).await;
    assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["output".into(), "noted".into()], 0));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_row_is_refused_or_can_be_stored_again(at: prop::sample::Index, byte: u8, cut: bool) {
        let mut bytes = encode(&with_everything()).unwrap();
        let at = at.index(bytes.len());
        if cut { bytes.truncate(at) } else { bytes[at] = byte }
        if let Ok(again) = decode(bytes.into()).and_then(|effects| encode(&effects)) {
            prop_assert!(decode(again.into()).is_ok());
        }
    }
}
