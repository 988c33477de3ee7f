//! The test bus itself.

use std::time::SystemTime;

use servicebus_processor::{RetryPolicy, ServiceBusClient};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_delayed_message_reaches_a_processor_after_a_day_of_tokens_and_idle_links() {
    let bus = TestBus::start(Broker::builder().queue("reminders")).await.unwrap();
    let (client, reminders) = (bus.client(), bus.broker().entity("reminders").unwrap());
    let processor = client.processor("reminders").process_message(|_| async { Ok(()) });
    let processor = processor.build().unwrap();
    processor.start().await.unwrap();
    let started = bus.now();
    client.sender("reminders").send(Message::new("unpaid?").with_delay(DAY)).await.unwrap();

    sleep(DAY - secs(1)).await;
    assert_eq!(processor.health().received, 0);
    sleep(secs(2)).await;
    assert_eq!((processor.health().completed, reminders.messages().len()), (1, 0));
    assert_eq!(bus.now().duration_since(started).unwrap().as_secs(), DAY.as_secs() + 1);
    assert_eq!(bus.broker().traffic().tokens_refused, 0);
}

#[tokio::test(start_paused = true)]
async fn rescheduled_retries_wait_in_virtual_time() {
    let bus = TestBus::start(Broker::builder().queue("orders")).await.unwrap();
    let orders = bus.broker().entity("orders").unwrap();
    sleep(DAY).await;
    orders.send("order").unwrap();
    let policy = RetryPolicy::rescheduled().max_attempts(2).initial_delay(HOUR).max_delay(HOUR);
    let processor = bus.client().processor("orders").retry(policy);
    let processor = processor.process_message(|_| async { Err("down".into()) }).build().unwrap();
    processor.start().await.unwrap();

    sleep(HOUR - secs(5)).await;
    assert_eq!(processor.health().received, 1);
    sleep(secs(10)).await;
    assert_eq!(orders.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_bus_leaves_the_clock_of_other_runtimes_alone() {
    let bus = TestBus::start(Broker::builder()).await.unwrap();
    sleep(DAY).await;
    let real_client = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let broker = Broker::builder().queue("orders").start().await.unwrap();
            let client = ServiceBusClient::from_connection_string(broker.connection_string());
            let (client, soon) = (client.unwrap(), Message::new("soon").with_delay(Duration::ZERO));
            client.sender("orders").send(soon).await.unwrap();
            client.receiver("orders").receive(1, secs(20)).await.unwrap().len()
        })
    });
    assert_eq!(real_client.join().unwrap(), 1);
    assert!(bus.now() > SystemTime::now() + DAY - HOUR);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_bus_works_on_a_running_clock_too() {
    let bus = TestBus::start(Broker::builder().queue("orders")).await.unwrap();
    let client = bus.client();
    client.sender("orders").send(Message::new("now")).await.unwrap();
    assert_eq!(client.receiver("orders").receive(1, secs(20)).await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_bad_broker_is_named_and_a_dropped_one_refuses_connections() {
    let error = TestBus::start(Broker::builder().max_message_size(0)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfiguration);
    assert!(error.to_string().contains("max_message_size"), "{error}");

    let client = TestBus::start(Broker::builder().queue("orders")).await.unwrap().client();
    let error = client.sender("orders").send(Message::new("late")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Connection);
}

#[test]
fn a_delay_beyond_the_calendar_ends_with_it() {
    let time = Message::new("never").with_delay(Duration::MAX).scheduled_enqueue_time().unwrap();
    assert_eq!(time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs(), 253_402_300_799);
}

#[tokio::test(start_paused = true)]
async fn an_idle_processor_stays_quiet_for_a_day() {
    let (bus, _) = bus_with("q", ms(50)).await;
    let log = Log::capture();
    let processor = start_working(bus.client().processor("q"), Duration::ZERO).await;
    sleep(DAY).await;
    assert!(processor.health().is_ready());
    assert_eq!((bus.broker().usage().billed_operations, &*log.text()), (0, ""));
    assert_eq!(bus.broker().traffic().connections, 1);
}

#[tokio::test(start_paused = true)]
async fn a_client_recovers_from_a_jump_beyond_its_tokens_and_its_retries_still_wait() {
    for jump in [2 * HOUR, 30 * DAY] {
        let (bus, queue) = bus_with("q", ms(50)).await;
        let policy = RetryPolicy::rescheduled().initial_delay(HOUR).max_delay(HOUR);
        let builder = bus.client().processor("q").retry(policy);
        let builder = builder.process_message(|context| async move {
            if context.attempt() == 1 { Err("not yet".into()) } else { Ok(()) }
        });
        let processor = builder.build().unwrap();
        processor.start().await.unwrap();
        queue.send("before").unwrap();
        sleep(secs(5)).await;

        bus.broker().fast_forward(jump);
        drained_within(MINUTE, &queue).await;
        queue.send("after").unwrap();
        sleep(HOUR / 2 - MINUTE).await;
        assert_eq!((processor.health().received, queue.counts().scheduled), (3, 1));
        drained_within(HOUR, &queue).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_keeps_a_long_time_to_live_and_its_copy_starts_a_new_one() {
    let (bus, queue) = bus_with("orders", ms(20)).await;
    let (client, life) = (bus.client(), 90 * DAY);
    client.sender("orders").send(Message::new("old").with_time_to_live(life)).await.unwrap();
    sleep(DAY).await;
    let receiver = client.receiver("orders");
    receiver.dead_letter(&receiver.receive(1, MINUTE).await.unwrap()[0], "no").await.unwrap();
    let dead = &queue.dead_letters()[0];
    assert_eq!(dead.time_to_live(), Some(life));

    let sent = bus.now();
    client.sender("orders").send(Message::from(dead)).await.unwrap();
    let expiry = queue.messages()[0].expires_at().unwrap();
    assert_eq!(expiry.duration_since(sent).unwrap().as_secs(), life.as_secs());
}
