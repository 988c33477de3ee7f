//! Splitting an encoded message into its sections.

use std::ops::Range;

use servicebus_amqp_proto::codec::{Item, MAX_DEPTH};
use servicebus_amqp_proto::frame::code;

use crate::condition::{Condition, Refusal};

/// The value of each section before the body, or null, and the rest untouched.
pub(crate) struct Sections<'a> {
    pub header: Item<'a>,
    pub delivery_annotations: Item<'a>,
    pub annotations: Item<'a>,
    pub properties: Item<'a>,
    pub application_properties: Item<'a>,
    /// The body's sections and the footer.
    pub body: &'a [u8],
}

fn malformed(what: &str) -> Refusal {
    Condition::DecodeError.because(format!("The message is malformed: {what}."))
}

/// Takes a section's code and its value off `bytes`.
fn take_section<'a>(bytes: &mut &'a [u8]) -> Result<(u8, Item<'a>), Refusal> {
    let (code, value) = Item::take(bytes)
        .and_then(|section| section.composite())
        .ok_or_else(|| malformed("a section is cut short or has no descriptor"))?;
    let has_right_type = match code {
        code::HEADER | code::PROPERTIES | code::SEQUENCE => value.is_list(),
        code::DATA => value.as_binary().is_some(),
        code::VALUE => true,
        code::DELIVERY_ANNOTATIONS..=code::FOOTER => value.is_map(),
        _ => return Err(malformed("a section is of no known kind")),
    };
    if !has_right_type && !value.is_null() {
        return Err(malformed("a section holds the wrong type"));
    }
    if code < code::DATA && !value.is_well_formed() {
        return Err(malformed(&format!(
            "a property is badly encoded, or over {MAX_DEPTH} levels deep"
        )));
    }
    Ok((code, value))
}

impl<'a> Sections<'a> {
    /// Only the body has to be in order: Python writes the delivery annotations last.
    pub fn read(message: &'a [u8]) -> Result<Self, Refusal> {
        let mut others = [None; (code::DATA - code::HEADER) as usize];
        let mut body: Option<Range<usize>> = None;
        let (mut rest, mut previous) = (message, 0);
        while !rest.is_empty() {
            let start = message.len() - rest.len();
            let (code, value) = take_section(&mut rest)?;
            let continues_body = matches!(
                (previous, code),
                (code::DATA, code::DATA)
                    | (code::SEQUENCE, code::SEQUENCE)
                    | (code::DATA..code::FOOTER, code::FOOTER)
            );
            match others.get_mut(usize::from(code - code::HEADER)) {
                Some(other @ None) => *other = Some(value),
                None if body.is_none() || continues_body => {
                    body.get_or_insert(start..start).end = message.len() - rest.len();
                }
                _ => return Err(malformed("it has a section twice, or two bodies")),
            }
            previous = code;
        }
        let [header, delivery_annotations, annotations, properties, application_properties] =
            others.map(|value| value.unwrap_or(Item::NULL));
        Ok(Self {
            header,
            delivery_annotations,
            annotations,
            properties,
            application_properties,
            body: &message[body.unwrap_or_default()],
        })
    }

    /// What an `amqp-value` body holds, or null.
    pub fn value(&self) -> Item<'a> {
        match Item::first(self.body).composite() {
            Some((code::VALUE, value)) => value,
            _ => Item::NULL,
        }
    }

    /// The contents of the `data` sections.
    pub fn data(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.body;
        std::iter::from_fn(move || Item::take(&mut rest)?.composite())
            .filter(|&(code, _)| code == code::DATA)
            .filter_map(|(_, value)| value.as_binary())
    }
}
