use super::{DATE_TIME_OFFSET, TIME_SPAN, URI, code::*};
use crate::Value;

/// Appends `value` to `out`.
pub fn encode(value: &Value, out: &mut Vec<u8>) {
    match *value {
        Value::Bool(value) => out.push(if value { TRUE } else { FALSE }),
        Value::U32(0) => out.push(UINT_0),
        Value::U64(0) => out.push(ULONG_0),
        Value::U32(n @ ..=255) => out.extend([UINT_8, n as u8]),
        Value::U64(n @ ..=255) => out.extend([ULONG_8, n as u8]),
        Value::I32(n @ -128..=127) => out.extend([INT_8, n as u8]),
        Value::I64(n @ -128..=127) => out.extend([LONG_8, n as u8]),
        Value::Binary(ref bytes) => encode_binary(bytes, out),
        Value::String(ref text) => encode_string(text, out),
        Value::Symbol(ref text) => encode_symbol(text, out),
        Value::List(ref values) if values.is_empty() => out.push(LIST_0),
        Value::Described(ref descriptor, ref value) => {
            out.push(DESCRIBED);
            encode(descriptor, out);
            encode(value, out);
        }
        _ => {
            constructor(value, out);
            payload(value, out);
        }
    }
}

/// Appends a binary.
pub fn encode_binary(bytes: &[u8], out: &mut Vec<u8>) {
    variable(BINARY_8, bytes, out);
}

/// Appends a string.
pub fn encode_string(text: &str, out: &mut Vec<u8>) {
    variable(STRING_8, text.as_bytes(), out);
}

/// Appends a symbol.
pub fn encode_symbol(text: &str, out: &mut Vec<u8>) {
    variable(SYMBOL_8, text.as_bytes(), out);
}

/// Appends the descriptor of a performative or a section, in the one form that every SDK reads.
pub fn encode_descriptor(code: u8, out: &mut Vec<u8>) {
    out.extend([DESCRIBED, ULONG_8, code]);
}

/// Appends a list of the `count` values that `write` appends.
pub fn encode_list(count: usize, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(LIST_32);
    compound(count, out, write);
}

/// Appends a map of the `entries` keys and values that `write` appends.
pub fn encode_map(entries: usize, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(MAP_32);
    compound(2 * entries, out, write);
}

fn variable(narrow_code: u8, bytes: &[u8], out: &mut Vec<u8>) {
    if let Ok(size) = u8::try_from(bytes.len()) {
        out.extend([narrow_code, size]);
        out.extend_from_slice(bytes);
    } else {
        out.push(narrow_code | WIDE);
        sized(bytes, out);
    }
}

fn sized(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend(four_bytes(bytes.len()));
    out.extend_from_slice(bytes);
}

fn compound(count: usize, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    out.extend(four_bytes(count));
    write(out);
    let size = four_bytes(out.len() - start - 4);
    out[start..start + 4].copy_from_slice(&size);
}

/// No broker takes a message of 4 GiB, so a size that does not fit is refused before it is sent.
fn four_bytes(size: usize) -> [u8; 4] {
    u32::try_from(size).unwrap_or(u32::MAX).to_be_bytes()
}

/// Appends the constructor that serves every value of this one's type.
fn constructor(value: &Value, out: &mut Vec<u8>) {
    let mut described = |symbol, code| {
        out.push(DESCRIBED);
        encode_symbol(symbol, out);
        code
    };
    let code = match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::U8(_) => UBYTE,
        Value::U16(_) => USHORT,
        Value::U32(_) => UINT,
        Value::U64(_) => ULONG,
        Value::I8(_) => BYTE,
        Value::I16(_) => SHORT,
        Value::I32(_) => INT,
        Value::I64(_) => LONG,
        Value::F32(_) => FLOAT,
        Value::F64(_) => DOUBLE,
        Value::Decimal32(_) => DECIMAL_32,
        Value::Decimal64(_) => DECIMAL_64,
        Value::Decimal128(_) => DECIMAL_128,
        Value::Char(_) => CHAR,
        Value::Timestamp(_) => TIMESTAMP,
        Value::Uuid(_) => UUID,
        Value::Binary(_) => BINARY_32,
        Value::String(_) => STRING_32,
        Value::Symbol(_) => SYMBOL_32,
        Value::DateTimeOffset(_) => described(DATE_TIME_OFFSET, LONG),
        Value::TimeSpan(_) => described(TIME_SPAN, LONG),
        Value::Uri(_) => described(URI, STRING_32),
        Value::Map(_) => MAP_32,
        Value::Array(values) if shared_constructor(values).is_some() => ARRAY_32,
        Value::List(_) | Value::Array(_) => LIST_32,
        Value::Described(descriptor, value) => {
            out.push(DESCRIBED);
            encode(descriptor, out);
            return constructor(value, out);
        }
    };
    out.push(code);
}

fn shared_constructor(values: &[Value]) -> Option<Vec<u8>> {
    let mut constructors = values.iter().map(|value| {
        let mut bytes = Vec::new();
        constructor(value, &mut bytes);
        bytes
    });
    let first = constructors.next().unwrap_or_else(|| vec![NULL]);
    constructors.all(|other| other == first).then_some(first)
}

/// Appends what follows [`constructor`].
fn payload(value: &Value, out: &mut Vec<u8>) {
    let list = |values: &[Value], out: &mut Vec<u8>| {
        compound(values.len(), out, |out| {
            values.iter().for_each(|value| encode(value, out));
        });
    };
    match value {
        Value::Null => {}
        Value::Bool(value) => out.push(u8::from(*value)),
        Value::U8(n) => out.push(*n),
        Value::U16(n) => out.extend(n.to_be_bytes()),
        Value::U32(n) => out.extend(n.to_be_bytes()),
        Value::U64(n) => out.extend(n.to_be_bytes()),
        Value::I8(n) => out.extend(n.to_be_bytes()),
        Value::I16(n) => out.extend(n.to_be_bytes()),
        Value::I32(n) => out.extend(n.to_be_bytes()),
        Value::I64(n) | Value::Timestamp(n) | Value::DateTimeOffset(n) | Value::TimeSpan(n) => {
            out.extend(n.to_be_bytes());
        }
        Value::F32(n) => out.extend(n.to_be_bytes()),
        Value::F64(n) => out.extend(n.to_be_bytes()),
        Value::Decimal32(bytes) => out.extend(bytes),
        Value::Decimal64(bytes) => out.extend(bytes),
        Value::Decimal128(bytes) => out.extend(bytes),
        Value::Char(character) => out.extend(u32::from(*character).to_be_bytes()),
        Value::Uuid(uuid) => out.extend(uuid.as_bytes()),
        Value::Binary(bytes) => sized(bytes, out),
        Value::String(text) | Value::Symbol(text) | Value::Uri(text) => sized(text.as_bytes(), out),
        Value::List(values) => list(values, out),
        Value::Map(entries) => compound(2 * entries.len(), out, |out| {
            for (key, value) in entries {
                encode(key, out);
                encode(value, out);
            }
        }),
        Value::Array(values) => match shared_constructor(values) {
            Some(shared) => compound(values.len(), out, |out| {
                out.extend(shared);
                values.iter().for_each(|value| payload(value, out));
            }),
            None => list(values, out),
        },
        Value::Described(_, value) => payload(value, out),
    }
}
