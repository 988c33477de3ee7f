//! One worker, at rest before and after a long haul, which must have left nothing behind.

use std::time::Duration;

use clap::Args;
use servicebus_broker::Broker;
use servicebus_processor::BoxError;
use tokio::time::{sleep, timeout};

use crate::checker::Finding;
use crate::crew::Crew;
use crate::faults::LOCK_DURATION;
use crate::feeder::numbered;
use crate::journal::Lane;
use crate::storm::{both_drained, start_broker};

const WARM_UP_ROUNDS: usize = 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// Tables and buffers keep the capacity of their busiest moment.
const HEAP_SLACK: usize = 128 << 10;

#[derive(Args)]
pub struct Endurance {
    /// How often the connection is cut. Each time there are 500 more messages and 20 more sessions
    #[arg(long, default_value_t = 1000)]
    reconnects: usize,
}

/// What a worker with nothing to do still holds.
struct AtRest {
    tasks: usize,
    links: usize,
    renewals: usize,
    heap: usize,
}

impl Endurance {
    pub async fn run(self) -> Result<bool, BoxError> {
        let (broker, logs) = (start_broker(0).await?, tempfile::tempdir()?);
        let arguments = vec![broker.connection_string().to_owned(), "--brisk".to_owned()];
        let mut crew = Crew::hire(1, logs.path(), arguments).await?;

        haul(&broker, 0..WARM_UP_ROUNDS).await?;
        let before = at_rest(&broker, &mut crew).await?;
        let connections = broker.traffic().connections;
        haul(&broker, WARM_UP_ROUNDS..WARM_UP_ROUNDS + self.reconnects).await?;
        let after = at_rest(&broker, &mut crew).await?;
        crew.dismiss().await?;

        let (messages, sessions) = (500 * self.reconnects, 20 * self.reconnects);
        let reconnects = broker.traffic().connections - connections;
        println!("{messages} messages, {sessions} sessions, {reconnects} reconnects");
        let verdicts = [
            ("tasks", before.tasks, after.tasks, 0),
            ("links", before.links, after.links, 0),
            (
                "locks still being renewed",
                0,
                before.renewals + after.renewals,
                0,
            ),
            ("heap bytes", before.heap, after.heap, HEAP_SLACK),
        ]
        .map(|(what, before, after, slack)| {
            let faults = Vec::from_iter((after > before + slack).then(|| "it grew".to_owned()));
            Finding {
                figures: format!("{before} before, {after} after"),
                faults,
            }
            .print(what)
        });
        Ok(!verdicts.contains(&false))
    }
}

/// Each round cuts the connection when half of its plain messages are done.
async fn haul(broker: &Broker, rounds: std::ops::Range<usize>) -> Result<(), BoxError> {
    let (plain, sessions) = (
        broker.entity(Lane::Plain.queue())?,
        broker.entity(Lane::Sessions.queue())?,
    );
    broker.void_locks_on_disconnect(true);
    for round in rounds {
        let first = round * 500;
        let in_session = |number| numbered(Lane::Sessions, number, number / 5);
        sessions.send_all((first..first + 100).map(in_session))?;
        plain
            .send_all((first + 100..first + 500).map(|number| numbered(Lane::Plain, number, 0)))?;
        let finishing = async {
            plain
                .wait_until(|plain| plain.counts().available <= 200)
                .await;
            broker.cut_connections();
            both_drained(broker).await
        };
        timeout(PATIENCE, finishing)
            .await
            .map_err(|_| format!("round {round} stalled"))??;
    }
    Ok(())
}

/// Probes and session accepts come and go even now, so it takes the least of many looks.
async fn at_rest(broker: &Broker, crew: &mut Crew) -> Result<AtRest, BoxError> {
    const LOOKS: u32 = 40;
    sleep(LOCK_DURATION).await;
    let requests = broker.traffic().requests;
    let mut least = AtRest {
        tasks: usize::MAX,
        links: usize::MAX,
        renewals: 0,
        heap: usize::MAX,
    };
    for _ in 0..LOOKS {
        sleep(2 * LOCK_DURATION / LOOKS).await;
        let census = crew.census().await?;
        least.tasks = least.tasks.min(census.tasks);
        least.heap = least.heap.min(census.heap);
        least.links = least.links.min(broker.traffic().open_links as usize);
    }
    least.renewals = (broker.traffic().requests - requests) as usize;
    Ok(least)
}
