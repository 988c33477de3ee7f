//! A subscription's rescheduled retries and replays, through a queue of their own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use servicebus_broker::Topic;
use servicebus_processor::ReceiveMode;

use crate::rig::*;

const BILLING: &str = "events/Subscriptions/billing";

struct Events {
    bus: TestBus,
    handlers: Handlers,
}

impl Events {
    async fn new(words: &str) -> Self {
        let topic = Topic::new("events").subscription("billing").subscription("log");
        let broker = Broker::builder().topic(topic).queue("billing-retry").queue("invoices");
        let events =
            Self { bus: TestBus::start(broker).await.unwrap(), handlers: Handlers::default() };
        for word in words.split_whitespace() {
            events
                .entity("events")
                .send(Message::new(word.to_owned()).with_message_id(word))
                .unwrap();
        }
        events
    }

    fn entity(&self, path: &str) -> EntityHandle {
        self.bus.broker().entity(path).unwrap()
    }

    fn builder(&self) -> ProcessorBuilder {
        let policy = every(HOUR, RetryPolicy::rescheduled()).max_attempts(3);
        self.bus.client().processor(BILLING).retry(policy).retry_queue("billing-retry")
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_comes_back_as_the_subscriptions_own_and_reaches_no_other() {
    for atomic in [false, true] {
        let events = Events::new("a").await;
        let builder = if atomic { events.builder().atomic() } else { events.builder() };
        let processor = start(builder.process_message(|context| async move {
            assert_eq!(
                (context.entity_path(), context.original_message_id()),
                (BILLING, Some("a"))
            );
            context.send("invoices", context.attempt().to_string())?;
            // This outlasts the lock, in whichever entity that is.
            sleep(secs(90)).await;
            if context.is_last_attempt() { Ok(()) } else { Err("down".into()) }
        }))
        .await;
        assert_eq!(events.bus.broker().traffic().open_connections, if atomic { 2 } else { 1 });
        sleep(3 * HOUR).await;
        let [invoice] = &events.entity("invoices").messages()[..] else {
            panic!("not one invoice")
        };
        assert_eq!((invoice.text().unwrap(), processor.health().received), ("3", 3));
        assert_eq!(events.entity("billing-retry").ledger().completed, 2);
        assert_eq!(events.entity("events/Subscriptions/log").ledger().enqueued, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn its_dead_letters_stay_there_and_a_replay_is_handled_from_the_first_attempt() {
    let events = Events::new("a").await;
    events.handlers.fail("a");
    let _processor = start(events.handlers.single(events.builder())).await;
    sleep(3 * HOUR).await;
    let (queue, subscription) = (events.entity("billing-retry"), events.entity(BILLING));
    assert_eq!(
        (events.handlers.calls().as_str(), subscription.counts().dead_lettered),
        ("a a#2 a#3", 0)
    );

    events.handlers.fail("");
    let (from, to) = (queue.dead_letter_queue().path().into(), queue.path().into());
    queue.send(queue.dead_letters()[0].copy_for_replay(&from, &to)).unwrap();
    sleep(secs(1)).await;
    assert_eq!(events.handlers.calls(), "a");
}

#[tokio::test(start_paused = true)]
async fn without_a_policy_a_replay_backs_off_and_dies_again_and_the_next_is_handled() {
    let events = Events::new("a").await;
    events.handlers.fail("a");
    let builder = events.bus.client().processor(BILLING).retry_queue("billing-retry");
    let _processor = start(events.handlers.single(builder)).await;
    let queue = events.entity("billing-retry");
    let replay_from = |entity: &EntityHandle| {
        let (from, to) = (entity.dead_letter_queue().path().into(), queue.path().into());
        queue.send(entity.dead_letters()[0].copy_for_replay(&from, &to)).unwrap();
    };
    sleep(HOUR).await;
    let first_life = events.handlers.calls();

    replay_from(&events.entity(BILLING));
    sleep(secs(60)).await;
    assert_eq!(queue.counts().dead_lettered, 0);
    sleep(HOUR).await;
    assert_eq!(events.handlers.calls(), first_life);
    assert_eq!(queue.dead_letters()[0].dead_letter_reason(), Some("MaxDeliveryCountExceeded"));

    events.handlers.fail("");
    replay_from(&queue);
    sleep(secs(1)).await;
    assert_eq!((events.handlers.calls().as_str(), queue.ledger().completed), ("a", 1));
    assert_eq!(events.entity("events/Subscriptions/log").ledger().enqueued, 1);
}

#[tokio::test(start_paused = true)]
async fn anothers_copies_are_never_handled() {
    let events = Events::new("").await;
    let queue = events.entity("billing-retry");
    queue
        .send(Message::new("a").with_property("retry-entity", "events/Subscriptions/log"))
        .unwrap();
    queue.send("b").unwrap();
    let _processor = start(events.handlers.single(events.builder())).await;
    let dead = queue.dead_letters();
    assert_eq!((events.handlers.calls().as_str(), dead.len()), ("", 2));
    assert_eq!(dead[0].property("failure-kind").and_then(Value::as_str), Some("Unroutable"));
    assert!(dead[0].dead_letter_description().unwrap().contains("events/Subscriptions/log"));
}

#[tokio::test(start_paused = true)]
async fn copies_fill_the_processors_slots_and_no_more() {
    let events = Events::new(&numbered("m", 40)).await;
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let peak = most.clone();
    let builder = events.builder().max_concurrent_calls(4).circuit_breaker(never_opening());
    let _processor = start(builder.process_message(|context| async move {
        if context.attempt() == 1 {
            return Err("down".into());
        }
        peak.fetch_max(running.fetch_add(1, Relaxed) + 1, Relaxed);
        sleep(secs(10)).await;
        running.fetch_sub(1, Relaxed);
        Ok(())
    }))
    .await;
    sleep(HOUR + secs(105)).await;
    let ledger = events.entity("billing-retry").ledger();
    assert_eq!((most.load(Relaxed), ledger.completed, ledger.peak_credit), (4, 40, 1));
}

#[tokio::test(start_paused = true)]
async fn a_missing_retry_queue_shows_in_the_health_and_loses_nothing() {
    let events = Events::new("a b").await;
    events.handlers.fail("a");
    let processor = start(events.handlers.single(events.builder().retry_queue("mistyped"))).await;
    sleep(secs(60)).await;
    let health = processor.health();
    assert!(health.cause.unwrap().to_string().starts_with("the retry queue \"mistyped\""));
    assert_eq!((events.handlers.calls().as_str(), health.parked), ("a b", 1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_queue_that_cannot_work_is_refused() {
    let events = Events::new("").await;
    let (client, policy) = (events.bus.client(), RetryPolicy::rescheduled());
    for (builder, text) in [
        (client.session_processor(BILLING).retry(policy).retry_queue("q"), "session's order"),
        (client.processor("invoices").retry(policy).retry_queue("q"), "is for a subscription"),
        (
            client.processor(format!("{BILLING}/$deadletterqueue")).retry_queue("q"),
            "is for a subscription",
        ),
        (
            client.processor(BILLING).receive_mode(ReceiveMode::ReceiveAndDelete).retry_queue("q"),
            "needs a lock",
        ),
        (client.processor(BILLING).retry(policy), "without a retry_queue"),
        (events.builder().retry_queue("events"), "must name a queue"),
        (events.builder().retry_queue(""), "retry_queue: "),
    ] {
        let refusal = events.handlers.single(builder).build().unwrap_err().to_string();
        assert!(refusal.contains(text), "{refusal}");
    }
}
