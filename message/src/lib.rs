//! Service Bus messages, their AMQP encoding, entity paths and the error type. No I/O.
//!
//! This is an inner crate of `servicebus-processor`, which re-exports what its users need.

mod back_off;
mod body;
pub mod clock;
pub mod codec;
mod confirmation;
mod data_contract;
mod entity;
mod error;
mod message;
pub mod names;
pub mod partition;
mod properties;
mod received;
mod redact;

pub use back_off::BackOff;
pub use body::Body;
pub use confirmation::Confirmation;
pub use entity::{Address, Entity};
pub use error::{BoxError, Error, ErrorKind, SessionMismatch};
pub use message::{Message, copies};
pub use properties::Properties;
pub use received::{MessageState, ReceivedMessage};
pub use redact::{invalid_json, redacted};
pub use servicebus_amqp_proto::{Value, time};
