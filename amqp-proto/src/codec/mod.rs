//! The AMQP 1.0 type system, with bounds on what a peer's bytes can cost.
//!
//! An [`Item`] is a view of one encoded value, and allocates nothing. [`decode`] builds a
//! [`Value`](crate::Value), and a [`Writer`] appends values to a buffer.

mod accessors;
mod decode;
mod item;
mod writer;

use std::fmt;

pub use decode::decode;
pub use item::{Elements, Item};
pub use writer::{Writer, encode, encoded};

/// How deeply lists, maps, arrays and descriptors may nest.
pub const MAX_DEPTH: usize = 32;

/// How much the arrays of one value may imply without spelling it out: each element of no width
/// counts 1, and a descriptor counts its size for each element that shares it.
pub const MAX_IMPLIED: usize = 1 << 18;

const DATE_TIME_OFFSET: &str = "com.microsoft:datetime-offset";
const TIME_SPAN: &str = "com.microsoft:timespan";
const URI: &str = "com.microsoft:uri";

/// Why bytes are no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// A size or a count reaches past the end.
    Truncated,
    /// No type has this format code.
    UnknownCode(u8),
    /// It is past [`MAX_DEPTH`].
    TooDeep,
    /// It is past [`MAX_IMPLIED`].
    TooMuchImplied,
    /// A map has a key without a value.
    OddMap,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated => f.write_str("a value is cut short"),
            Self::UnknownCode(code) => write!(f, "no type has the code {code:#04x}"),
            Self::TooDeep => write!(f, "values nest more than {MAX_DEPTH} deep"),
            Self::TooMuchImplied => f.write_str("an array expands far beyond its size"),
            Self::OddMap => f.write_str("a map has a key without a value"),
        }
    }
}

impl std::error::Error for Malformed {}

/// The format codes of the AMQP 1.0 standard, part 1.6.
pub(crate) mod code {
    pub const DESCRIBED: u8 = 0x00;
    pub const NULL: u8 = 0x40;
    pub const TRUE: u8 = 0x41;
    pub const FALSE: u8 = 0x42;
    pub const UINT_0: u8 = 0x43;
    pub const ULONG_0: u8 = 0x44;
    pub const LIST_0: u8 = 0x45;
    pub const UBYTE: u8 = 0x50;
    pub const BYTE: u8 = 0x51;
    pub const UINT_8: u8 = 0x52;
    pub const ULONG_8: u8 = 0x53;
    pub const INT_8: u8 = 0x54;
    pub const LONG_8: u8 = 0x55;
    pub const BOOLEAN: u8 = 0x56;
    pub const USHORT: u8 = 0x60;
    pub const SHORT: u8 = 0x61;
    pub const UINT: u8 = 0x70;
    pub const INT: u8 = 0x71;
    pub const FLOAT: u8 = 0x72;
    pub const CHAR: u8 = 0x73;
    pub const DECIMAL_32: u8 = 0x74;
    pub const ULONG: u8 = 0x80;
    pub const LONG: u8 = 0x81;
    pub const DOUBLE: u8 = 0x82;
    pub const TIMESTAMP: u8 = 0x83;
    pub const DECIMAL_64: u8 = 0x84;
    pub const DECIMAL_128: u8 = 0x94;
    pub const UUID: u8 = 0x98;
    pub const BINARY_8: u8 = 0xa0;
    pub const STRING_8: u8 = 0xa1;
    pub const SYMBOL_8: u8 = 0xa3;
    pub const BINARY_32: u8 = 0xb0;
    pub const STRING_32: u8 = 0xb1;
    pub const SYMBOL_32: u8 = 0xb3;
    pub const LIST_8: u8 = 0xc0;
    pub const MAP_8: u8 = 0xc1;
    pub const LIST_32: u8 = 0xd0;
    pub const MAP_32: u8 = 0xd1;
    pub const ARRAY_8: u8 = 0xe0;
    pub const ARRAY_32: u8 = 0xf0;

    /// What turns the code of a type's one-byte-size form into that of its four-byte-size form.
    pub const WIDE: u8 = 0x10;
}
