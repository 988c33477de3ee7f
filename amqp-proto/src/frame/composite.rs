//! How AMQP's composite types, which are described lists, map to structs.

use crate::codec::{Item, Writer, encoded};

/// What a field of a composite type can hold.
pub trait Field<'a>: Sized {
    /// Reads a field, which is null if it was left out. `None` means that it can't be done without.
    fn read(item: Item<'a>) -> Option<Self>;

    /// Appends one value.
    fn write(&self, writer: &mut Writer);
}

/// A described list with named fields.
pub trait Composite<'a>: Field<'a> {
    /// Its descriptor.
    const CODE: u8;

    /// Reads the list that the descriptor describes.
    fn from_list(list: Item<'a>) -> Option<Self>;

    /// Its encoding.
    fn to_bytes(&self) -> Vec<u8> {
        encoded(|writer| self.write(writer))
    }
}

/// Every field is written, the last ones too, because Python's SDK reads them by position.
macro_rules! composites {
    ($($(#[$doc:meta])* $name:ident = $code:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name<'a> {
            $(
                #[doc = concat!("The standard's field `", stringify!($field), "`.")]
                pub $field: $type,
            )*
        }

        impl<'a> Composite<'a> for $name<'a> {
            const CODE: u8 = code::$code;

            #[inline]
            fn from_list(list: Item<'a>) -> Option<Self> {
                let mut items = list.list();
                Some(Self { $($field: Field::read(items.next().unwrap_or(Item::NULL))?,)* })
            }
        }

        impl<'a> Field<'a> for $name<'a> {
            fn read(item: Item<'a>) -> Option<Self> {
                let (code, list) = item.composite()?;
                (code == Self::CODE && list.is_list()).then(|| Self::from_list(list))?
            }

            #[inline]
            fn write(&self, writer: &mut Writer) {
                writer.descriptor(Self::CODE).list(|list| {
                    $(self.$field.write(list);)*
                });
            }
        }
    )*};
}
pub(super) use composites;

macro_rules! fields {
    ($($type:ty: |$item:ident| $read:expr, $write:ident;)*) => {$(
        impl<'a> Field<'a> for $type {
            #[inline]
            fn read($item: Item<'a>) -> Option<Self> {
                $read
            }

            #[inline]
            fn write(&self, writer: &mut Writer) {
                writer.$write(*self);
            }
        }
    )*};
}

fields! {
    bool: |item| Some(item.is_true()), boolean;
    u8: |item| item.integer(), ubyte;
    u16: |item| item.integer(), ushort;
    u32: |item| item.integer(), uint;
    u64: |item| item.integer(), ulong;
    &'a str: |item| item.as_str(), string;
    &'a [u8]: |item| item.as_binary(), binary;
}

/// A field of the wrong type reads as missing.
impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    #[inline]
    fn read(item: Item<'a>) -> Option<Self> {
        Some(item.present().and_then(T::read))
    }

    #[inline]
    fn write(&self, writer: &mut Writer) {
        match self {
            Some(value) => value.write(writer),
            None => _ = writer.null(),
        }
    }
}

/// A field that is passed on, or read later, as it is encoded.
impl<'a> Field<'a> for Item<'a> {
    #[inline]
    fn read(item: Item<'a>) -> Option<Self> {
        Some(item)
    }

    #[inline]
    fn write(&self, writer: &mut Writer) {
        writer.raw(self.raw());
    }
}

macro_rules! descriptors {
    ($($constant:ident $name:literal $code:literal,)*) => {
        /// The descriptors of AMQP's own described types.
        pub mod code {
            $(#[doc = concat!("`amqp:", $name, "`.")] pub const $constant: u8 = $code;)*

            /// The code of a descriptor that is spelled as a symbol, such as `amqp:open:list`.
            pub(crate) fn named(symbol: &str) -> Option<u8> {
                match symbol.strip_prefix("amqp:")?.split(':').next()? {
                    $($name => Some($constant),)*
                    _ => None,
                }
            }
        }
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
    DECLARE "declare" 0x31,
    DISCHARGE "discharge" 0x32,
    DECLARED "declared" 0x33,
    TRANSACTIONAL_STATE "transactional-state" 0x34,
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
