use std::time::Duration;

use servicebus_broker::{Broker, Error, ErrorKind, Message};

use crate::peer::*;
use crate::{HOUR, block_on, bodies, start};

const SAMPLE: &str = include_str!("Config.json");
const DAY: Duration = Duration::from_secs(86_400);

fn from_file(bytes: &[u8]) -> Result<Broker, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("Config.json");
    std::fs::write(&path, bytes).unwrap();
    block_on(Broker::builder().config_file(path).start())
}

#[test]
fn a_queues_properties_take_effect() {
    let broker = start(Broker::builder().config(SAMPLE));
    let orders = broker.entity("orders").unwrap();
    let first = Message::new("a").with_message_id("same");
    orders.send_all([first.clone(), first, Message::new("b")]).unwrap();
    let mut peer = Peer::connect(&broker);
    peer.attach(Attach::session("workflows", "s")).unwrap();
    let mut link = peer.receiver("orders");
    for _ in 0..2 {
        peer.receive(&mut link);
        broker.fast_forward(Duration::from_secs(100));
        assert_eq!(orders.counts().locked, 1);
        broker.fast_forward(Duration::from_secs(50));
    }
    broker.fast_forward(13 * DAY);
    assert_eq!(bodies(&orders), ["b"]);
    broker.fast_forward(DAY);
    assert_eq!(bodies(&orders.dead_letter_queue()), ["a", "b"]);
}

#[test]
fn rules_forwarding_and_the_emulators_defaults_take_effect() {
    let broker = start(Broker::builder().config(SAMPLE));
    let entity = |path: &str| broker.entity(path).unwrap();
    let refund = |total: i32| {
        Message::new(total.to_string()).with_subject("refund").with_property("total", total)
    };
    entity("events").send_all([5, 6, 2000].map(refund)).unwrap();
    let refunds = entity("events/Subscriptions/refunds");
    assert_eq!(bodies(&refunds), ["5", "2000"]);
    assert_eq!(refunds.messages()[1].property("priority"), Some(&"high".into()));
    assert_eq!(bodies(&entity("plain")), ["5", "6", "2000"]);
    assert_eq!(entity("plain").messages()[0].time_to_live(), Some(HOUR));
}

#[test]
fn the_file_is_read_however_it_was_saved() {
    let expected = from_file(SAMPLE.as_bytes()).unwrap().entity_paths();
    assert_eq!(expected.len(), 6);
    let marked = format!("\u{feff}{SAMPLE}");
    for bytes in [
        marked.replace('\n', "\r\n").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        SAMPLE.replace(": 2,", ": 2.0,").into_bytes(),
        SAMPLE.replace("\"Name\"", "/* camel */ \"name\"").into_bytes(),
        SAMPLE.replace(": true", ": \"True\"").replace(": 2,", ": \"2\",").into_bytes(),
        SAMPLE.replace("\"\"", "null").replace("[]", "null").into_bytes(),
        SAMPLE.replace("\"RequiresSession\": false", "\"EnableExpress\": false").into_bytes(),
    ] {
        assert_eq!(from_file(&bytes).unwrap().entity_paths(), expected);
    }
}

#[test]
fn durations_are_iso_8601_or_time_spans_of_any_length() {
    for (text, expected) in [
        ("PT90.5S", Some(Duration::from_millis(90_500))),
        ("P1DT2H", Some(DAY + 2 * HOUR)),
        ("P1Y", Some(365 * DAY)),
        ("02:00:00", Some(2 * HOUR)),
        ("00:01:30.5", Some(Duration::from_millis(90_500))),
        ("14.01:00:00", Some(14 * DAY + HOUR)),
        ("P10675199DT2H48M5.4775807S", None),
    ] {
        let broker = start(Broker::builder().config(&SAMPLE.replace("P14D", text)));
        let orders = broker.entity("orders").unwrap();
        orders.send("a").unwrap();
        assert_eq!(orders.messages()[0].time_to_live(), expected, "{text}");
    }
}

#[test]
fn there_may_be_more_entities_than_the_emulator_allows() {
    let queues: String = (0..500).map(|number| format!("{{\"Name\": \"q{number}\"}},")).collect();
    let broker = start(
        Broker::builder()
            .config(&SAMPLE.replace("\"Queues\": [", &format!("\"Queues\": [{queues}"))),
    );
    assert_eq!(broker.entity_paths().len(), 506);
}

#[test]
fn an_error_names_the_line_and_the_member() {
    for (right, wrong, line, expected) in [
        (
            "\"PT2M30S\"",
            "\"a while\"",
            16,
            "Queues[0].Properties.LockDuration: has to be a duration",
        ),
        ("PT2M30S", "PT0S", 16, "LockDuration: has to be a duration above zero"),
        (": 2,", ": -2,", 17, "MaxDeliveryCount: has to be a whole number"),
        ("Session\": true", "Session\": 1", 23, "RequiresSession: has to be true or false"),
        ("Session\": true", "Sessions\": true", 23, "did you mean RequiresSession?"),
        ("\"Name\": \"plain\"", "", 22, "Queues[1].Name: is missing"),
        ("\"Name\": \"plain\"", "\"Name\": \"a\", \"name\": \"b\"", 22, "name: is given twice"),
        (
            "\"workflows\"",
            "\"Orders\"",
            23,
            "Queues[2].Name: an entity named 'Orders' already exists",
        ),
        ("\"workflows\"", "\"work flows\"", 23, "Queues[2].Name: the queue name"),
        (
            "To\": \"plain\"",
            "To\": \"gone\"",
            29,
            "ForwardTo: there is no queue or topic named \"gone\"",
        ),
        ("\"Sql\"", "\"Regex\"", 43, "FilterType: has to be"),
        (
            "total > 1000",
            "total >",
            44,
            "SqlFilter.SqlExpression: the filter of rule 'large' is invalid",
        ),
        ("SET priority", "SIT priority", 45, "Action.SqlExpression: the action"),
        ("\"large\"", "\"by-label\"", 41, "Rules[1].Name: a rule named"),
        ("\"Namespaces\": [", "\"Namespaces\": [{},", 4, "exactly one namespace"),
        ("\"P14D\",", "\"P14D\"", 12, "comma"),
    ] {
        let error = from_file(SAMPLE.replace(right, wrong).as_bytes()).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(
            text.contains(&format!("Config.json: line {line}")) && text.contains(expected),
            "{text}"
        );
    }
}

#[test]
fn a_file_that_is_no_configuration_is_refused() {
    for (bytes, expected) in [
        (Vec::new(), "the configuration: is missing"),
        (b"{}".to_vec(), "UserConfig: is missing"),
        (b"[]".to_vec(), "has to be an object"),
        (b"{\n\"\xe9\"".to_vec(), "line 2: the text is not valid UTF-8"),
        (vec![b'['; 100_000], "nesting depth"),
        (vec![b' '; 17 << 20], "larger than"),
    ] {
        let error = from_file(&bytes).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let error = block_on(Broker::builder().config_file("missing.json").start()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert!(error.to_string().contains("missing.json"));
}
