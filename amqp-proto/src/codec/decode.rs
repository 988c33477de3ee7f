use bytes::Bytes;
use uuid::Uuid;

use super::{DATE_TIME_OFFSET, Item, Malformed, TIME_SPAN, URI, code::*};
use crate::Value;

/// Takes the value at the front of `input`.
pub fn decode(input: &mut &[u8]) -> Result<Value, Malformed> {
    Ok(Item::read(input)?.to_value())
}

impl Item<'_> {
    /// Builds a value that has been checked. Text that is not valid Unicode gets U+FFFD in its place.
    pub fn to_value(&self) -> Value {
        if let Some((descriptor, value)) = self.described() {
            return describe(descriptor, value.to_value());
        }
        let text = || String::from_utf8_lossy(self.payload).into_owned();
        let elements = || self.elements().map(|item| item.to_value()).collect();
        match self.code {
            TRUE | FALSE | BOOLEAN => self.as_bool().into(),
            UBYTE => Value::U8(self.unsigned() as u8),
            USHORT => Value::U16(self.unsigned() as u16),
            UINT_0 | UINT_8 | UINT => Value::U32(self.unsigned() as u32),
            ULONG_0 | ULONG_8 | ULONG => Value::U64(self.unsigned()),
            BYTE => Value::I8(self.signed() as i8),
            SHORT => Value::I16(self.signed() as i16),
            INT_8 | INT => Value::I32(self.signed() as i32),
            LONG_8 | LONG => Value::I64(self.signed()),
            FLOAT => Value::F32(f32::from_be_bytes(self.fixed())),
            DOUBLE => Value::F64(f64::from_be_bytes(self.fixed())),
            DECIMAL_32 => Value::Decimal32(self.fixed()),
            DECIMAL_64 => Value::Decimal64(self.fixed()),
            DECIMAL_128 => Value::Decimal128(self.fixed()),
            CHAR => {
                char::from_u32(self.unsigned() as u32).unwrap_or(char::REPLACEMENT_CHARACTER).into()
            }
            TIMESTAMP => Value::Timestamp(self.signed()),
            UUID => Value::Uuid(Uuid::from_bytes(self.fixed())),
            BINARY_8 | BINARY_32 => Value::Binary(Bytes::copy_from_slice(self.payload)),
            STRING_8 | STRING_32 => Value::String(text()),
            SYMBOL_8 | SYMBOL_32 => Value::Symbol(text()),
            LIST_0 | LIST_8 | LIST_32 => Value::List(elements()),
            ARRAY_8 | ARRAY_32 => Value::Array(elements()),
            MAP_8 | MAP_32 => {
                let entries = self.entries();
                Value::Map(entries.map(|(k, v)| (k.to_value(), v.to_value())).collect())
            }
            _ => Value::Null,
        }
    }

    fn fixed<const N: usize>(&self) -> [u8; N] {
        self.payload.try_into().unwrap_or([0; N])
    }
}

fn describe(descriptor: Item<'_>, value: Value) -> Value {
    match (descriptor.as_str(), value) {
        (Some(DATE_TIME_OFFSET), Value::I64(ticks)) => Value::DateTimeOffset(ticks),
        (Some(TIME_SPAN), Value::I64(ticks)) => Value::TimeSpan(ticks),
        (Some(URI), Value::String(text)) => Value::Uri(text),
        (_, value) => Value::Described(Box::new(descriptor.to_value()), Box::new(value)),
    }
}
