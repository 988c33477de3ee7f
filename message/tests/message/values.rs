//! Seeded generators of values, and the same values in `serde_amqp`'s terms.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_amqp::Value as Theirs;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use servicebus_message::{Value, codec};
use uuid::Uuid;

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(512)
    }
}

pub fn encoded(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec::encode(value, &mut bytes);
    bytes
}

pub fn described(descriptor: impl Into<Value>, value: Value) -> Value {
    Value::Described(Box::new(descriptor.into()), Box::new(value))
}

/// Values that may be properties. Small numbers and long texts have encodings of their own.
pub fn simple() -> impl Strategy<Value = Value> {
    let long = || prop_oneof![-300..300i64, any::<i64>()];
    let text = || prop_oneof![".{0,8}", "[a-z]{254,257}"];
    prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::Bool),
        any::<u8>().prop_map(Value::U8),
        any::<u16>().prop_map(Value::U16),
        long().prop_map(|n| Value::U32(n.max(0) as u32)),
        long().prop_map(|n| Value::U64(n.max(0) as u64 * 2)),
        any::<i8>().prop_map(Value::I8),
        any::<i16>().prop_map(Value::I16),
        long().prop_map(|n| Value::I32(n as i32)),
        long().prop_map(Value::I64),
        any::<f32>().prop_map(Value::F32),
        any::<f64>().prop_map(Value::F64),
        any::<[u8; 4]>().prop_map(Value::Decimal32),
        any::<[u8; 8]>().prop_map(Value::Decimal64),
        any::<[u8; 16]>().prop_map(Value::Decimal128),
        any::<char>().prop_map(Value::Char),
        long().prop_map(Value::Timestamp),
        any::<u128>().prop_map(|n| Uuid::from_u128(n).into()),
        vec(any::<u8>(), 0..300).prop_map(Value::from),
        text().prop_map(Value::String),
        "[a-z:-]{0,260}".prop_map(Value::Symbol),
        long().prop_map(Value::DateTimeOffset),
        long().prop_map(Value::TimeSpan),
        text().prop_map(Value::Uri),
    ]
}

/// What `serde_amqp` can handle too: no empty or compound arrays, and no map key twice.
pub fn portable() -> impl Strategy<Value = Value> {
    let array = prop_oneof![
        vec(any::<i64>().prop_map(Value::I64), 1..40),
        vec(any::<u128>().prop_map(|n| Uuid::from_u128(n).into()), 1..20),
        vec(any::<i64>().prop_map(Value::Timestamp), 1..4),
        vec("[a-z]{1,9}".prop_map(Value::Symbol), 1..4),
    ];
    let leaf = prop_oneof![9 => simple(), 1 => array.prop_map(Value::Array)];
    leaf.prop_recursive(4, 24, 4, |inner| {
        let keyed = |(index, value): (usize, Value)| (index.to_string().into(), value);
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::List),
            vec(inner.clone(), 0..4).prop_map(move |values| {
                Value::Map(values.into_iter().enumerate().map(keyed).collect())
            }),
            (any::<u64>(), inner).prop_map(|(code, value)| described(code, value)),
        ]
    })
}

pub fn any_value() -> impl Strategy<Value = Value> {
    portable().prop_recursive(2, 8, 3, |inner| {
        prop_oneof![
            (inner.clone(), 0..3usize).prop_map(|(value, n)| Value::Array(vec![value; n])),
            vec((inner.clone(), inner), 0..3).prop_map(Value::Map),
        ]
    })
}

pub fn theirs(value: &Value) -> Theirs {
    let describe = |descriptor, value| Theirs::Described(Box::new(Described { descriptor, value }));
    let named = |name: &str, value| describe(Descriptor::Name(name.into()), value);
    match value.clone() {
        Value::Null => Theirs::Null,
        Value::Bool(it) => Theirs::Bool(it),
        Value::U8(it) => Theirs::Ubyte(it),
        Value::U16(it) => Theirs::Ushort(it),
        Value::U32(it) => Theirs::Uint(it),
        Value::U64(it) => Theirs::Ulong(it),
        Value::I8(it) => Theirs::Byte(it),
        Value::I16(it) => Theirs::Short(it),
        Value::I32(it) => Theirs::Int(it),
        Value::I64(it) => Theirs::Long(it),
        Value::F32(it) => Theirs::Float(it.into()),
        Value::F64(it) => Theirs::Double(it.into()),
        Value::Decimal32(it) => Theirs::Decimal32(it.into()),
        Value::Decimal64(it) => Theirs::Decimal64(it.into()),
        Value::Decimal128(it) => Theirs::Decimal128(it.into()),
        Value::Char(it) => Theirs::Char(it),
        Value::Timestamp(it) => Theirs::Timestamp(it.into()),
        Value::Uuid(it) => Theirs::Uuid(it.into_bytes().into()),
        Value::Binary(it) => Theirs::Binary(it.to_vec().into()),
        Value::String(it) => Theirs::String(it),
        Value::Symbol(it) => Theirs::Symbol(it.into()),
        Value::DateTimeOffset(it) => named("com.microsoft:datetime-offset", Theirs::Long(it)),
        Value::TimeSpan(it) => named("com.microsoft:timespan", Theirs::Long(it)),
        Value::Uri(it) => named("com.microsoft:uri", Theirs::String(it)),
        Value::List(it) => Theirs::List(it.iter().map(theirs).collect()),
        Value::Array(it) => Theirs::Array(it.iter().map(theirs).collect::<Vec<_>>().into()),
        Value::Map(it) => Theirs::Map(it.iter().map(|(k, v)| (theirs(k), theirs(v))).collect()),
        Value::Described(code, it) => match *code {
            Value::U64(code) => describe(Descriptor::Code(code), theirs(&it)),
            other => panic!("{other:?} is not generated as a descriptor"),
        },
        other => panic!("{other:?} is not generated"),
    }
}
