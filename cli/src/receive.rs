//! `servicebus receive`.

use std::thread;

use clap::Args;
use servicebus_processor::{BoxError, ReceivedMessage};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::consume::{ConsumeArgs, Consumer};
use crate::output::{Columns, Output, OutputArgs};
use crate::signals::unless_interrupted;
use crate::sink::Sink;
use crate::target::EntityArgs;
use crate::terminal::Consent;

const WAITING_LINES: usize = 256;

const NOTES: &str = "\
A message is removed once its line is in the file, or the reader has taken it from the pipe. A \
terminal and the null device keep nothing, so there it asks first, unless there is a limit.

Example:
  servicebus receive --queue orders --concurrency 64 --until-empty > orders.jsonl";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Receive {
    #[command(flatten)]
    consume: ConsumeArgs,

    #[command(flatten)]
    consent: Consent,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    target: EntityArgs,
}

impl Receive {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (sink, has_limit) = (Sink::of_stdout(), self.consume.max_messages.is_some());
        let consumer = Consumer::new(&self.target, self.consume)?;
        if sink == Sink::Fleeting && !has_limit {
            let (entity, namespace) = (&consumer.entity, consumer.client.namespace());
            let question =
                format!("delete every message from {entity} on {namespace}, and keep none");
            unless_interrupted(&interrupted, async { Ok(self.consent.ask(&question).await?) })
                .await?;
        }
        let (halt, reason) = (consumer.halt.clone(), consumer.entity.is_dead_letter_queue());
        let output = Output::new(&self.output, Columns { reason, everything: true });
        let printer = Printer::start(output, sink);
        let builder = consumer.builder().process_message(|context| async move {
            match printer.print(context.message().clone()).await {
                Ok(()) => Ok(()),
                Err(error) => {
                    let cause = format!(
                        "cannot write to standard output: {error}; \
                         what was not taken stays on the broker"
                    );
                    halt.because(cause, &context).await
                }
            }
        });
        consumer.run(builder, interrupted).await
    }
}

type Written = Result<(), String>;

/// Prints the messages of many handlers together, which costs far less than one by one.
#[derive(Clone)]
struct Printer(mpsc::Sender<(ReceivedMessage, oneshot::Sender<Written>)>);

impl Printer {
    fn start(output: Output, sink: Sink) -> Self {
        let (printer, mut queue) = mpsc::channel(WAITING_LINES);
        let printer = Self(printer);
        // Not one of the runtime's threads: a write can't be cancelled, and must not delay the exit.
        thread::spawn(move || {
            let (mut pile, mut written) = (Vec::new(), Ok(()));
            while queue.blocking_recv_many(&mut pile, WAITING_LINES) > 0 {
                let (messages, waiting): (Vec<_>, Vec<_>) = pile.drain(..).unzip();
                let mut waiting = waiting.into_iter();
                // A failed write may have left half a line, which would spoil the next one.
                if written.is_ok() {
                    let lines = messages.iter().map(|message| output.text(message));
                    let arrived =
                        |count| waiting.by_ref().take(count).for_each(|it| _ = it.send(Ok(())));
                    written = sink.deliver(lines, arrived).map_err(|error| error.to_string());
                }
                waiting.for_each(|handler| _ = handler.send(written.clone()));
            }
        });
        printer
    }

    /// Returns once the message's line has arrived.
    async fn print(&self, message: ReceivedMessage) -> Written {
        let (handler, written) = oneshot::channel();
        let _ = self.0.send((message, handler)).await;
        written.await.map_err(|error| error.to_string())?
    }
}
