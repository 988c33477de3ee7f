//! `ensure`, alone and from many replicas at once.

use futures::future::try_join_all;
use servicebus_processor::admin::Tier;
use tokio::time::sleep;

use crate::rig::*;

fn events(rules: &[(&str, &str)]) -> Topic {
    let rule = |&(name, region)| Rule::sql(name, "region = @r").parameter("r", region);
    let rules = rules.iter().map(rule);
    Topic::new("events").subscription(rules.fold(Subscription::new("eu"), Subscription::rule))
}

/// Each replica has a client of its own, and starts up to half a second after the first.
async fn ensure_everywhere(bus: &TestBus, replicas: u64, topic: &Topic) -> Vec<Change> {
    let replica = async |number: u64| {
        sleep(Duration::from_millis(number * number * 7 % 500)).await;
        bus.client().admin().ensure(topic.clone()).await
    };
    try_join_all((0..replicas).map(replica)).await.unwrap().concat()
}

#[tokio::test(start_paused = true)]
async fn it_writes_only_what_is_named_and_differs() {
    let (bus, admin) = start(Broker::builder().queue(Queue::new("q").lock_duration(secs(7)))).await;
    let wanted = Queue::new("q").max_delivery_count(5).time_to_live(secs(60));
    let changed = vec![Setting::MaxDeliveryCount, Setting::DefaultMessageTimeToLive];
    let changes = [Change::Updated("q".into(), changed)];
    assert_eq!(admin.plan(wanted.clone()).await.unwrap(), changes);
    assert_eq!(admin.ensure(wanted.clone()).await.unwrap(), changes);
    assert_eq!(admin.queue("q").await.unwrap().unwrap().settings().lock_duration, secs(7));

    let before = bus.broker().usage().administration_requests;
    assert_eq!(admin.ensure(wanted).await.unwrap(), []);
    assert_eq!(bus.broker().usage().administration_requests, before + 1);
}

#[tokio::test(start_paused = true)]
async fn it_leaves_alone_the_subscriptions_and_rules_that_it_does_not_name() {
    let (bus, admin) =
        start(Broker::builder().topic(events(&[("a", "eu")]).subscription("x"))).await;
    assert_eq!(admin.ensure(events(&[])).await.unwrap(), []);
    assert_eq!(rule_names(&admin, "events", "eu").await, ["a"]);
    assert_eq!(bus.broker().entity_paths().len(), 3);

    let before = bus.broker().usage().administration_requests;
    assert_eq!(admin.ensure(events(&[("a", "eu")])).await.unwrap(), []);
    assert_eq!(bus.broker().usage().administration_requests, before + 3);
}

#[tokio::test(start_paused = true)]
async fn a_setting_that_cannot_change_is_named_and_the_messages_stay() {
    let (bus, admin) = start(Broker::builder().queue("q")).await;
    bus.broker().entity("q").unwrap().send("kept").unwrap();
    for (queue, setting) in [
        (Queue::new("q").requires_session(), "RequiresSession"),
        (Queue::new("q").partitioned(), "EnablePartitioning"),
        (Queue::new("q").duplicate_detection(secs(60)), "RequiresDuplicateDetection"),
    ] {
        let error = admin.ensure(queue).await.unwrap_err();
        assert!(error.kind() == ErrorKind::NotAllowed && error.to_string().contains(setting));
    }
    assert_eq!(admin.counts("q").await.unwrap().active, 1);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_replicas_on_a_throttled_namespace_create_each_thing_once() {
    let (bus, admin) = start(Broker::builder().tier(Tier::Standard)).await;
    bus.broker().set_latency(Duration::from_millis(50));
    let changes = ensure_everywhere(&bus, 100, &events(&[("a", "eu"), ("b", "uk")])).await;

    assert!(bus.broker().usage().throttled > 0);
    assert_eq!(changes.len(), 3, "{changes:?}");
    assert_eq!(rule_names(&admin, "events", "eu").await, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_subscription_never_takes_everything_or_nothing_while_replicas_change_its_rules() {
    let (bus, admin) = start(Broker::builder().topic(Topic::new("events"))).await;
    bus.broker().set_latency(Duration::from_millis(20));
    bus.broker().set_jitter(Duration::from_millis(20));
    let deploying = async {
        for rules in [
            &[("a", "eu"), ("b", "uk")][..],
            &[("c", "eu")],
            &[("c", "ch"), ("d", "eu")],
            &[("c", "eu"), ("d", "ch")],
            &[("a", "eu")],
        ] {
            ensure_everywhere(&bus, 10, &events(rules)).await;
        }
    };
    let (topic, mut expected) = (bus.broker().entity("events").unwrap(), 0);
    let publishing = async {
        loop {
            let from = |region| Message::new(region).with_property("region", region);
            topic.send_all([from("eu"), from("us")]).unwrap();
            expected += usize::from(bus.broker().entity_paths().len() > 1);
            sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::select! { () = deploying => {}, () = publishing => {} }

    let taken = bus.broker().entity("events/Subscriptions/eu").unwrap().messages();
    assert!(taken.iter().all(|message| message.text().unwrap() == "eu"));
    assert!(expected > 1000);
    assert_eq!(taken.len(), expected);
    assert_eq!(rule_names(&admin, "events", "eu").await, ["a"]);
}

#[tokio::test(start_paused = true)]
async fn it_ends_right_whichever_answer_is_lost() {
    for answered in 0..10 {
        let (bus, admin) =
            start(Broker::builder().topic(events(&[("a", "us"), ("x", "us")]))).await;
        let fault = Fault::lose_reply(Operation::Administer).after(answered).times(1);
        let fault = bus.broker().inject(fault);
        let wanted = events(&[("a", "eu"), ("b", "uk")]).subscription("new").time_to_live(secs(9));
        admin.ensure(wanted.clone()).await.unwrap();
        assert_eq!((fault.hits(), admin.plan(wanted).await.unwrap()), (1, vec![]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_the_service_refuses_leaves_the_old_ones_in_place() {
    let (_bus, admin) = start(Broker::builder().topic(events(&[("a", "eu")]))).await;
    let wanted = Subscription::new("eu").rule(Rule::sql("b", "region ="));
    let error = admin.ensure_subscription("events", wanted).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(rule_names(&admin, "events", "eu").await, ["a"]);
}
