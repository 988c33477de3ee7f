//! The line format. `format-1.jsonl` stands for the files that people have kept: never change it.

use std::time::{Duration, UNIX_EPOCH};

use servicebus_message::{Body, Message, ReceivedMessage, Value};
use servicebus_operations::line::{Lines, line, parse};

pub const KEPT: &str = include_str!("format-1.jsonl");

/// .NET's last moment is kept as a number, and written as a date.
pub fn as_written_now(kept: &str) -> String {
    kept.replace("3155378975999999999", "9999-12-31T23:59:59.9999999Z")
}

fn message(line: &str) -> Message {
    parse(line).unwrap().message
}

fn kept(index: usize) -> Message {
    message(KEPT.lines().nth(index).unwrap())
}

fn value(json: &str) -> Result<Value, String> {
    let parsed = parse(&format!(r#"{{"body":"","properties":{{"p":{json}}}}}"#))?;
    Ok(parsed.message.property("p").unwrap().clone())
}

#[test]
fn kept_lines_are_written_again_exactly() {
    for kept in KEPT.lines() {
        let parsed = parse(kept).unwrap();
        assert_eq!(parsed.unknown, [""; 0]);
        let received = ReceivedMessage::delivered(parsed.message.encode().unwrap(), None).unwrap();
        assert_eq!(line(&received), as_written_now(kept));
    }
}

#[test]
fn kept_fields_and_bodies_keep_their_meaning() {
    let mut expected = Message::new("two \"café\"\n\u{2028}")
        .with_message_id("order-17")
        .with_correlation_id("c")
        .with_session_id("s")
        .with_reply_to_session_id("rs")
        .with_subject("order")
        .with_content_type("text/plain")
        .with_content_encoding("identity")
        .with_to("bar")
        .with_reply_to("receipts")
        .with_partition_key("s")
        .with_time_to_live(Duration::from_secs(90))
        .with_scheduled_enqueue_time(UNIX_EPOCH + Duration::from_millis(1_580_472_000_500));
    expected.annotations_mut().insert("x-opt-via-partition-key", "v");
    assert_eq!(kept(0), expected);

    let id = uuid::Uuid::from_u128(0x00112233_4455_6677_8899_aabbccddeeff);
    let binary = Message::new(vec![0, 0xff, 0x1b]);
    assert_eq!(kept(1), binary.with_message_id(id).with_correlation_id(u64::MAX));

    let map = Value::Map(vec![
        (Value::I64(1), Value::List(vec![true.into(), Value::Null])),
        ("a".into(), Value::Array(vec![Value::I32(1), Value::I32(2)])),
    ]);
    assert_eq!(*kept(3).body(), Body::Value(map));
    assert_eq!(*kept(4).body(), Body::Value(Value::Null));
    assert_eq!(*kept(5).body(), Body::Sequence(vec![vec![Value::I64(1), "a".into()], vec![]]));
}

#[test]
fn kept_properties_keep_their_types() {
    let message = kept(2);
    let values: Vec<_> = message.properties().iter().map(|(_, value)| value).collect();
    let expected = [
        Value::Null,
        Value::Bool(true),
        Value::String("\u{1b}\u{9b}".into()),
        Value::I64(-9_007_199_254_740_991),
        Value::I64(i64::MIN),
        Value::U8(u8::MAX),
        Value::U16(u16::MAX),
        Value::U32(u32::MAX),
        Value::U64(1),
        Value::I8(i8::MIN),
        Value::I16(i16::MIN),
        Value::I32(4),
        Value::F32(0.1),
        Value::F64(1.0),
        Value::F64(5e-324),
        Value::F64(f64::NAN),
        Value::F32(f32::NEG_INFINITY),
        Value::Decimal32([1, 2, 3, 4]),
        Value::Decimal64([1, 2, 3, 4, 5, 6, 7, 8]),
        Value::Decimal128((0xff << 120 | 0xee_u128).to_be_bytes()),
        Value::Char('😀'),
        Value::Timestamp(-1),
        Value::Timestamp(253_402_300_800_000),
        Value::from(Vec::<u8>::new()),
        Value::Symbol("s".into()),
        Value::DateTimeOffset(638_355_968_000_000_001),
        Value::DateTimeOffset(3_155_378_975_999_999_999),
        Value::TimeSpan(-10_000_000),
        Value::Uri("https://example.com/".into()),
        Value::Described(Box::new(Value::Symbol("d".into())), Box::new("v".into())),
    ];
    // As text, since NaN is not equal to itself.
    assert_eq!(format!("{values:?}"), format!("{expected:?}"));
}

#[test]
fn values_are_read_as_people_and_tools_write_them() {
    for (json, expected) in [
        ("1.5", Value::F64(1.5)),
        ("9223372036854775807", Value::I64(i64::MAX)),
        ("18446744073709551615", Value::U64(u64::MAX)),
        (r#"{"int":"4"}"#, Value::I32(4)),
        (r#"{ "int" : 4.0 }"#, Value::I32(4)),
        (r#"{"timestamp":"1970-01-01 01:00:01+01:00"}"#, Value::Timestamp(1000)),
        (r#"{"timestamp":"9999-12-31T23:59:59.999Z"}"#, Value::Timestamp(253_402_300_799_999)),
        (r#"{"binary":"-_8"}"#, vec![0xfb, 0xff].into()),
    ] {
        assert_eq!(value(json), Ok(expected), "{json}");
    }
}

#[test]
fn a_value_that_would_have_to_be_guessed_is_refused() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for (json, fault) in [
        (r#"{"ubyte":256}"#, r#"ubyte: "256" is not a whole number in range"#),
        (r#"{"int":1.5}"#, "not a whole number"),
        ("18446744073709551616", "does not fit in 64 bits"),
        (r#"{"float":1e39}"#, "not a number in range"),
        (r#"{"timestamp":"2030-01-31T12:00:00"}"#, "not a time with its offset"),
        (r#"{"decimal32":"+1020304"}"#, "not 8 hexadecimal digits"),
        (r#"{"char":"ab"}"#, "not one character"),
        (r#"{"colour":"red"}"#, r#""colour" is not a type"#),
        (r#"{"int":1,"long":1}"#, "must have one member"),
        (r#"{"map":[[1]]}"#, "expected a pair"),
        (&deep, "nested more than 32 deep"),
    ] {
        let error = value(json).unwrap_err();
        assert!(error.starts_with(r#""properties": "p": "#) && error.contains(fault), "{error}");
    }
}

#[test]
fn a_line_may_be_loosely_spelled_and_hold_unknown_members() {
    let parsed =
        parse(r#"{"MessageId":17,"sessionId":"s","subject":null,"later":[],"body":{"n":1.10}}"#);
    let parsed = parsed.unwrap();
    let expected = Message::new(r#"{"n":1.10}"#).with_message_id("17").with_session_id("s");
    assert_eq!(parsed.message, expected);
    assert_eq!(parsed.unknown, [r#""later""#]);
}

#[test]
fn a_saved_line_opens_with_a_time_to_live_of_nothing() {
    let line = r#"{"sequence_number":1,"time_to_live_ms":0,"body":""}"#;
    let parsed = parse(line).unwrap();
    assert_eq!(parsed.message.time_to_live(), Some(Duration::ZERO));
}

#[test]
fn a_line_that_is_not_one_message_is_refused() {
    for (line, fault) in [
        (r#"{"order":17}"#, "--raw"),
        ("two coffees", "--raw"),
        ("{", "on one line"),
        (r#"[{"body":""}]"#, "jq -c '.[]'"),
        (r#"{"body":"","body_base64":""}"#, "more than one body"),
        (r#"{"body":"a","body":"b"}"#, "comes twice"),
        (r#"{"body":"","to":"a","To":"b"}"#, "comes twice"),
        (r#"{"body":"","subject":"a","label":"b"}"#, "comes twice"),
        (r#"{"body":"","time_to_live_ms":0}"#, "1 ms or more"),
        (r#"{"body":"","timeToLive":"00:00:00"}"#, "1 ms or more"),
        (r#"{"body":"","timeToLive":"P1M"}"#, "not a time span"),
        (r#"{"body_base64":"*"}"#, "not base64"),
        (r#"{"body":"","subject":[]}"#, "expected a string"),
        (r#"{"body":"","message_id":{"int":1}}"#, "an id is"),
    ] {
        let error = parse(line).unwrap_err();
        assert!(error.contains(fault), "{line}: {error}");
    }
}

#[test]
fn files_are_read_as_people_save_them() {
    let text = "\u{feff}é\r\n\r\n \t\n\u{feff}\u{10a}b";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for file in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let lines: Vec<_> = Lines::new(&file[..]).collect();
        assert_eq!(lines, [(1, Ok("é".to_owned())), (4, Ok("\u{10a}b".to_owned()))]);
    }
    let (number, latin1) = Lines::new(&b"\ncaf\xe9\n"[..]).next().unwrap();
    assert!(number == 2 && latin1.unwrap_err().contains("not UTF-8"));
    assert_eq!(Lines::new(&b""[..]).count(), 0);
    let cut_short: Vec<_> = Lines::new(&b"\xff\xfea\0\n\0b"[..]).collect();
    assert!(matches!(&cut_short[..], [(1, Ok(_)), (2, Err(_))]), "{cut_short:?}");
}

#[test]
fn a_line_cannot_forge_what_only_a_broker_writes() {
    let forged = message(r#"{"body":"","annotations":{"x-opt-sequence-number":7,"mine":1}}"#);
    assert_eq!(Vec::from_iter(forged.annotations().iter()), [("mine", &Value::I64(1))]);
}

#[test]
fn a_line_may_use_the_names_of_microsofts_sdks() {
    let expected = Message::new("").with_subject("s").with_property("n", 1_i64);
    for lifetime in ["90000000", r#""1.01:00:00""#, r#""P1DT1H""#, r#""PT25H""#] {
        let parsed = parse(&format!(
            r#"{{"body":"","label":"s","applicationProperties":{{"n":1}},"timeToLive":{lifetime},"lockToken":"t"}}"#
        ));
        let parsed = parsed.unwrap();
        assert_eq!(parsed.message, expected.clone().with_time_to_live(Duration::from_secs(90_000)));
        assert_eq!(parsed.unknown, [""; 0]);
    }
}

#[test]
fn a_dead_letters_line_is_sent_without_the_cause_of_its_death() {
    let dead = Message::new("").with_message_id("m").with_property("mine", true);
    let with_cause =
        dead.clone().with_property("DeadLetterReason", "r").with_property("failure-kind", "k");
    let printed = line(&ReceivedMessage::peeked(with_cause.encode().unwrap()).unwrap());
    assert!(printed.contains(r#""dead_letter_reason":"r""#), "{printed}");
    assert_eq!(message(&printed).properties(), dead.properties());
}

#[test]
fn what_would_turn_text_round_is_escaped() {
    let sly = Message::new("a\u{202e}b\u{2066}").encode().unwrap();
    assert!(line(&ReceivedMessage::peeked(sly).unwrap()).contains(r#""a\u202eb\u2066""#));
}

#[test]
fn a_line_may_hold_a_million_values_and_a_body_of_any_json() {
    let zeros = format!("[{}0]", "0,".repeat(1_000_000));
    let error = parse(&format!(r#"{{"body_value":{zeros}}}"#)).unwrap_err();
    assert_eq!(error, "it has more than 1000000 values");
    assert!(parse(&format!(r#"{{"body":{zeros},"subject":"\"{zeros}"}}"#)).is_ok());
}

#[test]
fn a_body_that_is_refused_is_not_quoted() {
    for value in [r#"{"4111":"x"}"#, r#"{"uuid":"4111"}"#, "41110000000000000000000"] {
        for member in ["body_value", "body_sequence"] {
            let error = parse(&format!(r#"{{"{member}":[[{value}]]}}"#)).unwrap_err();
            assert!(error.contains(member) && !error.contains("4111"), "{error}");
        }
    }
}
