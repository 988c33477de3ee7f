//! Keeps a handler's outputs out of logs.
//!
//! To share a round trip with the commit they are written into the statement's text, which sqlx logs
//! if it is slow, and PostgreSQL if it fails. So they are masked with a random key, which reaches
//! the database when the transaction begins, and is stored beside them.

use chacha20::ChaCha20Rng;
use chacha20::rand_core::{Rng, SeedableRng};
use servicebus_processor::Uuid;

use crate::digest::digest;

pub(crate) struct Mask(Vec<u8>);

impl Mask {
    pub(super) fn new() -> Self {
        Self(Uuid::new_v4().into())
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Masks the effects of one row, or unmasks them. `row` is its origin, or for a state its session.
    pub(crate) fn apply(&self, row: &[u8], mut effects: Vec<u8>) -> Vec<u8> {
        let mut stream = vec![0; effects.len()];
        ChaCha20Rng::from_seed(digest(&[&self.0, row])).fill_bytes(&mut stream);
        effects.iter_mut().zip(stream).for_each(|(byte, mask)| *byte ^= mask);
        effects
    }
}

impl From<Vec<u8>> for Mask {
    fn from(stored: Vec<u8>) -> Self {
        Self(stored)
    }
}
