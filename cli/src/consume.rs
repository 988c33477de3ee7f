//! What `run` and `receive` share: their processor, and what they say of it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clap::Args;
use futures::StreamExt;
use servicebus_processor::{
    BoxError, Entity, ErrorContext, ErrorKind, ErrorSource, MessageContext, ProcessorAsyncClient,
    ProcessorBuilder, ServiceBusClient,
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::target::{Target, duration, explained, in_flags};
use crate::terminal::{messages, say};

const GOODBYE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct ConsumeArgs {
    /// How many messages to work on at once [default: 1, or one for each session]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,

    /// How many more messages to lock in advance
    #[arg(long, value_name = "N", default_value_t = 0)]
    prefetch: usize,

    /// The entity has sessions: hold this many at once, and keep each in order
    #[arg(long, value_name = "N", conflicts_with = "dead_letter")]
    sessions: Option<usize>,

    /// End after this many deliveries [default: never]
    #[arg(long, value_name = "N")]
    max_messages: Option<usize>,

    /// After a signal, how long to wait for the work in hand
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    drain_timeout: Duration,

    /// For how long to keep one message locked
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    max_lock_renewal: Duration,
}

pub struct Consumer {
    client: ServiceBusClient,
    pub entity: Entity,
    pub halt: Halt,
}

/// Ends the command for a fault that is not the message's, and that every message would meet.
#[derive(Clone, Default)]
pub struct Halt(Arc<OnceLock<String>>);

impl Halt {
    /// The message goes back with its delivery count as it was.
    pub async fn because(&self, cause: String, context: &MessageContext) -> Result<(), BoxError> {
        let _ = self.0.set(cause);
        context.processor().request_close();
        // If this fails, the message returns when its lock expires.
        let _ = context.release().await;
        Ok(())
    }
}

impl Consumer {
    pub fn new(target: &Target) -> Result<Self, BoxError> {
        let (client, entity) = target.source()?;
        Ok(Self { client, entity, halt: Halt::default() })
    }

    pub fn builder(&self, args: &ConsumeArgs) -> ProcessorBuilder {
        let mut builder = match args.sessions {
            Some(count) => {
                self.client.session_processor(&self.entity).max_concurrent_sessions(count)
            }
            None => self.client.processor(&self.entity),
        };
        if let Some(count) = args.concurrency {
            builder = builder.max_concurrent_calls(count);
        }
        if let Some(count) = args.max_messages {
            builder = builder.max_messages(count);
        }
        builder
            .prefetch_count(args.prefetch)
            .drain_timeout(args.drain_timeout)
            .max_auto_lock_renew_duration(args.max_lock_renewal)
            .process_error(|error| async move {
                report(&error);
                Ok(())
            })
    }

    pub async fn run(
        self,
        builder: ProcessorBuilder,
        interrupted: CancellationToken,
    ) -> Result<(), BoxError> {
        let processor = builder.build().map_err(|error| in_flags(&error))?;
        let shutdown = async {
            interrupted.cancelled().await;
            // Closing has begun by the time that this is said.
            processor.request_close();
            if let count @ 1.. = processor.health().in_handlers {
                say(format!("finishing {}; signal again to end at once", messages(count)));
            }
        };
        let (report, ()) = tokio::join!(processor.run_until(shutdown), report_outages(&processor));
        // The processor has had its answers or given up on them, so only a goodbye is at stake.
        let _ = timeout(GOODBYE, self.client.close()).await;
        if let Some(cause) = self.halt.0.get() {
            return Err(cause.as_str().into());
        }
        let report = report?;
        if report.cut_off + report.lost + report.unconfirmed > 0 {
            let (cut_off, unconfirmed) = (messages(report.cut_off), report.unconfirmed);
            say(format!("cut off {cut_off} and left {unconfirmed} unconfirmed; expect them again"));
        }
        Ok(())
    }
}

fn report(error: &ErrorContext) {
    let is_outage = matches!(error.source(), ErrorSource::Receive | ErrorSource::AcceptSession)
        && !matches!(error.kind(), ErrorKind::InvalidEncoding | ErrorKind::OutcomeUnknown);
    match error.message() {
        Some(message) if error.source() == ErrorSource::Handler => {
            let (id, delivery) =
                (message.message_id().unwrap_or_default(), message.delivery_count());
            say(format!("message {id:?}, delivery {delivery}: {}", error.error()));
        }
        _ if is_outage => {}
        _ => say(error),
    }
}

/// One line for each change, however many attempts fail in the same way.
async fn report_outages(processor: &ProcessorAsyncClient) {
    let (entity, mut changes) = (processor.entity_path(), processor.health_changes());
    let mut is_down = false;
    while let Some(health) = changes.next().await {
        if let Some(cause) = &health.cause {
            say(format!(
                "cannot receive from {entity}, and will keep trying: {}",
                explained(cause)
            ));
            is_down = true;
        } else if is_down && health.is_ready() {
            say(format!("receiving from {entity} again"));
            is_down = false;
        }
    }
}
