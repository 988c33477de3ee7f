//! The broker's process. It prints its connection string, and then its ledger after each command:
//!
//! - `fill N`: adds messages until N are available.
//! - `pace RATE SECONDS`: adds messages at that rate, each with the time in its first 8 bytes.
//! - `latency MS`: sets the added round trip.
//! - `next-completion`: waits for one.
//! - `drained`: waits until no message is left.

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;
use servicebus_broker::{Broker, EntityHandle, Message, Queue};
use servicebus_processor::BoxError;
use tokio::runtime::Runtime;

use crate::{QUEUE, further_queue, next_line, wall_clock};

const BODY_SIZE: usize = 1024;

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value_t = 60_000)]
    lock_ms: u64,
    /// Spreads the messages over this many sessions.
    #[arg(long)]
    sessions: Option<u64>,
    /// Adds this many empty queues.
    #[arg(long, default_value_t = 0)]
    further_queues: usize,
}

struct Feed {
    queue: EntityHandle,
    sessions: Option<u64>,
    sent: u64,
}

pub fn run(options: &Options, runtime: &Runtime) -> Result<(), BoxError> {
    let mut queue = Queue::new(QUEUE).lock_duration(Duration::from_millis(options.lock_ms));
    if options.sessions.is_some() {
        queue = queue.requires_session();
    }
    let further = || (0..options.further_queues).map(further_queue);
    let builder =
        further().fold(Broker::builder(), |builder, name| builder.queue(Queue::new(name)));
    let broker = runtime.block_on(builder.queue(queue).start())?;
    println!("{}", broker.connection_string());

    let queue = broker.entity(QUEUE)?;
    let further = further().map(|name| broker.entity(name)).collect::<Result<Vec<_>, _>>()?;
    let mut feed = Feed { queue: queue.clone(), sessions: options.sessions, sent: 0 };
    let started = Instant::now();
    while let Some(line) = next_line() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["fill", count] => feed.fill(count.parse()?)?,
            ["pace", rate, seconds] => feed.pace(rate.parse()?, seconds.parse()?)?,
            ["latency", millis] => broker.set_latency(Duration::from_millis(millis.parse()?)),
            ["next-completion"] => {
                let before = queue.ledger().completed;
                let moved =
                    |queue: &EntityHandle| queue.ledger().completed > before || is_empty(queue);
                runtime.block_on(queue.wait_until(moved));
            }
            // A waiter is woken for every message, which would slow down what is being measured.
            ["drained"] => {
                while !is_empty(&queue) {
                    sleep(Duration::from_millis(1));
                }
            }
            _ => return Err(format!("unknown command: {line}").into()),
        }
        let ledger = queue.ledger();
        let figures = json!({
            "seconds": started.elapsed().as_secs_f64(),
            "available": queue.counts().available,
            "delivered": ledger.delivered,
            "completed": ledger.completed,
            "failed": ledger.abandoned + ledger.locks_lost + ledger.dead_lettered,
            "renewals": ledger.renewals,
            "sent_on": further.iter().map(|queue| queue.ledger().enqueued).sum::<u64>(),
        });
        println!("{figures}");
    }
    Ok(())
}

fn is_empty(queue: &EntityHandle) -> bool {
    let counts = queue.counts();
    counts.available + counts.locked == 0
}

impl Feed {
    fn fill(&mut self, count: usize) -> Result<(), BoxError> {
        (self.queue.counts().available..count).try_for_each(|_| self.send(0))
    }

    fn pace(&mut self, rate: f64, seconds: f64) -> Result<(), BoxError> {
        let started = Instant::now();
        for number in 0..(rate * seconds) as u32 {
            let due = Duration::try_from_secs_f64(f64::from(number) / rate)?;
            sleep(due.saturating_sub(started.elapsed()));
            self.send(wall_clock().as_nanos().try_into()?)?;
        }
        Ok(())
    }

    fn send(&mut self, time: u64) -> Result<(), BoxError> {
        let mut body = vec![b'x'; BODY_SIZE];
        body[..8].copy_from_slice(&time.to_be_bytes());
        let mut message = Message::new(body).with_message_id(format!("{:032}", self.sent));
        if let Some(session) = self.sessions.and_then(|count| self.sent.checked_rem(count)) {
            message = message.with_session_id(session.to_string());
        }
        self.sent += 1;
        self.queue.send(message)?;
        Ok(())
    }
}
