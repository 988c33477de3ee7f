//! A namespace's client: its connection, its options, and how its calls try again.

mod builder;
#[cfg(feature = "entra")]
mod entra;
mod pace;
pub(crate) mod partitions;
pub(crate) mod retry;

use std::fmt;
use std::sync::Arc;

use servicebus_amqp_connection::{ConnectionString, Namespace, Node};
use servicebus_message::{Entity, Error};
use servicebus_tracing_glue::Telemetry;

pub use builder::ClientBuilder;

use self::retry::Retrier;

/// A namespace, and the one connection that its processors, senders and receivers share.
///
/// It connects on first use, and again after each loss. Clones share the connection, which closes
/// with [`close`](Self::close), or once the client and all that it made have been dropped. Service Bus
/// allows 1,000 entities on a connection, so further ones go on another.
#[derive(Clone)]
pub struct ServiceBusClient {
    pub(crate) namespace: Arc<Namespace>,
    pub(crate) telemetry: Telemetry,
    pub(crate) retry: Retrier,
}

impl ServiceBusClient {
    /// A client with the default options. See [`ClientBuilder::connection_string`].
    pub fn from_connection_string(connection_string: &str) -> Result<Self, Error> {
        Self::builder().connection_string(connection_string).build()
    }

    /// A client with options of your own, or with a [`TokenProvider`](crate::TokenProvider).
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }

    /// The namespace's host name, such as `contoso.servicebus.windows.net`.
    pub fn namespace(&self) -> &str {
        self.namespace.host()
    }

    /// The queue or topic that the connection string is limited to, if it has an `EntityPath`.
    pub fn entity_path(&self) -> Option<&str> {
        self.namespace.entity_path()
    }

    /// Goes over to the key or signature of another connection string for the same namespace.
    ///
    /// No link is closed and no call fails. Each entity in use gets a new token at once, in the
    /// background; if the broker refuses it, that is logged and the old one serves while it lasts.
    /// The same key again costs nothing, so a watcher may pass on whatever it reads.
    ///
    /// It fails, and changes nothing, if the text is malformed, has no key, or is for another
    /// namespace or `EntityPath`, or if the client has a [`TokenProvider`](crate::TokenProvider).
    pub fn rotate_key(&self, connection_string: &str) -> Result<(), Error> {
        self.namespace.rotate_key(ConnectionString::parse(connection_string)?)
    }

    /// How many metric collections no publisher got, because their queue was full or closed.
    pub fn dropped_metric_collections(&self) -> u64 {
        self.telemetry.dropped_collections()
    }

    /// How often the broker has told one of its senders or receivers that it is busy.
    pub fn busy_answers(&self) -> u64 {
        self.retry.busy_answers()
    }

    /// The meter that records this client's metrics, for instruments that belong beside them.
    pub fn meter(&self) -> opentelemetry::metrics::Meter {
        self.telemetry.meter()
    }

    /// Closes the connection for good, within two seconds. Close processors first, so that they drain.
    ///
    /// Later calls on this client's senders and receivers fail with [`Closed`](crate::ErrorKind::Closed).
    pub async fn close(&self) {
        self.namespace.close().await;
        self.telemetry.close();
    }

    pub(crate) fn node(&self, entity: &Entity) -> Result<Arc<Node>, Error> {
        Node::new(self.namespace.clone(), entity)
    }

    /// The same client on a connection of its own, whose transactions go through `via`.
    pub(crate) fn transactional(&self, via: &Entity) -> Result<Self, Error> {
        let (namespace, retry) = (self.namespace.transactional(via)?, self.retry.towards(via));
        Ok(Self { namespace, retry, ..self.clone() })
    }

    pub(crate) fn is_transactional(&self) -> bool {
        self.namespace.via().is_some()
    }
}

impl fmt::Debug for ServiceBusClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServiceBusClient")
            .field("namespace", &self.namespace())
            .finish_non_exhaustive()
    }
}
