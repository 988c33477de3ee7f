//! What a user who publishes metrics somewhere of their own implements and receives.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use servicebus_message::BoxError;

use crate::Operation;
use crate::route::Route;

/// Receives the figures of every operation of a client, to push them somewhere of your own.
///
/// You can rely on the following.
///
/// - `publish` may block. It is never called on a runtime thread, and messages never wait for it.
/// - One client makes one call at a time: collections in the order in which their operations
///   ended, and for each the publishers in the order in which they were added.
/// - When publishers fall behind by more than the queue's capacity (128 unless you set it), the
///   newest collections are dropped, for all publishers alike. Drops are counted and logged.
/// - An error or a panic is logged and costs only that call.
/// - Closing the client does not wait for publishers. Once its processors and calls have ended,
///   they are given what is queued for up to five more seconds, unless the process exits first.
/// - The client never flushes or closes a publisher. Keep an [`Arc`] of it to do that yourself.
///
/// A closure that takes a `&MetricCollection` is a publisher too.
///
/// ```
/// # use servicebus_tracing_glue::{MetricCollection, MetricPublisher};
/// # use servicebus_message::BoxError;
/// use std::net::UdpSocket;
///
/// struct Statsd(UdpSocket);
///
/// impl MetricPublisher for Statsd {
///     fn publish(&self, metrics: &MetricCollection) -> Result<(), BoxError> {
///         let (name, millis) = (metrics.operation(), metrics.duration().as_millis());
///         self.0.send(format!("servicebus.{name}:{millis}|ms").as_bytes())?;
///         Ok(())
///     }
/// }
/// ```
pub trait MetricPublisher: Send + Sync + 'static {
    /// Publishes the figures of one operation.
    fn publish(&self, metrics: &MetricCollection) -> Result<(), BoxError>;
}

impl<F> MetricPublisher for F
where
    F: Fn(&MetricCollection) -> Result<(), BoxError> + Send + Sync + 'static,
{
    fn publish(&self, metrics: &MetricCollection) -> Result<(), BoxError> {
        self(metrics)
    }
}

impl<P: MetricPublisher + ?Sized> MetricPublisher for Arc<P> {
    fn publish(&self, metrics: &MetricCollection) -> Result<(), BoxError> {
        P::publish(self, metrics)
    }
}

/// The figures of one finished operation. It is a copy, which holds on to no message or link.
#[derive(Clone, Debug)]
pub struct MetricCollection {
    pub(crate) operation: Operation,
    pub(crate) namespace: Arc<str>,
    pub(crate) entity_path: Arc<str>,
    pub(crate) ended_at: SystemTime,
    pub(crate) duration: Duration,
    pub(crate) figures: Figures,
    pub(crate) error_type: Option<&'static str>,
}

/// What is known of an operation's messages.
#[derive(Clone, Debug, Default)]
pub(crate) struct Figures {
    pub(crate) message_count: usize,
    pub(crate) delivery_count: Option<u32>,
    pub(crate) lag: Option<Duration>,
    pub(crate) route: Option<Arc<Route>>,
}

impl MetricCollection {
    /// What was done.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The host name of the namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The path of the queue, topic or subscription.
    pub fn entity_path(&self) -> &str {
        &self.entity_path
    }

    /// When the operation ended.
    pub fn ended_at(&self) -> SystemTime {
        self.ended_at
    }

    /// How long it took, with any retries.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// How many messages it sent, fetched, processed, settled or renewed, or tried to.
    pub fn message_count(&self) -> usize {
        self.figures.message_count
    }

    /// For the processing of one message, its delivery count: 1 the first time.
    pub fn delivery_count(&self) -> Option<u32> {
        self.figures.delivery_count
    }

    /// For the processing of one message, the time from its enqueuing to the start of its handler.
    pub fn lag(&self) -> Option<Duration> {
        self.figures.lag
    }

    /// For the processing of one message, the name of the router's route that took it.
    pub fn route(&self) -> Option<&str> {
        self.figures.route.as_deref().map(|route| &*route.name)
    }

    /// The kind of failure, as in the attribute `error.type`, or `None` if it succeeded.
    pub fn error_type(&self) -> Option<&'static str> {
        self.error_type
    }
}
