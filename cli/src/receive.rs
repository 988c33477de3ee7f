//! `servicebus receive`.

use clap::Args;
use servicebus_processor::{BoxError, ReceivedMessage};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::consume::{ConsumeArgs, Consumer};
use crate::output::{self, Columns, Output, OutputArgs};
use crate::target::EntityArgs;
use crate::terminal::say;

const LINES_AT_ONCE: usize = 256;

const NOTES: &str = "\
A message is removed once its line is written. A reader such as `head` throws away lines that it
has been sent, so to take only some, use --max-messages.

Example:
  servicebus receive --queue orders --concurrency 64 --until-empty > orders.jsonl";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Receive {
    #[command(flatten)]
    consume: ConsumeArgs,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    target: EntityArgs,
}

impl Receive {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        if output::may_be_closed() {
            say("standard output is closed or leads nowhere, so the messages are discarded");
        }
        let consumer = Consumer::new(&self.target, self.consume)?;
        let (halt, reason) = (consumer.halt.clone(), consumer.entity.is_dead_letter_queue());
        let printer =
            Printer::start(Output::new(&self.output, Columns { reason, everything: true }));
        let builder = consumer.builder().process_message(|context| async move {
            match printer.print(context.message().clone()).await {
                Ok(()) => Ok(()),
                Err(error) => {
                    let cause = format!(
                        "cannot write to standard output: {error}; \
                         what was not written stays on the broker"
                    );
                    halt.because(cause, &context).await
                }
            }
        });
        consumer.run(builder, interrupted).await
    }
}

type Written = Result<(), String>;

/// Prints the messages of many handlers with one write, which costs far more than a line does.
#[derive(Clone)]
struct Printer(mpsc::Sender<(ReceivedMessage, oneshot::Sender<Written>)>);

impl Printer {
    fn start(output: Output) -> Self {
        let (printer, mut queue) = mpsc::channel(LINES_AT_ONCE);
        let printer = Self(printer);
        tokio::spawn(async move {
            let (mut pile, mut written) = (Vec::new(), Ok(()));
            while queue.recv_many(&mut pile, LINES_AT_ONCE).await > 0 {
                // Messages arrive together, so the handlers of others are about to run.
                tokio::task::yield_now().await;
                pile.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(LINES_AT_ONCE));
                let (messages, waiting): (Vec<_>, Vec<_>) = pile.drain(..).unzip();
                // A failed write may have left half a line, which would spoil the next one.
                if written.is_ok() {
                    written = output.print(messages).await.map_err(|error| error.to_string());
                }
                for handler in waiting {
                    let _ = handler.send(written.clone());
                }
            }
        });
        printer
    }

    /// Returns once the operating system has the message's line.
    async fn print(&self, message: ReceivedMessage) -> Written {
        let (handler, written) = oneshot::channel();
        let _ = self.0.send((message, handler)).await;
        written.await.map_err(|error| error.to_string())?
    }
}
