//! What `run` and `receive` share: their processor, and what they say of it.

mod args;
mod backlog;
mod circuit;

use std::error::Error as _;
use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use servicebus_message::SessionMismatch;
use servicebus_operations::peek::check_source;
use servicebus_operations::text::{explained, messages};
use servicebus_processor::{
    BoxError, Entity, Error, ErrorContext, ErrorKind, ErrorSource, Health, MessageContext,
    ProcessorAsyncClient, ProcessorBuilder, ServiceBusClient,
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use args::{ConsumeArgs, not_zero};
use backlog::Backlog;

use crate::target::EntityArgs;
use crate::terminal::say;

const GOODBYE: Duration = Duration::from_millis(500);

pub struct Consumer {
    pub client: ServiceBusClient,
    pub args: ConsumeArgs,
    pub entity: Entity,
    pub halt: Halt,
    /// Whether failed messages come back as scheduled copies.
    pub reschedules: bool,
}

/// Ends the command for a fault that is not the message's, and that every message would meet.
#[derive(Clone, Default)]
pub struct Halt(Arc<OnceLock<String>>);

impl Halt {
    /// The message goes back with its delivery count as it was.
    pub async fn because(&self, cause: String, context: &MessageContext) -> Result<(), BoxError> {
        self.close(cause, &context.processor());
        // If this fails, the message returns when its lock expires.
        let _ = context.release().await;
        Ok(())
    }

    fn close(&self, cause: String, processor: &ProcessorAsyncClient) {
        let _ = self.0.set(cause);
        processor.request_close();
    }
}

impl Consumer {
    pub fn new(target: &EntityArgs, args: ConsumeArgs) -> Result<Self, BoxError> {
        args.check()?;
        let (client, entity) = target.source()?;
        Ok(Self { client, args, entity, halt: Halt::default(), reschedules: false })
    }

    pub fn builder(&self) -> ProcessorBuilder {
        self.args.builder(&self.client, &self.entity).process_error(|error| async move {
            report(&error);
            Ok(())
        })
    }

    pub async fn run(
        self,
        builder: ProcessorBuilder,
        interrupted: CancellationToken,
    ) -> Result<(), BoxError> {
        let processor = builder.build().map_err(|error| self.refusal(&error))?;
        let result = self.process(&processor, &interrupted).await;
        // The processor has had its answers or given up on them, so only a goodbye is at stake.
        let _ = timeout(GOODBYE, self.client.close()).await;
        self.halt.0.get().map_or(result, |cause| Err(cause.as_str().into()))
    }

    async fn process(
        &self,
        processor: &ProcessorAsyncClient,
        interrupted: &CancellationToken,
    ) -> Result<(), BoxError> {
        let backlog = || Backlog::new(self.client.receiver(&self.entity), self.reschedules);
        let mut backlog = self.args.until_empty.then(backlog);
        // This first look finds a broker that can't be peeked at, before any message is taken.
        if let Some(backlog) = &mut backlog {
            let is_empty = interrupted.run_until_cancelled(backlog.is_empty()).await;
            if is_empty.unwrap_or(Ok(true)).map_err(|error| self.cannot_peek(&error))? {
                let receiver = self.client.receiver(&self.entity);
                let checked = interrupted.run_until_cancelled(check_source(&receiver)).await;
                return Ok(checked.unwrap_or(Ok(()))?);
            }
        }
        let mut is_emptied = false;
        let shutdown = async {
            tokio::select! {
                () = interrupted.cancelled() => drain(processor),
                () = self.emptied(backlog, processor) => is_emptied = true,
            }
        };
        let (report, (), ()) = tokio::join!(
            processor.run_until(shutdown),
            self.report_outages(processor),
            self.watch_circuit(processor)
        );
        let report = report?;
        // At the limit, a delivery that was never settled has counted, and its work is undone.
        let unconfirmed = match is_emptied || interrupted.is_cancelled() {
            true => report.unconfirmed + report.lost,
            false => unsettled(&processor.health()),
        };
        if report.cut_off + unconfirmed == 0 || self.halt.0.get().is_some() {
            return Ok(());
        }
        let cut_off = messages(report.cut_off);
        let undone = format!(
            "cut off {cut_off} and left {unconfirmed} unconfirmed; such messages come again"
        );
        if !interrupted.is_cancelled() {
            return Err(undone.into());
        }
        say(undone);
        Ok(())
    }

    async fn emptied(&self, backlog: Option<Backlog>, processor: &ProcessorAsyncClient) {
        let Some(mut backlog) = backlog else {
            return pending().await;
        };
        if let Err(error) = backlog.emptied(processor).await {
            self.halt.close(self.cannot_peek(&error), processor);
        }
    }

    /// One line for each change, however many attempts fail in the same way.
    async fn report_outages(&self, processor: &ProcessorAsyncClient) {
        let (entity, mut changes) = (&self.entity, processor.health_changes());
        let mut is_down = false;
        while let Some(health) = changes.next().await {
            match &health.cause {
                // A command that is meant to end must not wait for someone to mend the fault.
                Some(cause) if self.args.until_empty && !cause.is_transient() => {
                    let cause = format!("cannot receive from {entity}: {}", self.outage(cause));
                    self.halt.close(cause, processor);
                }
                Some(cause) => {
                    let cause = self.outage(cause);
                    say(format!("cannot receive from {entity}, and will keep trying: {cause}"));
                    is_down = true;
                }
                None if is_down && health.is_ready() => {
                    say(format!("receiving from {entity} again"));
                    is_down = false;
                }
                None => {}
            }
        }
    }

    async fn watch_circuit(&self, processor: &ProcessorAsyncClient) {
        let states = processor.health_changes().map(|health| health.state);
        if circuit::stays_open(states, self.args.until_empty.then_some(circuit::PATIENCE)).await {
            let cause =
                format!("the program has failed for a minute; the rest stay in {}", self.entity);
            self.halt.close(cause, processor);
        }
    }

    fn outage(&self, cause: &Error) -> String {
        match cause.source().and_then(|source| source.downcast_ref::<SessionMismatch>()) {
            Some(refusal) if self.args.has_sessions() => {
                format!("the entity has no sessions, so leave out --sessions: {refusal}")
            }
            Some(refusal) => {
                format!("the entity requires sessions, so add --sessions N: {refusal}")
            }
            None => explained(cause),
        }
    }

    fn refusal(&self, error: &Error) -> String {
        let retry = self.reschedules.then_some("--retry rescheduled");
        match self.args.service_bus_flags().chain(retry).next() {
            Some(flag) if error.kind() == ErrorKind::Unsupported => {
                format!("{flag} needs Service Bus, and this is a plain AMQP broker")
            }
            _ => error.to_string(),
        }
    }

    fn cannot_peek(&self, error: &Error) -> String {
        format!("--until-empty cannot peek at {}: {}", self.entity, explained(error))
    }
}

fn drain(processor: &ProcessorAsyncClient) {
    // Closing has begun by the time that this is said.
    processor.request_close();
    if let count @ 1.. = processor.health().in_handlers {
        say(format!("finishing {}; signal again to end at once", messages(count)));
    }
}

fn unsettled(health: &Health) -> usize {
    let Health { completed, abandoned, deferred, dead_lettered, released, .. } = health;
    let settled = completed + abandoned + deferred + dead_lettered + released;
    health.received.saturating_sub(settled) as usize
}

fn report(error: &ErrorContext) {
    let is_outage = matches!(error.source(), ErrorSource::Receive | ErrorSource::AcceptSession)
        && !matches!(error.kind(), ErrorKind::InvalidEncoding | ErrorKind::OutcomeUnknown);
    if !is_outage {
        say(format_args!("{error:#}"));
    }
}
