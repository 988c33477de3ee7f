//! Splitting an encoded message into its sections.

use super::field::{Field, MAX_DEPTH, code};
use crate::condition::{Condition, Refusal};

/// The value of each section before the body, or null, and the rest untouched.
pub(crate) struct Sections<'a> {
    pub header: Field<'a>,
    pub annotations: Field<'a>,
    pub properties: Field<'a>,
    pub application_properties: Field<'a>,
    /// The body's sections and the footer.
    pub body: &'a [u8],
}

impl<'a> Sections<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Result<Self, Refusal> {
        let malformed = |what: &str| {
            Condition::DecodeError.because(format!("The message is malformed: {what}."))
        };
        let mut sections = Self {
            header: Field::NULL,
            annotations: Field::NULL,
            properties: Field::NULL,
            application_properties: Field::NULL,
            body: &[],
        };
        let mut previous = 0;
        while !bytes.is_empty() {
            let from_here = bytes;
            let (code, value) = Field::take(&mut bytes)
                .and_then(Field::composite)
                .ok_or_else(|| malformed("a section is cut short or has no descriptor"))?;
            let repeats = code == previous && matches!(code, code::DATA | code::SEQUENCE);
            if code <= previous && !repeats {
                return Err(malformed("its sections are out of order"));
            }
            let has_right_type = match code {
                code::HEADER | code::PROPERTIES | code::SEQUENCE => value.list().is_some(),
                code::DATA => value.binary().is_some(),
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
            match code {
                code::HEADER => sections.header = value,
                code::MESSAGE_ANNOTATIONS => sections.annotations = value,
                code::PROPERTIES => sections.properties = value,
                code::APPLICATION_PROPERTIES => sections.application_properties = value,
                code::DATA.. if previous < code::DATA => sections.body = from_here,
                _ => {}
            }
            previous = code;
        }
        Ok(sections)
    }

    /// What an `amqp-value` body holds, or null.
    pub fn value(&self) -> Field<'a> {
        match Field::first(self.body).composite() {
            Some((code::VALUE, value)) => value,
            _ => Field::NULL,
        }
    }

    /// The contents of the `data` sections.
    pub fn data(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.body;
        std::iter::from_fn(move || Field::take(&mut rest)?.composite())
            .filter(|&(code, _)| code == code::DATA)
            .filter_map(|(_, value)| value.binary())
    }
}
