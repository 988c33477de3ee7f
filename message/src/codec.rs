//! A message's sections, over the value codec of `servicebus-amqp-proto`.

use std::ops::Range;

use bytes::Bytes;
pub use servicebus_amqp_proto::codec::*;

use crate::{Error, ErrorKind};

#[cold]
fn invalid(fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidEncoding, format!("invalid AMQP encoding: {fault}"))
}

impl From<Malformed> for Error {
    fn from(fault: Malformed) -> Self {
        invalid(fault).with_source(fault)
    }
}

/// A kind of message section. As a `u8` it is the section's descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Section {
    /// Durability, priority, time to live and the delivery count.
    Header = 0x70,
    /// Annotations for the next hop only.
    DeliveryAnnotations,
    /// Annotations that travel with the message.
    MessageAnnotations,
    /// The message id, the subject and the other standard fields.
    Properties,
    /// The user's own properties.
    ApplicationProperties,
    /// A body of bytes. It may repeat.
    Data,
    /// A body of lists. It may repeat.
    Sequence,
    /// A body of one value.
    Value,
    /// Annotations that follow the body.
    Footer,
}

const SECTIONS: [Section; 9] = [
    Section::Header,
    Section::DeliveryAnnotations,
    Section::MessageAnnotations,
    Section::Properties,
    Section::ApplicationProperties,
    Section::Data,
    Section::Sequence,
    Section::Value,
    Section::Footer,
];

impl Section {
    fn with_code(code: u8) -> Option<Self> {
        SECTIONS.get(usize::from(code.checked_sub(Self::Header as u8)?)).copied()
    }

    /// Appends a section of this kind that holds a list.
    pub fn write(self, values: &[crate::Value], out: &mut Writer) {
        out.descriptor(self as u8).list(|list| _ = values.iter().fold(list, Writer::value));
    }

    fn can_hold(self, content: Item<'_>) -> bool {
        content.is_null()
            || match self {
                Self::Header | Self::Properties | Self::Sequence => content.is_list(),
                Self::Data => content.as_binary().is_some(),
                Self::Value => true,
                _ => content.is_map(),
            }
    }

    fn index(self) -> usize {
        self as usize - Self::Header as usize
    }
}

/// An encoded message that has been checked, and where each of its sections lies.
#[derive(Clone, Debug)]
pub struct Sections {
    bytes: Bytes,
    ranges: [Range<u32>; SECTIONS.len()],
}

impl Sections {
    /// Checks all of a message's encoding, and decodes none of it.
    pub fn split(bytes: Bytes) -> Result<Self, Error> {
        let size = u32::try_from(bytes.len()).map_err(|_| invalid("a message exceeds 4 GiB"))?;
        let mut ranges: [Range<u32>; SECTIONS.len()] = Default::default();
        let mut allowance = MAX_IMPLIED;
        let mut input = &bytes[..];
        while !input.is_empty() {
            let start = size - input.len() as u32;
            let (section, content) = Item::read_composite(&mut input, &mut allowance)?
                .and_then(|(code, item)| Some((Section::with_code(code)?, item)))
                .ok_or_else(|| invalid("a message holds a value that is not a section"))?;
            if !section.can_hold(content) {
                return Err(invalid(format!("the {section:?} section has the wrong type")));
            }
            let range = &mut ranges[section.index()];
            if range.end == 0 {
                range.start = start;
            } else if range.end != start || !matches!(section, Section::Data | Section::Sequence) {
                return Err(invalid(format!("the {section:?} section comes twice")));
            }
            range.end = size - input.len() as u32;
        }
        let bodies = &ranges[Section::Data.index()..=Section::Value.index()];
        if bodies.iter().filter(|range| range.end > 0).count() > 1 {
            return Err(invalid("a message has two kinds of body"));
        }
        Ok(Self { bytes, ranges })
    }

    /// The whole message.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The sections of one kind as they are encoded, descriptors included. Empty if there is none.
    #[inline]
    pub fn raw(&self, section: Section) -> &[u8] {
        let range = &self.ranges[section.index()];
        &self.bytes[range.start as usize..range.end as usize]
    }

    /// What the sections of one kind hold.
    pub fn all(&self, section: Section) -> impl Iterator<Item = Item<'_>> {
        let mut input = self.raw(section);
        std::iter::from_fn(move || Item::take_content(&mut input))
    }

    /// What the first section of one kind holds.
    #[inline(always)]
    pub fn get(&self, section: Section) -> Option<Item<'_>> {
        Item::take_content(&mut self.raw(section))
    }
}
