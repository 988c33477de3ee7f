use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use uuid::Uuid;

use crate::time;

/// An AMQP value, which keeps its exact type from sender to receiver.
///
/// Rust's numbers, strings, bytes, times and UUIDs convert into it with `From`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    #[default]
    Null,
    /// A `boolean`.
    Bool(bool),
    /// A `ubyte`.
    U8(u8),
    /// A `ushort`.
    U16(u16),
    /// A `uint`.
    U32(u32),
    /// A `ulong`.
    U64(u64),
    /// A `byte`.
    I8(i8),
    /// A `short`.
    I16(i16),
    /// An `int`.
    I32(i32),
    /// A `long`.
    I64(i64),
    /// A `float`.
    F32(f32),
    /// A `double`.
    F64(f64),
    /// An IEEE 754 `decimal32`, as its bytes in network order.
    Decimal32([u8; 4]),
    /// An IEEE 754 `decimal64`, as its bytes in network order.
    Decimal64([u8; 8]),
    /// An IEEE 754 `decimal128`, as its bytes in network order.
    Decimal128([u8; 16]),
    /// A `char`.
    Char(char),
    /// A `timestamp`: milliseconds since the start of 1970, UTC.
    Timestamp(i64),
    /// A `uuid`.
    Uuid(Uuid),
    /// A `binary`.
    Binary(Bytes),
    /// A `string`.
    String(String),
    /// A `symbol`.
    Symbol(String),
    /// .NET's `DateTimeOffset`: ticks of 100 ns since the year 1, UTC.
    DateTimeOffset(i64),
    /// .NET's `TimeSpan`: ticks of 100 ns.
    TimeSpan(i64),
    /// .NET's `Uri`.
    Uri(String),
    /// A `list`.
    List(Vec<Value>),
    /// A `map`, in the order of the wire.
    Map(Vec<(Value, Value)>),
    /// An `array`. One whose elements differ in type is sent as a list.
    Array(Vec<Value>),
    /// A descriptor, and the value that it describes.
    Described(Box<Value>, Box<Value>),
}

impl Value {
    /// The text of a string, symbol or URI.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) | Self::Symbol(text) | Self::Uri(text) => Some(text),
            _ => None,
        }
    }

    /// The value of a boolean.
    pub fn as_bool(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            _ => None,
        }
    }

    /// An integer of any width, if it fits. SDKs differ in the width that they give a number.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::U8(n) => Some(n.into()),
            Self::U16(n) => Some(n.into()),
            Self::U32(n) => Some(n.into()),
            Self::U64(n) => n.try_into().ok(),
            Self::I8(n) => Some(n.into()),
            Self::I16(n) => Some(n.into()),
            Self::I32(n) => Some(n.into()),
            Self::I64(n) => Some(n),
            _ => None,
        }
    }

    /// A float or an integer, as the nearest `f64`.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(n) => Some(n.into()),
            Self::F64(n) => Some(n),
            Self::U64(n) => Some(n as f64),
            _ => self.as_i64().map(|n| n as f64),
        }
    }

    /// The bytes of a binary.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        match self {
            Self::Binary(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// A timestamp or a `DateTimeOffset`, to the millisecond, kept within the years 1 to 9999.
    pub fn as_time(&self) -> Option<SystemTime> {
        match *self {
            Self::Timestamp(millis) => Some(time::from_unix_millis(millis)),
            Self::DateTimeOffset(ticks) => Some(time::from_ticks(ticks)),
            _ => None,
        }
    }

    /// The elements of a list or an array.
    pub fn as_slice(&self) -> Option<&[Value]> {
        match self {
            Self::List(values) | Self::Array(values) => Some(values),
            _ => None,
        }
    }

    /// The entry of a map whose key, a string or a symbol, is `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let Self::Map(entries) = self else {
            return None;
        };
        let entry = entries.iter().find(|(name, _)| name.as_str() == Some(key));
        entry.map(|(_, value)| value)
    }
}

/// Text and numbers show as themselves, bytes in hexadecimal, and the rest as with `Debug`.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::U64(value) => value.fmt(f),
            Self::F32(value) => value.fmt(f),
            Self::F64(value) => value.fmt(f),
            Self::Char(value) => value.fmt(f),
            Self::Uuid(value) => value.fmt(f),
            Self::Binary(bytes) => write!(f, "{bytes:x}"),
            Self::String(text) | Self::Symbol(text) | Self::Uri(text) => text.fmt(f),
            other => match other.as_i64() {
                Some(number) => number.fmt(f),
                None => write!(f, "{other:?}"),
            },
        }
    }
}

macro_rules! convert {
    ($($source:ty => $variant:ident),* $(,)?) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

convert! {
    bool => Bool, char => Char, Uuid => Uuid, f32 => F32, f64 => F64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    String => String, &String => String, &str => String, Bytes => Binary, Vec<u8> => Binary,
}

impl From<SystemTime> for Value {
    fn from(time: SystemTime) -> Self {
        Self::Timestamp(time::to_unix_millis(time))
    }
}

impl From<Duration> for Value {
    fn from(duration: Duration) -> Self {
        Self::TimeSpan(i64::try_from(duration.as_nanos() / 100).unwrap_or(i64::MAX))
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
