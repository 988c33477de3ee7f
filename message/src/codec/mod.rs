//! The AMQP 1.0 type system, with bounds on what a peer's bytes can cost.
//!
//! An [`Item`] is a view of one encoded value, and allocates nothing. [`decode`] builds a
//! [`Value`], [`encode`] writes one, and [`Sections`] finds the parts of a message.

mod decode;
mod encode;
mod item;
mod sections;

pub use decode::decode;
pub use encode::{
    encode, encode_binary, encode_descriptor, encode_list, encode_map, encode_string, encode_symbol,
};
pub use item::{Elements, Item};
pub use sections::{Section, Sections};

#[cfg(doc)]
use crate::Value;
use crate::{Error, ErrorKind};

/// How deeply lists, maps, arrays and descriptors may nest.
pub const MAX_DEPTH: usize = 32;

/// How much the arrays of one value may imply without spelling it out: each element of no width
/// counts 1, and a descriptor counts its size for each element that shares it.
pub const MAX_IMPLIED: usize = 1 << 18;

const DATE_TIME_OFFSET: &str = "com.microsoft:datetime-offset";
const TIME_SPAN: &str = "com.microsoft:timespan";
const URI: &str = "com.microsoft:uri";

#[cold]
fn invalid(fault: impl std::fmt::Display) -> Error {
    let text = format!("invalid AMQP encoding: {fault}");
    Error::new(ErrorKind::InvalidEncoding, text)
}

/// The format codes of the AMQP 1.0 standard, part 1.6.
mod code {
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
