//! The client's end of a connection, from the broker's Open on.
//!
//! A [`Connection`] owns every session, link, delivery and deadline. Its driver passes in bytes
//! and the time, and takes out bytes, [`Event`]s and the next deadline:
//!
//! | When | Call |
//! |---|---|
//! | Bytes have arrived | [`handle_input`](Connection::handle_input) |
//! | [`has_output`](Connection::has_output) | [`poll_transmit`](Connection::poll_transmit), and [`handle_sent`](Connection::handle_sent) once they are written |
//! | [`poll_timeout`](Connection::poll_timeout) has come | [`handle_timeout`](Connection::handle_timeout) |
//! | After any call | [`poll_event`](Connection::poll_event) until there is none |
//!
//! Every [`Ticket`] that is passed in comes out in exactly one [`Event::Answered`], and every
//! link in exactly one [`Event::Ended`].

mod connection;
mod event;
mod input;
mod link;
mod links;
mod negotiation;
mod output;
mod receiver;
mod sender;
mod session;
mod settlements;
mod state;
mod waits;

pub use connection::{Connection, GRACE, Timeouts};
pub use event::{Answer, Attached, Cause, Delivery, Event, Failure, LinkId, Refusal, Ticket};
pub use negotiation::{LinkKind, LinkPlan, SESSION_FILTER, SettleMode, declare, discharge};
pub use sender::{OutgoingDelivery, Payload};
pub use session::{CHANNEL_MAX, Placement, SessionId};
pub use state::DeliveryState;
