//! `servicebus send`.

use std::env;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use servicebus_operations::text::{explained, messages};
use servicebus_operations::{Restorer, Share, send};
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{BoxError, Message, Sender, ServiceBusClient};
use tokio_util::sync::CancellationToken;

use crate::input::{self, LINES_AHEAD, Line, read_body};
use crate::progress::Progress;
use crate::signals::{Interrupted, unless_interrupted};
use crate::target::{EntityArgs, duration};
use crate::terminal::say;

const NOTES: &str = "\
Without a body it reads standard input: one line of JSON for each message, as `peek` and `receive` \
print them. Only \"body\" is needed:

  {\"body\":\"two coffees\",\"message_id\":\"order-17\",\"properties\":{\"rush\":true}}

It stops at the first bad line, and says which that is and how many were sent before it.

Example:
  servicebus send --queue orders --property rush=yes 'two coffees'";

#[derive(Args)]
#[command(after_help = NOTES, group = ArgGroup::new("single"))]
pub struct Send {
    /// The text of one message
    #[arg(group = "single")]
    body: Option<String>,

    /// Send this file as one message, byte for byte
    #[arg(long, value_name = "FILE", group = "single")]
    body_file: Option<PathBuf>,

    /// Take each line of standard input as a body, not as a message in JSON
    #[arg(long, conflicts_with = "single")]
    raw: bool,

    /// The id of the one message [default: a random one]
    #[arg(long, value_name = "ID", requires = "single", conflicts_with = "raw")]
    message_id: Option<String>,

    /// Set the session id of every message
    #[arg(long, value_name = "ID")]
    session_id: Option<String>,

    /// Set the subject of every message
    #[arg(long, value_name = "TEXT")]
    subject: Option<String>,

    /// Set the content type of every message
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,

    /// Set a text property of every message; may be repeated
    #[arg(long, value_name = "NAME=TEXT", value_parser = property)]
    property: Vec<(String, String)>,

    /// Have every message wait this long before it can be received
    #[arg(long, value_name = "TIME", value_parser = duration)]
    delay: Option<Duration>,

    /// Have every message expire this long after it can be received
    #[arg(long, value_name = "TIME", value_parser = lifetime, visible_alias = "ttl")]
    time_to_live: Option<Duration>,

    #[command(flatten)]
    target: EntityArgs,
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("expected NAME=TEXT"),
    }
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = Some(duration(text)?).filter(|lifetime| lifetime.as_millis() > 0);
    lifetime.ok_or_else(|| "expected 1ms or more".to_owned())
}

impl Send {
    pub async fn execute(self, interrupted: CancellationToken) -> Result<(), BoxError> {
        let (client, entity) = self.target.destination()?;
        let single = match (&self.body, &self.body_file) {
            (Some(text), _) => Some(Message::new(text.as_str())),
            (_, Some(path)) => Some(Message::new(read_body(path)?)),
            _ => None,
        };
        let sender = client.sender(entity);
        let sending = async {
            unless_interrupted(&interrupted, async { Ok(send::open(&sender).await?) }).await?;
            match single {
                Some(message) => Ok(self.send_one(&sender, message).await?),
                None => self.send_lines(&client, &sender, &interrupted).await,
            }
        };
        let result = inherited_trace().scope(sending).await;
        client.close().await;
        say(result?);
        Ok(())
    }

    async fn send_one(&self, sender: &Sender, message: Message) -> Result<String, String> {
        match sender.send(self.with_options(message)).await {
            Ok(()) => Ok(format!("sent 1 message to {}", sender.entity())),
            Err(error) => Err(format!("cannot send to {}: {}", sender.entity(), explained(&error))),
        }
    }

    async fn send_lines(
        &self,
        client: &ServiceBusClient,
        sender: &Sender,
        interrupted: &CancellationToken,
    ) -> Result<String, BoxError> {
        if io::stdin().is_terminal() {
            say("reading one message from each line; end with Ctrl-D");
        }
        let summary = |sent| format!("sent {} to {}", messages(sent), sender.entity());
        let (mut input, progress) = (input::read(self.raw), Progress::new("sent"));
        let (mut sent, mut last_line, mut lines) = (0, 0, Vec::new());
        let (restorer, share) = (Restorer::new(client, sender.entity()), Share::new(client));
        loop {
            let reading = async {
                let count = input.recv_many(&mut lines, LINES_AHEAD.min(share.step())).await;
                share.spend(count).await;
                count
            };
            match interrupted.run_until_cancelled(reading).await {
                Some(0) => return Ok(summary(sent)),
                Some(_) => {}
                None => {
                    let text = format!("interrupted after line {last_line}: {}", summary(sent));
                    return Err(Interrupted(text).into());
                }
            }
            let (mut numbers, mut good, mut fault) = (Vec::new(), Vec::new(), None);
            let mut permits = Vec::new();
            for Line { number, message, permit } in lines.drain(..) {
                permits.push(permit);
                numbers.push(number);
                last_line = number;
                match message {
                    Ok(line) => good.push(self.with_options(restorer.message(line).await)),
                    Err(cause) => fault = Some((good.len(), cause)),
                }
            }
            if let Err(stopped) = send::send_in_order(sender, &good).await {
                fault = Some((stopped.sent, stopped.cause()));
            }
            if let Some((index, cause)) = fault {
                let before = summary(sent + index);
                return Err(format!("line {}: {cause}; {before} before it", numbers[index]).into());
            }
            sent += good.len();
            progress.show(summary(sent));
        }
    }

    fn with_options(&self, mut message: Message) -> Message {
        if let Some(id) = &self.message_id {
            message = message.with_message_id(id);
        }
        if let Some(id) = &self.session_id {
            message = message.with_session_id(id);
            // The two have to be the same.
            if message.partition_key().is_some() {
                message = message.with_partition_key(id);
            }
        }
        if let Some(subject) = &self.subject {
            message = message.with_subject(subject);
        }
        if let Some(content_type) = &self.content_type {
            message = message.with_content_type(content_type);
        }
        if let Some(delay) = self.delay {
            message = message.with_delay(delay);
        }
        if let Some(lifetime) = self.time_to_live {
            message = message.with_time_to_live(lifetime);
        }
        for (name, text) in &self.property {
            message = message.with_property(name, text);
        }
        message
    }
}

/// So that what a program sends under `servicebus run` stays in its message's trace.
fn inherited_trace() -> TraceContext {
    let state = env::var("TRACESTATE").ok();
    let parent = env::var("TRACEPARENT").ok();
    (parent.and_then(|parent| TraceContext::parse(&parent, state.as_deref())))
        .unwrap_or_else(TraceContext::current)
}
