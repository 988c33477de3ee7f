use std::{future::pending, time::Duration};

use futures::StreamExt;
use servicebus_broker::{Condition, Fault, Operation, Status};
use servicebus_processor::{ErrorKind, ErrorSource, Health, HealthState, Message};
use tokio::time::{Instant, sleep};
use tracing::Level;

use crate::rig::*;

fn is_down_with(kind: ErrorKind) -> impl Fn(&Health) -> bool {
    move |health| {
        health.state == HealthState::Recovering
            && health.cause.as_ref().is_some_and(|cause| cause.kind() == kind)
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_the_broker_forgot_is_noticed_and_replaced_once() {
    let rig = Rig::new().await;
    let processor = rig.start_quick(rig.processor()).await;
    rig.ledger_shows(|ledger| ledger.credit == 1).await;

    rig.queue.forget_links();
    rig.seed(3);
    let health = health_shows(&processor, |health| health.completed == 3).await;
    assert_eq!((health.reconnects, rig.broker.traffic().attaches), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_socket_that_swallows_all_bytes_is_noticed_and_replaced_once() {
    let rig = Rig::new().await;
    let processor = rig.start_quick(rig.processor()).await;
    rig.ledger_shows(|ledger| ledger.credit == 1).await;

    rig.broker.black_hole_connections();
    health_shows(&processor, |health| health.reconnects == 1).await;
    rig.seed(3);
    // The dead connection's credit may swallow one, which returns when its lock runs out.
    rig.ledger_shows(|ledger| ledger.completed >= 2).await;
    rig.queue.expire_locks();
    rig.drained().await;
    assert_eq!(rig.broker.traffic().connections, 2);
}

#[tokio::test(start_paused = true)]
async fn a_healthy_idle_link_answers_its_probes_and_raises_no_error() {
    let rig = Rig::new().await;
    let idle = rig.start_quick(rig.processor()).await;
    sleep(Duration::from_secs(9 * 60)).await;
    assert!(rig.broker.usage().probes + rig.broker.usage().drains >= 8);

    rig.seed(1);
    let health = health_shows(&idle, |health| health.completed == 1).await;
    assert_eq!((health.reconnects, rig.reported(), rig.queue.ledger().peak_credit), (0, vec![], 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_processor_shows_it_and_spares_the_others_on_its_client() {
    let rig = Rig::new().await;
    let mut queues = Vec::new();
    for name in ["hung", "unanswered", "well"] {
        queues.push(rig.broker.add_queue(name).unwrap());
        queues.last().unwrap().send_all((0..300).map(|_| Message::new("work"))).unwrap();
    }
    rig.broker.inject(Fault::ignore(Operation::Settle).on("unanswered"));
    let wide = |queue| rig.client.processor(queue).max_concurrent_calls(50).prefetch_count(200);
    let hung = rig.start(wide("hung"), |_| pending()).await;
    let unanswered = rig.start_quick(wide("unanswered")).await;
    let hung = health_shows(&hung, |health| health.in_handlers == 50).await;
    let unanswered = health_shows(&unanswered, |health| health.settling == 50).await;

    let well = rig.start_quick(wide("well")).await;
    health_shows(&well, |health| health.completed == 300).await;
    assert!(hung.oldest_handler.is_some() && unanswered.oldest_handler.is_some());
    assert_eq!((unanswered.completed, rig.broker.traffic().connections), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn routine_detaches_lose_nothing_and_log_no_error() {
    let (rig, logs) = (Rig::new().await, watch_logs());
    let processor = rig.start_quick(rig.client.processor(QUEUE)).await;
    for round in 1..=20 {
        rig.ledger_shows(|ledger| ledger.credit == 1).await;
        rig.queue.detach_links(Condition::DetachForced);
        rig.seed(1);
        health_shows(&processor, |health| health.completed == round).await;
    }
    assert_eq!(
        (rig.seen.counts(), processor.health().reconnects, logs()),
        (vec![1; 20], 20, vec![])
    );
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_does_not_flood_the_log() {
    let (rig, logs) = (Rig::new().await, watch_logs());
    let refusals =
        rig.broker.inject(Fault::refuse(Operation::Attach, Condition::NotFound).times(40));
    let processor = rig.start_quick(rig.client.processor(QUEUE).monitor_interval(ms(5))).await;

    health_shows(&processor, Health::is_ready).await;
    assert_eq!((refusals.hits(), logs()), (40, vec![Level::ERROR; 6]));
}

#[tokio::test(start_paused = true)]
async fn a_disabled_or_deleted_entity_is_named_and_work_resumes_when_it_is_back() {
    let mut rig = Rig::new().await;
    let processor = rig.start_quick(rig.processor()).await;
    health_shows(&processor, Health::is_ready).await;

    rig.queue.set_status(Status::Disabled).unwrap();
    health_shows(&processor, is_down_with(ErrorKind::EntityDisabled)).await;
    sleep(Duration::from_secs(3600)).await;
    rig.queue.set_status(Status::Active).unwrap();
    rig.seed(1);
    let enabled = Instant::now();
    health_shows(&processor, |health| health.completed == 1).await;
    assert!(enabled.elapsed() <= Duration::from_secs(10));

    rig.queue.delete().unwrap();
    health_shows(&processor, is_down_with(ErrorKind::EntityNotFound)).await;
    rig.queue = rig.broker.add_queue(QUEUE).unwrap();
    rig.seed(1);
    health_shows(&processor, |health| health.completed == 2).await;
    assert!(rig.reported().iter().all(|(source, _)| *source == ErrorSource::Receive));
}

#[tokio::test(start_paused = true)]
async fn health_turns_bad_and_good_again_with_no_message() {
    let rig = Rig::new().await;
    let processor = rig.start_quick(rig.processor()).await;
    health_shows(&processor, Health::is_ready).await;
    let mut changes = processor.health_changes().map(|health| health.state);
    assert_eq!(changes.next().await, Some(HealthState::Running));

    let refusals =
        rig.broker.inject(Fault::refuse(Operation::Connect, Condition::ConnectionForced));
    rig.broker.cut_connections();
    soon(refusals.wait_for_hits(3)).await;
    assert_eq!(soon(changes.next()).await, Some(HealthState::Recovering));
    refusals.clear();
    health_shows(&processor, Health::is_ready).await;
    assert_eq!(changes.next().await, Some(HealthState::Running));
    processor.close().await;
    assert_eq!(changes.collect::<Vec<_>>().await, [HealthState::Closed]);
}

#[tokio::test(flavor = "multi_thread")]
async fn processors_senders_and_receivers_recover_through_one_reconnect() {
    let rig = Rig::new().await;
    rig.broker.add_queue("other").unwrap();
    let (sender, receiver) = (rig.client.sender(QUEUE), rig.client.receiver("other"));
    let first = rig.start_quick(rig.processor()).await;
    let second = rig.start_quick(rig.processor()).await;
    for connections in 1..=2 {
        let (sent, peeked) = tokio::join!(sender.send(Message::new("work")), receiver.peek(1));
        assert!(sent.is_ok() && peeked.is_ok(), "{sent:?} {peeked:?}");
        rig.ledger_shows(|ledger| ledger.credit == 2 && ledger.completed >= connections).await;
        assert_eq!(rig.broker.traffic().connections, connections);
        rig.broker.cut_connections();
    }
    tokio::join!(first.close(), second.close());
}

#[tokio::test(start_paused = true)]
async fn a_hundred_slots_make_one_paced_series_of_attempts_which_close_interrupts() {
    for fault in ["wrong key", "missing entity", "refused connection", "detached at once"] {
        let rig = Rig::new().await;
        let wrong_key =
            rig.broker.connection_string().replace("SharedAccessKey=", "SharedAccessKey=x");
        let builder = match fault {
            "wrong key" => rig
                .broker
                .client_builder()
                .connection_string(&wrong_key)
                .build()
                .unwrap()
                .processor(QUEUE),
            "missing entity" => rig.client.processor("missing"),
            _ => rig.client.processor(QUEUE),
        };
        match fault {
            "refused connection" => {
                rig.broker.inject(Fault::refuse(Operation::Connect, Condition::ConnectionForced))
            }
            _ => rig
                .broker
                .inject(Fault::refuse(Operation::KeepLink, Condition::DetachForced).on(QUEUE)),
        };
        let started = Instant::now();
        let builder = rig.logging_errors(builder).max_concurrent_calls(100);
        let processor = rig.start_quick(builder).await;

        rig.errors.reaches(4).await;
        assert!(started.elapsed() >= ms(250), "{fault}");
        assert!(soon(processor.close()).await.is_clean());
        let (traffic, reported) = (rig.broker.traffic(), rig.errors.all().len() as u64);
        let attempts = traffic.connections.max(traffic.attaches).max(traffic.tokens_refused);
        assert!(attempts <= reported + 2, "{fault}: {traffic:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn full_concurrency_returns_after_any_order_of_failures() {
    for seed in 0..8 {
        let (rig, mut random) = (Rig::new().await, fastrand::Rng::with_seed(seed));
        let processor = rig.start_gated(rig.processor().max_concurrent_calls(8)).await;
        for _ in 0..6 {
            let reconnects = health_shows(&processor, Health::is_ready).await.reconnects;
            rig.seed(1);
            let operation = random
                .choice([Operation::Connect, Operation::PutToken, Operation::Attach])
                .unwrap();
            let condition = random
                .choice([Condition::ServerBusy, Condition::InternalError, Condition::NotFound])
                .unwrap();
            rig.broker.inject(Fault::refuse(operation, condition).times(random.u64(1..3)));
            match random.u8(0..3) {
                0 => rig.broker.cut_connections(),
                1 => rig.broker.close_connections(Condition::ConnectionForced),
                _ => rig.queue.detach_links(Condition::DetachForced),
            }
            health_shows(&processor, |health| health.reconnects > reconnects).await;
        }
        rig.seed(20);
        health_shows(&processor, |health| health.in_handlers == 8).await;
        assert_eq!(rig.seen.reaches(8).await.len(), 8, "seed {seed}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_and_links_return_to_where_they_began() {
    let rig = Rig::with_sessions().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    (0..300).for_each(|session| rig.seed_session(&format!("{session}-"), 3));
    let builder = rig.session_processor().max_concurrent_sessions(20).session_idle_timeout(ms(5));
    let processor = rig.start_quick(builder.monitor_interval(ms(20))).await;
    for completed in (0..900).step_by(100) {
        rig.ledger_shows(|ledger| ledger.completed > completed).await;
        rig.broker.cut_connections();
    }
    rig.drained().await;

    processor.close().await;
    rig.client.close().await;
    soon(rig.broker.wait_until(|| rig.broker.traffic().open_links == 0)).await;
    soon(async {
        while tasks() > before {
            tokio::task::yield_now().await;
        }
    })
    .await;
}
