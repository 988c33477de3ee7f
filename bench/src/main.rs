//! The Rust programs that `bench/run` starts and measures.

mod bare;
mod broker;
mod failures;
mod outbox;
mod processor;
mod sender;
mod startup;

use std::io::stdin;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use clap::{Args, Parser};
use servicebus_processor::{BoxError, ServiceBusClient};

const QUEUE: &str = "bench";
/// A topic without subscriptions, which counts messages and keeps none.
const SINK: &str = "sink";
const BODY_SIZE: usize = 1024;

#[derive(Parser)]
enum Program {
    /// The embedded broker, which takes commands on standard input.
    Broker(broker::Options),
    /// Our processor. A line on standard input closes it, and it then prints its figures.
    Processor(processor::Options),
    /// A loop over fe2o3-amqp that receives and accepts, and waits for no confirmation.
    Bare(Load),
    /// Sends for ever from this many tasks, in batches of this size or, for 1, singly.
    Send { tasks: usize, size: usize },
    /// Prints the milliseconds that it takes to cancel so many queued sends.
    CancelSends { sends: usize },
    /// Prints the median time of a request to the broker, in milliseconds.
    RoundTrip,
    /// Starts a processor on each further queue, and prints the seconds until all are ready.
    Startup { processors: usize },
    /// Prints the messages a second of 200 healthy sessions, beside so many that fail.
    FailingSessions { failing: usize },
    /// Prints the seconds that four sessions take in batches of this size.
    SessionBatches { size: usize },
    /// The outbox and its relay.
    #[command(subcommand)]
    Outbox(outbox::Program),
}

/// The arguments of every consumer, in whatever language.
#[derive(Args)]
struct Load {
    concurrency: u32,
    handler_ms: u64,
}

fn main() -> Result<(), BoxError> {
    let runtime = tokio::runtime::Runtime::new()?;
    match Program::parse() {
        Program::Broker(options) => broker::run(&options, &runtime),
        Program::Processor(options) => runtime.block_on(processor::run(options)),
        // On a worker, a task is woken without a system call, as the processor's tasks are.
        Program::Bare(load) => runtime.block_on(runtime.spawn(bare::run(load)))?,
        Program::Send { tasks, size } => runtime.block_on(sender::run(tasks, size)),
        Program::CancelSends { sends } => runtime.block_on(sender::cancel(sends)),
        Program::Outbox(program) => runtime.block_on(outbox::run(program)),
        Program::RoundTrip => runtime.block_on(round_trip()),
        Program::Startup { processors } => runtime.block_on(startup::run(processors)),
        Program::FailingSessions { failing } => {
            runtime.block_on(failures::beside_failing_sessions(failing))
        }
        Program::SessionBatches { size } => runtime.block_on(failures::session_batches(size)),
    }
}

async fn round_trip() -> Result<(), BoxError> {
    let receiver = ServiceBusClient::from_connection_string(&connection_string()?)?.receiver(QUEUE);
    let mut times = Vec::new();
    for _ in 0..9 {
        let started = Instant::now();
        receiver.peek(1).await?;
        times.push(started.elapsed());
    }
    println!("{}", percentile_ms(&mut times, 50));
    Ok(())
}

/// The name of a queue that `broker --further-queues` adds.
fn further_queue(index: usize) -> String {
    format!("{QUEUE}-{index}")
}

fn connection_string() -> Result<String, BoxError> {
    Ok(std::env::var("SERVICEBUS_CONNECTION_STRING")?)
}

fn next_line() -> Option<String> {
    stdin().lines().next()?.ok()
}

/// A time that processes on one machine can compare.
fn wall_clock() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn percentile_ms(times: &mut [Duration], percent: usize) -> f64 {
    times.sort_unstable();
    let time = times.get(times.len() * percent / 100);
    time.map_or(f64::NAN, |time| time.as_secs_f64() * 1000.0)
}
