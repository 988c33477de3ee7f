use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use servicebus_message::codec::{self, MAX_DEPTH};
use servicebus_message::{Error, ErrorKind, Value};

use crate::values::{any_value, encoded, portable, seeded, theirs};

fn decoded(mut bytes: &[u8]) -> Result<Value, Error> {
    let value = codec::decode(&mut bytes)?;
    assert!(bytes.is_empty(), "bytes are left over");
    Ok(value)
}

fn refusal(mut bytes: &[u8]) -> String {
    let error = Error::from(codec::decode(&mut bytes).unwrap_err());
    assert_eq!(error.kind(), ErrorKind::InvalidEncoding);
    error.to_string()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_value_survives_its_encoding(value in any_value()) {
        prop_assert_eq!(decoded(&encoded(&value)).unwrap(), value);
    }

    #[test]
    fn serde_amqp_reads_what_we_write(value in portable()) {
        let read: serde_amqp::Value = serde_amqp::from_slice(&encoded(&value)).unwrap();
        prop_assert_eq!(read, theirs(&value));
    }

    #[test]
    fn we_read_what_serde_amqp_writes(value in portable()) {
        let written = serde_amqp::to_vec(&theirs(&value)).unwrap();
        prop_assert_eq!(decoded(&written).unwrap(), value);
    }

    #[test]
    fn a_value_that_is_cut_short_is_refused(value in any_value(), cut: Index) {
        let bytes = encoded(&value);
        prop_assert!(refusal(&bytes[..cut.index(bytes.len())]).contains("cut short"));
    }

    #[test]
    fn damaged_bytes_are_refused_or_give_a_value_that_can_be_sent_on(
        value in any_value(),
        damage in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut bytes = encoded(&value);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        if let Ok(value) = codec::decode(&mut &bytes[..]) {
            // Compared as bytes, since the damage may have made a NaN.
            let again = encoded(&value);
            prop_assert_eq!(encoded(&decoded(&again).unwrap()), again);
        }
    }
}

#[test]
fn values_nest_up_to_the_limit_and_no_deeper() {
    let nested = |depth| (0..depth).fold(Value::Null, |inner, _| Value::List(vec![inner]));
    assert_eq!(decoded(&encoded(&nested(MAX_DEPTH))).unwrap(), nested(MAX_DEPTH));
    assert!(refusal(&encoded(&nested(MAX_DEPTH + 1))).contains("32 deep"));
}

#[test]
fn endless_descriptors_are_refused_without_exhausting_the_stack() {
    assert!(refusal(&[0; 1 << 20]).contains("32 deep"));
    assert!(refusal(&[0, 0x44].repeat(1 << 19)).contains("32 deep"));
}

#[test]
fn declared_sizes_and_counts_are_not_trusted() {
    let binary_of_4_gib = [0xb0, 0xff, 0xff, 0xff, 0xff, 1];
    let list_of_billions = [0xd0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x40];
    let array_of_billions_of_nulls = [0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x40];
    assert!(refusal(&binary_of_4_gib).contains("cut short"));
    assert!(refusal(&list_of_billions).contains("cut short"));
    assert!(refusal(&array_of_billions_of_nulls).contains("expands"));
}

#[test]
fn a_refusal_names_the_fault() {
    assert!(refusal(&[0x99]).contains("0x99"));
    assert!(refusal(&[0xc1, 2, 1, 0x40]).contains("key without a value"));
}

#[test]
fn an_empty_array_may_name_its_element_type_or_not() {
    let in_a_list = [0xc0, 9, 3, 0xe0, 2, 0, 0x98, 0xe0, 1, 0, 0x41];
    let empty = Value::Array(Vec::new());
    let expected = Value::List(vec![empty.clone(), empty, true.into()]);
    assert_eq!(decoded(&in_a_list).unwrap(), expected);
}

#[test]
fn an_array_of_maps_is_read() {
    let two_maps = [0xe0, 11, 2, 0xc1, 6, 2, 0xa3, 1, b'n', 0x54, 7, 1, 0];
    let first = Value::Map(vec![(Value::Symbol("n".into()), 7.into())]);
    let expected = Value::Array(vec![first, Value::Map(Vec::new())]);
    assert_eq!(decoded(&two_maps).unwrap(), expected);
}

#[test]
fn an_array_of_mixed_types_goes_as_a_list() {
    let mixed = vec![1.into(), "two".into()];
    let bytes = encoded(&Value::Array(mixed.clone()));
    assert_eq!(decoded(&bytes).unwrap(), Value::List(mixed));
}

#[test]
fn text_that_is_not_unicode_gets_replacement_characters() {
    assert_eq!(decoded(&[0xa1, 2, b'a', 0xff]).unwrap(), "a\u{fffd}".into());
    assert_eq!(decoded(&[0x73, 0, 0, 0xd8, 0]).unwrap(), '\u{fffd}'.into());
}
