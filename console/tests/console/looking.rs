//! The screens that only read.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use servicebus_broker::{Broker, Condition, EventKind, Fault, Operation, Queue, Rights, Topic};
use servicebus_console::Options;
use servicebus_processor::Message;

use crate::harness::{DEAD, World, column, until};

fn search(path: &str, state: Option<&str>, text: Option<&str>, look_at: usize) -> Value {
    let selection = json!({ "match": text });
    json!({ "path": path, "state": state, "selection": selection, "from": "0", "find": 50, "look_at": look_at })
}

async fn causes(world: &World, step: &str) -> Value {
    world.post("causes", json!({ "path": DEAD, "step": step })).await;
    let show = async || world.post("causes", json!({ "path": DEAD, "step": "show" })).await;
    until(show, |scan| scan["state"] != "running").await
}

#[tokio::test]
async fn the_overview_has_the_worst_first_and_follows_a_backlog() {
    let world = World::new().await;
    world.add_dead(2, "Bad").await;
    let backlog = world.broker.add_queue("backlog").unwrap();
    backlog.send_all(["a", "b", "c"]).unwrap();
    world.broker.add_topic(Topic::new("events").subscription("audit")).unwrap();

    let all = until(async || world.get("overview").await, |it| it["is_partial"] == false).await;
    let paths = json!(["orders", "backlog", "events/Subscriptions/audit"]);
    assert_eq!(column(&all["entities"], "path"), paths);
    let total = json!({ "entities": 3, "active": 3, "scheduled": 0, "dead_letters": 2 });
    assert_eq!(all["total"], total);
    let some = world.get("overview?filter=S&limit=1").await;
    assert_eq!(
        (column(&some["entities"], "path"), &some["matching"]),
        (json!(["orders"]), &json!(2))
    );

    let receiver = world.client.receiver("backlog");
    let taken = receiver.receive(1, Duration::from_secs(30)).await.unwrap();
    receiver.complete(&taken[0]).await.unwrap();
    let row = async || world.get("overview?filter=backlog").await["entities"][0].take();
    let row = until(row, |row| row["active"] == 2).await;
    assert!(row["empty_in_seconds"].as_u64() > Some(0), "{row}");
    assert_eq!(row["history"][0][1], 3);
}

#[tokio::test]
async fn topics_stand_in_for_their_subscriptions_until_those_are_counted_fullest_first() {
    let world = World::new().await;
    for number in 100..400 {
        let topic = Topic::new(format!("t{number}")).subscription("a").subscription("b");
        world.broker.add_topic(topic).unwrap();
    }
    world.broker.entity("t399").unwrap().send("waits").unwrap();

    let early = until(async || world.get("overview").await, |it| it["total"]["active"] == 2).await;
    assert_eq!((&early["is_partial"], &early["total"]["entities"]), (&json!(true), &json!(601)));
    let rows = early["entities"].as_array().unwrap();
    assert_eq!(rows[0]["path"], "t399/Subscriptions/a");
    assert!(!rows.iter().any(|row| row["path"] == "t399"));
    let last = rows.last().unwrap();
    assert_eq!(
        json!([last["path"], last["is_counting"], last["subscriptions"]]),
        json!(["t398", true, 2])
    );
}

#[tokio::test]
async fn a_topic_without_subscriptions_is_shown_and_known_as_a_topic() {
    let world = World::changeable().await;
    world.broker.add_topic(Topic::new("unheard")).unwrap();
    let whole =
        async |path| until(async || world.get(path).await, |it| it["is_partial"] == false).await;
    assert_eq!(column(&whole("overview?path=unheard").await["entities"], "kind"), json!(["topic"]));
    let job = world.propose(json!({ "action": "cancel", "path": "unheard" })).await;
    assert_eq!(job["command"], "servicebus cancel --topic unheard");
    assert_eq!(column(&whole("overview").await["entities"], "path"), json!(["orders", "unheard"]));
    assert_eq!(world.get("destinations").await, json!(["orders", "unheard"]));
}

#[tokio::test]
async fn a_key_that_may_only_listen_is_refused_counts_and_can_still_peek() {
    let broker = Broker::builder().shared_access_key("reader", Broker::DEFAULT_KEY, Rights::Listen);
    let as_reader = |text: &str| text.replace("RootManageSharedAccessKey", "reader");
    let world = World::on(broker.start().await.unwrap(), Options::default(), as_reader).await;
    world.orders.send("one").unwrap();
    until(async || world.get("overview").await, |it| it["kind"] == "refused").await;
    let found = world.post("peek", search("orders", None, None, 10)).await;
    assert_eq!(column(&found["messages"], "preview"), json!(["one"]));
}

#[tokio::test]
async fn a_search_tells_the_states_apart_and_keeps_to_its_bound() {
    let world = World::new().await;
    world.orders.send_all(["put off", "first", "second"]).unwrap();
    world.orders.send(Message::new("later").with_delay(Duration::from_secs(3600))).unwrap();
    let receiver = world.client.receiver("orders");
    receiver.defer(&receiver.receive(1, Duration::from_secs(30)).await.unwrap()[0]).await.unwrap();
    for (state, text, bound, previews, next) in [
        ("active", None, 99, json!(["first", "second"]), Value::Null),
        ("deferred", None, 99, json!(["put off"]), Value::Null),
        ("scheduled", None, 99, json!(["later"]), Value::Null),
        ("active", Some("sec"), 99, json!(["second"]), Value::Null),
        ("active", Some("sec"), 2, json!([]), json!("3")),
    ] {
        let (mut step, mut found) = (search("orders", Some(state), text, bound), Vec::new());
        while step["from"] != next {
            let answer = world.post("peek", step.clone()).await;
            found.extend(column(&answer["messages"], "preview").as_array().unwrap().clone());
            step["from"] = answer["next"].clone();
        }
        assert_eq!(json!(found), previews);
    }
}

#[tokio::test]
async fn causes_are_kept_until_they_are_asked_for_again() {
    let world = World::new().await;
    world.add_dead(1, "Rare").await;
    world.add_dead(3, "Common").await;
    let scan = causes(&world, "show").await;
    assert_eq!(column(&scan["causes"], "reason"), json!(["Common", "Rare"]));
    assert_eq!(scan["state"], "whole");
    world.add_dead(1, "Rare").await;
    assert_eq!(column(&causes(&world, "show").await["causes"], "count"), json!([3, 1]));
    assert_eq!(column(&causes(&world, "again").await["causes"], "count"), json!([3, 2]));
}

#[tokio::test]
async fn a_malformed_dead_letter_counts_among_the_causes() {
    let world = World::new().await;
    world.orders.send_raw(b"\x00\x53\x74\xc1\x01\x00\x00\x53\x75\xa0\xff".to_vec(), None).unwrap();
    world.add_dead(2, "Common").await;
    assert_eq!(column(&causes(&world, "show").await["causes"], "count"), json!([2, 1]));
}

#[tokio::test]
async fn a_search_says_how_many_malformed_messages_it_cannot_show() {
    let world = World::new().await;
    world.orders.send_raw(b"\x00\x53\x74\xc1\x01\x00\x00\x53\x75\xa0\xff".to_vec(), None).unwrap();
    world.orders.send("sound").unwrap();
    let found = world.post("peek", search("orders", None, None, 10)).await;
    assert_eq!((&found["looked_at"], &found["malformed"]), (&json!(2), &json!(1)));
    assert_eq!(column(&found["messages"], "preview"), json!(["sound"]));
}

#[tokio::test]
async fn a_scan_pauses_at_its_bound_and_goes_on_when_asked() {
    let world = World::new().await;
    world.orders.delete().unwrap();
    let orders =
        Queue::new("orders").time_to_live(Duration::from_secs(60)).dead_letter_on_expiration();
    world.broker.add_queue(orders).unwrap().send_all(vec!["old"; 10_300]).unwrap();
    world.broker.fast_forward(Duration::from_secs(61));
    let scan = causes(&world, "show").await;
    assert_eq!((&scan["state"], &scan["looked_at"]), (&json!("partial"), &json!(10_000)));
    let scan = causes(&world, "rest").await;
    assert_eq!((&scan["state"], &scan["causes"][0]["count"]), (&json!("whole"), &json!(10_300)));
}

#[tokio::test]
async fn after_a_busy_answer_a_scan_keeps_to_half_of_the_credits() {
    let world = World::new().await;
    world.add_dead(1000, "Bad").await;
    world.broker.inject(Fault::refuse(Operation::Request, Condition::ServerBusy).times(1));
    assert_eq!(world.post("peek", search(DEAD, None, None, 1)).await["looked_at"], 1);
    let started = Instant::now();
    assert_eq!(causes(&world, "show").await["looked_at"], 1000);
    assert!(1000.0 / started.elapsed().as_secs_f64() <= 500.0);
}

#[tokio::test]
async fn looking_delivers_no_message() {
    let world = World::changeable().await;
    world.add_dead(1, "Bad").await;
    world.orders.send("live").unwrap();
    let steps = world.broker.add_queue(Queue::new("steps").requires_session()).unwrap();
    steps.send_all(["first", "second"].map(|it| Message::new(it).with_session_id("a"))).unwrap();
    steps.set_session_state("b", Some(b"paid")).unwrap();
    world.broker.take_events();

    assert_eq!(world.post("peek", search("orders", None, None, 1)).await["looked_at"], 1);
    assert_eq!(causes(&world, "show").await["looked_at"], 1);
    assert_eq!(world.get("message?path=orders&number=2").await["body"]["text"], "live");
    assert_eq!(world.get("draft?path=orders&number=2").await["fields"]["body"], "live");
    assert_eq!(world.get("download?path=orders&number=2").await, "live");
    assert_eq!(world.propose(json!({ "action": "purge", "path": "orders" })).await["count"], 1);
    let sessions = world.get("sessions?path=steps").await["sessions"].take();
    assert_eq!(column(&sessions, "id"), json!(["a", "b"]));
    assert_eq!(column(&column(&sessions, "first"), "preview"), json!(["first", null]));
    for (id, state) in [("a", Value::Null), ("b", json!("paid"))] {
        let answer = world.post("session-state", json!({ "path": "steps", "id": id })).await;
        assert_eq!(answer["text"], state);
    }

    let kinds = Vec::from_iter(world.broker.take_events().into_iter().map(|event| event.kind()));
    assert!(kinds.contains(&EventKind::Attached) && !kinds.contains(&EventKind::Delivered));
}

#[tokio::test]
async fn a_missing_message_or_entity_is_named() {
    let world = World::new().await;
    world.orders.send_all(["one", "two"]).unwrap();
    for (path, text) in [
        ("message?path=orders&number=0", "orders has no message 0"),
        ("message?path=nope&number=1", "nope"),
        ("entity?path=nope", "there is no nope"),
    ] {
        let answer = world.get(path).await;
        assert_eq!(answer["kind"], "not_found", "{answer}");
        assert!(answer["text"].as_str().unwrap().contains(text), "{answer}");
    }
}
