//! Links that the broker forgets, that are opened by the hundred, and that are closed.

use futures::future::join_all;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_forgotten_management_link_is_replaced_though_no_renewal_waits_for_its_deadline() {
    let queue = Queue::new("q").lock_duration(secs(5)).max_delivery_count(100);
    let (bus, queue) = bus_with(queue, ms(50)).await;
    queue.send("work").unwrap();
    let processor = start_working(bus.client().processor("q"), secs(7)).await;
    drained_within(secs(10), &queue).await;

    bus.broker().forget_links();
    queue.send("work").unwrap();
    drained_within(4 * MINUTE, &queue).await;
    sleep(secs(10)).await;
    assert_eq!((processor.health().completed, bus.broker().traffic().connections), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_send_link_is_replaced_though_every_caller_gives_up_first() {
    let (bus, queue) = bus_with("q", ms(50)).await;
    let sender = bus.client().sender("q");
    sender.send("first").await.unwrap();
    queue.forget_links();

    let started = Instant::now();
    while timeout(secs(5), sender.send("next")).await.is_err() {
        assert!(started.elapsed() < secs(70));
    }
    assert_eq!((queue.ledger().enqueued, bus.broker().traffic().attaches), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn three_hundred_processors_that_first_renew_together_lose_no_lock() {
    let (bus, _) = bus_with("q", ms(50)).await;
    let client = bus.client();
    let queues: Vec<_> =
        (0..300).map(|n| bus.broker().add_queue(format!("q{n}").as_str()).unwrap()).collect();
    let start = |queue: &EntityHandle| start_working(client.processor(queue.path()), secs(70));
    let _processors = join_all(queues.iter().map(start)).await;
    queues.iter().for_each(|queue| _ = queue.send("work").unwrap());

    sleep(secs(72)).await;
    for ledger in queues.iter().map(EntityHandle::ledger) {
        assert_eq!((ledger.completed, ledger.locks_lost), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_send_beside_idle_session_processors_takes_a_few_round_trips() {
    for idle_for in [ms(500), ms(800), secs(59), secs(61)] {
        let (bus, _) = bus_with(Queue::new("q").requires_session(), ms(100)).await;
        bus.broker().add_queue("out").unwrap();
        let client = bus.client();
        let builder = || client.session_processor("q").max_concurrent_sessions(100);
        let _idle = join_all((0..5).map(|_| start_working(builder(), Duration::ZERO))).await;
        sleep(idle_for).await;

        let started = Instant::now();
        client.sender("out").send("first").await.unwrap();
        assert!(started.elapsed() < ms(500), "{:?} after {idle_for:?}", started.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_closed_processor_keeps_no_link_though_its_handle_lives_on() {
    for sessions in [false, true] {
        let queue = if sessions { Queue::new("q").requires_session() } else { Queue::new("q") };
        let (bus, queue) = bus_with(queue, ms(50)).await;
        let client = bus.client();
        let sender = client.sender("q");
        sender.send(Message::new("work").with_session_id("a")).await.unwrap();
        let links_before = bus.broker().traffic().open_links;
        let builder = if sessions { client.session_processor("q") } else { client.processor("q") };
        let processor = start_working(builder, secs(70)).await;
        drained_within(2 * MINUTE, &queue).await;
        assert!(bus.broker().traffic().requests > 0);

        assert!(processor.close().await.is_clean());
        sleep(secs(1)).await;
        assert_eq!(bus.broker().traffic().open_links, links_before, "sessions: {sessions}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_closed_receiver_keeps_no_link_and_spares_a_session_that_it_accepted() {
    let (bus, _) = bus_with(Queue::new("q").requires_session(), ms(50)).await;
    let client = bus.client_builder().token_lifetime(secs(20)).build().unwrap();
    let (parent, peeking) = (client.receiver("q"), client.receiver("q"));
    let session = parent.accept_session("a").await.unwrap();
    let links_before = bus.broker().traffic().open_links;
    peeking.peek(1).await.unwrap();

    tokio::join!(parent.close(), peeking.close());
    sleep(secs(40)).await;
    assert_eq!(bus.broker().traffic().open_links, links_before);
    session.renew_session_lock().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_schedule_or_a_state_too_large_for_the_management_link_is_refused_before_it_is_sent() {
    let (bus, queue) = bus_with(Queue::new("q").requires_session(), ms(50)).await;
    // A send link takes this much. The request around it is what passes the limit.
    let (client, large) = (bus.client(), vec![0; (256 << 10) - 150]);
    let session = client.receiver("q").accept_session("a").await.unwrap();
    let (sender, message) = (client.sender("q"), Message::new(large.clone()).with_session_id("a"));

    let scheduled = sender.schedule(message.clone(), bus.now() + HOUR).await.unwrap_err();
    let stored = session.set_session_state(large).await.unwrap_err();
    assert_eq!([scheduled.kind(), stored.kind()], [ErrorKind::MessageTooLarge; 2]);
    assert_eq!(bus.broker().traffic().requests, 0);

    session.set_session_state("small").await.unwrap();
    sender.send(message.with_delay(HOUR)).await.unwrap();
    assert_eq!(queue.counts().scheduled, 1);
}

#[tokio::test(start_paused = true)]
async fn an_attach_that_is_answered_busy_rests_for_two_seconds() {
    for sessions in [false, true] {
        let queue = if sessions { Queue::new("q").requires_session() } else { Queue::new("q") };
        let (bus, queue) = bus_with(queue, ms(10)).await;
        queue.send(Message::new("work").with_session_id("a")).unwrap();
        let busy = bus.broker().inject(Fault::refuse(Operation::Attach, Condition::ServerBusy));
        let client = bus.client();
        let builder = if sessions { client.session_processor("q") } else { client.processor("q") };
        let (_processor, ()) = tokio::join!(start_working(builder, Duration::ZERO), async {
            busy.wait_for_hits(1).await;
            sleep(ms(1990)).await;
        });
        assert_eq!(busy.hits(), 1, "sessions: {sessions}");
        busy.clear();
        drained_within(secs(10), &queue).await;
    }
}
