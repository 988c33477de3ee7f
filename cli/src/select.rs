//! The options that select messages, alike in every command.

use std::time::SystemTime;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;
use servicebus_cli::line;
use servicebus_message::names;
use servicebus_processor::{Body, Entity, ReceivedMessage, Value};

use crate::terminal::messages;

const HEADING: &str = "Selection (a message must pass each option, by any one of its values)";

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = HEADING)]
pub struct Selection {
    /// With this id, or retried or replayed from a message that had it
    #[arg(long, value_name = "ID")]
    message_id: Vec<String>,

    /// With this session id
    #[arg(long, value_name = "ID")]
    session_id: Vec<String>,

    /// With exactly this subject
    #[arg(long, value_name = "TEXT")]
    subject: Vec<String>,

    /// With this failure-kind, such as RetriesExhausted
    #[arg(long, value_name = "TEXT")]
    kind: Vec<String>,

    /// With exactly this dead-letter reason
    #[arg(long, value_name = "TEXT")]
    reason: Vec<String>,

    /// Enqueued then or later: 1h (ago), or 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,

    /// Enqueued before then
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<SystemTime>,

    /// With this text in the body or in a property's value, case included
    // An unset shell variable would otherwise select everything.
    #[arg(long = "match", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    text: Vec<String>,
}

impl Selection {
    pub fn check(&self) -> Result<(), String> {
        match self.since.zip(self.until) {
            Some((since, until)) if since >= until => {
                Err("--since must be earlier than --until, as in --since 2h --until 1h".into())
            }
            _ => Ok(()),
        }
    }

    /// No live message has a reason, so an unset shell variable would select them all.
    pub fn check_for_removal(&self, source: &Entity) -> Result<(), String> {
        match self.reason.iter().any(String::is_empty) && !source.is_dead_letter_queue() {
            true => Err(format!("an empty --reason would select every message in {source}")),
            false => Ok(()),
        }
    }

    pub fn is_everything(&self) -> bool {
        *self == Self::default()
    }

    /// Says that it selected none of the `count` messages in `entity`.
    pub fn none_among(&self, count: usize, entity: &Entity) -> String {
        let by_reason = Self { reason: self.reason.clone(), ..Self::default() };
        let missed = if *self == by_reason { "has that reason" } else { "is selected" };
        match count {
            0 => format!("no messages in {entity}"),
            _ => format!("{entity} has {}, and none {missed}", messages(count)),
        }
    }

    pub fn includes(&self, message: &ReceivedMessage) -> bool {
        let kind = || message.property(names::FAILURE_KIND).and_then(Value::as_str);
        let enqueued = message.enqueued_time();
        any(&self.message_id, |id| {
            [message.message_id(), message.original_message_id()].contains(&Some(id))
        }) && any(&self.session_id, |id| message.session_id() == Some(id))
            && any(&self.subject, |subject| message.subject() == Some(subject))
            && any(&self.kind, |wanted| kind() == Some(wanted))
            && any(&self.reason, |reason| message.dead_letter_reason().unwrap_or("") == reason)
            && self.since.is_none_or(|since| enqueued.is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| enqueued.is_some_and(|time| time < until))
            && any(&self.text, |text| mentions(message, text))
    }
}

/// An option that was not given passes every message.
fn any(values: &[String], test: impl Fn(&str) -> bool) -> bool {
    values.is_empty() || values.iter().any(|value| test(value))
}

fn mentions(message: &ReceivedMessage, text: &str) -> bool {
    let in_body = match (message.body().text(), message.body()) {
        (Ok(body), _) => body.contains(text),
        (_, Body::Data(_)) => {
            message.bytes().is_ok_and(|body| String::from_utf8_lossy(&body).contains(text))
        }
        (_, body) => line::body_json(body).contains(text),
    };
    in_body || message.properties().iter().any(|(_, value)| value.to_string().contains(text))
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let date = text.trim().parse::<Timestamp>().ok().and_then(|time| time.try_into().ok());
    date.or_else(ago).ok_or(
        "expected how long ago, such as 90s or 1h, \
         or a time with its offset, such as 2030-01-31T12:00:00Z",
    )
}
