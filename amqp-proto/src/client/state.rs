//! The states of a delivery: the ones that we ask for, and the broker's answers.

use std::borrow::Cow;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::Refusal;
use crate::Value;
use crate::codec::{Item, encoded};
use crate::frame::{
    self, Composite, Declared, Disposition, Field, Modified, Rejected, Symbol, TransactionalState,
    code,
};

/// By delivery id. Credit bounds its size, so it needs no hash that withstands chosen keys.
pub(super) type ById<T> = FxHashMap<u32, T>;

const ACCEPTED: &[u8] = &[0x00, 0x53, code::ACCEPTED, 0x45];
const RELEASED: &[u8] = &[0x00, 0x53, code::RELEASED, 0x45];

/// An outcome to ask for, encoded.
#[derive(Clone, Debug)]
pub struct DeliveryState {
    /// The outcome's own code, in a transaction too.
    pub(super) code: u8,
    pub(super) is_transactional: bool,
    pub(super) encoded: Cow<'static, [u8]>,
}

impl DeliveryState {
    /// `accepted`.
    pub const ACCEPTED: Self = Self::new(code::ACCEPTED, Cow::Borrowed(ACCEPTED));

    /// `released`.
    pub const RELEASED: Self = Self::new(code::RELEASED, Cow::Borrowed(RELEASED));

    /// `modified`. A flag that is not set is left out, as Microsoft's SDKs leave it out.
    pub fn modified(failed: bool, undeliverable_here: bool, annotations: Value) -> Self {
        let annotations = encoded(|writer| _ = writer.value(&annotations));
        let modified = Modified {
            delivery_failed: failed.then_some(true),
            undeliverable_here: undeliverable_here.then_some(true),
            message_annotations: Item::first(&annotations),
        };
        Self::new(code::MODIFIED, modified.to_bytes().into())
    }

    /// `rejected`, with an error.
    pub fn rejected(condition: &str, info: Value) -> Self {
        let info = encoded(|writer| _ = writer.value(&info));
        let (condition, info) = (Some(Symbol(condition)), Item::first(&info));
        let error = Some(frame::Error { condition, description: None, info });
        Self::new(code::REJECTED, Rejected { error }.to_bytes().into())
    }

    /// The same outcome, to take effect when the transaction commits.
    #[must_use]
    pub fn in_transaction(self, txn_id: &[u8]) -> Self {
        let state = TransactionalState { txn_id, outcome: Item::first(&self.encoded) };
        Self { code: self.code, is_transactional: true, encoded: state.to_bytes().into() }
    }

    pub(super) fn is_plain_accept(&self) -> bool {
        self.code == code::ACCEPTED && !self.is_transactional
    }

    const fn new(code: u8, encoded: Cow<'static, [u8]>) -> Self {
        Self { code, is_transactional: false, encoded }
    }
}

/// The state that the broker gives a delivery.
#[derive(Clone, Default)]
pub(super) struct PeerState {
    /// The outcome's code, taken out of its transaction.
    pub(super) code: Option<u8>,
    pub(super) is_transactional: bool,
    /// A dead-lettering that worked is answered `rejected` too, so only an error shows a refusal.
    pub(super) refusal: Option<Box<Refusal>>,
    pub(super) declared: Option<Bytes>,
}

impl PeerState {
    fn read(state: Item<'_>) -> Self {
        if state.raw() == ACCEPTED {
            return Self { code: Some(code::ACCEPTED), ..Self::default() };
        }
        let transactional = TransactionalState::read(state);
        let outcome = transactional.map_or(state, |state| state.outcome);
        let error = Rejected::read(outcome).and_then(|rejected| rejected.error);
        Self {
            code: outcome.composite().map(|(code, _)| code).filter(|code| *code != code::RECEIVED),
            is_transactional: transactional.is_some(),
            refusal: error.map(|error| Box::new(error.into())),
            declared: Declared::read(outcome).map(|it| Bytes::copy_from_slice(it.txn_id)),
        }
    }
}

/// The broker's word on a range of deliveries.
pub(super) struct Report {
    first: u32,
    /// How many ids follow the first. Ids wrap around.
    more: u32,
    pub(super) settled: bool,
    pub(super) state: PeerState,
}

impl Report {
    pub(super) fn of(disposition: &Disposition<'_>) -> Self {
        let Disposition { first, last, settled, state, .. } = *disposition;
        let more = last.map_or(0, |last| last.wrapping_sub(first));
        Self { first, more, settled, state: PeerState::read(state) }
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
