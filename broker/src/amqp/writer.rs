//! Writing AMQP values straight into a buffer.

use uuid::Uuid;

use super::field::code;
use crate::condition::Refusal;

/// Appends values, and counts them for the list or map that they are in.
pub(crate) struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    count: u32,
}

/// The encoding of whatever `write` writes.
pub(crate) fn encoded(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut Writer::new(&mut bytes));
    bytes
}

impl<'a> Writer<'a> {
    pub fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, count: 0 }
    }

    /// One value that is already encoded.
    pub fn raw(&mut self, value: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(value);
        self.count += 1;
        self
    }

    fn fixed(&mut self, code: u8, data: &[u8]) -> &mut Self {
        self.bytes.push(code);
        self.raw(data)
    }

    fn variable(&mut self, short_code: u8, data: &[u8]) -> &mut Self {
        match u8::try_from(data.len()) {
            Ok(size) => self.bytes.extend_from_slice(&[short_code, size]),
            Err(_) => {
                self.bytes.push(short_code + 0x10);
                self.bytes.extend((data.len() as u32).to_be_bytes());
            }
        }
        self.raw(data)
    }

    pub fn null(&mut self) -> &mut Self {
        self.raw(&[0x40])
    }

    /// Fields that are left unset. Python reads frames by position, so none may be left out.
    pub fn nulls(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            self.null();
        }
        self
    }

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

    pub fn boolean(&mut self, value: bool) -> &mut Self {
        self.raw(&[if value { 0x41 } else { 0x42 }])
    }

    pub fn ubyte(&mut self, value: u8) -> &mut Self {
        self.fixed(0x50, &[value])
    }

    pub fn ushort(&mut self, value: u16) -> &mut Self {
        self.fixed(0x60, &value.to_be_bytes())
    }

    pub fn uint(&mut self, value: u32) -> &mut Self {
        match value {
            0 => self.raw(&[0x43]),
            1..=255 => self.fixed(0x52, &[value as u8]),
            _ => self.fixed(0x70, &value.to_be_bytes()),
        }
    }

    pub fn ulong(&mut self, value: u64) -> &mut Self {
        self.fixed(0x80, &value.to_be_bytes())
    }

    pub fn int(&mut self, value: i32) -> &mut Self {
        self.fixed(0x71, &value.to_be_bytes())
    }

    pub fn long(&mut self, value: i64) -> &mut Self {
        self.fixed(0x81, &value.to_be_bytes())
    }

    pub fn double(&mut self, value: f64) -> &mut Self {
        self.fixed(0x82, &value.to_be_bytes())
    }

    pub fn timestamp(&mut self, millis: i64) -> &mut Self {
        self.fixed(0x83, &millis.to_be_bytes())
    }

    pub fn uuid(&mut self, value: Uuid) -> &mut Self {
        self.fixed(0x98, value.as_bytes())
    }

    pub fn binary(&mut self, value: &[u8]) -> &mut Self {
        self.variable(0xa0, value)
    }

    pub fn string(&mut self, value: &str) -> &mut Self {
        self.variable(0xa1, value.as_bytes())
    }

    pub fn symbol(&mut self, value: &str) -> &mut Self {
        self.variable(0xa3, value.as_bytes())
    }

    /// Describes the next value, in the one-byte form that Python insists on where it fits.
    pub fn descriptor(&mut self, code: impl Into<u64>) -> &mut Self {
        let code = code.into();
        match u8::try_from(code) {
            Ok(code) => self.bytes.extend_from_slice(&[0x00, 0x53, code]),
            Err(_) => {
                self.bytes.extend_from_slice(&[0x00, 0x80]);
                self.bytes.extend(code.to_be_bytes());
            }
        }
        self
    }

    /// Describes the next value with a descriptor that is already encoded.
    pub fn raw_descriptor(&mut self, descriptor: &[u8]) -> &mut Self {
        self.bytes.push(0x00);
        self.bytes.extend_from_slice(descriptor);
        self
    }

    pub fn list(&mut self, items: impl FnOnce(&mut Writer)) -> &mut Self {
        self.compound(0xd0, items)
    }

    pub fn map(&mut self, entries: impl FnOnce(&mut Writer)) -> &mut Self {
        self.compound(0xd1, entries)
    }

    /// An array of longs (0x81) or timestamps (0x83).
    fn numbers(&mut self, code: u8, values: &[i64]) -> &mut Self {
        self.compound(0xf0, |array| {
            array.bytes.push(code);
            for value in values {
                array.raw(&value.to_be_bytes());
            }
        })
    }

    pub fn longs(&mut self, values: &[i64]) -> &mut Self {
        self.numbers(0x81, values)
    }

    pub fn timestamps(&mut self, values: &[i64]) -> &mut Self {
        self.numbers(0x83, values)
    }

    /// An array of strings (0xb1) or symbols (0xb3).
    fn texts(&mut self, code: u8, values: &[&str]) -> &mut Self {
        self.compound(0xf0, |array| {
            array.bytes.push(code);
            for value in values {
                array.bytes.extend((value.len() as u32).to_be_bytes());
                array.raw(value.as_bytes());
            }
        })
    }

    pub fn strings(&mut self, values: &[&str]) -> &mut Self {
        self.texts(0xb1, values)
    }

    pub fn symbols(&mut self, values: &[&str]) -> &mut Self {
        self.texts(0xb3, values)
    }

    /// An error with all three fields, as Python needs it, or null.
    pub fn error(&mut self, refusal: Option<&Refusal>) -> &mut Self {
        self.optional(refusal, |writer, refusal| {
            writer.descriptor(code::ERROR).list(|error| {
                let condition = refusal.condition.as_str();
                error.symbol(condition).string(&refusal.description).null();
            })
        })
    }

    fn compound(&mut self, code: u8, write: impl FnOnce(&mut Writer)) -> &mut Self {
        self.bytes.extend_from_slice(&[code, 0, 0, 0, 0, 0, 0, 0, 0]);
        let count_at = self.bytes.len() - 4;
        let mut inner = Writer::new(self.bytes);
        write(&mut inner);
        let count = inner.count;
        let size = (self.bytes.len() - count_at) as u32;
        self.bytes[count_at - 4..count_at].copy_from_slice(&size.to_be_bytes());
        self.bytes[count_at..count_at + 4].copy_from_slice(&count.to_be_bytes());
        self.count += 1;
        self
    }
}
