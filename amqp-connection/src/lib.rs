//! The AMQP connection of `servicebus-processor`, which re-exports what its users need.
//!
//! ```text
//! Namespace ─► Connection ─► tap ─► TCP, TLS or a WebSocket
//!     ▲                      ▲ └─► fe2o3, which negotiates
//! Node (one entity) ─► Link ─┘
//! ```
//!
//! Connections, tokens and request links each sit in a [`Slot`], so they open on first use, and
//! concurrent users share one attempt to open them again.

mod auth;
mod config;
mod connection;
mod dialect;
mod dialer;
mod frame;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod http;
mod link;
mod namespace;
mod node;
mod request;
mod slot;
mod tap;
#[cfg(feature = "websockets")]
mod websocket;

pub use auth::{AccessToken, TokenProvider};
pub use config::{ConnectionString, Endpoint, Options, Transport};
pub use dialect::Dialect;
pub use http::{HttpAccess, HttpStream, HttpToken};
pub use link::{
    Attached, DeliveryState, Event, Events, Link, Plan, SESSION_FILTER, Settling, Transfer,
};
pub use namespace::Namespace;
pub use node::Node;
pub use slot::{Live, Slot};
