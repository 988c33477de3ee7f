use super::{MAX_DEPTH, MAX_IMPLIED, code::*, invalid};
use crate::Error;

/// One encoded value that has been checked all the way down, so reading it cannot fail.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    /// The constructor up to its format code: a zero byte and a descriptor, any number of times.
    descriptors: &'a [u8],
    pub(super) code: u8,
    /// What follows the format code and the size.
    pub(super) payload: &'a [u8],
}

/// The elements of a list or an array, or the keys and values of a map in turn.
#[derive(Clone, Debug, Default)]
pub struct Elements<'a> {
    remaining: usize,
    /// An array's elements share one constructor.
    shared: Option<(&'a [u8], u8)>,
    input: &'a [u8],
}

/// Why bytes are no value. It is cheaper to pass around than an [`Error`].
#[derive(Clone, Copy)]
enum Fault {
    Truncated,
    UnknownCode(u8),
    TooDeep,
    TooMuchImplied,
    OddMap,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Truncated => invalid("a value is cut short"),
            Fault::UnknownCode(code) => invalid(format!("no type has the code {code:#04x}")),
            Fault::TooDeep => invalid(format!("values nest more than {MAX_DEPTH} deep")),
            Fault::TooMuchImplied => invalid("an array expands far beyond its size"),
            Fault::OddMap => invalid("a map has a key without a value"),
        }
    }
}

impl<'a> Item<'a> {
    /// Takes the value at the front of `input`, checking every length, count and depth in it.
    pub fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let mut allowance = MAX_IMPLIED;
        Self::read_within(input, &mut allowance)
    }

    pub(super) fn read_within(input: &mut &'a [u8], allowance: &mut usize) -> Result<Self, Error> {
        let item = Self::split(input, 0)?;
        item.check(0, allowance)?;
        Ok(item)
    }

    /// Takes the first value of bytes that have been checked before.
    #[inline]
    pub fn reread(input: &mut &'a [u8]) -> Option<Self> {
        Self::split(input, 0).ok()
    }

    /// The outermost descriptor and the value that it describes, if there is one.
    #[inline]
    pub fn described(&self) -> Option<(Self, Self)> {
        let mut descriptors = self.descriptors.get(1..)?;
        let descriptor = Self::reread(&mut descriptors)?;
        Some((descriptor, Self { descriptors, ..*self }))
    }

    /// The elements of a list, map or array. Other values have none.
    pub fn elements(&self) -> Elements<'a> {
        self.try_elements(0).unwrap_or_default()
    }

    /// The keys and values of a map.
    pub fn entries(&self) -> impl Iterator<Item = (Self, Self)> + use<'a> {
        let mut elements = if self.is_map() { self.elements() } else { Elements::default() };
        std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
    }

    /// The entry of a map whose key, a string or a symbol, is `key`.
    pub fn get(&self, key: &str) -> Option<Self> {
        let mut entries = self.entries();
        let entry = entries.find(|(name, _)| name.text_bytes() == Some(key.as_bytes()));
        entry.map(|(_, value)| value)
    }

    /// Whether this is null.
    pub fn is_null(&self) -> bool {
        self.code == NULL
    }

    /// Whether this is a list.
    pub fn is_list(&self) -> bool {
        matches!(self.code, LIST_0 | LIST_8 | LIST_32)
    }

    /// Whether this is a map.
    pub fn is_map(&self) -> bool {
        matches!(self.code, MAP_8 | MAP_32)
    }

    /// The value of a boolean.
    pub fn as_bool(&self) -> Option<bool> {
        match self.code {
            TRUE => Some(true),
            FALSE => Some(false),
            BOOLEAN => Some(self.unsigned() != 0),
            _ => None,
        }
    }

    /// An integer of any width that is not negative.
    #[inline]
    pub fn as_u64(&self) -> Option<u64> {
        match self.code {
            UBYTE | USHORT | UINT_0 | UINT_8 | UINT | ULONG_0 | ULONG_8 | ULONG => {
                Some(self.unsigned())
            }
            BYTE | SHORT | INT_8 | INT | LONG_8 | LONG => self.signed().try_into().ok(),
            _ => None,
        }
    }

    /// An integer of any width, if it fits, or the milliseconds of a timestamp.
    pub fn as_i64(&self) -> Option<i64> {
        match self.code {
            BYTE | SHORT | INT_8 | INT | LONG_8 | LONG | TIMESTAMP => Some(self.signed()),
            _ => self.as_u64()?.try_into().ok(),
        }
    }

    /// The text of a string or a symbol, if it is valid UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        str::from_utf8(self.text_bytes()?).ok()
    }

    /// The bytes of a binary.
    pub fn as_binary(&self) -> Option<&'a [u8]> {
        matches!(self.code, BINARY_8 | BINARY_32).then_some(self.payload)
    }

    pub(crate) fn text_bytes(&self) -> Option<&'a [u8]> {
        matches!(self.code, STRING_8 | STRING_32 | SYMBOL_8 | SYMBOL_32).then_some(self.payload)
    }

    pub(super) fn unsigned(&self) -> u64 {
        big_endian(self.payload)
    }

    pub(super) fn signed(&self) -> i64 {
        let unused_bits = 64 - 8 * self.payload.len().clamp(1, 8);
        (self.unsigned() << unused_bits).cast_signed() >> unused_bits
    }

    /// Takes one value by its declared size, without looking inside it.
    #[inline(always)]
    fn split(input: &mut &'a [u8], depth: usize) -> Result<Self, Fault> {
        let (descriptors, code) = split_constructor(input, depth)?;
        let payload = split_payload(input, code)?;
        Ok(Self { descriptors, code, payload })
    }

    #[inline]
    fn try_elements(&self, depth: usize) -> Result<Elements<'a>, Fault> {
        let mut input = self.payload;
        let remaining = match self.code {
            LIST_8 | MAP_8 | ARRAY_8 => split_number(&mut input, 1)?,
            LIST_32 | MAP_32 | ARRAY_32 => split_number(&mut input, 4)?,
            _ => 0,
        };
        // Encoders disagree on whether an empty array names an element type.
        let shared = (matches!(self.code, ARRAY_8 | ARRAY_32) && remaining > 0)
            .then(|| split_constructor(&mut input, depth))
            .transpose()?;
        Ok(Elements { remaining, shared, input })
    }

    /// Most values are plain, and pass without a call.
    #[inline(always)]
    fn check(&self, depth: usize, allowance: &mut usize) -> Result<(), Fault> {
        if depth > MAX_DEPTH {
            Err(Fault::TooDeep)
        } else if self.descriptors.is_empty() && self.code < LIST_8 {
            Ok(())
        } else {
            self.check_inside(depth, allowance)
        }
    }

    fn check_inside(&self, depth: usize, allowance: &mut usize) -> Result<(), Fault> {
        if let Some((descriptor, value)) = self.described() {
            descriptor.check(depth + 1, allowance)?;
            return value.check(depth + 1, allowance);
        }
        let mut elements = self.try_elements(depth)?;
        if self.is_map() && elements.remaining % 2 == 1 {
            return Err(Fault::OddMap);
        }
        if let Some((descriptors, code)) = elements.shared {
            let each = descriptors.len() + usize::from(code <= LIST_0);
            let rest = allowance.checked_sub(each.saturating_mul(elements.remaining));
            *allowance = rest.ok_or(Fault::TooMuchImplied)?;
        }
        while elements.remaining > 0 {
            elements.split_next(depth)?.check(depth + 1, allowance)?;
        }
        Ok(())
    }
}

impl<'a> Elements<'a> {
    /// The bytes of the elements that are left.
    pub fn rest(&self) -> &'a [u8] {
        self.input
    }

    #[inline(always)]
    fn split_next(&mut self, depth: usize) -> Result<Item<'a>, Fault> {
        self.remaining -= 1;
        let Some((descriptors, code)) = self.shared else {
            return Item::split(&mut self.input, depth);
        };
        let payload = split_payload(&mut self.input, code)?;
        Ok(Item { descriptors, code, payload })
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Item<'a>;

    #[inline]
    fn next(&mut self) -> Option<Item<'a>> {
        (self.remaining > 0).then(|| self.split_next(0).ok())?
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

#[inline(always)]
fn split_constructor<'a>(input: &mut &'a [u8], depth: usize) -> Result<(&'a [u8], u8), Fault> {
    let (descriptors_size, code) = match **input {
        [code, ..] if code != DESCRIBED => (0, code),
        [DESCRIBED, ULONG_8, _, code, ..] if code != DESCRIBED => (3, code),
        _ => return split_any_constructor(input, depth),
    };
    let descriptors = &input[..descriptors_size];
    *input = &input[descriptors_size + 1..];
    Ok((descriptors, code))
}

fn split_any_constructor<'a>(input: &mut &'a [u8], depth: usize) -> Result<(&'a [u8], u8), Fault> {
    let start = *input;
    for depth in depth..=MAX_DEPTH {
        let descriptors = &start[..start.len() - input.len()];
        match *input.split_off_first().ok_or(Fault::Truncated)? {
            DESCRIBED => Item::split(input, depth + 1)?,
            code => return Ok((descriptors, code)),
        };
    }
    Err(Fault::TooDeep)
}

#[inline(always)]
fn split_payload<'a>(input: &mut &'a [u8], code: u8) -> Result<&'a [u8], Fault> {
    let size = match code {
        NULL..=LIST_0 => 0,
        UBYTE..=BOOLEAN => 1,
        USHORT | SHORT => 2,
        UINT..=DECIMAL_32 => 4,
        ULONG..=DECIMAL_64 => 8,
        DECIMAL_128 | UUID => 16,
        BINARY_8 | STRING_8 | SYMBOL_8 | LIST_8 | MAP_8 | ARRAY_8 => split_number(input, 1)?,
        BINARY_32 | STRING_32 | SYMBOL_32 | LIST_32 | MAP_32 | ARRAY_32 => split_number(input, 4)?,
        _ => return Err(Fault::UnknownCode(code)),
    };
    input.split_off(..size).ok_or(Fault::Truncated)
}

#[inline(always)]
fn split_number(input: &mut &[u8], width: usize) -> Result<usize, Fault> {
    let bytes = input.split_off(..width).ok_or(Fault::Truncated)?;
    Ok(big_endian(bytes) as usize)
}

#[inline(always)]
fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |n, &byte| n << 8 | u64::from(byte))
}
