//! What only a database with several writers, and a network before it, can get wrong.

use std::sync::Arc;
use std::time::Duration;

use servicebus_outbox::PgOutbox;
use servicebus_processor::{ErrorKind, HealthState, HostedRelay, Message};
use servicebus_processor::{ProcessorBuilder, RetryPolicy};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool, raw_sql};
use tokio::sync::Notify;

use crate::common::rig::{App, Rig, bodies, soon, until};
use crate::{Database, line};

fn bookkeeper(rig: &Rig, app: App) -> ProcessorBuilder {
    let builder = rig.client.processor("payments").unit_of_work(app.outbox.clone());
    builder.process_message(|context| app.book_and_announce(context))
}

fn one_attempt() -> RetryPolicy {
    RetryPolicy::in_place().max_attempts(1)
}

#[tokio::test]
async fn an_error_that_the_handler_swallowed_fails_the_attempt() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let app = rig.app.clone();
    let builder = rig.processor().process_message(|context| async move {
        if app.book(&context).await? == 1 {
            _ = app.run(&context, "SELECT 1 / 0").await;
        }
        Ok(())
    });
    rig.drain(builder).await;
    assert_eq!((rig.bookings().await.len(), rig.app.calls()), (1, 2));
}

#[tokio::test]
async fn a_message_takes_two_round_trips_whose_text_shows_no_body() {
    let rig = Rig::new().await;
    let (pool, line) = line::open(&rig.database.options).await;
    let outbox = rig.app_on(pool).await.outbox;
    rig.pay("a", "a");
    let builder = rig.client.processor("payments").unit_of_work(outbox);
    rig.drain(builder.process_message(|it| async move { Ok(it.send("events", "a secret")?) }))
        .await;

    let requests = std::mem::take(&mut line.lock().requests);
    let count = |text: &str| requests.iter().filter(|it| it.contains(text)).count();
    let with_both = |a, b| requests.iter().filter(|it| it.contains(a) && it.contains(b)).count();
    assert_eq!(
        (with_both("BEGIN", "INSERT"), with_both("INSERT", "COMMIT AND"), count("INSERT")),
        (1, 1, 2)
    );
    assert_eq!(count("servicebus_guard"), 2);
    assert_eq!(count("a secret") + count(&hex::encode("a secret")), 0);
    assert_eq!(bodies(&rig.events), ["a secret"]);
}

#[tokio::test]
async fn a_commit_that_is_not_answered_is_found_by_the_next_claim() {
    let rig = Rig::new().await;
    let (pool, line) = line::open(&rig.database.options).await;
    let app = rig.app_on(pool).await;
    line.lock().loses_answer_to = Some("COMMIT AND CHAIN");
    rig.pay("a", "a");
    rig.drain(bookkeeper(&rig, app).atomic().retry(one_attempt())).await;
    assert_eq!((line.lock().loses_answer_to, rig.reasons().len()), (None, 0));
    assert_eq!((rig.bookings().await.len(), rig.app.calls()), (1, 1));
    assert_eq!(bodies(&rig.events), ["a"]);
}

#[tokio::test]
async fn a_database_that_goes_down_before_the_commit_costs_no_attempt() {
    let rig = Rig::new().await;
    let (pool, line) = line::open(&rig.database.options).await;
    let (app, breaks) = (rig.app_on(pool).await, line.clone());
    rig.pay("a", "a");
    let builder = rig.client.processor("payments").unit_of_work(app.outbox.clone());
    let builder = builder.retry(one_attempt()).process_message(|context| async move {
        let call = app.book(&context).await?;
        breaks.lock().is_down = call == 1;
        Ok(())
    });
    rig.drain(builder.process_error(|_| async move {
        line.lock().is_down = false;
        Ok(())
    }))
    .await;
    assert_eq!((rig.bookings().await.len(), rig.reasons().len()), (1, 0));
}

#[tokio::test]
async fn a_handler_that_loses_its_connection_to_a_healthy_database_uses_up_its_attempts() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let app = rig.app.clone();
    let builder = rig.processor().retry(one_attempt()).process_message(|context| async move {
        _ = app.run(&context, "SELECT pg_terminate_backend(pg_backend_pid())").await;
        Ok(())
    });
    rig.drain(builder).await;
    assert_eq!((rig.rows("inbox").await, rig.reasons().len()), (0, 1));
}

#[tokio::test]
async fn a_database_that_is_down_costs_a_lone_message_no_delivery() {
    let rig = Rig::new().await;
    let (pool, line) = line::open(&rig.database.options).await;
    let app = rig.app_on(pool).await;
    let relay = app.outbox.relay(&rig.client);
    line.lock().is_down = true;
    rig.pay("a", "a");
    rig.note([("ordered", Message::new("noted").with_session_id("s"))]).await;
    let processor = bookkeeper(&rig, app).build().unwrap();
    processor.start().await.unwrap();
    relay.start().await.unwrap();
    until(async || processor.health().failed >= 3).await;
    let health = relay.health();
    assert_eq!((health.state, health.is_ready()), (HealthState::Recovering, true));
    assert_eq!(health.cause.unwrap().kind(), ErrorKind::Database);

    line.lock().is_down = false;
    soon(rig.payments.drained()).await;
    until(async || rig.rows("outbox").await == 0 && relay.health().is_working()).await;
    assert_eq!((rig.bookings().await.len(), rig.payments.ledger().delivered), (1, 1));
}

/// Starts a handler that books the first payment, and then waits to be let go.
async fn hang(rig: &Rig, builder: ProcessorBuilder) -> (impl Sized + use<>, Arc<Notify>) {
    let (app, gate, booked) = (rig.app.clone(), Arc::new(Notify::new()), Arc::new(Notify::new()));
    let (waits, tells) = (gate.clone(), booked.clone());
    let builder = builder.max_messages(1).process_message(|context| async move {
        app.book_and_announce(context).await?;
        tells.notify_one();
        waits.notified().await;
        Ok(())
    });
    let processor = builder.build().unwrap();
    processor.start().await.unwrap();
    soon(booked.notified()).await;
    (processor, gate)
}

#[tokio::test]
async fn a_copy_that_waited_for_the_first_sends_its_outputs() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let (_first, gate) = hang(&rig, rig.processor().atomic()).await;
    // The first goes on, unaware, and the broker will refuse its transaction.
    rig.payments.expire_locks();
    let let_go = async {
        let schema = rig.database.schema.split('"').nth(1).unwrap();
        let waiting = format!(
            "SELECT pid FROM pg_stat_activity WHERE wait_event = 'transactionid' \
             AND query LIKE '%{schema}%'"
        );
        until(async || !rig.column(&waiting).await.is_empty()).await;
        gate.notify_one();
    };
    tokio::join!(rig.drain(rig.bookkeeper().atomic()), let_go);
    assert_eq!((bodies(&rig.events), rig.app.calls()), (vec!["a".into()], 1));
}

#[tokio::test]
async fn a_frozen_handler_holds_its_key_only_until_the_idle_timeout() {
    let rig = Rig::with(|builder| {
        builder.claim_timeout(Duration::from_millis(100)).idle_timeout(Duration::from_secs(2))
    });
    let rig = rig.await;
    rig.pay("a", "a");
    let _frozen = hang(&rig, rig.processor()).await;
    rig.payments.expire_locks();
    let (tell, errors) = std::sync::mpsc::channel();
    let builder = rig
        .bookkeeper()
        .process_error(move |error| async move { Ok(tell.send(error.to_string())?) });
    rig.drain(builder).await;
    assert_eq!(rig.bookings().await, ["a"]);
    assert!(
        errors.try_iter().all(|error| error.contains("another handler has this message's key"))
    );
}

#[tokio::test]
async fn a_handler_is_rolled_back_once_its_lock_is_known_to_be_lost() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    let (app, payments) = (rig.app.clone(), rig.payments.clone());
    let builder = rig.processor().process_message(|context| async move {
        if app.book(&context).await? == 1 {
            payments.expire_locks();
            _ = context.renew_lock().await;
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    rig.drain(builder).await;
    assert_eq!((rig.bookings().await.len(), rig.app.calls()), (1, 2));
}

#[tokio::test]
async fn a_handlers_statements_keep_the_pools_lock_timeout() {
    let rig = Rig::new().await;
    rig.pay("a", "a");
    rig.pay("a", "a");
    let app = rig.app.clone();
    let sql = "INSERT INTO @bookings VALUES (current_setting('lock_timeout'))";
    rig.drain(rig.processor().process_message(move |it| async move { app.run(&it, sql).await }))
        .await;
    assert_eq!(rig.bookings().await, ["0"]);
}

#[tokio::test]
async fn a_pools_settings_weaken_neither_the_commit_nor_the_claim() {
    let rig = Rig::new().await;
    // PgBouncer takes no such options, and would pass a `SET` on to other tests.
    let port = rig.column("SELECT inet_server_port()::text").await;
    if port != [rig.database.options.get_port().to_string()] {
        return;
    }
    let options = rig.database.options.clone().options([
        ("synchronous_commit", "off"),
        ("default_transaction_isolation", "serializable"),
        ("bytea_output", "escape"),
    ]);
    let app = rig.app_on(PgPool::connect_lazy_with(options)).await;
    rig.pay("a", "a");
    rig.pay("a", "a");
    let sql = "INSERT INTO @bookings VALUES \
               (current_setting('synchronous_commit')), (current_setting('transaction_isolation'))";
    let builder = rig.client.processor("payments").unit_of_work(app.outbox.clone());
    rig.drain(builder.process_message(move |it| async move { app.run(&it, sql).await })).await;
    assert_eq!(rig.bookings().await, ["on", "read committed"]);
    assert_eq!(rig.payments.ledger().completed, 2);
}

#[tokio::test]
async fn handlers_leave_a_connection_for_those_that_ask_the_pool() {
    let rig = Rig::new().await;
    let pool = PgPoolOptions::new().max_connections(3);
    let pool = pool.connect_lazy_with(rig.database.options.clone());
    let app = rig.app_on(pool.clone()).await;
    (0..8).for_each(|number| rig.pay(&number.to_string(), "a"));
    let builder = rig.client.processor("payments").unit_of_work(app.outbox.clone());
    let builder = builder.max_concurrent_calls(8).process_message(|context| async move {
        app.book(&context).await?;
        Ok(pool.execute(raw_sql("SELECT 1")).await.map(drop)?)
    });
    rig.drain(builder).await;
    assert_eq!((rig.bookings().await.len(), rig.app.calls()), (8, 8));
}

#[tokio::test]
async fn a_sessions_next_holder_waits_for_the_last_ones_transaction() {
    // With a broker for each, the first holder never learns that the session has another.
    let (rig, next) = (Rig::new().await, Rig::new().await);
    let stepper = |on: &Rig, step: &str| {
        on.entity("steps")
            .send(Message::new(step).with_message_id(step).with_session_id("s"))
            .unwrap();
        on.client.session_processor("steps").unit_of_work(rig.app.outbox.clone())
    };
    let (_first, gate) = hang(&rig, stepper(&rig, "a")).await;
    let let_go = async {
        let waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 \
                       AND NOT granted";
        until(async || !rig.column(waiting).await.is_empty()).await;
        assert_eq!(rig.app.calls(), 1);
        gate.notify_one();
    };
    let app = rig.app.clone();
    let second = stepper(&next, "b").process_message(|it| app.book_and_announce(it));
    tokio::join!(next.drain(second), let_go);
    assert_eq!(rig.bookings().await, ["a", "b"]);
}

#[tokio::test]
async fn an_owner_can_make_the_tables_for_a_role_that_may_not() {
    let database = Database::new();
    let owner = PgPool::connect_lazy_with(database.options.clone());
    let limited = PgPool::connect_lazy_with(database.options.clone().username("limited"));
    let refusal = database.builder().build(limited.clone()).await.unwrap_err();
    assert!(refusal.to_string().contains("permission denied"), "{refusal}");

    let (tables, qualifier) = (database.builder().sql().unwrap(), database.qualifier());
    let schema = qualifier.trim_end_matches('.');
    let script = format!(
        "{tables} GRANT USAGE ON SCHEMA {schema} TO limited; \
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO limited"
    );
    owner.execute(raw_sql(AssertSqlSafe(script))).await.unwrap();
    let outbox = database.builder().build(limited.clone()).await.unwrap();
    let mut transaction = limited.begin().await.unwrap();
    outbox.send(&mut transaction, "events", "allowed").await.unwrap();
}

#[tokio::test]
async fn without_a_schema_the_tables_are_where_the_users_own_would_be() {
    let pool = PgPool::connect_lazy_with(Database::new().options);
    PgOutbox::new(pool.clone()).await.unwrap();
    pool.execute(raw_sql("SELECT FROM public.servicebus_inbox")).await.unwrap();
    for name in ["", "nul\0", &"long".repeat(16)] {
        let refusal = PgOutbox::builder().schema(name).build(pool.clone()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidConfiguration);
    }
}
