use servicebus_broker::{Broker, CorrelationFilter, Message, Rule, Subscription, Topic, Value};

use crate::peer::*;
use crate::wire::*;
use crate::{bodies, start};

fn order() -> Message {
    Message::new("order")
        .with_message_id("id-1")
        .with_subject("refund")
        .with_property("total", 1200)
        .with_property("Region", "eu-west")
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
    broker.entity("t").unwrap().delete().unwrap();
    let blank = with_rules([Rule::correlation("r", CorrelationFilter::new())]);
    assert!(broker.add_topic(blank).unwrap_err().to_string().contains("names no property"));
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
    assert_eq!(changed.property("total"), Some(&Value::I32(2400)));
    assert_eq!(changed.property("RuleName"), Some(&"double".into()));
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
