//! A message's writes happen once, and its outputs leave only with them.

use std::time::{Duration, SystemTime};

use servicebus_broker::{Condition, Fault, Operation, Queue};
use servicebus_processor::{Entity, ErrorKind, Failure, HostedRelay, Message};
use servicebus_processor::{MessageContext, RetryPolicy, Router};
use sqlx::{Connection, Executor, pool::PoolOptions};

use super::rig::{App, DAY, Rig, bodies, soon};

#[tokio::test]
async fn a_senders_duplicates_are_booked_and_announced_once() {
    for atomic in [false, true] {
        let rig = Rig::new().await;
        for id in ["a", "a", "b", "a", "b"] {
            rig.pay(id, id);
        }
        let builder = rig.bookkeeper().max_concurrent_calls(20).auto_prefetch();
        rig.drain(if atomic { builder.atomic() } else { builder }).await;

        assert_eq!(rig.bookings().await, ["a", "b"]);
        assert_eq!((rig.events.messages().len(), rig.app.calls()), (2, 2));
        assert_eq!(rig.payments.ledger().completed, 5);
        assert_eq!(rig.rows("outputs").await, 0, "a close deletes what was sent");
    }
}

#[tokio::test]
async fn a_failed_attempt_leaves_nothing_under_any_retry_policy() {
    let quick = |policy: RetryPolicy| Some(policy.initial_delay(Duration::from_millis(10)));
    let policies = [RetryPolicy::in_place(), RetryPolicy::parked(), RetryPolicy::rescheduled()];
    for policy in policies.map(quick).into_iter().chain([None]) {
        let rig = Rig::new().await;
        rig.pay("a", "a");
        let handler = |app: App, _: u32, context: MessageContext| async move {
            let call = app.book(&context).await?;
            context.send("events", call.to_string())?;
            if call == 1 {
                Err("declined".into())
            } else {
                Ok::<_, servicebus_processor::BoxError>(())
            }
        };
        rig.payments.send(Message::new("7").with_message_id("b").with_subject("Pay")).unwrap();
        let router = Router::by_subject(rig.app.clone()).route("Pay", handler);
        let builder = policy.into_iter().fold(rig.processor(), |builder, it| builder.retry(it));
        rig.drain(builder.handler(router)).await;

        assert_eq!(
            (rig.bookings().await, bodies(&rig.events)),
            (vec!["7".into()], vec!["2".into()])
        );
        assert_eq!((rig.rows("inbox").await, rig.reasons().len()), (1, 1), "one has no route");
    }
}

#[tokio::test]
async fn each_consumer_has_keys_of_its_own() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    rig.drain(rig.bookkeeper()).await;
    rig.entity("steps").send(Message::new("a").with_message_id("a").with_session_id("s")).unwrap();
    let (app, steps) = (rig.app.clone(), rig.client.session_processor("steps"));
    let steps = steps.unit_of_work(app.outbox.clone());
    rig.drain(steps.process_message(|context| app.book_and_announce(context))).await;
    assert_eq!(rig.bookings().await, ["a", "a"]);
}

#[tokio::test]
async fn a_known_id_with_another_body_is_dead_lettered() {
    let rig = Rig::new().await;
    rig.pay("a", "ten");
    rig.pay("a", "twenty");
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["ten"]);
    assert_eq!(rig.reasons(), ["InboxKeyReused"]);
}

#[tokio::test]
async fn messages_without_an_id_are_told_apart() {
    let rig = Rig::new().await;
    rig.pay("", "a");
    rig.pay("", "a");
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["a", "a"]);
}

#[tokio::test]
async fn the_key_can_be_replaced() {
    let rig = Rig::with(|builder| {
        builder.key(|input| Ok(input.message().subject().ok_or("no subject")?.to_owned()))
    });
    let rig = rig.await;
    for id in ["1", "2"] {
        rig.payments.send(Message::new("a").with_message_id(id).with_subject("same")).unwrap();
    }
    rig.pay("3", "b");
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["a"]);
    assert_eq!(rig.reasons(), ["NoInboxKey"]);
}

/// A replay's copy of a message that was first sent eight days ago.
fn old(id: &str) -> Message {
    Message::new(id)
        .with_message_id("copy")
        .with_property("replay-message-id", "copy")
        .with_property("replay-original-message-id", id)
        .with_property("replay-original-sequence-number", 1000_i64)
        .with_property(
            "replay-original-enqueued-time",
            SystemTime::now() - Duration::from_secs(8 * DAY),
        )
}

#[tokio::test]
async fn an_unknown_message_from_before_the_retention_is_dead_lettered() {
    let rig = Rig::new().await;
    rig.pay("known", "known");
    rig.payments.send_all([old("known"), old("unknown")]).unwrap();
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["known"]);
    assert_eq!(rig.reasons(), ["TooOldForInbox"]);

    let rig = Rig::with(|builder| builder.accept_old_messages()).await;
    rig.payments.send(old("unknown")).unwrap();
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["unknown"]);
}

#[tokio::test]
async fn an_output_that_cannot_be_sent_rolls_the_writes_back() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let app = rig.app.clone();
    let builder = rig.processor().process_message(|context| async move {
        app.book(&context).await?;
        Ok(context.send("events", vec![0; 2 << 20])?)
    });
    rig.drain(builder).await;
    assert_eq!(
        (rig.bookings().await.len(), rig.rows("inbox").await, rig.reasons().len()),
        (0, 0, 1)
    );
}

#[tokio::test]
async fn an_output_that_is_refused_after_the_commit_is_sent_by_the_replay() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let refusal = rig.broker.inject(Fault::refuse(Operation::Send, Condition::NotAllowed));
    rig.drain(rig.bookkeeper().retry(RetryPolicy::in_place().max_attempts(1))).await;
    let dead = rig.payments.dead_letters().remove(0);
    assert_eq!(dead.property("failure-kind").unwrap().as_str(), Some("CommittedNotSent"));
    assert_eq!((rig.bookings().await.len(), rig.events.messages().len()), (1, 0));

    refusal.clear();
    rig.payments.send(dead.copy_for_replay(&"payments".into(), &"payments".into())).unwrap();
    rig.drain(rig.bookkeeper()).await;
    assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["a".into()], 1));
}

#[tokio::test]
async fn a_committed_message_that_uses_up_its_deliveries_says_that_it_was_committed() {
    let rig = Rig::new().await;
    let queue = rig.broker.add_queue(Queue::new("brief").max_delivery_count(2)).unwrap();
    queue.send("a").unwrap();
    rig.broker.inject(Fault::refuse(Operation::Send, Condition::NotAllowed));
    let (app, builder) = (rig.app.clone(), rig.client.processor("brief"));
    let builder = builder.unit_of_work(app.outbox.clone());
    let processor = builder.process_message(|it| app.book_and_announce(it)).build().unwrap();
    soon(processor.run_until(queue.drained())).await.unwrap();

    let dead = queue.dead_letters().remove(0);
    assert_eq!(dead.dead_letter_reason(), Some("MaxDeliveryCountExceeded"));
    assert_eq!(dead.property("failure-kind"), Some(&"CommittedNotSent".into()));
    assert_eq!(rig.app.calls(), 1);
}

#[tokio::test]
async fn a_dead_letter_that_is_sent_home_in_any_way_is_booked_and_announced_once() {
    for way in ["sender", "context", "outbox"] {
        let rig = Rig::new().await;
        rig.pay("a", "a");
        let refusal = rig.broker.inject(Fault::refuse(Operation::Send, Condition::NotAllowed));
        rig.drain(rig.bookkeeper().atomic().retry(RetryPolicy::in_place().max_attempts(1))).await;
        refusal.clear();

        let (sender, pool) = (rig.client.sender("payments"), rig.pool.clone());
        let (outbox, relay) = (rig.app.outbox.clone(), rig.app.outbox.relay(&rig.client));
        let builder = rig.client.processor(Entity::queue("payments").dead_letter_queue());
        let builder = builder.process_message(move |context| async move {
            let copy = Message::from(context.message());
            match way {
                "sender" => sender.send(copy).await?,
                "context" => context.send("payments", copy)?,
                _ => {
                    let mut transaction = pool.begin().await?;
                    outbox.send(&mut transaction, "payments", copy).await?;
                    outbox.commit(transaction).await?;
                }
            }
            Ok(())
        });
        relay.start().await.unwrap();
        let is_home = rig.payments.wait_until(|it| it.counts().available == 1);
        soon(builder.build().unwrap().run_until(is_home)).await.unwrap();
        rig.drain(rig.bookkeeper().atomic()).await;
        assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["a".into()], 1), "{way}");
    }
}

#[tokio::test]
async fn each_death_of_a_message_is_new_to_the_processor_of_its_dead_letters() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    for deaths in 1..=2 {
        let failing = rig.client.processor("payments");
        rig.drain(failing.process_message(|_| async { Err(Failure::permanent("no").into()) }))
            .await;
        let (app, dead) = (rig.app.clone(), Entity::queue("payments").dead_letter_queue());
        let builder = rig.client.processor(dead).unit_of_work(app.outbox.clone()).max_messages(1);
        let builder = builder.process_message(|context| async move {
            app.book(&context).await?;
            Ok(context.send("payments", Message::from(context.message()))?)
        });
        soon(builder.build().unwrap().run_until(std::future::pending::<()>())).await.unwrap();
        assert_eq!((rig.app.calls(), bodies(&rig.payments)), (deaths, vec!["a".into()]));
    }
}

#[tokio::test]
async fn copies_of_one_dead_letter_that_differ_are_each_booked() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let failing = rig.client.processor("payments");
    rig.drain(failing.process_message(|_| async { Err(Failure::permanent("no").into()) })).await;
    let builder = rig.client.processor(Entity::queue("payments").dead_letter_queue());
    let builder = builder.max_messages(1).process_message(|context| async move {
        let copy = |tenant| Message::from(context.message()).with_property("tenant", tenant);
        Ok((0..3).try_for_each(|tenant| context.send("payments", copy(tenant)))?)
    });
    soon(builder.build().unwrap().run_until(std::future::pending::<()>())).await.unwrap();
    rig.drain(rig.bookkeeper()).await;
    assert_eq!(rig.bookings().await, ["a", "a", "a"]);
}

#[tokio::test]
async fn a_handler_can_neither_commit_nor_swap_its_transaction() {
    for statement in ["COMMIT", "ROLLBACK", "ROLLBACK; BEGIN"] {
        let rig = Rig::new().await;
        rig.pay("a", "a");
        let app = rig.app.clone();
        let builder = rig.processor().process_message(move |context| async move {
            let call = app.book(&context).await?;
            if call == 1 {
                app.run(&context, statement).await?;
            }
            Ok(context.send("events", call.to_string())?)
        });
        rig.drain(builder).await;
        assert_eq!(rig.bookings().await, ["a"], "{statement}");
        assert_eq!(bodies(&rig.events), ["2"], "{statement}");
    }
}

#[tokio::test]
async fn a_nested_transaction_gets_past_an_error() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let app = rig.app.clone();
    let builder = rig.processor().process_message(|context| async move {
        let mut db = app.outbox.transaction(&context).await?;
        let mut nested = db.begin().await?;
        assert!(nested.execute("SELECT * FROM nowhere").await.is_err());
        nested.rollback().await?;
        db.begin().await?.commit().await?;
        drop(db);
        app.book_and_announce(context).await
    });
    rig.drain(builder).await;
    assert_eq!((rig.bookings().await.len(), rig.app.calls()), (1, 1));
}

#[tokio::test]
async fn a_handler_cannot_settle_ahead_of_the_commit_or_keep_the_transaction() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let (app, (tell, told)) = (rig.app.clone(), std::sync::mpsc::channel());
    let builder = rig.processor().process_message(|context| async move {
        app.book(&context).await?;
        tell.send((context.complete().await, context))?;
        Ok(())
    });
    rig.drain(builder).await;
    let (completion, context) = told.try_recv().unwrap();
    assert_eq!(completion.unwrap_err().kind(), ErrorKind::NotAllowed);
    assert_eq!(
        rig.app.outbox.transaction(&context).await.unwrap_err().kind(),
        ErrorKind::NotAllowed
    );
    assert_eq!(rig.bookings().await, ["a"]);
}

#[tokio::test]
async fn borrowing_the_transaction_twice_fails_with_the_cause() {
    let rig = Rig::with(|builder| builder.claim_timeout(Duration::from_millis(50))).await;
    rig.pay("a", "a");
    let outbox = rig.app.outbox.clone();
    let builder = rig.processor().process_message(|context| async move {
        let _first = outbox.transaction(&context).await?;
        Ok(outbox.transaction(&context).await.map(drop).map_err(Failure::permanent)?)
    });
    rig.drain(builder).await;
    let dead = rig.payments.dead_letters().remove(0);
    assert!(dead.dead_letter_description().unwrap().contains("still borrowed"));
}

#[tokio::test]
async fn a_waiting_retry_holds_no_connection() {
    for policy in [RetryPolicy::in_place(), RetryPolicy::parked()] {
        let rig = Rig::new().await;
        let pool = PoolOptions::new().max_connections(1);
        let app = rig.app_on(pool.connect_lazy_with(rig.database.options.clone())).await;
        for id in ["bad", "b", "c", "d"] {
            rig.pay(id, id);
        }
        let builder = rig.client.processor("payments").unit_of_work(app.outbox.clone());
        let builder = builder.max_concurrent_calls(3).drain_timeout(Duration::from_millis(100));
        let builder = builder.retry(
            policy.initial_delay(Duration::from_secs(3600)).max_delay(Duration::from_secs(3600)),
        );
        let builder = builder.process_message(|context| async move {
            app.book(&context).await?;
            if context.message().text()? == "bad" { Err("declined".into()) } else { Ok(()) }
        });
        let others_done = rig.broker.wait_until(|| rig.payments.ledger().completed == 3);
        soon(builder.build().unwrap().run_until(others_done)).await.unwrap();
        assert_eq!(rig.bookings().await, ["b", "c", "d"]);
    }
}

#[tokio::test]
async fn a_batch_skips_its_repeats_and_loses_only_its_bad_row() {
    for (queue, marks_it) in
        [("payments", false), ("payments", true), ("steps", false), ("steps", true)]
    {
        let rig = Rig::new().await;
        let payment = |id: &str| Message::new(id).with_message_id(id).with_session_id("s");
        let input = rig.entity(queue);
        input.send_all(["a", "b", "a", "bad", "c", "b", "d"].map(payment)).unwrap();
        let (app, builder) = match queue {
            "steps" => (rig.app.clone(), rig.client.session_processor(queue)),
            _ => (rig.app.clone(), rig.client.processor(queue)),
        };
        let builder = builder.unit_of_work(app.outbox.clone());
        let builder =
            builder.process_batch(10, Duration::from_millis(200), move |batch| async move {
                for context in batch {
                    app.clone().book_and_announce(context.clone()).await?;
                    match context.message().text()? {
                        "bad" if marks_it => context.fail(Failure::permanent("bad")),
                        "bad" => return Err(Failure::permanent("bad").into()),
                        _ => {}
                    }
                }
                Ok(())
            });
        rig.drain(builder).await;

        let mut announced = bodies(&rig.events);
        announced.sort();
        assert_eq!(rig.bookings().await, ["a", "b", "c", "d"], "{queue} {marks_it}");
        assert_eq!(announced, ["a", "b", "c", "d"], "{queue} {marks_it}");
        assert_eq!(input.dead_letters().len(), 1, "{queue} {marks_it}");
    }
}
