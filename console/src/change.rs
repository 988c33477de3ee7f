//! A change as the page asks for it, and the same thing as an operation and as a command.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use servicebus_operations::bulk::{Action, Job};
use servicebus_operations::line;
use servicebus_processor::{Bytes, Entity, Message};

use crate::EntityPath;
use crate::counts::Counts;
use crate::fault::Fault;
use crate::search::Criteria;
use crate::shell::CommandLine;

/// How long a careful replay waits for each wave to be handled.
const CAREFUL_WAIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Replay,
    Move,
    Purge,
    Cancel,
    Send,
}

/// An unknown member is refused, since it may have been meant to narrow the change.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub action: Verb,
    /// Where the messages are, or for a send, where it goes.
    pub path: EntityPath,
    to: Option<String>,
    #[serde(default)]
    selection: Criteria,
    limit: Option<NonZeroUsize>,
    rate: Option<NonZeroU32>,
    #[serde(default)]
    careful: bool,
    /// A mended body.
    body: Option<String>,
    /// The message to send.
    line: Option<String>,
    delay: Option<String>,
    time_to_live: Option<String>,
}

pub enum Operation {
    Bulk(Box<Job>),
    Send { to: Entity, message: Box<Message>, delay: Option<Duration> },
}

impl Operation {
    /// Where it sends to. A job that is refused has no such place.
    pub fn target(&self) -> Option<Entity> {
        match self {
            Self::Bulk(job) => job.check().ok().flatten(),
            Self::Send { to, .. } => Some(to.clone()),
        }
    }
}

impl Change {
    pub fn operation(&self) -> Result<Operation, Fault> {
        let to = self.to.clone();
        let action = match self.action {
            Verb::Send => return self.sending(),
            Verb::Replay => {
                let body = self.body.clone().map(Bytes::from);
                Action::Replay { to, body, careful: self.careful.then_some(CAREFUL_WAIT) }
            }
            Verb::Move => Action::Move { to: to.ok_or(Fault::invalid("a move needs a target"))? },
            Verb::Purge => Action::Purge,
            Verb::Cancel => Action::Cancel,
        };
        Ok(Operation::Bulk(Box::new(Job {
            selection: self.selection.selection()?,
            limit: self.limit,
            rate: self.rate,
            ..Job::new(action, self.path.0.clone())
        })))
    }

    fn sending(&self) -> Result<Operation, Fault> {
        let parsed = line::parse(self.line.as_deref().unwrap_or_default());
        let mut message = parsed.map_err(Fault::invalid)?.message;
        if let Some(lifetime) = duration("time to live", self.time_to_live.as_deref())? {
            message = message.with_time_to_live(lifetime);
        }
        let delay = duration("delay", self.delay.as_deref())?;
        Ok(Operation::Send { to: self.path.0.clone(), message: Box::new(message), delay })
    }

    pub fn command(&self, counts: &Counts) -> String {
        let mut command = CommandLine::new(match self.action {
            Verb::Replay => "replay",
            Verb::Move => "move",
            Verb::Purge => "purge",
            Verb::Cancel => "cancel",
            Verb::Send => "send",
        });
        let EntityPath(entity) = &self.path;
        let is_topic = entity.subscription_name().is_some() || counts.is_topic(entity.name());
        command.option(if is_topic { "topic" } else { "queue" }, Some(entity.name()));
        command.option("subscription", entity.subscription_name());
        let is_transfer = entity.is_transfer_dead_letter_queue();
        let needs_flag = entity.is_dead_letter_queue() && self.action != Verb::Replay;
        command.flag("transfer-dead-letter", is_transfer);
        command.flag("dead-letter", needs_flag && !is_transfer);
        self.selection.add_to(&mut command);
        command.option("to", self.to.as_ref());
        command.option("limit", self.limit);
        command.option("rate", self.rate);
        command.option("careful", self.careful.then(|| humantime::format_duration(CAREFUL_WAIT)));
        command.option("body-file", self.body.as_ref().map(|_| "mended-body"));
        command.option("delay", self.delay.as_ref());
        command.option("time-to-live", self.time_to_live.as_ref());
        self.line.iter().for_each(|line| command.read_from(line));
        command.to_string()
    }
}

fn duration(name: &str, text: Option<&str>) -> Result<Option<Duration>, Fault> {
    let invalid = |_| Fault::invalid(format!("the {name} must be a time such as 30s, 5m or 2h"));
    text.map(|text| humantime::parse_duration(text).map_err(invalid)).transpose()
}
