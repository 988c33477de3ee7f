//! Run async handlers over Azure Service Bus queues, subscriptions and sessions.
//!
//! A [`ServiceBusClient`] owns the connection. Its [`processor`](ServiceBusClient::processor) and
//! [`session_processor`](ServiceBusClient::session_processor) build a [`ProcessorAsyncClient`], which
//! takes care of credit, locks, settlement, recovery and shutdown. Delivery is at least once.
//!
//! ```no_run
//! use servicebus_processor::{BoxError, Entity, Message, ServiceBusClient};
//! # #[derive(serde::Deserialize)]
//! # struct Order;
//! # async fn bill(_: Order) -> Result<u32, std::io::Error> { Ok(0) }
//!
//! # async fn serve(connection_string: String, shutdown_signal: impl Future) -> Result<(), BoxError> {
//! let client = ServiceBusClient::from_connection_string(&connection_string)?;
//! let invoices = client.sender("invoices");
//!
//! let processor = client
//!     .processor(Entity::queue("orders"))
//!     .max_concurrent_calls(16)
//!     .process_message(move |context| async move {
//!         let order: Order = context.message().json()?;
//!         invoices.send(Message::json(&bill(order).await?)?).await?;
//!         Ok(())
//!     })
//!     .process_error(|error| async move {
//!         eprintln!("{error}");
//!         Ok(())
//!     })
//!     .build()?;
//!
//! let report = processor.run_until(shutdown_signal).await?;
//! # Ok(())
//! # }
//! ```
//!
//! The feature `admin` adds a client that [manages entities](admin), `entra` takes tokens from any
//! `azure_core` credential, `websockets` adds AMQP over WebSockets, and `test-bus` a broker for
//! [tests](testing) in virtual time. Nothing here has been run against Azure itself.

pub mod admin;
mod builder;
mod client;
mod config;
mod control;
mod delivery;
mod handler;
mod health;
mod host;
mod job;
mod lifecycle;
mod receive;
mod send;
mod supervisor;
pub mod testing;
mod transaction;
pub mod unit_of_work;

pub use async_trait::async_trait;
pub use builder::ProcessorBuilder;
pub use bytes::Bytes;
pub use client::{ClientBuilder, ServiceBusClient};
pub use config::{CircuitBreaker, ProcessorOptions};
pub use control::{ErrorContext, ErrorSource, ProcessorAsyncClient};
pub use handler::{
    HandlerService, MessageContext, MessageHandler, RouteHandler, Router, SessionContext,
};
pub use health::{Health, HealthState, ParkedMessage};
pub use host::{
    Host, HostHealth, HostReport, Hosted, HostedRelay, ProcessorHealth, RelayHealth,
    shutdown_signal,
};
pub use lifecycle::CloseReport;
pub use receive::{Receiver, SessionReceiver};
pub use send::{MessageBatch, Sender};
pub use servicebus_amqp_connection::{AccessToken, TokenProvider, Transport};
pub use servicebus_message::{
    Body, BoxError, Entity, Error, ErrorKind, Message, MessageState, Properties, ReceivedMessage,
    Value,
};
pub use servicebus_settlement::{
    AbandonOptions, DeadLetterOptions, DeferOptions, Failure, ReceiveMode, RetryPolicy,
};
pub use transaction::Transaction;
pub use uuid::Uuid;

/// Trace context and metric publishers.
pub mod telemetry {
    pub use servicebus_tracing_glue::{
        InTrace, MetricCollection, MetricPublisher, Operation, TraceContext, in_current_trace,
    };
}
