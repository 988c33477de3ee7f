//! `servicebus run`.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use servicebus_processor::{BoxError, RetryPolicy};
use tokio_util::sync::CancellationToken;

use crate::consume::{ConsumeArgs, Consumer};
use crate::program::Program;
use crate::target::{Target, duration};

const NOTES: &str = "\
No shell is involved. The program gets the body on standard input, and SERVICEBUS_MESSAGE_ID,
SERVICEBUS_SESSION_ID, SERVICEBUS_DELIVERY_COUNT, SERVICEBUS_ATTEMPT and TRACEPARENT in its
environment. Exit status 0 completes the message, and any other abandons it, or with --retry has it
tried again later.";

#[derive(Args)]
#[command(after_help = NOTES)]
pub struct Run {
    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", last = true, required = true)]
    program: Vec<OsString>,

    #[command(flatten)]
    consume: ConsumeArgs,

    /// Kill a program that runs for longer, and count that as its failure [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,

    #[command(flatten)]
    retry: RetryArgs,

    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
#[command(next_help_heading = "Retry")]
struct RetryArgs {
    /// Try a failed message again after a delay, and dead-letter it after the last attempt
    #[arg(long, value_name = "HOW", value_enum)]
    retry: Option<Retry>,

    /// How often the program runs for one message, the first time included [default: 10]
    #[arg(long, value_name = "N", requires = "retry")]
    max_attempts: Option<u32>,

    /// The first delay, which doubles with each attempt [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "retry")]
    retry_delay: Option<Duration>,

    /// The longest delay [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "retry")]
    max_retry_delay: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Retry {
    /// Keep the message locked meanwhile, which keeps order
    InPlace,
    /// Schedule a copy, which frees the slot; only for queues without sessions
    Rescheduled,
}

impl RetryArgs {
    fn policy(&self) -> Option<RetryPolicy> {
        let mut policy = match self.retry? {
            Retry::InPlace => RetryPolicy::in_place(),
            Retry::Rescheduled => RetryPolicy::rescheduled(),
        };
        if let Some(attempts) = self.max_attempts {
            policy = policy.max_attempts(attempts);
        }
        if let Some(delay) = self.retry_delay {
            policy = policy.initial_delay(delay);
        }
        if let Some(delay) = self.max_retry_delay {
            policy = policy.max_delay(delay);
        }
        Some(policy)
    }
}

impl Run {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let program = Arc::new(Program::find(self.program)?);
        let consumer = Consumer::new(&self.target)?;
        let halt = consumer.halt.clone();
        let mut builder = consumer.builder(&self.consume).process_message(|context| async move {
            match program.run(&context).await {
                Ok(status) if status.success() => Ok(()),
                Ok(status) => Err(format!("the program ended with {status}").into()),
                Err(error) => halt.because(program.cannot_start(error), &context).await,
            }
        });
        if let Some(timeout) = self.timeout {
            builder = builder.handler_timeout(timeout);
        }
        if let Some(policy) = self.retry.policy() {
            builder = builder.retry(policy);
        }
        consumer.run(builder, interrupted).await
    }
}
