//! `servicebus receive`.

use clap::Args;
use servicebus_processor::BoxError;
use tokio_util::sync::CancellationToken;

use crate::consume::{ConsumeArgs, Consumer};
use crate::output::{self, Columns, Output, OutputArgs};
use crate::target::Target;
use crate::terminal::say;

const NOTES: &str = "\
A message is removed once its line is written. A reader such as `head` throws away lines that it
has been sent, so to take only some, use --max-messages.";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Receive {
    #[command(flatten)]
    consume: ConsumeArgs,

    #[command(flatten)]
    output: OutputArgs,

    #[command(flatten)]
    target: Target,
}

impl Receive {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        if output::may_be_closed() {
            say("standard output is closed or leads nowhere, so the messages are discarded");
        }
        let consumer = Consumer::new(&self.target)?;
        let (halt, reason) = (consumer.halt.clone(), consumer.entity.is_dead_letter_queue());
        let output = Output::new(&self.output, Columns { reason, everything: true });
        let builder = consumer.builder(&self.consume).process_message(|context| async move {
            match output.print(vec![context.message().clone()]).await {
                Ok(()) => Ok(()),
                Err(error) => {
                    let cause = format!("cannot write to standard output: {error}; what was not written stays on the broker");
                    halt.because(cause, &context).await
                }
            }
        });
        consumer.run(builder, interrupted).await
    }
}
