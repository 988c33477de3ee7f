//! Writing values straight into a buffer.

use uuid::Uuid;

use super::{DATE_TIME_OFFSET, TIME_SPAN, URI, code::*};
use crate::Value;

/// Appends `value` to `out`.
pub fn encode(value: &Value, out: &mut Vec<u8>) {
    Writer::new(out).value(value);
}

/// The encoding of whatever `write` writes.
pub fn encoded(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut Writer::new(&mut bytes));
    bytes
}

/// Appends values in their shortest form, and counts them for the list or map that they are in.
pub struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    count: usize,
}

impl<'a> Writer<'a> {
    /// A writer that appends to `bytes`.
    pub fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, count: 0 }
    }

    /// Any value.
    pub fn value(&mut self, value: &Value) -> &mut Self {
        match *value {
            Value::Null => self.null(),
            Value::Bool(value) => self.boolean(value),
            Value::U32(number) => self.uint(number),
            Value::U64(number) => self.ulong(number),
            Value::I32(number) => self.int(number),
            Value::I64(number) => self.long(number),
            Value::Binary(ref bytes) => self.binary(bytes),
            Value::String(ref text) => self.string(text),
            Value::Symbol(ref text) => self.symbol(text),
            Value::List(ref values) if values.is_empty() => self.raw(&[LIST_0]),
            Value::Described(ref descriptor, ref value) => {
                self.bytes.push(DESCRIBED);
                encode(descriptor, self.bytes);
                self.value(value)
            }
            _ => {
                constructor(value, self.bytes);
                self.payload(value)
            }
        }
    }

    /// One value that is already encoded.
    #[inline]
    pub fn raw(&mut self, value: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(value);
        self.count += 1;
        self
    }

    /// A null.
    #[inline]
    pub fn null(&mut self) -> &mut Self {
        self.raw(&[NULL])
    }

    /// Fields that are left unset.
    pub fn nulls(&mut self, count: usize) -> &mut Self {
        (0..count).fold(self, |writer, _| writer.null())
    }

    /// What `write` makes of `value`, or else a null.
    pub fn optional<T>(
        &mut self,
        value: Option<T>,
        write: impl FnOnce(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        match value {
            Some(value) => write(self, value),
            None => self.null(),
        }
    }

    /// A `boolean`.
    #[inline]
    pub fn boolean(&mut self, value: bool) -> &mut Self {
        self.raw(&[if value { TRUE } else { FALSE }])
    }

    /// A `ubyte`.
    pub fn ubyte(&mut self, value: u8) -> &mut Self {
        self.raw(&[UBYTE, value])
    }

    /// A `ushort`.
    pub fn ushort(&mut self, value: u16) -> &mut Self {
        self.fixed(USHORT, &value.to_be_bytes())
    }

    /// A `uint`.
    #[inline]
    pub fn uint(&mut self, value: u32) -> &mut Self {
        match value {
            0 => self.raw(&[UINT_0]),
            1..=255 => self.raw(&[UINT_8, value as u8]),
            _ => self.fixed(UINT, &value.to_be_bytes()),
        }
    }

    /// A `ulong`.
    pub fn ulong(&mut self, value: u64) -> &mut Self {
        match value {
            0 => self.raw(&[ULONG_0]),
            1..=255 => self.raw(&[ULONG_8, value as u8]),
            _ => self.fixed(ULONG, &value.to_be_bytes()),
        }
    }

    /// An `int`.
    pub fn int(&mut self, value: i32) -> &mut Self {
        match value {
            -128..=127 => self.raw(&[INT_8, value as u8]),
            _ => self.fixed(INT, &value.to_be_bytes()),
        }
    }

    /// A `long`.
    pub fn long(&mut self, value: i64) -> &mut Self {
        match value {
            -128..=127 => self.raw(&[LONG_8, value as u8]),
            _ => self.fixed(LONG, &value.to_be_bytes()),
        }
    }

    /// A `double`.
    pub fn double(&mut self, value: f64) -> &mut Self {
        self.fixed(DOUBLE, &value.to_be_bytes())
    }

    /// A `timestamp`.
    pub fn timestamp(&mut self, millis: i64) -> &mut Self {
        self.fixed(TIMESTAMP, &millis.to_be_bytes())
    }

    /// A `uuid`.
    pub fn uuid(&mut self, value: Uuid) -> &mut Self {
        self.fixed(UUID, value.as_bytes())
    }

    /// A `binary`.
    pub fn binary(&mut self, value: &[u8]) -> &mut Self {
        self.variable(BINARY_8, value)
    }

    /// The start of a `binary`, whose bytes the caller lets follow.
    pub fn binary_start(&mut self, length: usize) -> &mut Self {
        self.variable_start(BINARY_8, length).raw(&[])
    }

    /// A `string`.
    pub fn string(&mut self, value: &str) -> &mut Self {
        self.variable(STRING_8, value.as_bytes())
    }

    /// A `symbol`.
    pub fn symbol(&mut self, value: &str) -> &mut Self {
        self.variable(SYMBOL_8, value.as_bytes())
    }

    /// Describes the next value. AMQP's own types get the one form that every SDK reads.
    #[inline]
    pub fn descriptor(&mut self, code: impl Into<u64>) -> &mut Self {
        self.bytes.push(DESCRIBED);
        Writer::new(self.bytes).ulong(code.into());
        self
    }

    /// Describes the next value with a descriptor that is already encoded.
    pub fn raw_descriptor(&mut self, descriptor: &[u8]) -> &mut Self {
        self.bytes.push(DESCRIBED);
        self.bytes.extend_from_slice(descriptor);
        self
    }

    /// A list of the values that `items` writes.
    pub fn list(&mut self, items: impl FnOnce(&mut Writer)) -> &mut Self {
        self.bytes.push(LIST_32);
        self.compound(items)
    }

    /// A map of the keys and values that `entries` writes in turn.
    pub fn map(&mut self, entries: impl FnOnce(&mut Writer)) -> &mut Self {
        self.bytes.push(MAP_32);
        self.compound(entries)
    }

    /// An array of longs.
    pub fn longs(&mut self, values: &[i64]) -> &mut Self {
        self.array(LONG, values.iter().copied().map(Value::I64))
    }

    /// An array of timestamps.
    pub fn timestamps(&mut self, values: &[i64]) -> &mut Self {
        self.array(TIMESTAMP, values.iter().copied().map(Value::Timestamp))
    }

    /// An array of strings.
    pub fn strings(&mut self, values: &[&str]) -> &mut Self {
        self.array(STRING_32, values.iter().copied().map(Value::from))
    }

    /// An array of symbols.
    pub fn symbols(&mut self, values: &[&str]) -> &mut Self {
        self.array(SYMBOL_32, values.iter().copied().map(Value::from))
    }

    /// Unlike a [`Value::Array`], this has its element type when it is empty too.
    fn array(&mut self, code: u8, values: impl Iterator<Item = Value>) -> &mut Self {
        self.bytes.push(ARRAY_32);
        self.compound(|array| {
            array.bytes.push(code);
            values.for_each(|value| _ = array.payload(&value));
        })
    }

    #[inline]
    fn fixed(&mut self, code: u8, data: &[u8]) -> &mut Self {
        self.bytes.push(code);
        self.raw(data)
    }

    fn variable(&mut self, narrow_code: u8, data: &[u8]) -> &mut Self {
        self.variable_start(narrow_code, data.len()).raw(data)
    }

    #[inline]
    fn variable_start(&mut self, narrow_code: u8, length: usize) -> &mut Self {
        match u8::try_from(length) {
            Ok(length) => self.bytes.extend([narrow_code, length]),
            Err(_) => {
                self.bytes.push(narrow_code | WIDE);
                self.bytes.extend(four_bytes(length));
            }
        }
        self
    }

    fn sized(&mut self, data: &[u8]) -> &mut Self {
        self.bytes.extend(four_bytes(data.len()));
        self.raw(data)
    }

    fn compound(&mut self, write: impl FnOnce(&mut Writer)) -> &mut Self {
        let start = self.bytes.len();
        self.raw(&[0; 8]);
        let mut inner = Writer::new(self.bytes);
        write(&mut inner);
        let count = four_bytes(inner.count);
        let size = four_bytes(self.bytes.len() - start - 4);
        self.bytes[start..start + 8].copy_from_slice([size, count].as_flattened());
        self
    }

    /// Appends what follows [`constructor`].
    fn payload(&mut self, value: &Value) -> &mut Self {
        let each =
            |values: &[Value], list: &mut Writer| _ = values.iter().fold(list, Writer::value);
        match value {
            Value::Null => self.raw(&[]),
            Value::Bool(value) => self.raw(&[u8::from(*value)]),
            Value::U8(n) => self.raw(&[*n]),
            Value::U16(n) => self.raw(&n.to_be_bytes()),
            Value::U32(n) => self.raw(&n.to_be_bytes()),
            Value::U64(n) => self.raw(&n.to_be_bytes()),
            Value::I8(n) => self.raw(&n.to_be_bytes()),
            Value::I16(n) => self.raw(&n.to_be_bytes()),
            Value::I32(n) => self.raw(&n.to_be_bytes()),
            Value::I64(n) | Value::Timestamp(n) | Value::DateTimeOffset(n) | Value::TimeSpan(n) => {
                self.raw(&n.to_be_bytes())
            }
            Value::F32(n) => self.raw(&n.to_be_bytes()),
            Value::F64(n) => self.raw(&n.to_be_bytes()),
            Value::Decimal32(bytes) => self.raw(bytes),
            Value::Decimal64(bytes) => self.raw(bytes),
            Value::Decimal128(bytes) => self.raw(bytes),
            Value::Char(character) => self.raw(&u32::from(*character).to_be_bytes()),
            Value::Uuid(uuid) => self.raw(uuid.as_bytes()),
            Value::Binary(bytes) => self.sized(bytes),
            Value::String(text) | Value::Symbol(text) | Value::Uri(text) => {
                self.sized(text.as_bytes())
            }
            Value::List(values) => self.compound(|list| each(values, list)),
            Value::Map(entries) => self.compound(|map| {
                entries.iter().for_each(|(key, value)| _ = map.value(key).value(value));
            }),
            Value::Array(values) => self.compound(|array| match shared_constructor(values) {
                Some(shared) => {
                    array.bytes.extend(shared);
                    values.iter().fold(array, Writer::payload);
                }
                None => each(values, array),
            }),
            Value::Described(_, value) => self.payload(value),
        }
    }
}

/// No broker takes a message of 4 GiB, so a size that does not fit is refused before it is sent.
fn four_bytes(size: usize) -> [u8; 4] {
    u32::try_from(size).unwrap_or(u32::MAX).to_be_bytes()
}

/// Appends the constructor that serves every value of this one's type.
fn constructor(value: &Value, out: &mut Vec<u8>) {
    let mut described = |symbol, code| {
        out.push(DESCRIBED);
        Writer::new(out).symbol(symbol);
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
