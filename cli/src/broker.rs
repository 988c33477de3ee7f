//! `servicebus broker`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use servicebus_broker::Queue;
use servicebus_message::BoxError;
use tokio_util::sync::CancellationToken;

use crate::terminal::say;

#[derive(Args)]
#[command(
    after_help = "It listens on loopback only. Once it does, it prints the connection string."
)]
pub struct Broker {
    /// Entities to create, in the Config.json format of Microsoft's emulator
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The port to listen on; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 5672)]
    port: u16,

    /// A queue to create; may be repeated
    #[arg(long, value_name = "NAME")]
    queue: Vec<String>,

    /// A queue with sessions to create; may be repeated
    #[arg(long, value_name = "NAME")]
    session_queue: Vec<String>,
}

impl Broker {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let mut builder = servicebus_broker::Broker::builder().port(self.port);
        if let Some(file) = &self.config {
            builder = builder.config_file(file);
        }
        let with_sessions = |name| Queue::new(name).requires_session();
        let plain = self.queue.into_iter().map(Queue::new);
        for queue in plain.chain(self.session_queue.into_iter().map(with_sessions)) {
            builder = builder.queue(queue);
        }
        let broker = builder.start().await?;

        writeln!(io::stdout(), "{}", broker.connection_string())
            .map_err(|error| format!("cannot print the connection string: {error}"))?;
        let entities = match broker.entity_paths().join(", ") {
            none if none.is_empty() => "no entities; add some with --queue or --config".to_owned(),
            paths => paths,
        };
        say(format!("listening on {} with {entities}", broker.address()));
        interrupted.cancelled().await;
        Ok(())
    }
}
