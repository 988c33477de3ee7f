//! A subscription's rules.

use servicebus_broker::{Message, Topic};

use super::*;
use crate::bodies;

const RULES: &str = "t/Subscriptions/s/Rules";

fn sql(name: &str, filter: &str) -> String {
    format!(
        "<Filter x:type='SqlFilter'><SqlExpression>{filter}</SqlExpression></Filter><Name>{name}</Name>"
    )
}

#[test]
fn rules_select_messages_from_the_moment_that_they_change() {
    let (broker, mut admin) = connect(Broker::builder().topic(Topic::new("t").subscription("s")));
    let topic = broker.entity("t").unwrap();
    let send = |numbers: [i32; 2]| {
        topic.send_all(numbers.map(|n| Message::new(n.to_string()).with_property("n", n))).unwrap();
    };
    let put = format!("PUT /{RULES}/big");
    admin.send(&put, "", &entry("Rule", &sql("big", "n &gt; 1"))).is(201).shows("Name=big");
    admin.send(&put, "", &entry("Rule", "")).fails(409, "Topic:t|s|big' already exists");
    assert_eq!(admin.get(RULES).names(), ["$Default", "big"]);
    admin.delete(&format!("{RULES}/%24Default")).is(200);
    send([1, 2]);

    let path = format!("{RULES}/BIG");
    admin.replace(&path, &entry("Rule", &sql("big", "n &gt; 3"))).is(200);
    admin.replace(&path, &entry("Rule", &sql("big", "n &gt;"))).fails(400, "error parsing the SQL");
    assert_eq!(admin.get(&path).text("SqlExpression"), "n &gt; 3");
    send([3, 4]);

    admin.delete(&path).is(200);
    admin.delete(&path).fails(404, "could not be found");
    admin.get(&path).fails(404, "was not found");
    admin.replace(&path, &entry("Rule", "")).fails(404, "could not be found");
    send([5, 6]);
    assert_eq!(bodies(&broker.entity("t/Subscriptions/s").unwrap()), ["2", "4"]);
}

#[test]
fn a_first_rule_takes_the_place_of_the_default_one_and_outlasts_updates() {
    let (_broker, mut admin) = connect(Broker::builder().topic("t"));
    let with_rule = |filter| {
        let rule =
            format!("<DefaultRuleDescription>{}</DefaultRuleDescription>", sql("eu", filter));
        entry("Subscription", &rule)
    };
    admin
        .send("PUT /t/subscriptions/s", "", &with_rule("a = "))
        .fails(400, "error parsing the SQL");
    admin.send("PUT /t/subscriptions/s", "", &with_rule("a = 1")).is(201);
    admin.update("Subscription", "t/subscriptions/s", "MaxDeliveryCount=2").is(200);
    assert_eq!(admin.get(RULES).names(), ["eu"]);

    // This is how Go creates a rule that has no name.
    let created =
        admin.send(&format!("PUT /{RULES}/"), "", &entry("Rule", "<Name>$Default</Name>"));
    assert!(created.is(201).text("id").contains("/t/Subscriptions/s/Rules/$Default?"));
    admin.delete("t").is(200);
    assert_eq!(admin.get(RULES).text("title"), NOT_FOUND_FEED);
}
