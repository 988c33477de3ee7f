//! A message to and from its AMQP sections.

use std::time::Duration;

use bytes::Bytes;

use super::{Id, Inherited, Message, limits::is_simple};
use crate::{
    Body, Error, ErrorKind, Properties, Value, clock,
    codec::{Item, Section, Sections, Writer},
    time,
};

/// AMQP fields that Service Bus gives no meaning to. They survive forwarding.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Carried {
    priority: Value,
    user_id: Value,
    has_creation_time: bool,
    group_sequence: Value,
    footer: Bytes,
}

impl Message {
    /// The message's AMQP encoding, or what Service Bus would refuse about it.
    pub fn encode(&self) -> Result<Bytes, Error> {
        let mut out = Vec::new();
        let tail = self.encode_head(&mut out)?;
        out.extend_from_slice(&tail);
        Ok(out.into())
    }

    /// Appends the start of the encoding to `out`, and gives the rest: a plain body, which is not
    /// copied. After an error, `out` may hold a part of the message.
    #[doc(hidden)]
    pub fn encode_head(&self, out: &mut Vec<u8>) -> Result<Bytes, Error> {
        self.check_limits()?;
        let start = out.len();
        out.reserve(256);
        let sections = &mut Writer::new(out);
        sections.descriptor(Section::Header as u8).list(|fields| self.write_header(fields));
        write_named(Section::MessageAnnotations, &self.annotations, sections);
        sections.descriptor(Section::Properties as u8).list(|fields| self.write_standard(fields));
        write_named(Section::ApplicationProperties, &self.properties, sections);
        if let Some(body) = self.plain_body() {
            sections.descriptor(Section::Data as u8).binary_start(body.len());
            return Ok(body.clone());
        }
        self.body.write(sections);
        out.extend_from_slice(&self.carried.footer);
        // How far an array expands depends on its encoding, so only that shows whether it can be read.
        Sections::split(Bytes::copy_from_slice(&out[start..])).map_err(|error| {
            let text = format!("no receiver could read the message: {error}");
            Error::new(ErrorKind::InvalidArgument, text)
        })?;
        Ok(Bytes::new())
    }

    /// The body, if it is bytes that end the message and no value can hold an array.
    fn plain_body(&self) -> Option<&Bytes> {
        let Body::Data(body) = &self.body else { return None };
        let Carried { priority, user_id, group_sequence, footer, .. } = &self.carried;
        let named = self.properties.iter().chain(self.annotations.iter()).map(|(_, value)| value);
        let is_flat = |value| is_simple(value) && !matches!(value, Value::Described(..));
        (footer.is_empty() && named.chain([priority, user_id, group_sequence]).all(is_flat))
            .then_some(body)
    }

    fn write_header(&self, fields: &mut Writer) {
        // RabbitMQ loses a message at a restart unless it is durable.
        let durable = true;
        let millis = self.time_to_live.map(|ttl| ttl.as_millis());
        let time_to_live = millis.map(|millis| u32::try_from(millis).unwrap_or(u32::MAX));
        fields.boolean(durable).value(&self.carried.priority).optional(time_to_live, Writer::uint);
    }

    fn write_standard(&self, fields: &mut Writer) {
        // The header holds 49 days at most, so SDKs also give a time to live as two times.
        // A copy is created now too: with its original's time, its expiry could be in the past.
        let is_dated = self.carried.has_creation_time || self.time_to_live.is_some();
        let created = is_dated.then(|| time::to_unix_millis(clock::now()));
        let expires = created.zip(self.time_to_live).map(|(created, ttl)| {
            created.saturating_add(time::whole_millis(ttl)).min(time::MAX_UNIX_MILLIS)
        });
        fields
            .optional(self.message_id.as_ref(), write_id)
            .value(&self.carried.user_id)
            .optional(self.to.as_deref(), Writer::string)
            .optional(self.subject.as_deref(), Writer::string)
            .optional(self.reply_to.as_deref(), Writer::string)
            .optional(self.correlation_id.as_ref(), write_id)
            .optional(self.content_type.as_deref(), Writer::symbol)
            .optional(self.content_encoding.as_deref(), Writer::symbol)
            .optional(expires, Writer::timestamp)
            .optional(created, Writer::timestamp)
            .optional(self.session_id.as_deref(), Writer::string)
            .value(&self.carried.group_sequence)
            .optional(self.reply_to_session_id.as_deref(), Writer::string);
    }

    /// Reads all but the body. A field of an unexpected type is read as text, or left out.
    pub(crate) fn read_without_body(sections: &Sections) -> Self {
        let [_durable, priority, time_to_live] = read_fields(sections, Section::Header);
        let [
            message_id,
            user_id,
            to,
            subject,
            reply_to,
            correlation_id,
            content_type,
            content_encoding,
            expires,
            created,
            session_id,
            group_sequence,
            reply_to_session_id,
        ] = read_fields(sections, Section::Properties);
        Self {
            body: Body::default(),
            message_id: Id::new(message_id),
            correlation_id: Id::new(correlation_id),
            session_id: text(session_id),
            reply_to_session_id: text(reply_to_session_id),
            subject: text(subject),
            content_type: text(content_type),
            content_encoding: text(content_encoding),
            to: text(to),
            reply_to: text(reply_to),
            time_to_live: read_time_to_live(&time_to_live, &created, &expires),
            properties: read_named(sections, Section::ApplicationProperties),
            annotations: read_named(sections, Section::MessageAnnotations),
            inherited: Inherited::default(),
            carried: Carried {
                priority,
                user_id,
                has_creation_time: created.as_time().is_some(),
                group_sequence,
                footer: Bytes::copy_from_slice(sections.raw(Section::Footer)),
            },
        }
    }
}

fn write_id<'a, 'b>(fields: &'a mut Writer<'b>, id: &Id) -> &'a mut Writer<'b> {
    match &id.other_type {
        Some(value) => fields.value(value),
        None => fields.string(&id.text),
    }
}

fn write_named(section: Section, named: &Properties, out: &mut Writer) {
    if named.is_empty() {
        return;
    }
    out.descriptor(section as u8).map(|map| {
        for (name, value) in named.iter() {
            match section {
                Section::ApplicationProperties => map.string(name).value(value),
                _ => map.symbol(name).value(value),
            };
        }
    });
}

fn read_fields<const N: usize>(sections: &Sections, section: Section) -> [Value; N] {
    let list = sections.get(section);
    let mut fields = list.map(|list| list.elements()).unwrap_or_default();
    std::array::from_fn(|_| fields.next().map(|field| field.to_value()).into())
}

fn read_named(sections: &Sections, section: Section) -> Properties {
    let entries = sections.get(section).into_iter().flat_map(|map| map.entries());
    let name = |key: Item<'_>| text(key.to_value()).unwrap_or_default();
    entries.map(|(key, value)| (name(key), value.to_value())).collect()
}

fn read_time_to_live(header: &Value, created: &Value, expires: &Value) -> Option<Duration> {
    let millis = u64::try_from(header.as_i64()?).ok()?;
    let between_times = || expires.as_time()?.duration_since(created.as_time()?).ok();
    let longer = (millis == u64::from(u32::MAX)).then(between_times).flatten();
    longer.max(Some(Duration::from_millis(millis)))
}

fn text(value: Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) | Value::Symbol(text) => Some(text),
        other => Some(other.to_string()),
    }
}
