//! Which messages an operation is about.

use std::time::SystemTime;

use servicebus_message::names;
use servicebus_processor::{Body, Entity, Error, MessageState, ReceivedMessage, Value};

use crate::line;
use crate::text::{messages, refusal};

/// A message has to pass each field that is set, by any one of its values. The default selects all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// With this sequence number.
    pub sequence_number: Vec<i64>,
    /// With this id, or retried, replayed or moved from a message that had it.
    pub message_id: Vec<String>,
    /// With this session id.
    pub session_id: Vec<String>,
    /// With exactly this subject.
    pub subject: Vec<String>,
    /// With this `failure-kind`. An empty one stands for none.
    pub kind: Vec<String>,
    /// With exactly this dead-letter reason. An empty one stands for none.
    pub reason: Vec<String>,
    /// Enqueued then or later.
    pub since: Option<SystemTime>,
    /// Enqueued before then.
    pub until: Option<SystemTime>,
    /// With this text in the body or in a property's value, case included.
    pub text: Vec<String>,
    /// Deferred. A job takes deferred messages only if this is set, and then no others.
    pub deferred: bool,
}

impl Selection {
    /// Refuses a selection that no message can pass.
    pub fn check(&self) -> Result<(), Error> {
        match self.since.zip(self.until) {
            Some((since, until)) if since >= until => {
                Err(refusal("--since must be earlier than --until, as in --since 2h --until 1h"))
            }
            _ => Ok(()),
        }
    }

    /// No live message has a reason or a kind, so an unset shell variable would select them all.
    pub(crate) fn check_for_removal(&self, source: &Entity) -> Result<(), Error> {
        self.check()?;
        for (flag, values) in [("--reason", &self.reason), ("--kind", &self.kind)] {
            if values.iter().any(String::is_empty) && !source.is_dead_letter_queue() {
                let text = format!("an empty {flag} would select every message in {source}");
                return Err(refusal(text));
            }
        }
        Ok(())
    }

    /// The sequence number beyond which nothing is selected.
    pub(crate) fn last_number(&self) -> i64 {
        self.sequence_number.iter().copied().max().unwrap_or(i64::MAX)
    }

    /// Says that it selected none of the `count` messages in `entity`.
    pub fn none_among(&self, count: usize, entity: &Entity) -> String {
        let by_reason = Self { reason: self.reason.clone(), ..Self::default() };
        let missed = if *self == by_reason { "has that reason" } else { "is selected" };
        match count {
            _ if !self.sequence_number.is_empty() => format!("no message in {entity} is selected"),
            0 => format!("no messages in {entity}"),
            _ => format!("{entity} has {}, and none {missed}", messages(count)),
        }
    }

    /// Whether `message` is selected.
    pub fn includes(&self, message: &ReceivedMessage) -> bool {
        let kind = || message.property(names::FAILURE_KIND).and_then(Value::as_str);
        let enqueued = message.enqueued_time();
        any(&self.sequence_number, |number| message.sequence_number() == *number)
            && (!self.deferred || message.state() == MessageState::Deferred)
            && any(&self.message_id, |id| {
                [message.message_id(), message.original_message_id()].contains(&Some(id))
            })
            && any(&self.session_id, |id| message.session_id() == Some(id))
            && any(&self.subject, |subject| message.subject() == Some(subject))
            && any(&self.kind, |wanted| kind().unwrap_or("") == wanted)
            && any(&self.reason, |reason| message.dead_letter_reason().unwrap_or("") == reason)
            && self.since.is_none_or(|since| enqueued.is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| enqueued.is_some_and(|time| time < until))
            && any(&self.text, |text| mentions(message, text))
    }

    /// The same for the `head` of a malformed message. What can't be read does not rule it out.
    pub fn may_include(&self, head: &ReceivedMessage) -> bool {
        let mut selection = Self { text: Vec::new(), ..self.clone() };
        if head.encoded_properties().is_none() {
            (selection.kind, selection.reason) = (Vec::new(), Vec::new());
        }
        head.raw_message_id().is_none() || selection.includes(head)
    }
}

/// A field that was not set passes every message.
fn any<T>(values: &[T], test: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(test)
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
