//! A service as it runs under an orchestrator: it serves its health over HTTP, and drains on
//! SIGTERM or Ctrl-C. `HEALTH_ADDRESS` says where to listen; the default is `127.0.0.1:8080`.

use std::{env, io, time::Duration};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use servicebus_processor::{BoxError, Message, ProcessorAsyncClient};
use servicebus_samples::Namespace;
use tokio::net::TcpListener;

/// No job of this service takes so long, so a handler that does is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// Whether the processor takes messages. A broker's outage shows here, with its cause.
async fn ready(State(processor): State<ProcessorAsyncClient>) -> (StatusCode, String) {
    let health = processor.health();
    (status(health.is_ready()), format!("{health}\n"))
}

/// Whether a restart would help. It would not during an outage, which the processor outlasts.
async fn live(State(processor): State<ProcessorAsyncClient>) -> (StatusCode, String) {
    let health = processor.health();
    let stuck = health.oldest_handler.is_some_and(|age| age > STUCK_AFTER);
    (status(!stuck), format!("{health:#?}\n"))
}

fn status(good: bool) -> StatusCode {
    if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

#[cfg(unix)]
fn shutdown_signal() -> io::Result<impl Future> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn shutdown_signal() -> io::Result<impl Future> {
    Ok(tokio::signal::ctrl_c())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let shutdown = shutdown_signal()?;
    let namespace = Namespace::open(["jobs"]).await?;
    let jobs = (1..=200).map(|job| Message::new(format!("job {job}")));
    namespace.client.sender("jobs").send_all(jobs).await?;

    let processor = namespace
        .client
        .processor("jobs")
        .max_concurrent_calls(4)
        // With the 5 s that closing may add, this fits Kubernetes' default grace period of 30 s.
        .drain_timeout(Duration::from_secs(20))
        .process_message(|context| async move {
            println!("Starting {}", context.message().text()?);
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(())
        })
        .build()?;

    let address = env::var("HEALTH_ADDRESS").unwrap_or_else(|_| "127.0.0.1:8080".into());
    let listener = TcpListener::bind(address).await?;
    println!("Health is at http://{}/ready and /live", listener.local_addr()?);
    let probes = Router::new().route("/ready", get(ready)).route("/live", get(live));
    tokio::spawn(axum::serve(listener, probes.with_state(processor.clone())).into_future());

    let report = processor.run_until(shutdown).await?;
    println!("Closed: {report}");
    Ok(())
}
