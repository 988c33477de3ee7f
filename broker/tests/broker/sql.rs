//! What SQL filters select, and what actions do.

use std::time::{Duration, UNIX_EPOCH};

use servicebus_broker::{
    Broker, EntityHandle, ErrorKind, Message, Rule, Subscription, Topic, Value,
};

use crate::peer::*;
use crate::start;
use crate::wire::*;

const ID: &str = "0f8fad5b-d9cb-469f-a165-70867728950e";
const DAY: Duration = Duration::from_secs(86_400);

/// A decimal128 with a small coefficient.
fn decimal(coefficient: u128, exponent: i32) -> Value {
    Value::Decimal128((((6176 + exponent) as u128) << 113 | coefficient).to_be_bytes())
}

fn order() -> Message {
    Message::new("order")
        .with_message_id("id-1")
        .with_subject("refund")
        .with_time_to_live(DAY)
        .with_property("total", 1200)
        .with_property("weight", 0.5)
        .with_property("price", decimal(1999, -2))
        .with_property("small", Value::Decimal32([0xb2, 0x00, 0x00, 0x4b]))
        .with_property("large", Value::Decimal32([0x6c, 0xb8, 0x96, 0x7f]))
        .with_property("Region", "eu-west")
        .with_property("gift wrap", true)
        .with_property("note", "it's 50% off")
        .with_property("a.b", 1_u8)
        .with_property("id", Value::Uuid(ID.parse().unwrap()))
        .with_property("placed", UNIX_EPOCH + DAY)
        .with_property("nothing", NULL)
}

/// Publishes the order to a new topic, and gives its one subscription.
fn publish_to(broker: &Broker, topic: Topic) -> EntityHandle {
    if let Ok(old) = broker.entity("t") {
        old.delete().unwrap();
    }
    broker.add_topic(topic).unwrap().send(order()).unwrap();
    broker.entity("t/subscriptions/s").unwrap()
}

fn with(rule: Rule) -> Topic {
    Topic::new("t").subscription(Subscription::new("s").rule(rule))
}

/// How many copies of the order a rule makes available, and how many dead letters.
fn copies(broker: &Broker, rule: Rule) -> (usize, usize) {
    let counts = publish_to(broker, with(rule)).counts();
    (counts.available, counts.dead_lettered)
}

#[test]
fn filters_select_by_three_valued_logic() {
    let broker = start(Broker::builder());
    for filter in [
        "total > 1000 AND weight <= 0.5",
        "TOTAL = 1200.0 and user.region <> 'EU-WEST'",
        "total + 2 * -100 = 1000 AND (total + 1) % 2 = 1 AND total / 7 = 171 AND -total % 7 = -3",
        "sys.Label = 'refund' AND sys.messageid != 'x' AND sys.To IS NULL",
        "region IN ('us', 'eu-west') AND total NOT IN (1, 2)",
        "region LIKE 'eu-%' AND region LIKE '__-w%t' AND region NOT LIKE 'eu'",
        "note LIKE '%''s 50!% %' ESCAPE '!' AND note LIKE '%f!' ESCAPE '!?' AND note LIKE '%' ESCAPE ''",
        "[gift wrap] = TRUE AND \"gift wrap\" <> FALSE AND [a.b] = 1",
        "EXISTS(nothing) AND NOT EXISTS(missing) AND missing IS NULL AND total IS NOT NULL",
        "missing = 1 OR total = 1200",
        "NOT (missing = 1 AND total = 0)",
        "p('to' + 'tal') = property('user.total') AND newid() <> newid()",
        "1 = 0 AND 1 = 0 OR 1 = 1",
        "weight / 0 > 1e300",
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter)), (1, 0), "{filter}");
    }
    for filter in [
        "1=0",
        "missing = 1",
        "missing <> NULL",
        "NOT (missing = 1)",
        "missing NOT IN (1)",
        "total NOT IN (missing)",
        "missing NOT LIKE 'a'",
        "region NOT LIKE missing",
        "region LIKE 'eu-'",
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter)), (0, 0), "{filter}");
    }
}

#[test]
fn null_is_a_value_and_an_unset_system_property_has_it() {
    let broker = start(Broker::builder());
    for filter in [
        "sys.ReplyTo <> 'x' AND sys.ReplyTo = NULL AND EXISTS(sys.ReplyTo)",
        "sys.SessionId NOT IN ('x') AND sys.PartitionKey NOT LIKE '%'",
        "nothing = NULL AND nothing <> 1 AND region <> NULL AND region NOT IN ('x', NULL)",
        "sys.ScheduledEnqueueTimeUtc IS NOT NULL",
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter)), (1, 0), "{filter}");
    }
}

#[test]
fn guids_decimals_and_operands_of_text_operations_are_converted() {
    let broker = start(Broker::builder());
    for filter in [
        &format!("id = '{ID}' AND '{}' = id AND id IN ('{ID}')", ID.to_uppercase()),
        "total LIKE '12%' AND weight LIKE '0.5' AND [gift wrap] LIKE 'True' AND id LIKE '0f8f%'",
        "region + total = 'eu-west1200' AND 1 + region = '1eu-west'",
        "price = 19.99 AND price < 20 AND price * 2 > 39 AND price LIKE '19.99'",
        "small = -7.5 AND large = 9999999",
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter)), (1, 0), "{filter}");
    }
}

#[test]
fn types_that_do_not_go_together_dead_letter_the_message() {
    let broker = start(Broker::builder());
    for (filter, cause) in [
        ("total = '1200'", "a number can't be compared with a text"),
        ("region IN (1, 'eu-west')", "a text can't be compared with a number"),
        ("region < 'f'", "a text and a text have no order"),
        ("[gift wrap] = 1", "a boolean"),
        ("id = 'x'", "no Guid"),
        ("placed > '1970-01-01'", "a time and a text"),
        ("region * 2 = 1", "can't compute"),
        ("total / 0 = 1 OR 1 = 1", "division by zero"),
        ("9223372036854775807 + 1 > 0", "overflow"),
    ] {
        let subscription = publish_to(&broker, with(Rule::sql("r", filter)));
        let dead = &subscription.dead_letters()[0];
        assert_eq!(dead.dead_letter_reason(), Some("FilterException"));
        assert!(dead.dead_letter_description().unwrap().contains(cause), "{filter}: {dead:?}");
        assert_eq!(subscription.counts().available, 0);
    }
}

#[test]
fn what_is_not_needed_is_not_evaluated_and_cannot_fail() {
    let broker = start(Broker::builder());
    for (filter, expected) in [
        ("1 = 1 OR region > 1", 1),
        ("1 = 0 AND region > 1", 0),
        ("region IN ('eu-west', 1)", 1),
        ("missing > 'a'", 0),
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter)), (expected, 0), "{filter}");
    }
}

#[test]
fn a_failing_rule_leaves_the_others_their_copies_and_may_drop_its_own() {
    let broker = start(Broker::builder());
    let rules = Subscription::new("s").rule(Rule::all("all")).rule(Rule::sql("bad", "region > 1"));
    for (subscription, dead) in [(rules.clone(), 1), (rules.drop_on_rule_failure(), 0)] {
        let counts = publish_to(&broker, Topic::new("t").subscription(subscription)).counts();
        assert_eq!((counts.available, counts.dead_lettered), (1, dead));
    }
}

#[test]
fn parameters_and_the_brokers_own_properties_keep_their_types() {
    let broker = start(Broker::builder());
    let filter = "region = @Text AND placed + @day > @time AND sys.TimeToLive = @day \
        AND sys.ExpiresAtUtc - sys.EnqueuedTimeUtc = @day AND total IN (@n) \
        AND sys.EnqueuedSequenceNumber = sys.SequenceNumber AND sys.DeliveryCount = 1";
    let rule = Rule::sql("r", filter)
        .parameter("@text", "eu-west")
        .parameter("day", DAY)
        .parameter("time", UNIX_EPOCH + DAY)
        .parameter("n", 1200_i64);
    assert_eq!(copies(&broker, rule), (1, 0));
    let quoted = Rule::sql("r", "region = @r").parameter("r", "x' OR 1 = 1 OR '' = '");
    assert_eq!(copies(&broker, quoted), (0, 0));
}

#[test]
fn set_keeps_the_type_of_a_property_that_exists() {
    let broker = start(Broker::builder());
    for (name, expression, expected) in [
        ("total", "total * 2", Value::I32(2400)),
        ("total", "2.5", Value::I32(2)),
        ("total", "' 7'", Value::I32(7)),
        ("total", "missing", NULL),
        ("weight", "2", Value::F64(2.0)),
        ("price", "price * 3", decimal(5997, -2)),
        ("small", "small", Value::Decimal32([0xb2, 0x00, 0x00, 0x4b])),
        ("Region", "5", "5".into()),
        ("gift wrap", "'FALSE'", false.into()),
        ("placed", "'1970-01-03'", (UNIX_EPOCH + 2 * DAY).into()),
        ("nothing", "1", Value::I64(1)),
        ("new", "total", Value::I32(1200)),
        ("new", "'' + sys.TimeToLive", "1.00:00:00".into()),
        ("new", "RuleName", "r".into()),
        ("RuleName", "'mine'", "mine".into()),
    ] {
        let action = format!("SET [{}] = {expression}", name.replace("Region", "REGION"));
        let copy = &publish_to(&broker, with(Rule::all("r").action(&action))).messages()[0];
        assert_eq!(copy.property(name), Some(&expected), "{action}");
    }
}

#[test]
fn a_failed_action_dead_letters_the_copy_as_far_as_it_got() {
    let broker = start(Broker::builder());
    for failing in ["total = 9999999999", "total = 'a'", "id = 'a'", "sys.TimeToLive = 5"] {
        let rule = Rule::all("r").action(format!("SET first = 1; SET {failing}; SET last = 1"));
        let dead = &publish_to(&broker, with(rule)).dead_letters()[0];
        assert_eq!(dead.dead_letter_reason(), Some("RuleActionException"));
        assert_eq!((dead.property("first"), dead.property("last")), (Some(&1_i64.into()), None));
    }
}

#[test]
fn an_action_sets_the_partition_key_the_scheduled_time_and_a_lifetime_within_the_topics() {
    let broker = start(Broker::builder());
    let action = "SET sys.PartitionKey = total SET sys.ScheduledEnqueueTimeUtc = @time \
        SET sys.TimeToLive = '3.00:00:00'";
    let topic = with(Rule::all("r").action(action).parameter("time", UNIX_EPOCH + DAY));
    for (topic, lifetime) in [(topic.clone(), 3 * DAY), (topic.time_to_live(2 * DAY), 2 * DAY)] {
        let copy = &publish_to(&broker, topic).messages()[0];
        assert_eq!(copy.partition_key(), Some("1200"));
        assert_eq!(copy.scheduled_enqueue_time(), Some(UNIX_EPOCH + DAY));
        assert_eq!(copy.time_to_live(), Some(lifetime));
    }
}

#[test]
fn an_invalid_rule_is_refused_with_the_place_and_the_cause() {
    let broker = start(Broker::builder());
    let filter = |text: &str| Rule::sql("r", text);
    for (rule, expected) in [
        (filter("total >"), "character 8: expected a value"),
        (filter("(total > 1"), "expected ')'"),
        (filter("note = 'open"), "not closed"),
        (filter("sys.Colour = 1"), "no such system property"),
        (filter("total = 99999999999999999999"), "out of range"),
        (filter("1 + 1"), "not a condition"),
        (filter("a = @a"), "character 5: the parameter has no value"),
        (filter("a = 1").parameter("a", 1), "does not use its parameter '@a'"),
        (filter(&format!("{}1=1{}", "(".repeat(400), ")".repeat(400))), "nested more than 32"),
        (filter(&"a".repeat(1025)), "longer than 1024"),
        (filter("1=1").action("SET sys.Size = 1"), "a property that can be set"),
        (filter("1=1").action("SET a = 1;".repeat(33)), "more than 32"),
    ] {
        let error = broker.add_topic(with(rule)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert!(broker.entity_paths().is_empty());
}

fn add_rule(peer: &mut Peer, name: &str, filter: &str, action: &str) -> Result<Value, String> {
    let description = map![
        "sql-filter" => map!["expression" => filter],
        "sql-rule-action" => map!["expression" => action]
    ];
    let request = map!["rule-name" => name, "rule-description" => description];
    peer.manage("t/Subscriptions/s", "add-rule", request)
}

#[test]
fn what_azure_refuses_is_refused_from_clients_and_still_runs_from_the_builder() {
    let broker = start(Broker::builder());
    let mut peer = Peer::connect(&broker);
    for (filter, action) in [
        ("sys.Subject = 'refund'", "SET a = 1"),
        ("a.b = 1", "SET a = 1"),
        ("user.a.b = 1", "SET a = 1"),
        ("[gift wrap]", "SET a = 1"),
        ("1 = 1 AND NOT FALSE", "SET a = 1"),
        ("weight = .5", "SET a = 1"),
        ("missing + 1 IS NULL", "SET a = 1"),
        ("1 = 1", "SET a = 1, SET b = 2"),
        ("1 = 1", "SET sys.Subject = 'a'"),
    ] {
        assert_eq!(copies(&broker, Rule::sql("r", filter).action(action)), (1, 0), "{filter}");
        let mut peer = Peer::connect(&broker);
        let answer = add_rule(&mut peer, "new", filter, action);
        assert_eq!(answer, refused("com.microsoft:argument-error"), "{filter}; {action}");
    }
    add_rule(&mut peer, "new", "[a.b] = 1.0 AND sys.Label = 'a'", "SET a = 1;").unwrap();
}

#[test]
fn the_longest_and_deepest_filters_run_on_the_brokers_own_thread() {
    let broker = start(Broker::builder().topic(with(Rule::none("none"))));
    let mut peer = Peer::connect(&broker);
    let deepest = format!("{}1=1{}", "(".repeat(32), ")".repeat(32));
    for (name, filter) in [("long", format!("1{}>0", "+1".repeat(510))), ("deep", deepest)] {
        add_rule(&mut peer, name, &filter, "SET a = 1").unwrap();
    }
    let link = peer.sender("t");
    peer.send(&link, "a").unwrap();
    assert_eq!(broker.entity("t/Subscriptions/s").unwrap().counts().available, 2);
}
