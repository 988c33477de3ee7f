//! Tests of messages, their encoding, entity paths and errors.

#[cfg(feature = "atom")]
mod atom;
mod codec;
mod entities;
mod errors;
mod received;
mod sending;
mod values;
