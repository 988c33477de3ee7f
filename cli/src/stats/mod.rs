//! `servicebus stats`.

mod count;
mod line;
mod trend;

use std::time::{Duration, SystemTime};

use clap::Args;
use servicebus_processor::{BoxError, Error, ErrorKind, ServiceBusClient};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::output::{Format, OutputArgs};
use crate::report;
use crate::target::{EntityArgs, duration, explained};
use crate::terminal::say;
use count::{BacklogCounter, Scope};
use trend::Trends;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "\
Without an entity it counts the whole namespace, and with a bare --topic, that topic and its
subscriptions. It needs the Manage right, except with --peek.

Example:
  servicebus stats --queue orders --watch")]
pub struct Stats {
    /// Count again after each such pause, and add rates and the time until empty [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = pause, num_args = 0..=1, default_missing_value = "5s")]
    watch: Option<Duration>,

    /// Count one entity by peeking at all its messages, which needs only the Listen right
    #[arg(long, conflicts_with = "watch")]
    peek: bool,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    target: EntityArgs,
}

fn pause(text: &str) -> Result<Duration, String> {
    let pause = Some(duration(text)?).filter(|&pause| pause >= SHORTEST_PAUSE);
    pause.ok_or_else(|| format!("expected {SHORTEST_PAUSE:?} or more"))
}

impl Stats {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, entity) = self.target.entity_if_any()?;
        let scope = Scope::new(entity, self.target.is_bare_topic());
        let result = interrupted.run_until_cancelled(self.report(&client, &scope)).await;
        client.close().await;
        Ok(result.unwrap_or(Ok(()))?)
    }

    async fn report(&self, client: &ServiceBusClient, scope: &Scope) -> Result<(), String> {
        let counter = BacklogCounter::new(client);
        let lines = match self.peek {
            true => vec![count::by_peeking(client, scope).await?],
            false => match counter.count(scope).await {
                Ok(lines) => lines,
                Err(error) => return Err(failure(client, scope, &error).await),
            },
        };
        if lines.is_empty() {
            say(format!("{} has no queue and no subscription", client.namespace()));
        }
        match self.watch {
            Some(pause) => self.watch(lines, pause, async || counter.count(scope).await).await,
            None => report::print(report::render(self.output.format(), &lines)).await.map(drop),
        }
    }

    /// Goes on through any fault, since an outage is when someone watches.
    async fn watch(
        &self,
        first: Vec<line::EntityStats>,
        pause: Duration,
        count: impl AsyncFn() -> Result<Vec<line::EntityStats>, Error>,
    ) -> Result<(), String> {
        let (format, mut trends) = (self.output.format(), Trends::default());
        let (mut counted, mut last_fault) = (Ok::<_, Error>(first), None);
        loop {
            match counted {
                Ok(mut lines) => {
                    trends.add(&mut lines, Instant::now().into_std(), SystemTime::now());
                    let gap = if format == Format::Table { "\n" } else { "" };
                    if !report::print(report::render(format, &lines) + gap).await? {
                        return Ok(());
                    }
                    last_fault = None;
                }
                Err(error) if last_fault.replace(error.kind()) != Some(error.kind()) => {
                    say(format!("cannot count, and will keep trying: {}", explained(&error)));
                }
                Err(_) => {}
            }
            sleep(pause).await;
            counted = count().await;
        }
    }
}

async fn failure(client: &ServiceBusClient, scope: &Scope, error: &Error) -> String {
    if error.kind() != ErrorKind::Unauthorized {
        return explained(error);
    }
    let advice = match scope {
        Scope::Namespace => "name one entity and add --peek",
        _ => "add --peek",
    };
    // Any valid key may read the namespace's description.
    let cause = match client.admin().namespace().await {
        Ok(_) => "this key or identity lacks the Manage right, which counts need".to_owned(),
        Err(_) => explained(error),
    };
    format!("{cause}; with only the Listen right, {advice} to count by peeking")
}
