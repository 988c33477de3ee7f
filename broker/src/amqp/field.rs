//! Reading encoded AMQP values in place.

use uuid::Uuid;

/// How deep the values that the broker reads may nest. Bodies are not read.
pub(crate) const MAX_DEPTH: usize = 32;

const DESCRIBED: u8 = 0x00;

/// One encoded value whose outer length is known to be right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Field<'a> {
    pub code: u8,
    /// What follows the constructor and the size.
    pub data: &'a [u8],
    /// The whole encoding. An array's element has no constructor of its own.
    pub raw: &'a [u8],
}

impl<'a> Field<'a> {
    pub const NULL: Self = Self { code: 0x40, data: &[], raw: &[0x40] };

    /// Takes the next value off `input`, without looking inside it.
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let start = *input;
        let code = *start.first()?;
        let mut data = &start[1..];
        // A descriptor adds one more value to pass over, so no recursion is needed.
        let mut remaining = 1_usize;
        while remaining > 0 {
            match *input.split_off_first()? {
                DESCRIBED => remaining += 1,
                inner => {
                    data = take_data(inner, input)?;
                    remaining -= 1;
                }
            }
        }
        let raw = &start[..start.len() - input.len()];
        let data = if code == DESCRIBED { &raw[1..] } else { data };
        Some(Self { code, data, raw })
    }

    /// The value at the start of `bytes`, or null.
    pub fn first(mut bytes: &'a [u8]) -> Self {
        Self::take(&mut bytes).unwrap_or(Self::NULL)
    }

    /// Whether every length, count and string inside is right, down to `MAX_DEPTH`.
    pub fn is_well_formed(self) -> bool {
        self.is_sound(MAX_DEPTH)
    }

    fn is_sound(self, depth: usize) -> bool {
        match self.code {
            0xa1 | 0xb1 | 0xa3 | 0xb3 => self.text().is_some(),
            DESCRIBED => self.described().is_some_and(|(descriptor, value)| {
                depth > 0 && descriptor.is_sound(depth - 1) && value.is_sound(depth - 1)
            }),
            0xc0.. => self.elements().is_some_and(|mut items| {
                let is_map = matches!(self.code, 0xc1 | 0xd1);
                depth > 0
                    && !(is_map && items.remaining % 2 == 1)
                    && items.all(|item| item.is_sound(depth - 1))
                    && items.remaining == 0
                    && items.rest.is_empty()
            }),
            _ => true,
        }
    }

    pub fn is_null(self) -> bool {
        self.code == 0x40
    }

    /// The field, unless it is null.
    pub fn present(self) -> Option<Self> {
        (!self.is_null()).then_some(self)
    }

    pub fn boolean(self) -> Option<bool> {
        match self.code {
            0x41 => Some(true),
            0x42 => Some(false),
            0x56 => Some(self.data != [0]),
            _ => None,
        }
    }

    pub fn is_true(self) -> bool {
        self.boolean() == Some(true)
    }

    /// An integer of any width and sign, if it fits `T`.
    pub fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        let seed = match self.code {
            0x43 | 0x44 | 0x50 | 0x52 | 0x53 | 0x60 | 0x70 | 0x80 => 0,
            0x51 | 0x54 | 0x55 | 0x61 | 0x71 | 0x81 => i128::from(*self.data.first()? as i8 >> 7),
            _ => return None,
        };
        let digits = self.data.iter();
        T::try_from(digits.fold(seed, |value, &byte| value << 8 | i128::from(byte))).ok()
    }

    pub fn float(self) -> Option<f64> {
        match self.code {
            0x72 => Some(f32::from_be_bytes(self.data.try_into().ok()?).into()),
            0x82 => Some(f64::from_be_bytes(self.data.try_into().ok()?)),
            _ => None,
        }
    }

    pub fn timestamp(self) -> Option<i64> {
        let bytes = self.data.try_into().ok().filter(|_| self.code == 0x83)?;
        Some(i64::from_be_bytes(bytes))
    }

    pub fn uuid(self) -> Option<Uuid> {
        Uuid::from_slice(self.data).ok().filter(|_| self.code == 0x98)
    }

    pub fn binary(self) -> Option<&'a [u8]> {
        matches!(self.code, 0xa0 | 0xb0).then_some(self.data)
    }

    /// A string or a symbol: the SDKs disagree about which one map keys are.
    pub fn text(self) -> Option<&'a str> {
        matches!(self.code, 0xa1 | 0xb1 | 0xa3 | 0xb3)
            .then(|| str::from_utf8(self.data).ok())
            .flatten()
    }

    /// The descriptor and the value of a described type.
    pub fn described(self) -> Option<(Self, Self)> {
        let mut rest = (self.code == DESCRIBED).then_some(self.data)?;
        Some((Self::take(&mut rest)?, Self::take(&mut rest)?))
    }

    /// The code and the value of one of AMQP's own described types.
    pub fn composite(self) -> Option<(u8, Self)> {
        let (descriptor, value) = self.described()?;
        let by_name = || {
            let name = descriptor.text()?.strip_prefix("amqp:")?.split(':').next()?;
            let known = DESCRIPTORS.iter().find(|(known, _)| *known == name);
            known.map(|&(_, code)| code)
        };
        Some((descriptor.integer().or_else(by_name)?, value))
    }

    pub fn list(self) -> Option<Items<'a>> {
        matches!(self.code, 0x45 | 0xc0 | 0xd0).then(|| self.elements()).flatten()
    }

    pub fn array(self) -> Option<Items<'a>> {
        matches!(self.code, 0xe0 | 0xf0).then(|| self.elements()).flatten()
    }

    pub fn is_map(self) -> bool {
        matches!(self.code, 0xc1 | 0xd1)
    }

    /// The first `N` items of a list, with null for those that are left out.
    pub fn fields<const N: usize>(self) -> [Self; N] {
        let mut items = self.list().into_iter().flatten();
        std::array::from_fn(|_| items.next().unwrap_or(Self::NULL))
    }

    /// The keys and values of a map. Anything else has none.
    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let mut items = self.elements().filter(|_| self.is_map());
        std::iter::from_fn(move || {
            let items = items.as_mut()?;
            Some((items.next()?, items.next()?))
        })
    }

    pub fn entry(self, key: &str) -> Option<Self> {
        let found = self.entries().find(|(other, _)| other.text() == Some(key));
        found.map(|(_, value)| value)
    }

    /// A map's value for `key`, or null.
    pub fn get(self, key: &str) -> Self {
        self.entry(key).unwrap_or(Self::NULL)
    }

    fn elements(self) -> Option<Items<'a>> {
        let mut rest = self.data;
        let remaining = match self.code {
            0x45 => 0,
            0xc0 | 0xc1 | 0xe0 => take_size(1, &mut rest)?,
            0xd0 | 0xd1 | 0xf0 => take_size(4, &mut rest)?,
            _ => return None,
        };
        let mut shared_code = None;
        // Some encoders leave the element type out of an empty array.
        if self.code >= 0xe0 && (remaining > 0 || !rest.is_empty()) {
            while rest.first() == Some(&DESCRIBED) {
                rest = &rest[1..];
                Self::take(&mut rest)?;
            }
            shared_code = Some(*rest.split_off_first()?);
        }
        // Elements of no width would otherwise let a few bytes claim billions of them.
        (remaining <= rest.len().max(255)).then_some(Items { rest, remaining, shared_code })
    }
}

/// The items of a list, map or array. It ends early at one that is cut short.
#[derive(Clone)]
pub(crate) struct Items<'a> {
    rest: &'a [u8],
    remaining: usize,
    shared_code: Option<u8>,
}

impl<'a> Iterator for Items<'a> {
    type Item = Field<'a>;

    fn next(&mut self) -> Option<Field<'a>> {
        let remaining = self.remaining.checked_sub(1)?;
        let field = match self.shared_code {
            None => Field::take(&mut self.rest)?,
            Some(code) => {
                let data = take_data(code, &mut self.rest)?;
                let raw = data;
                Field { code, data, raw }
            }
        };
        self.remaining = remaining;
        Some(field)
    }
}

fn take_size(width: usize, input: &mut &[u8]) -> Option<usize> {
    let bytes = input.split_off(..width)?.iter();
    Some(bytes.fold(0, |size, &byte| size << 8 | usize::from(byte)))
}

fn take_data<'a>(code: u8, input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = match code {
        0x40..=0x45 => 0,
        0x50..=0x56 => 1,
        0x60 | 0x61 => 2,
        0x70..=0x74 => 4,
        0x80..=0x84 => 8,
        0x94 | 0x98 => 16,
        0xa0 | 0xa1 | 0xa3 | 0xc0 | 0xc1 | 0xe0 => take_size(1, input)?,
        0xb0 | 0xb1 | 0xb3 | 0xd0 | 0xd1 | 0xf0 => take_size(4, input)?,
        _ => return None,
    };
    input.split_off(..size)
}

macro_rules! descriptors {
    ($($constant:ident $name:literal $code:literal,)*) => {
        /// The codes of AMQP's own described types.
        pub(crate) mod code {
            $(pub const $constant: u8 = $code;)*
        }
        const DESCRIPTORS: &[(&str, u8)] = &[$(($name, code::$constant),)*];
    };
}

descriptors! {
    OPEN "open" 0x10,
    BEGIN "begin" 0x11,
    ATTACH "attach" 0x12,
    FLOW "flow" 0x13,
    TRANSFER "transfer" 0x14,
    DISPOSITION "disposition" 0x15,
    DETACH "detach" 0x16,
    END "end" 0x17,
    CLOSE "close" 0x18,
    ERROR "error" 0x1d,
    RECEIVED "received" 0x23,
    ACCEPTED "accepted" 0x24,
    REJECTED "rejected" 0x25,
    RELEASED "released" 0x26,
    MODIFIED "modified" 0x27,
    SOURCE "source" 0x28,
    TARGET "target" 0x29,
    COORDINATOR "coordinator" 0x30,
    SASL_MECHANISMS "sasl-mechanisms" 0x40,
    SASL_INIT "sasl-init" 0x41,
    SASL_OUTCOME "sasl-outcome" 0x44,
    HEADER "header" 0x70,
    DELIVERY_ANNOTATIONS "delivery-annotations" 0x71,
    MESSAGE_ANNOTATIONS "message-annotations" 0x72,
    PROPERTIES "properties" 0x73,
    APPLICATION_PROPERTIES "application-properties" 0x74,
    DATA "data" 0x75,
    SEQUENCE "amqp-sequence" 0x76,
    VALUE "amqp-value" 0x77,
    FOOTER "footer" 0x78,
}
