//! Finding where an encoded value ends, and checking what is inside it.

use super::{MAX_DEPTH, MAX_IMPLIED, Malformed, code::*};

/// One encoded value. Its accessors look through descriptors, and give `None` for another type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item<'a> {
    raw: &'a [u8],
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

impl Default for Item<'_> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<'a> Item<'a> {
    /// A null.
    pub const NULL: Self = Self { raw: &[NULL], descriptors: &[], code: NULL, payload: &[] };

    /// Takes the value at the front of `input`, checking every length, count and depth in it.
    pub fn read(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        Self::read_within(input, &mut { MAX_IMPLIED })
    }

    /// [`read`](Self::read) and then [`composite`](Self::composite), for one of several values that
    /// share an `allowance` of what their arrays may imply.
    #[inline(always)]
    pub fn read_composite(
        input: &mut &'a [u8],
        allowance: &mut usize,
    ) -> Result<Option<(u8, Self)>, Malformed> {
        let &[DESCRIBED, ULONG_8, code, ref rest @ ..] = *input else {
            return Ok(Self::read_within(input, allowance)?.composite());
        };
        *input = rest;
        let value = Self::split(input, 1)?;
        value.check(1, allowance)?;
        Ok(Some((code, value)))
    }

    fn read_within(input: &mut &'a [u8], allowance: &mut usize) -> Result<Self, Malformed> {
        let item = Self::split(input, 0)?;
        item.check(0, allowance)?;
        Ok(item)
    }

    /// [`take`](Self::take) and then [`composite`](Self::composite), for the value alone.
    #[inline(always)]
    pub fn take_content(input: &mut &'a [u8]) -> Option<Self> {
        let &[DESCRIBED, ULONG_8, _, ref rest @ ..] = *input else {
            return Some(Self::take(input)?.composite()?.1);
        };
        *input = rest;
        Self::split(input, 1).ok()
    }

    /// Takes the value at the front of `input` by its declared size, without checking its inside.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        Self::split(input, 0).ok()
    }

    /// The value at the start of `bytes`, unchecked inside, or else a null.
    #[inline]
    pub fn first(mut bytes: &'a [u8]) -> Self {
        Self::take(&mut bytes).unwrap_or(Self::NULL)
    }

    /// Whether it passes the check of [`read`](Self::read), has only valid text, and has no bytes
    /// to spare in a list or a map. That is what a broker asks of the values that it passes on.
    pub fn is_well_formed(&self) -> bool {
        self.check(0, &mut { MAX_IMPLIED }).is_ok() && self.is_exact()
    }

    fn is_exact(&self) -> bool {
        if let Some((descriptor, value)) = self.described() {
            return descriptor.is_exact() && value.is_exact();
        }
        if let Some(text) = self.text_bytes() {
            return str::from_utf8(text).is_ok();
        }
        let mut elements = self.elements();
        self.code < LIST_8
            || elements.all(|item| item.is_exact())
                && (elements.input.is_empty() || self.is_array())
    }

    /// The whole encoding. An element of an array has no constructor of its own.
    #[inline]
    pub fn raw(&self) -> &'a [u8] {
        self.raw
    }

    /// The format code, and what follows it and the size.
    pub fn parts(&self) -> (u8, &'a [u8]) {
        (self.code, self.payload)
    }

    /// The outermost descriptor and the value that it describes, if there is one.
    #[inline]
    pub fn described(&self) -> Option<(Self, Self)> {
        match (self.small_descriptor(), self.descriptors) {
            (Some((_, value)), [_, raw @ ..]) => {
                Some((Self { raw, descriptors: &[], code: ULONG_8, payload: &raw[1..] }, value))
            }
            (_, []) => None,
            _ => self.described_in_any_way(),
        }
    }

    /// Nearly every descriptor is one number of one byte. This gives that, and the value.
    #[inline(always)]
    pub(super) fn small_descriptor(&self) -> Option<(u8, Self)> {
        match (self.descriptors, self.raw) {
            (&[DESCRIBED, ULONG_8, number], [_, _, _, raw @ ..])
                if self.descriptors.as_ptr() == self.raw.as_ptr() =>
            {
                Some((number, Self { raw, descriptors: &[], ..*self }))
            }
            _ => None,
        }
    }

    fn described_in_any_way(&self) -> Option<(Self, Self)> {
        let mut descriptors = self.descriptors.get(1..)?;
        let descriptor = Self::take(&mut descriptors)?;
        let outermost = &self.descriptors[..self.descriptors.len() - descriptors.len()];
        let raw = self.raw.strip_prefix(outermost).unwrap_or(self.raw);
        Some((descriptor, Self { raw, descriptors, ..*self }))
    }

    /// The elements of a list, map or array. Other values have none.
    #[inline]
    pub fn elements(&self) -> Elements<'a> {
        self.try_elements(0).unwrap_or_default()
    }

    /// Its elements, if it has one of these two codes of a list or a map. They are cheaper to walk
    /// than those that may be an array's.
    #[inline(always)]
    pub(super) fn members(&self, [narrow, wide]: [u8; 2]) -> Elements<'a> {
        let mut input = self.payload;
        let count = match self.code {
            code if code == narrow => split_number(&mut input, 1),
            code if code == wide => split_number(&mut input, 4),
            _ => Ok(0),
        };
        Elements { remaining: count.unwrap_or(0), shared: None, input }
    }

    /// Takes one value by its declared size, without looking inside it.
    #[inline(always)]
    fn split(input: &mut &'a [u8], depth: usize) -> Result<Self, Malformed> {
        let start = *input;
        let (descriptors, code) = split_constructor(input, depth)?;
        let payload = split_payload(input, code)?;
        Ok(Self { raw: &start[..start.len() - input.len()], descriptors, code, payload })
    }

    #[inline(always)]
    fn try_elements(&self, depth: usize) -> Result<Elements<'a>, Malformed> {
        let mut input = self.payload;
        let remaining = match self.code {
            LIST_8 | MAP_8 | ARRAY_8 => split_number(&mut input, 1)?,
            LIST_32 | MAP_32 | ARRAY_32 => split_number(&mut input, 4)?,
            _ => 0,
        };
        // Encoders disagree on whether an empty array names an element type.
        let shared = (self.is_array() && remaining > 0)
            .then(|| split_constructor(&mut input, depth))
            .transpose()?;
        Ok(Elements { remaining, shared, input })
    }

    /// Most values are plain, and pass without a call.
    #[inline(always)]
    fn check(&self, depth: usize, allowance: &mut usize) -> Result<(), Malformed> {
        if depth > MAX_DEPTH {
            Err(Malformed::TooDeep)
        } else if self.descriptors.is_empty() && self.code < LIST_8 {
            Ok(())
        } else {
            self.check_inside(depth, allowance)
        }
    }

    fn check_inside(&self, depth: usize, allowance: &mut usize) -> Result<(), Malformed> {
        if let Some((descriptor, value)) = self.described() {
            descriptor.check(depth + 1, allowance)?;
            return value.check(depth + 1, allowance);
        }
        let mut elements = self.try_elements(depth)?;
        if self.is_map() && elements.remaining % 2 == 1 {
            return Err(Malformed::OddMap);
        }
        if let Some((descriptors, code)) = elements.shared {
            let each = descriptors.len() + usize::from(code <= LIST_0);
            let rest = allowance.checked_sub(each.saturating_mul(elements.remaining));
            *allowance = rest.ok_or(Malformed::TooMuchImplied)?;
        }
        let skips_plain = elements.shared.is_none() && depth < MAX_DEPTH;
        loop {
            if skips_plain {
                elements.skip_plain();
            }
            if elements.remaining == 0 {
                return Ok(());
            }
            elements.split_next(depth)?.check(depth + 1, allowance)?;
        }
    }
}

impl<'a> Elements<'a> {
    /// The bytes of the elements that are left.
    pub fn rest(&self) -> &'a [u8] {
        self.input
    }

    /// Passes the values that are whole, and have nothing inside to check. Most are such.
    #[inline(always)]
    fn skip_plain(&mut self) {
        let (input, mut at, mut remaining) = (self.input, 0, self.remaining);
        while remaining > 0
            && let Some(&code) = input.get(at)
        {
            let end = match WIDTHS[usize::from(code)] {
                width @ ..=WIDEST => at + 1 + usize::from(width),
                SHORT_TEXT if at + 1 < input.len() => at + 2 + usize::from(input[at + 1]),
                _ => break,
            };
            if end > input.len() {
                break;
            }
            (at, remaining) = (end, remaining - 1);
        }
        (self.input, self.remaining) = (&input[at..], remaining);
    }

    #[inline(always)]
    fn split_next(&mut self, depth: usize) -> Result<Item<'a>, Malformed> {
        self.remaining -= 1;
        let Some((descriptors, code)) = self.shared else {
            return Item::split(&mut self.input, depth);
        };
        let payload = split_payload(&mut self.input, code)?;
        Ok(Item { raw: payload, descriptors, code, payload })
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Item<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Item<'a>> {
        (self.remaining > 0).then(|| self.split_next(0).ok())?
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining.min(self.input.len()), Some(self.remaining))
    }
}

#[inline(always)]
fn split_constructor<'a>(input: &mut &'a [u8], depth: usize) -> Result<(&'a [u8], u8), Malformed> {
    let (descriptors_size, code) = match **input {
        [code, ..] if code != DESCRIBED => (0, code),
        [DESCRIBED, ULONG_8, _, code, ..] if code != DESCRIBED => (3, code),
        _ => {
            // Through a copy, so that the caller's `input` can stay in registers.
            let mut rest = *input;
            let constructor = split_any_constructor(&mut rest, depth);
            *input = rest;
            return constructor;
        }
    };
    let descriptors = &input[..descriptors_size];
    *input = &input[descriptors_size + 1..];
    Ok((descriptors, code))
}

#[cold]
fn split_any_constructor<'a>(
    input: &mut &'a [u8],
    depth: usize,
) -> Result<(&'a [u8], u8), Malformed> {
    let start = *input;
    for depth in depth..=MAX_DEPTH {
        let descriptors = &start[..start.len() - input.len()];
        match *input.split_off_first().ok_or(Malformed::Truncated)? {
            DESCRIBED => Item::split(input, depth + 1)?,
            code => return Ok((descriptors, code)),
        };
    }
    Err(Malformed::TooDeep)
}

/// For each format code the size of its payload, or past [`WIDEST`] how that is given.
static WIDTHS: [u8; 256] = {
    let (mut widths, mut code) = ([UNKNOWN; 256], 0);
    while code < widths.len() {
        widths[code] = match code as u8 {
            NULL..=LIST_0 => 0,
            UBYTE..=BOOLEAN => 1,
            USHORT | SHORT => 2,
            UINT..=DECIMAL_32 => 4,
            ULONG..=DECIMAL_64 => 8,
            DECIMAL_128 | UUID => WIDEST,
            BINARY_8 | STRING_8 | SYMBOL_8 => SHORT_TEXT,
            LIST_8 | MAP_8 | ARRAY_8 => SHORT_COMPOUND,
            BINARY_32 | STRING_32 | SYMBOL_32 | LIST_32 | MAP_32 | ARRAY_32 => LONG_SIZE,
            _ => UNKNOWN,
        };
        code += 1;
    }
    widths
};
const WIDEST: u8 = 16;
const SHORT_TEXT: u8 = 17;
const SHORT_COMPOUND: u8 = 18;
const LONG_SIZE: u8 = 19;
const UNKNOWN: u8 = 20;

#[inline(always)]
fn split_payload<'a>(input: &mut &'a [u8], code: u8) -> Result<&'a [u8], Malformed> {
    let size = match WIDTHS[usize::from(code)] {
        width @ ..=WIDEST => usize::from(width),
        SHORT_TEXT | SHORT_COMPOUND => split_number(input, 1)?,
        LONG_SIZE => split_number(input, 4)?,
        _ => return Err(Malformed::UnknownCode(code)),
    };
    input.split_off(..size).ok_or(Malformed::Truncated)
}

#[inline(always)]
fn split_number(input: &mut &[u8], width: usize) -> Result<usize, Malformed> {
    let bytes = input.split_off(..width).ok_or(Malformed::Truncated)?;
    Ok(big_endian(bytes) as usize)
}

#[inline(always)]
pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a] => a.into(),
        [a, b, c, d] => u32::from_be_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().fold(0, |n, &byte| n << 8 | u64::from(byte)),
    }
}
