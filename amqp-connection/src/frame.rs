//! AMQP frames: finding them in a stream, reading their fields in place, and writing them.

use servicebus_message::codec::{self, Item};
use servicebus_message::{Error, ErrorKind, Value};

/// The largest frame that we take or send.
pub(crate) const MAX_FRAME: usize = 64 * 1024;
pub(crate) const HEADER: usize = 8;
pub(crate) const HEARTBEAT: [u8; HEADER] = [0, 0, 0, 8, 2, 0, 0, 0];
/// More than the header and the fields of a transfer or a disposition, less its payload or state.
pub(crate) const OVERHEAD: usize = 64;

/// The descriptors of AMQP's composite types.
pub(crate) mod code {
    pub const OPEN: u8 = 0x10;
    pub const BEGIN: u8 = 0x11;
    pub const ATTACH: u8 = 0x12;
    pub const FLOW: u8 = 0x13;
    pub const TRANSFER: u8 = 0x14;
    pub const DISPOSITION: u8 = 0x15;
    pub const DETACH: u8 = 0x16;
    pub const END: u8 = 0x17;
    pub const CLOSE: u8 = 0x18;
    pub const ERROR: u8 = 0x1d;
    pub const ACCEPTED: u8 = 0x24;
    pub const REJECTED: u8 = 0x25;
    pub const RELEASED: u8 = 0x26;
    pub const MODIFIED: u8 = 0x27;
    pub const SOURCE: u8 = 0x28;
    pub const TARGET: u8 = 0x29;
    pub const SASL_MECHANISMS: u8 = 0x40;
    pub const SASL_OUTCOME: u8 = 0x44;

    /// A peer may spell a descriptor as a symbol.
    pub fn named(symbol: &str) -> Option<u8> {
        Some(match symbol.strip_prefix("amqp:")?.strip_suffix(":list")? {
            "open" => OPEN,
            "begin" => BEGIN,
            "attach" => ATTACH,
            "flow" => FLOW,
            "transfer" => TRANSFER,
            "disposition" => DISPOSITION,
            "detach" => DETACH,
            "end" => END,
            "close" => CLOSE,
            "error" => ERROR,
            "accepted" => ACCEPTED,
            "rejected" => REJECTED,
            "released" => RELEASED,
            "modified" => MODIFIED,
            "source" => SOURCE,
            "target" => TARGET,
            "sasl-mechanisms" => SASL_MECHANISMS,
            "sasl-outcome" => SASL_OUTCOME,
            _ => return None,
        })
    }
}

/// The length of the frame or protocol header at the front of `bytes`, once all of it is there.
pub(crate) fn length(bytes: &[u8]) -> Result<Option<usize>, Error> {
    let Some(&[a, b, c, d, offset, ..]) = bytes.first_chunk::<HEADER>() else {
        return Ok(None);
    };
    if bytes.starts_with(b"AMQP") {
        return Ok(Some(HEADER));
    }
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if length > MAX_FRAME || !(HEADER..=length).contains(&(usize::from(offset) * 4)) {
        return Err(violation("it sent bytes that are not an AMQP frame of at most 64 KiB"));
    }
    Ok((length <= bytes.len()).then_some(length))
}

pub(crate) struct Frame<'a> {
    pub(crate) channel: u16,
    pub(crate) fields: Fields<'a>,
    pub(crate) payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Reads what [`length`] has measured. A heartbeat and a protocol header hold nothing to read.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Option<Self>, Error> {
        if bytes.starts_with(b"AMQP") {
            return Ok(None);
        }
        let mut body = &bytes[usize::from(bytes[4]) * 4..];
        if body.is_empty() {
            return Ok(None);
        }
        let item = Item::read(&mut body).map_err(violation)?;
        Ok(Some(Self {
            channel: u16::from_be_bytes([bytes[6], bytes[7]]),
            fields: Fields::of(item).ok_or_else(|| violation("a frame holds no performative"))?,
            payload: body,
        }))
    }
}

/// A composite value, such as a performative. A field of the wrong type reads as missing.
pub(crate) struct Fields<'a> {
    pub(crate) code: u8,
    encoded: &'a [u8],
    /// Where each field starts. Attach, the longest composite type, has 14.
    starts: [u32; 14],
}

impl<'a> Fields<'a> {
    fn of(item: Item<'a>) -> Option<Self> {
        let (descriptor, list) = item.described().filter(|(_, list)| list.is_list())?;
        let code = match descriptor.as_u64() {
            Some(number) => number.try_into().ok()?,
            None => code::named(descriptor.as_str()?)?,
        };
        let mut elements = list.elements();
        let encoded = elements.rest();
        let mut starts = [u32::MAX; 14];
        for start in &mut starts {
            let offset = encoded.len() - elements.rest().len();
            if elements.next().is_none() {
                break;
            }
            *start = offset as u32;
        }
        Some(Self { code, encoded, starts })
    }

    pub(crate) fn item(&self, index: usize) -> Option<Item<'a>> {
        let mut field = self.encoded.get(self.starts[index] as usize..)?;
        Item::take(&mut field).filter(|item| !item.is_null())
    }

    pub(crate) fn value(&self, index: usize) -> Value {
        self.item(index).map(|item| item.to_value()).into()
    }

    pub(crate) fn number<T: TryFrom<u64>>(&self, index: usize) -> Option<T> {
        self.item(index)?.as_u64()?.try_into().ok()
    }

    pub(crate) fn required<T: TryFrom<u64>>(&self, index: usize) -> Result<T, Error> {
        self.number(index).ok_or_else(|| {
            violation(format!("performative {:#04x} lacks its field {index}", self.code))
        })
    }

    pub(crate) fn flag(&self, index: usize) -> bool {
        self.item(index).and_then(|item| item.as_bool()).unwrap_or(false)
    }

    pub(crate) fn composite(&self, index: usize) -> Option<Self> {
        Self::of(self.item(index)?)
    }

    pub(crate) fn error(&self, index: usize) -> Option<Error> {
        let error = self.composite(index)?;
        let text = |index| error.item(index).and_then(|item| item.as_str());
        let condition = text(0).unwrap_or("amqp:internal-error");
        Some(Error::from_condition(condition, text(1).unwrap_or_default()))
    }
}

/// Appends a frame.
pub(crate) fn write(out: &mut Vec<u8>, channel: u16, code: u8, fields: &[Value], tail: Tail<'_>) {
    let start = out.len();
    let is_sasl = code >= code::SASL_MECHANISMS;
    out.extend([0, 0, 0, 0, 2, u8::from(is_sasl)]);
    out.extend(channel.to_be_bytes());
    codec::Writer::new(out).descriptor(code).list(|list| {
        fields.iter().for_each(|field| _ = list.value(field));
        if let Tail::Field(encoded) = tail {
            list.raw(encoded);
        }
    });
    if let Tail::Payload(payload) = tail {
        out.extend_from_slice(payload);
    }
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// What follows a frame's fields.
#[derive(Clone, Copy)]
pub(crate) enum Tail<'a> {
    None,
    /// One more field, already encoded.
    Field(&'a [u8]),
    Payload(&'a [u8]),
}

pub(crate) fn composite(code: u8, fields: Vec<Value>) -> Value {
    Value::Described(Box::new(Value::U64(code.into())), Box::new(Value::List(fields)))
}

/// A new connection may well be sound, so this is transient.
#[cold]
pub(crate) fn violation(fault: impl std::fmt::Display) -> Error {
    let text = format!("the peer broke the AMQP 1.0 protocol: {fault}");
    Error::new(ErrorKind::Connection, text)
}
