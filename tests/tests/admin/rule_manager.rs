//! Rules over AMQP.

use servicebus_broker::{Broker, Rights};
use servicebus_processor::admin::{CorrelationFilter, Filter, Rule, Topic};
use servicebus_processor::testing::TestBus;
use servicebus_processor::{ErrorKind, Message};

#[tokio::test(start_paused = true)]
async fn a_listener_creates_lists_and_deletes_rules() {
    let broker = Broker::builder().topic(Topic::new("events").subscription("eu"));
    let bus = TestBus::start(broker.shared_access_key("app", "key", Rights::Listen)).await.unwrap();
    let listener = "Endpoint=sb://localhost;SharedAccessKeyName=app;SharedAccessKey=key;\
        UseDevelopmentEmulator=true";
    let client = bus.client_builder().connection_string(listener).build().unwrap();
    let rules = client.rule_manager("events", "eu");
    let filter = CorrelationFilter::new().subject("refund").property("total", 5);
    let wanted =
        [Rule::correlation("refunds", filter).action("SET a = 1"), Rule::sql("eu", "r = 'eu'")];
    for rule in wanted.iter().cloned().chain((0..100).map(|n| Rule::none(format!("r{n}")))) {
        rules.create(rule).await.unwrap();
    }
    rules.delete("$Default").await.unwrap();

    let listed = rules.list().await.unwrap();
    assert_eq!((listed.len(), &listed[101].filter), (102, &Filter::False));
    for (has, wants) in listed.iter().zip(&wanted) {
        assert_eq!(
            (&has.name, &has.filter, &has.action),
            (&wants.name, &wants.filter, &wants.action)
        );
    }
    let sent = ["eu", "us"].map(|region| Message::new(region).with_property("r", region));
    bus.broker().entity("events").unwrap().send_all(sent).unwrap();
    assert_eq!(bus.broker().entity("events/Subscriptions/eu").unwrap().counts().available, 1);

    for (result, kind) in [
        (rules.create(Rule::all("EU")).await, ErrorKind::AlreadyExists),
        (rules.create(Rule::sql("p", "a = @a").parameter("a", 1)).await, ErrorKind::Unsupported),
        (rules.create(Rule::sql("bad", "a =")).await, ErrorKind::InvalidArgument),
        (rules.delete("$Default").await, ErrorKind::EntityNotFound),
    ] {
        assert_eq!(result.unwrap_err().kind(), kind);
    }
}
