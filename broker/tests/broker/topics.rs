use servicebus_broker::{
    Broker, CorrelationFilter, ErrorKind, Message, Rule, Subscription, Topic, Value,
};

use crate::peer::*;
use crate::wire::*;
use crate::{bodies, start};

fn order() -> Message {
    Message::new("order")
        .with_message_id("id-1")
        .with_subject("refund")
        .with_property("total", 1200)
        .with_property("weight", 0.5)
        .with_property("Region", "eu-west")
        .with_property("gift wrap", true)
        .with_property("note", "it's 50% off")
        .with_property("nothing", NULL)
}

fn with_rules(rules: impl IntoIterator<Item = Rule>) -> Topic {
    Topic::new("t").subscription(rules.into_iter().fold(Subscription::new("s"), Subscription::rule))
}

/// Publishes the order, and gives the subscription.
fn publish(
    broker: &Broker,
    rules: impl IntoIterator<Item = Rule>,
) -> servicebus_broker::EntityHandle {
    if let Ok(old) = broker.entity("t") {
        old.delete().unwrap();
    }
    broker.add_topic(with_rules(rules)).unwrap().send(order()).unwrap();
    broker.entity("t/subscriptions/s").unwrap()
}

#[test]
fn sql_filters_select_by_three_valued_logic() {
    let broker = start(Broker::builder());
    let selects = |filter: &str| publish(&broker, [Rule::sql("r", filter)]).counts().available == 1;
    for filter in [
        "total > 1000 AND weight <= .5",
        "TOTAL = 1200.0 and user.region <> 'EU-WEST'",
        "total + 2 * -100 = 1000 AND (total + 1) % 2 = 1 AND total / 7 = 171",
        "sys.Label = 'refund' AND sys.messageid != 'x' AND sys.To IS NULL",
        "region IN ('us', 'eu-west') AND total NOT IN (1, 2)",
        "region LIKE 'eu-%' AND region LIKE '__-w%t' AND region NOT LIKE 'eu'",
        "note LIKE '%''s 50!% %' ESCAPE '!'",
        "[gift wrap] = TRUE AND \"gift wrap\"",
        "EXISTS(nothing) AND NOT EXISTS(missing) AND missing IS NULL AND total IS NOT NULL",
        "missing = 1 OR total = 1200",
        "NOT (missing = 1 AND total = 0)",
        "p('to' + 'tal') = property('user.total') AND newid() <> newid()",
        "1 = 0 AND 1 = 0 OR 1 = 1",
    ] {
        assert!(selects(filter), "{filter}");
    }
    for filter in [
        "1=0",
        "missing = 1",
        "NOT (missing = 1)",
        "missing NOT IN (1)",
        "missing NOT LIKE 'a'",
        "nothing = NULL",
        "total = '1200'",
        "region LIKE 'eu-'",
    ] {
        assert!(!selects(filter), "{filter}");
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
        (filter(&format!("{}1=1{}", "(".repeat(400), ")".repeat(400))), "nested more than 32"),
        (filter(&"a".repeat(1025)), "longer than 1024"),
        (filter("1=1").action("SET sys.Size = 1"), "a property that can be set"),
        (filter("1=1").action("SET a = 1;".repeat(33)), "more than 32"),
        (Rule::correlation("r", CorrelationFilter::new()), "names no property"),
    ] {
        let error = broker.add_topic(with_rules([rule])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert!(broker.entity_paths().is_empty());
}

#[test]
fn the_longest_and_deepest_filters_run_on_the_brokers_own_thread() {
    let broker = start(Broker::builder().topic(with_rules([Rule::sql("none", "1=0")])));
    let mut peer = Peer::connect(&broker);
    let deepest = format!("{}1=1{}", "(".repeat(32), ")".repeat(32));
    for (name, expression) in [("long", format!("1{}>0", "+1".repeat(510))), ("deep", deepest)] {
        let description = map!["sql-filter" => map!["expression" => expression], "sql-rule-action" => map!["expression" => "SET a = 1"]];
        peer.manage(
            "t/Subscriptions/s",
            "add-rule",
            map!["rule-name" => name, "rule-description" => description],
        )
        .unwrap();
    }
    let link = peer.sender("t");
    peer.send(&link, "a").unwrap();
    assert_eq!(broker.entity("t/Subscriptions/s").unwrap().counts().available, 2);
}

#[test]
fn a_correlation_filter_needs_all_of_its_values() {
    let broker = start(Broker::builder());
    let refunds = || CorrelationFilter::new().subject("refund");
    for (filter, copies) in [
        (refunds().message_id("id-1").property("total", 1200_i64), 1),
        (refunds().property("region", "us"), 0),
        (refunds().to("someone"), 0),
    ] {
        assert_eq!(publish(&broker, [Rule::correlation("r", filter)]).counts().available, copies);
    }
}

#[test]
fn plain_rules_share_one_copy_and_each_action_changes_a_copy_of_its_own() {
    let broker = start(Broker::builder());
    let action = "SET total = total * 2; SET sys.Label = 'large'; REMOVE region";
    let rules =
        [Rule::sql("a", "1=1"), Rule::sql("b", "1=1"), Rule::sql("double", "1=1").action(action)];
    let [plain, changed] = &publish(&broker, rules).messages()[..] else {
        panic!("there are not two copies");
    };
    assert_eq!(plain.properties(), order().properties());
    assert_eq!((changed.subject(), changed.property("Region")), (Some("large"), None));
    assert_eq!(changed.property("total"), Some(&Value::I64(2400)));
    assert_eq!(changed.property("RuleName"), Some(&"double".into()));
}

#[test]
fn a_rule_that_fails_on_a_message_dead_letters_it() {
    let broker = start(Broker::builder());
    let dead = publish(&broker, [Rule::sql("r", "total / 0 = 1")]).dead_letters();
    assert!(dead[0].dead_letter_description().unwrap().contains("division by zero"));
}

#[test]
fn rules_are_added_listed_and_removed_over_the_wire() {
    let broker = start(Broker::builder().topic(Topic::new("t").subscription("s")));
    let mut peer = Peer::connect(&broker);
    let mut manage = |operation: &str, body| peer.manage("t/Subscriptions/s", operation, body);
    let filter = map!["correlation-filter" => map!["label" => "refund", "to" => NULL], "sql-rule-action" => NULL];
    let add = map!["rule-name" => "refunds", "rule-description" => filter];
    manage("add-rule", add.clone()).unwrap();
    assert_eq!(manage("add-rule", add), refused("com.microsoft:entity-already-exists"));

    let reply = manage("enumerate-rules", map!["skip" => 0, "top" => 10]).unwrap();
    let rules = reply.get("rules").unwrap().as_slice().unwrap();
    let [default, refunds] = [0, 1].map(|index| rules[index].get("rule-description").unwrap());
    assert_eq!((default.code(), default.field(0).code()), (0x0137_0000_0004, 0x13_7000_0007));
    assert_eq!((default.field(1).code(), default.field(2)), (0x0137_0000_0005, &"$Default".into()));
    assert_eq!(
        (refunds.field(0).code(), refunds.field(0).field(4)),
        (0x13_7000_0009, &"refund".into())
    );

    manage("remove-rule", map!["rule-name" => "$Default"]).unwrap();
    assert_eq!(manage("remove-rule", map!["rule-name" => "$Default"]), refused("amqp:not-found"));
    broker.entity("t").unwrap().send_all([Message::new("other"), order()]).unwrap();
    assert_eq!(bodies(&broker.entity("t/Subscriptions/s").unwrap()), ["order"]);
}
