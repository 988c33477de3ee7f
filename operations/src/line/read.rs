//! A message from its line.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use serde_json::value::RawValue;
use servicebus_message::codec::MAX_DEPTH;
use servicebus_message::{Body, Message, Properties, Value, copies, names, time};

use super::json::{Json, MAX_VALUES, count_values, quoted, too_many_values, without_position};
use super::read_value::{base64, integer, unix_millis, value};
use super::time::span;

/// A line that has been read.
#[derive(Debug)]
pub struct Parsed {
    /// The message to send.
    pub message: Message,
    /// The sequence number and the enqueue time that it had, if it was saved from a broker.
    pub saved_as: Option<(i64, Option<SystemTime>)>,
    /// Members that this version does not know, quoted for display. They were left out.
    pub unknown: Vec<String>,
}

/// What the broker said of a message. Sending does not need it.
const INFORMATIVE: [&str; 15] = [
    "sequencenumber",
    "enqueuedtime",
    "expiresat",
    "deliverycount",
    "state",
    "deadletterreason",
    "deadletterdescription",
    "deadlettersource",
    "deadlettererrordescription",
    "enqueuedsequencenumber",
    "enqueuedtimeutc",
    "expiresatutc",
    "lockeduntil",
    "lockeduntilutc",
    "locktoken",
];

/// Reads one line, or says what is wrong with it.
pub fn parse(line: &str) -> Result<Parsed, String> {
    if line.trim_start().starts_with('[') {
        return Err("it starts an array; put each message on a line with `jq -c '.[]'`".to_owned());
    }
    let members = Json::open(serde_json::from_str(line).map_err(not_json)?)?
        .into_object()
        .map_err(|fault| format!("{fault}; each line must be one message, as `jq -c` writes it"))?;
    // The JSON of "body" is sent as its text, and is not taken apart.
    let taken_apart = members.iter().filter(|(name, _)| spelling(name) != "body");
    if taken_apart.map(|(_, raw)| count_values(raw)).sum::<usize>() > MAX_VALUES {
        return Err(too_many_values());
    }
    let (mut message, mut bodies, mut unknown) = (Message::default(), Vec::new(), Vec::new());
    let (mut seen, mut was_dead) = (HashSet::new(), false);
    for (name, raw) in members.iter().filter(|(_, raw)| raw.get() != "null") {
        let key = spelling(name);
        let in_member = |fault| format!("{}: {fault}", quoted(name));
        was_dead |= key.starts_with("deadletter");
        if let Some(body) = body(&key, raw).map_err(in_member)? {
            bodies.push(body);
        } else if let Some(set) = setter(&key) {
            message = set(message, raw).map_err(in_member)?;
            if !seen.insert(key) {
                return Err(in_member("it comes twice, in two spellings".to_owned()));
            }
        } else if !INFORMATIVE.contains(&&*key) {
            unknown.push(quoted(name));
        }
    }
    // Whatever a broker held can be saved, and has to open again.
    let saved_as = saved_as(&members);
    if saved_as.is_none() && message.time_to_live().is_some_and(|life| life.as_millis() == 0) {
        return Err(
            "its time to live has to be 1 ms or more; leave it out for the entity's own".to_owned()
        );
    }
    for name in names::BROKER_ANNOTATIONS {
        message.annotations_mut().remove(name);
    }
    if was_dead {
        message = copies::without_death(message);
    }
    // Null stands for an absent member, except here, where it is an AMQP value like any other.
    let null_body =
        |(name, raw): &(String, &RawValue)| spelling(name) == "bodyvalue" && raw.get() == "null";
    if bodies.is_empty() && members.iter().any(null_body) {
        bodies.push(Body::Value(Value::Null));
    }
    match <[Body; 1]>::try_from(bodies) {
        Ok([body]) => Ok(Parsed { message: message.with_body(body), saved_as, unknown }),
        Err(bodies) if bodies.is_empty() => {
            Err("it has no \"body\", \"body_base64\", \"body_value\" or \"body_sequence\"; \
             to send each line as it stands, add --raw"
                .to_owned())
        }
        Err(_) => Err("it has more than one body".to_owned()),
    }
}

/// Other tools write these in many ways, and a line is good without them.
fn saved_as(members: &[(String, &RawValue)]) -> Option<(i64, Option<SystemTime>)> {
    let member = |key: &str| {
        let (_, raw) = members.iter().find(|(name, _)| spelling(name) == key)?;
        Json::open(raw).ok()
    };
    let number = integer(member("sequencenumber")?).ok()?;
    let enqueued = member("enqueuedtime").and_then(|json| unix_millis(json).ok());
    Some((number, enqueued.map(time::from_unix_millis)))
}

fn not_json(error: serde_json::Error) -> String {
    let advice = match error.is_eof() {
        true => "each message must be on one line, as `jq -c` writes it",
        false => "to send each line as it stands, add --raw",
    };
    let (fault, column) = (without_position(&error), error.column());
    format!("not JSON: {fault} at column {column}; {advice}")
}

/// `sessionId` and `SessionId` can only mean `session_id`, and ignoring them would lose it.
fn spelling(name: &str) -> String {
    let key = name.replace(['_', '-'], "").to_ascii_lowercase();
    // These are the names that Microsoft's SDKs and Service Bus Explorer use.
    match &*key {
        "label" => "subject",
        "applicationproperties" | "userproperties" => "properties",
        "timetolive" => "timetolivems",
        "scheduledenqueuetimeutc" => "scheduledenqueuetime",
        _ => return key,
    }
    .to_owned()
}

fn body(key: &str, raw: &RawValue) -> Result<Option<Body>, String> {
    Ok(Some(match key {
        "body" if raw.get().starts_with('"') => Json::open(raw)?.into_string()?.into(),
        "body" => raw.get().into(),
        "bodybase64" => base64(Json::open(raw)?)?.into(),
        "bodyvalue" => Body::Value(body_value(raw)?),
        "bodysequence" => {
            let list = |list| Json::open(list)?.into_array()?.into_iter().map(body_value).collect();
            let lists = Json::open(raw)?.into_array()?.into_iter().map(list);
            Body::Sequence(lists.collect::<Result<_, String>>()?)
        }
        _ => return Ok(None),
    }))
}

/// What is wrong with a value quotes it, and no error may show a body.
fn body_value(raw: &RawValue) -> Result<Value, String> {
    value(raw).map_err(|_| {
        let advice = r#"as in {"int":4} or {"map":[[k,v]]}; for plain JSON, use "body""#;
        format!("expected a value up to {MAX_DEPTH} deep, whose objects name types, {advice}")
    })
}

type Setter = fn(Message, &RawValue) -> Result<Message, String>;

fn setter(key: &str) -> Option<Setter> {
    Some(match key {
        "messageid" => |message, raw| Ok(message.with_message_id(id(raw)?)),
        "correlationid" => |message, raw| Ok(message.with_correlation_id(id(raw)?)),
        "sessionid" => |message, raw| Ok(message.with_session_id(text(raw)?)),
        "replytosessionid" => |message, raw| Ok(message.with_reply_to_session_id(text(raw)?)),
        "subject" => |message, raw| Ok(message.with_subject(text(raw)?)),
        "contenttype" => |message, raw| Ok(message.with_content_type(text(raw)?)),
        "contentencoding" => |message, raw| Ok(message.with_content_encoding(text(raw)?)),
        "to" => |message, raw| Ok(message.with_to(text(raw)?)),
        "replyto" => |message, raw| Ok(message.with_reply_to(text(raw)?)),
        "partitionkey" => |message, raw| Ok(message.with_partition_key(text(raw)?)),
        "timetolivems" => |message, raw| Ok(message.with_time_to_live(lifetime(raw)?)),
        "scheduledenqueuetime" => |mut message, raw| {
            let time = Value::Timestamp(unix_millis(Json::open(raw)?)?);
            message.annotations_mut().insert(names::SCHEDULED_ENQUEUE_TIME, time);
            Ok(message)
        },
        "properties" => |mut message, raw| add(message.properties_mut(), raw).map(|()| message),
        "annotations" => |mut message, raw| add(message.annotations_mut(), raw).map(|()| message),
        _ => return None,
    })
}

fn text(raw: &RawValue) -> Result<String, String> {
    Json::open(raw)?.into_text()
}

/// Milliseconds, as this command and JavaScript write it, or a time span as .NET and Java do.
fn lifetime(raw: &RawValue) -> Result<Duration, String> {
    match text(raw)? {
        text if text.contains([':', 'P']) => span(&text).ok_or_else(|| {
            format!("{} is not a time span, such as 00:10:00 or PT10M", quoted(&text))
        }),
        _ => Ok(Duration::from_millis(integer(Json::open(raw)?)?)),
    }
}

fn id(raw: &RawValue) -> Result<Value, String> {
    if !raw.get().starts_with('{') {
        return text(raw).map(Value::String);
    }
    match value(raw)? {
        id @ (Value::String(_) | Value::Uuid(_) | Value::U64(_) | Value::Binary(_)) => Ok(id),
        _ => Err("an id is a string, a uuid, a ulong or a binary".to_owned()),
    }
}

fn add(properties: &mut Properties, raw: &RawValue) -> Result<(), String> {
    for (name, raw) in Json::open(raw)?.into_object()? {
        let value = value(raw).map_err(|fault| format!("{}: {fault}", quoted(&name)))?;
        properties.insert(name, value);
    }
    Ok(())
}
