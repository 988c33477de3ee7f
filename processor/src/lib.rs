//! Run async handlers over Azure Service Bus queues, subscriptions and sessions.

mod client;

pub use client::{
    AccessToken, ClientBuilder, MessageBatch, Receiver, Sender, ServiceBusClient, SessionReceiver,
    TokenProvider, Transport,
};
pub use servicebus_message::{
    Body, BoxError, Entity, Error, ErrorKind, Message, MessageState, Properties, ReceivedMessage,
    Value,
};
pub use servicebus_settlement::{AbandonOptions, DeadLetterOptions, DeferOptions, ReceiveMode};

/// Trace context and metric publishers.
pub mod telemetry {
    pub use servicebus_tracing_glue::{
        InTrace, MetricCollection, MetricPublisher, Operation, TraceContext, in_current_trace,
    };
}
