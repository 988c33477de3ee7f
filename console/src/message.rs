//! One message: to read, to download, or to start a new one from.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use servicebus_message::names;
use servicebus_operations::line;
use servicebus_processor::telemetry::TraceContext;
use servicebus_processor::{Bytes, Message, Properties, ReceivedMessage, Value};

use crate::body::{MAX_SHOWN, Shown};
use crate::fault::Fault;
use crate::search::{Availability, Summary};
use crate::{App, EntityPath, cut};

/// Writing a line takes several times a message's size in memory.
const MAX_LINE_BYTES: usize = 8 << 20;
const MAX_VALUE_CHARS: usize = 4096;
const MAX_PROPERTIES: usize = 1000;

#[derive(Deserialize)]
pub struct Address {
    path: EntityPath,
    number: i64,
    #[serde(default)]
    form: Form,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Form {
    #[default]
    Body,
    Line,
}

impl Address {
    async fn find(&self, app: &App) -> Result<ReceivedMessage, Fault> {
        let (entity, number) = (&self.path.0, self.number);
        let page = app.peeker.open(entity, number).next(1).await?.unwrap_or_default();
        match page.into_iter().find(|message| message.sequence_number() == number) {
            Some(message) => Ok(message),
            None => Err(Fault::not_found(format!(
                "{entity} has no message {number}; it may have been handled, moved or replayed"
            ))),
        }
    }
}

#[derive(Serialize)]
pub struct Detail {
    #[serde(flatten)]
    summary: Summary,
    state: Availability,
    kind: Option<String>,
    description: Option<String>,
    attempts: String,
    trace_id: Option<String>,
    fields: Vec<(&'static str, Option<String>)>,
    properties: Vec<Property>,
    annotations: Vec<Property>,
    body: Shown,
    has_line: bool,
}

pub async fn detail(
    State(app): State<App>,
    Query(address): Query<Address>,
) -> Result<Json<Detail>, Fault> {
    let message = address.find(&app).await?;
    let short = |text: &str| cut(text, MAX_VALUE_CHARS);
    let shown = |(name, value): (&str, &Value)| {
        let property = Property::new(name, value);
        Property { name: short(name), text: short(&property.text), ..property }
    };
    let annotations = message.annotations().iter();
    let annotations = annotations.filter(|(name, _)| !names::BROKER_ANNOTATIONS.contains(name));
    let traceparent = TraceContext::extract(&message).and_then(|trace| trace.traceparent());
    let is_dead = address.path.0.is_dead_letter_queue();
    Ok(Json(Detail {
        summary: Summary::of(&message),
        state: if is_dead { Availability::Dead } else { Availability::of(&message) },
        kind: message.property(names::FAILURE_KIND).and_then(Value::as_str).map(short),
        description: message.dead_letter_description().map(short),
        attempts: attempts(&message),
        trace_id: traceparent.and_then(|header| header.split('-').nth(1).map(str::to_owned)),
        fields: Vec::from_iter(
            fields(&message).map(|(name, text)| (name, text.map(|it| short(&it)))),
        ),
        properties: message.properties().iter().take(MAX_PROPERTIES).map(shown).collect(),
        annotations: annotations.take(MAX_PROPERTIES).map(shown).collect(),
        body: Shown::of_body(message.body(), message.encoded_size()),
        has_line: message.encoded_size() <= MAX_LINE_BYTES,
    }))
}

fn attempts(message: &ReceivedMessage) -> String {
    let noted = [names::FAILURE_ATTEMPTS, names::RETRY_ATTEMPT].map(|name| message.property(name));
    match noted.map(|value| value.and_then(Value::as_i64)) {
        [Some(failed), _] => format!("{failed} failed"),
        [None, Some(attempt)] => format!("It waits for attempt {attempt}"),
        [None, None] => format!("Its delivery count is {}", message.delivery_count()),
    }
}

fn fields(message: &ReceivedMessage) -> [(&'static str, Option<String>); 14] {
    let text = |text: Option<&str>| text.map(str::to_owned);
    let original_id = message.original_message_id().filter(|id| Some(*id) != message.message_id());
    let lifetime = message.time_to_live().map(humantime::format_duration);
    [
        ("Message id", text(message.message_id())),
        ("First sent as", text(original_id)),
        ("Subject", text(message.subject())),
        ("Session id", text(message.session_id())),
        ("Correlation id", text(message.correlation_id())),
        ("Content type", text(message.content_type())),
        ("Content encoding", text(message.content_encoding())),
        ("To", text(message.to())),
        ("Reply to", text(message.reply_to())),
        ("Reply to session id", text(message.reply_to_session_id())),
        ("Partition key", text(message.partition_key())),
        ("Time to live", lifetime.map(|it| it.to_string())),
        ("Died in", text(message.dead_letter_source())),
        ("Size", Some(format!("{} bytes", message.encoded_size()))),
    ]
}

/// Every value is text, since JavaScript would round a 64-bit number.
#[derive(Serialize)]
struct Property {
    name: String,
    /// Its tag in a message's line, or `json` where `text` is all that the line has.
    #[serde(rename = "type")]
    tag: String,
    text: String,
}

impl Property {
    fn new(name: &str, value: &Value) -> Self {
        let (tag, text) = match value {
            Value::String(text) => ("string".to_owned(), text.clone()),
            Value::Bool(holds) => ("boolean".to_owned(), holds.to_string()),
            Value::I64(number) => ("long".to_owned(), number.to_string()),
            other => {
                let alone = line::properties_json(&Properties::from_iter([("", other.clone())]));
                let (_, json) = members(&alone.unwrap_or_default()).pop_first().unwrap_or_default();
                match members(json.get()).pop_first() {
                    Some((tag, it)) if !it.get().starts_with('[') => (tag, unquoted(&it)),
                    _ => ("json".to_owned(), json.get().to_owned()),
                }
            }
        };
        Self { name: name.to_owned(), tag, text }
    }
}

/// Those of a JSON object. Anything else has none.
fn members(json: &str) -> BTreeMap<String, Box<RawValue>> {
    serde_json::from_str(json).unwrap_or_default()
}

fn unquoted(json: &RawValue) -> String {
    serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned())
}

/// The content of a message, without its identity and its history.
#[derive(Serialize)]
pub struct Draft {
    /// By their names in a message's line.
    fields: BTreeMap<String, String>,
    properties: Vec<Property>,
}

pub async fn draft(
    State(app): State<App>,
    Query(address): Query<Address>,
) -> Result<Json<Draft>, Fault> {
    let message = address.find(&app).await?;
    if message.encoded_size() > MAX_SHOWN {
        return Err(Fault::invalid(
            "it is larger than 1 MiB, so download it and use `servicebus send --body-file`",
        ));
    }
    let fields =
        members(&line::line(&message)).into_iter().filter_map(|(name, json)| match &*name {
            "message_id" | "properties" => None,
            "body_value" => Some((name, json.get().to_owned())),
            "correlation_id" => Some((name, message.correlation_id()?.to_owned())),
            _ => Some((name, unquoted(&json))),
        });
    let fresh = Message::from(&message).without_history();
    let properties =
        fresh.properties().iter().map(|(name, value)| Property::new(name, value)).collect();
    Ok(Json(Draft { fields: fields.collect(), properties }))
}

/// An attachment of no type, whatever the message says that it is, so that no browser runs it.
pub async fn download(
    State(app): State<App>,
    Query(address): Query<Address>,
) -> Result<impl IntoResponse, Fault> {
    let message = address.find(&app).await?;
    let content = match (address.form, message.bytes()) {
        (Form::Body, Ok(bytes)) => bytes,
        _ if message.encoded_size() > MAX_LINE_BYTES => {
            return Err(Fault::invalid("it is larger than 8 MiB, so use `servicebus peek`"));
        }
        (Form::Body, Err(_)) => Bytes::from(line::body_json(message.body())),
        (Form::Line, _) => Bytes::from(line::line(&message) + "\n"),
    };
    Ok(([(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, "attachment")], content))
}
