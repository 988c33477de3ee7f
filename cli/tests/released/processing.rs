use std::sync::{Arc, Mutex};

use servicebus_processor::testing::{Outcome, deliver, deliver_with};
use servicebus_processor::*;
use tower::timeout::TimeoutLayer;

use crate::{HOUR, MOMENT, PATIENCE, soon, start};

async fn obey(context: MessageContext) -> Result<(), BoxError> {
    match context.message().text()? {
        "complete" => context.complete().await?,
        "abandon" => context.abandon().await?,
        "defer" => context.defer().await?,
        "release" => context.release().await?,
        "dead-letter" => context.dead_letter("Unwanted").await?,
        "permanent" => Err(Failure::permanent("hopeless"))?,
        "later" => Err(Failure::retry_after("not yet", MOMENT))?,
        "fail" => Err("broken")?,
        "hang" => std::future::pending().await,
        _ => {}
    }
    Ok(())
}

#[tokio::test]
async fn a_handler_decides_what_becomes_of_its_message() -> Result<(), BoxError> {
    for (order, outcome) in [
        ("nothing", Outcome::Completed),
        ("complete", Outcome::Completed),
        ("abandon", Outcome::Abandoned),
        ("defer", Outcome::Deferred),
        ("release", Outcome::Released),
        ("dead-letter", Outcome::DeadLettered("Unwanted".into())),
        ("permanent", Outcome::DeadLettered("hopeless".into())),
        ("later", Outcome::Abandoned),
        ("fail", Outcome::Abandoned),
    ] {
        assert_eq!(deliver(obey, order).await?, outcome, "{order}");
    }
    Ok(())
}

#[tokio::test]
async fn options_change_what_becomes_of_it() -> Result<(), BoxError> {
    type Configure = fn(ProcessorBuilder) -> ProcessorBuilder;
    let twice: Configure =
        |builder| builder.retry(RetryPolicy::in_place().max_attempts(2).initial_delay(MOMENT));
    let cases: [(Configure, _, _); 5] = [
        (twice, "fail", Outcome::DeadLettered("broken".into())),
        (|builder| builder.retry(RetryPolicy::rescheduled()), "fail", Outcome::Rescheduled),
        (|builder| builder.disable_auto_complete(), "nothing", Outcome::Unsettled),
        (|builder| builder.handler_timeout(MOMENT), "hang", Outcome::Abandoned),
        (|builder| builder.layer(TimeoutLayer::new(MOMENT)), "hang", Outcome::Abandoned),
    ];
    for (configure, order, outcome) in cases {
        let delivered = deliver_with(|builder| configure(builder).process_message(obey), order);
        assert_eq!(delivered.await?, outcome);
    }
    Ok(())
}

struct Obedient;

#[async_trait]
impl MessageHandler for Obedient {
    async fn handle(&self, context: MessageContext) -> Result<(), BoxError> {
        obey(context).await
    }
}

#[tokio::test]
async fn a_handler_may_be_a_type_a_service_or_take_json_or_batches() -> Result<(), BoxError> {
    let forms: [fn(ProcessorBuilder) -> ProcessorBuilder; 3] = [
        |builder| builder.handler(Arc::new(Obedient)),
        |builder| builder.service(tower::service_fn(obey)),
        |builder| builder.process_batch(5, MOMENT, |mut batch| obey(batch.remove(0))),
    ];
    for form in forms {
        assert_eq!(deliver_with(form, "defer").await?, Outcome::Deferred);
    }
    let typed = |builder: ProcessorBuilder| builder.process_json(|_: u32, _| async { Ok(()) });
    assert_eq!(deliver_with(typed, "12").await?, Outcome::Completed);
    assert!(matches!(deliver_with(typed, "many").await?, Outcome::DeadLettered(_)));
    Ok(())
}

#[tokio::test]
async fn a_processor_starts_stops_reports_and_closes() -> Result<(), BoxError> {
    let (broker, client) = start().await;
    broker.entity("orders")?.send_all(["first", "second"])?;
    let (invoices, errors) = (client.sender("invoices"), Arc::new(Mutex::new(Vec::new())));
    let seen = errors.clone();
    let processor: ProcessorAsyncClient = client
        .processor("orders")
        .max_concurrent_calls(4)
        .prefetch_count(2)
        .receive_mode(ReceiveMode::PeekLock)
        .max_auto_lock_renew_duration(HOUR)
        .drain_timeout(PATIENCE)
        .monitor_interval(PATIENCE)
        .idle_probe_interval(PATIENCE)
        .cancel_on_lock_loss()
        .circuit_breaker(CircuitBreaker::new().open_after(5, 10).pause(MOMENT))
        .process_message(|context| async move {
            if (context.message().text()?, context.attempt()) == ("second", 1) {
                return Err("once".into());
            }
            context.renew_lock().await?;
            Ok(invoices.send(context.message()).await?)
        })
        .process_error(|error: ErrorContext| async move {
            seen.lock().unwrap().push((error.source(), error.kind(), error.error().to_string()));
            Ok(())
        })
        .build()?;
    assert_eq!(processor.entity_path(), "orders");
    processor.set_concurrency(2)?;
    processor.start().await?;
    let health = soon(processor.wait_for_health(|health| health.completed == 2)).await.unwrap();
    assert!(health.is_ready() && health.cause.is_none());
    assert_eq!((health.concurrency, health.received, health.abandoned), (2, 3, 1));
    processor.stop().await;
    assert_eq!(processor.health().state, HealthState::Stopped);
    processor.request_close();
    let report: CloseReport = soon(processor.closed()).await;

    assert!(report.is_clean());
    assert_eq!((report.cut_off, report.lost, report.unconfirmed), (0, 0, 0));
    assert_eq!(
        *errors.lock().unwrap(),
        [(ErrorSource::Handler, ErrorKind::Handler, "once".into())]
    );
    assert_eq!(broker.entity("invoices")?.counts().available, 2);
    Ok(())
}

#[tokio::test]
async fn a_session_processor_keeps_order_and_state_between_its_hooks() -> Result<(), BoxError> {
    let (broker, client) = start().await;
    let sagas = broker.entity("sagas")?;
    sagas.send_all(["1", "2", "3"].map(|step| Message::new(step).with_session_id("a")))?;
    let (closing, mut closed) = tokio::sync::mpsc::unbounded_channel();
    let processor = client
        .session_processor("sagas")
        .max_concurrent_sessions(2)
        .session_idle_timeout(PATIENCE)
        .max_messages_per_session_turn(10)
        .session_ids(["a"])
        .max_messages(3)
        .on_session_open(|session| async move { Ok(session.set_session_state("[0]").await?) })
        .process_json(|step: u8, context| async move {
            let mut steps: Vec<u8> = context.session_state_json().await?.unwrap_or_default();
            steps.push(step);
            Ok(context.set_session_state_json(&steps).await?)
        })
        .on_session_close(|session: SessionContext| async move {
            Ok(closing.send((session.session_id().to_owned(), session.is_held()))?)
        })
        .build()?;
    assert!(soon(processor.run_until(std::future::pending::<()>())).await?.is_clean());

    assert_eq!(closed.try_recv()?, ("a".to_owned(), true));
    assert_eq!(sagas.session_state("a").as_deref(), Some(&b"[0,1,2,3]"[..]));
    Ok(())
}
