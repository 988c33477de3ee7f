//! The states of a delivery: the ones that we ask for, and the broker's answers.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use servicebus_message::{Error, Value, codec};

use super::unknown_if_late;
use crate::frame::{Fields, code, composite};

/// By delivery id. Credit bounds its size, so it needs no hash that withstands chosen keys.
pub(super) type ById<T> = FxHashMap<u32, T>;

const ACCEPTED: &[u8] = &[0x00, 0x53, code::ACCEPTED, 0x45];
const RELEASED: &[u8] = &[0x00, 0x53, code::RELEASED, 0x45];

/// An AMQP outcome, encoded.
#[derive(Clone, Debug)]
pub struct DeliveryState {
    pub(super) code: u8,
    pub(super) encoded: Cow<'static, [u8]>,
}

impl DeliveryState {
    /// `accepted`.
    pub const ACCEPTED: Self = Self { code: code::ACCEPTED, encoded: Cow::Borrowed(ACCEPTED) };

    /// `released`.
    pub const RELEASED: Self = Self { code: code::RELEASED, encoded: Cow::Borrowed(RELEASED) };

    /// `modified`. A flag that is not set is left out, as Microsoft's SDKs leave it out.
    pub fn modified(failed: bool, undeliverable_here: bool, annotations: Value) -> Self {
        let flag = |set: bool| set.then_some(true).into();
        Self::new(code::MODIFIED, vec![flag(failed), flag(undeliverable_here), annotations])
    }

    /// `rejected`, with an error.
    pub fn rejected(condition: &str, info: Value) -> Self {
        let error = vec![Value::Symbol(condition.into()), Value::Null, info];
        Self::new(code::REJECTED, vec![composite(code::ERROR, error)])
    }

    fn new(code: u8, fields: Vec<Value>) -> Self {
        let mut encoded = Vec::new();
        codec::encode(&composite(code, fields), &mut encoded);
        let encoded = encoded.into();
        Self { code, encoded }
    }
}

/// The broker's settlement of a range of deliveries.
pub(super) struct Settlement {
    first: u32,
    /// How many ids follow the first. Ids wrap around.
    more: u32,
    pub(super) answer: Answer,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub(super) code: Option<u8>,
    /// A dead-lettering that worked is answered `rejected` too, so only an error shows a refusal.
    pub(super) refusal: Option<Error>,
}

impl Settlement {
    pub(super) fn of(disposition: &Fields<'_>) -> Result<Self, Error> {
        let first: u32 = disposition.required(1)?;
        let last = disposition.number(2).unwrap_or(first);
        let state = disposition.composite(4);
        let rejected = state.as_ref().filter(|state| state.code == code::REJECTED);
        Ok(Self {
            first,
            more: last.wrapping_sub(first),
            answer: Answer {
                code: state.as_ref().map(|state| state.code),
                refusal: rejected.and_then(|rejected| rejected.error(0)).map(unknown_if_late),
            },
        })
    }

    /// The ids that may be in `unsettled`, at a cost that a range of billions does not raise.
    pub(super) fn ids_among<T>(&self, unsettled: &ById<T>) -> impl Iterator<Item = u32> + use<T> {
        let Self { first, more, .. } = *self;
        let (offsets, found) = if (more as usize) < unsettled.len() {
            (0..more + 1, Vec::new())
        } else {
            let in_range = |id: &u32| id.wrapping_sub(first) <= more;
            (0..0, unsettled.keys().copied().filter(in_range).collect())
        };
        offsets.map(move |offset| first.wrapping_add(offset)).chain(found)
    }
}
