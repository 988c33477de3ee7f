//! Reading an encoded value in place.

use uuid::Uuid;

use super::item::big_endian;
use super::{Elements, Item, code::*};

impl<'a> Item<'a> {
    /// The keys and values of a map.
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = (Self, Self)> + use<'a> {
        let mut elements = self.members([MAP_8, MAP_32]);
        std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
    }

    /// The entry of a map whose key, a string or a symbol, is `key`.
    pub fn get(&self, key: &str) -> Option<Self> {
        let mut entries = self.entries();
        let entry = entries.find(|(name, _)| name.text_bytes() == Some(key.as_bytes()));
        entry.map(|(_, value)| value)
    }

    /// [`get`](Self::get), with null for an entry that is missing.
    pub fn at(&self, key: &str) -> Self {
        self.get(key).unwrap_or(Self::NULL)
    }

    /// The elements of a list. Other values have none.
    #[inline(always)]
    pub fn list(&self) -> Elements<'a> {
        self.members([LIST_8, LIST_32])
    }

    /// The first `N` elements of a list, with null for those that are left out.
    pub fn fields<const N: usize>(&self) -> [Self; N] {
        let mut elements = self.list();
        std::array::from_fn(|_| elements.next().unwrap_or(Self::NULL))
    }

    /// The code and the value of one of AMQP's own described types.
    #[inline(always)]
    pub fn composite(&self) -> Option<(u8, Self)> {
        self.small_descriptor().or_else(|| self.composite_in_any_form())
    }

    fn composite_in_any_form(&self) -> Option<(u8, Self)> {
        let (descriptor, value) = self.described()?;
        let by_name = || crate::frame::code::named(descriptor.as_str()?);
        Some((descriptor.integer().or_else(by_name)?, value))
    }

    /// The value, unless it is null.
    #[inline]
    pub fn present(self) -> Option<Self> {
        (!self.is_null()).then_some(self)
    }

    /// Whether this is null.
    #[inline]
    pub fn is_null(&self) -> bool {
        self.code == NULL
    }

    /// Whether this is a list.
    #[inline]
    pub fn is_list(&self) -> bool {
        matches!(self.code, LIST_0 | LIST_8 | LIST_32)
    }

    /// Whether this is a map.
    #[inline]
    pub fn is_map(&self) -> bool {
        matches!(self.code, MAP_8 | MAP_32)
    }

    /// Whether this is an array.
    pub fn is_array(&self) -> bool {
        matches!(self.code, ARRAY_8 | ARRAY_32)
    }

    /// Whether this is the boolean `true`.
    #[inline]
    pub fn is_true(&self) -> bool {
        self.as_bool() == Some(true)
    }

    /// The value of a boolean.
    #[inline]
    pub fn as_bool(&self) -> Option<bool> {
        match self.code {
            TRUE => Some(true),
            FALSE => Some(false),
            BOOLEAN => Some(self.unsigned() != 0),
            _ => None,
        }
    }

    /// An integer of any width and sign, if it fits `T`.
    #[inline]
    pub fn integer<T: TryFrom<u64> + TryFrom<i64>>(&self) -> Option<T> {
        match self.code {
            UBYTE | USHORT | UINT_0 | UINT_8 | UINT | ULONG_0 | ULONG_8 | ULONG => {
                self.unsigned().try_into().ok()
            }
            BYTE | SHORT | INT_8 | INT | LONG_8 | LONG => self.signed().try_into().ok(),
            _ => None,
        }
    }

    /// An integer of any width that is not negative.
    #[inline]
    pub fn as_u64(&self) -> Option<u64> {
        self.integer()
    }

    /// An integer of any width, if it fits, or the milliseconds of a timestamp.
    #[inline]
    pub fn as_i64(&self) -> Option<i64> {
        self.as_timestamp().or_else(|| self.integer())
    }

    /// A timestamp's milliseconds since the start of 1970.
    #[inline]
    pub fn as_timestamp(&self) -> Option<i64> {
        (self.code == TIMESTAMP).then(|| self.signed())
    }

    /// The value of a `float` or a `double`.
    pub fn as_float(&self) -> Option<f64> {
        match self.code {
            FLOAT => Some(f32::from_bits(self.unsigned() as u32).into()),
            DOUBLE => Some(f64::from_bits(self.unsigned())),
            _ => None,
        }
    }

    /// The value of a `uuid`.
    pub fn as_uuid(&self) -> Option<Uuid> {
        Uuid::from_slice(self.payload).ok().filter(|_| self.code == UUID)
    }

    /// The text of a string or a symbol, if it is valid UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        str::from_utf8(self.text_bytes()?).ok()
    }

    /// The bytes of a binary.
    #[inline]
    pub fn as_binary(&self) -> Option<&'a [u8]> {
        matches!(self.code, BINARY_8 | BINARY_32).then_some(self.payload)
    }

    /// The bytes of a string or a symbol, which are cheaper to compare than its text.
    #[inline]
    pub fn text_bytes(&self) -> Option<&'a [u8]> {
        matches!(self.code, STRING_8 | STRING_32 | SYMBOL_8 | SYMBOL_32).then_some(self.payload)
    }

    #[inline]
    pub(super) fn unsigned(&self) -> u64 {
        big_endian(self.payload)
    }

    #[inline]
    pub(super) fn signed(&self) -> i64 {
        let unused_bits = 64 - 8 * self.payload.len().clamp(1, 8);
        (self.unsigned() << unused_bits).cast_signed() >> unused_bits
    }
}
