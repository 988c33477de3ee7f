//! Seeded inputs for the decoders: sound ones, and damaged ones.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use servicebus_message::{Value, codec};

const KEYS: &str = "lock-tokens disposition-status properties-to-modify from-sequence-number \
    message-count sequence-numbers receiver-settle-mode messages message enqueued-time-utc \
    session-id session-state last-updated-time skip top rule-name rule-description sql-filter \
    expression x-opt-scheduled-enqueue-time";
const SQL_WORDS: &str = "( ) ( ) n t f sys.Label [t] 1 0 -9223372036854775808 1e308 'a%' '' NULL \
    TRUE + - * / % = < , ; AND OR NOT IS IN LIKE ESCAPE EXISTS( p( newid() SET REMOVE";

#[cfg(feature = "admin")]
const ADMINISTRATION: [&str; 3] = [
    "GET /t/Subscriptions/a/rules?%24skip=0&$top=1&api-version=2021-05",
    "PUT /q\n<entry xmlns='http://www.w3.org/2005/Atom'><content><QueueDescription \
     xmlns='http://schemas.microsoft.com/netservices/2010/10/servicebus/connect'>\
     <LockDuration>PT1.5S</LockDuration><ForwardTo>sb://h/t</ForwardTo>\
     </QueueDescription></content></entry>",
    "DELETE /t%2Fsubscriptions/a/Rules/r",
];

fn words(text: &'static str) -> impl Strategy<Value = &'static str> {
    select(text.split_whitespace().collect::<Vec<_>>())
}

fn value() -> impl Strategy<Value = Value> {
    let extreme = || select(&[i64::MIN, -1, 0, 1, 2, i64::MAX]);
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (0..10_u32).prop_map(Value::from),
        any::<u32>().prop_map(Value::from),
        extreme().prop_map(Value::from),
        extreme().prop_map(Value::Timestamp),
        words("q s t a $cbs q/$management größe").prop_map(Value::from),
        any::<Vec<u8>>().prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 24, 6, |inner| {
        let items = prop::collection::vec(inner.clone(), 0..6);
        prop_oneof![
            items.clone().prop_map(Value::List),
            items.prop_map(Value::Array),
            map(inner.clone()),
            composite(0x1d..0x35, inner),
        ]
    })
}

fn map(value: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    let entry = (words(KEYS).prop_map(Value::from), value);
    prop::collection::vec(entry, 0..8).prop_map(Value::Map)
}

fn describe(code: u64, value: Value) -> Value {
    Value::Described(Box::new(code.into()), Box::new(value))
}

fn composite(
    codes: std::ops::Range<u64>,
    field: impl Strategy<Value = Value>,
) -> impl Strategy<Value = Value> {
    (codes, prop::collection::vec(field, 0..13))
        .prop_map(|(code, fields)| describe(code, Value::List(fields)))
}

fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec::encode(value, &mut bytes);
    bytes
}

/// Overwrites up to two bytes.
fn damaged(bytes: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    (bytes, prop::collection::vec(any::<(Index, u8)>(), 0..3)).prop_map(|(mut bytes, changes)| {
        for (place, byte) in changes {
            *place.get_mut(&mut bytes) = byte;
        }
        bytes
    })
}

fn performative() -> impl Strategy<Value = Vec<u8>> {
    let field = prop_oneof![4 => (0..10_u32).prop_map(Value::from), 1 => value()];
    damaged(composite(0x11..0x18, field).prop_map(|value| encode(&value)))
}

fn message() -> impl Strategy<Value = Vec<u8>> {
    let sections = [
        composite(0x70..0x71, value()).boxed(),
        map(value()).prop_map(|map| describe(0x71, map)).boxed(),
        map(value()).prop_map(|map| describe(0x72, map)).boxed(),
        composite(0x73..0x74, value()).boxed(),
        map(value()).prop_map(|map| describe(0x74, map)).boxed(),
        value().prop_map(|body| describe(0x77, body)).boxed(),
    ];
    damaged(sections.prop_map(|sections| sections.iter().flat_map(encode).collect()))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_frames_leave_the_broker_sound(bodies in prop::collection::vec(performative(), 1..6)) {
        let with_length = |body: &Vec<u8>| [&[body.len() as u8][..], body].concat();
        super::frames(&bodies.iter().flat_map(with_length).collect::<Vec<u8>>());
    }

    #[test]
    fn any_message_is_refused_or_can_be_delivered(bytes in message()) {
        super::message(&bytes);
    }

    #[test]
    fn any_request_leaves_the_broker_sound(choice: u8, body in map(value())) {
        super::request(&[&[choice][..], &encode(&body)].concat());
    }

    #[test]
    fn transactions_in_any_order_are_all_or_nothing(steps in prop::collection::vec(any::<u8>(), 80)) {
        super::transactions(&steps);
    }

    #[test]
    fn any_sql_is_refused_or_runs(words in prop::collection::vec(words(SQL_WORDS), 1..8)) {
        super::sql(words.join(" ").as_bytes());
    }

    #[test]
    #[cfg(feature = "admin")]
    fn any_administration_request_gets_an_answer_that_can_be_read(
        bytes in damaged(select(&ADMINISTRATION).prop_map(str::as_bytes).prop_map(Vec::from))
    ) {
        super::administration(&bytes);
    }

    #[test]
    fn a_damaged_configuration_is_read_or_names_a_line(
        bytes in damaged(Just(include_bytes!("../../tests/broker/Config.json").to_vec()))
    ) {
        if let Err(error) = crate::config::parse(&bytes) {
            prop_assert!(error.to_string().starts_with("line "), "{error}");
        }
    }
}
