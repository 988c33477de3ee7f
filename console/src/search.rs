//! Browsing and searching, in short steps. The page asks for each, so to stop is to ask no more.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use servicebus_message::time::to_unix_millis;
use servicebus_operations::Selection;
use servicebus_operations::peek::{self, UNNUMBERED, due_time};
use servicebus_processor::ReceivedMessage;

use crate::fault::Fault;
use crate::shell::CommandLine;
use crate::{App, EntityPath, body, cut};

/// Peeks are billed, so a screen looks at no more messages than this until it is asked to.
pub const FIRST_LOOK: usize = 10_000;
/// A step ends after this long, so that the page can show how far it has got.
const STEP: Duration = Duration::from_millis(300);
const MAX_FOUND: usize = 250;
const MAX_FIELD_CHARS: usize = 200;

/// A selection as the page writes it. An unknown member is refused, as it would select more.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Criteria {
    sequence_number: Option<Number>,
    message_id: Option<String>,
    session_id: Option<String>,
    subject: Option<String>,
    kind: Option<String>,
    reason: Option<String>,
    #[serde(rename = "match")]
    text: Option<String>,
    deferred: bool,
}

impl Criteria {
    pub fn selection(&self) -> Result<Selection, Fault> {
        if self.text.as_deref() == Some("") {
            return Err(Fault::invalid("an empty text would match every message"));
        }
        let one = |value: &Option<String>| Vec::from_iter(value.clone());
        Ok(Selection {
            sequence_number: Vec::from_iter(self.sequence_number.map(|number| number.0)),
            message_id: one(&self.message_id),
            session_id: one(&self.session_id),
            subject: one(&self.subject),
            kind: one(&self.kind),
            reason: one(&self.reason),
            text: one(&self.text),
            deferred: self.deferred,
            ..Selection::default()
        })
    }

    pub fn add_to(&self, command: &mut CommandLine) {
        command.option("sequence-number", self.sequence_number.map(|number| number.0));
        command.option("message-id", self.message_id.as_ref());
        command.option("session-id", self.session_id.as_ref());
        command.option("subject", self.subject.as_ref());
        command.option("kind", self.kind.as_ref());
        command.option("reason", self.reason.as_ref());
        command.option("match", self.text.as_ref());
        command.flag("deferred", self.deferred);
    }
}

/// A sequence number, which travels as text since JavaScript would round it.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
struct Number(i64);

impl TryFrom<String> for Number {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Number> for String {
    fn from(number: Number) -> Self {
        number.0.to_string()
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Availability {
    Active,
    Scheduled,
    Deferred,
    Dead,
}

impl Availability {
    /// Of a message that is not in a dead-letter queue.
    pub fn of(message: &ReceivedMessage) -> Self {
        match peek::Availability::of(message) {
            peek::Availability::Active => Self::Active,
            peek::Availability::Deferred => Self::Deferred,
            peek::Availability::Scheduled => Self::Scheduled,
        }
    }
}

/// A message as a row of a table.
#[derive(Serialize)]
pub struct Summary {
    number: Number,
    enqueued_at: Option<i64>,
    due_at: Option<i64>,
    message_id: Option<String>,
    session_id: Option<String>,
    subject: Option<String>,
    reason: Option<String>,
    size: usize,
    preview: String,
}

impl Summary {
    pub fn of(message: &ReceivedMessage) -> Self {
        let short = |text: Option<&str>| text.map(|text| cut(text, MAX_FIELD_CHARS));
        Self {
            number: Number(message.sequence_number()),
            enqueued_at: message.enqueued_time().map(to_unix_millis),
            due_at: due_time(message).map(to_unix_millis),
            message_id: short(message.message_id()),
            session_id: short(message.session_id()),
            subject: short(message.subject()),
            reason: short(message.dead_letter_reason()),
            size: message.encoded_size(),
            preview: body::preview(message.body()),
        }
    }
}

#[derive(Deserialize)]
pub struct Step {
    path: EntityPath,
    state: Option<Availability>,
    #[serde(default)]
    selection: Criteria,
    from: Number,
    find: usize,
    look_at: usize,
}

#[derive(Serialize)]
pub struct Found {
    messages: Vec<Summary>,
    looked_at: usize,
    /// How many of those may be selected, and can't be shown.
    malformed: usize,
    /// Where to go on, unless the end is reached.
    next: Option<Number>,
}

pub async fn step(State(app): State<App>, Json(step): Json<Step>) -> Result<Json<Found>, Fault> {
    let (selection, wanted) = (step.selection.selection()?, step.find.min(MAX_FOUND));
    let (mut peek, started) =
        (app.peeker.open(&step.path.0, step.from.0).with_malformed(), Instant::now());
    let mut found =
        Found { messages: Vec::new(), looked_at: 0, malformed: 0, next: Some(step.from) };
    while found.messages.len() < wanted && found.looked_at < step.look_at {
        // Each message is billed, so it asks for no more than it needs while all of them match.
        let all_match = found.messages.len() == found.looked_at;
        let needed = if all_match { wanted - found.messages.len() } else { usize::MAX };
        let Some(page) = peek.next(needed.min(step.look_at - found.looked_at)).await? else {
            found.next = None;
            break;
        };
        for message in &page {
            found.looked_at += 1;
            if message.sequence_number() != UNNUMBERED {
                found.next = message.sequence_number().checked_add(1).map(Number);
            }
            let is_in_state = step.state.is_none_or(|state| state == Availability::of(message));
            if peek.is_malformed(message) {
                found.malformed += usize::from(is_in_state && selection.may_include(message));
            } else if is_in_state && selection.includes(message) {
                found.messages.push(Summary::of(message));
            }
            if found.messages.len() == wanted {
                break;
            }
        }
        if started.elapsed() > STEP {
            break;
        }
    }
    Ok(Json(found))
}
