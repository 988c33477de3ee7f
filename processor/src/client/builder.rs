//! A client's options.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::global::ObjectSafeTracerProvider;
use opentelemetry::metrics::MeterProvider;
use servicebus_amqp_connection::{ConnectionString, Namespace, Options, TokenProvider, Transport};
use servicebus_message::{Error, ErrorKind};
use servicebus_tracing_glue::{DEFAULT_QUEUE_CAPACITY, MetricPublisher, Providers, Telemetry};

use super::ServiceBusClient;
use super::retry::{LONGEST_PAUSE, Retrier};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_QUEUE_CAPACITY: usize = 1 << 20;

/// Builds a [`ServiceBusClient`]. It needs a [`connection_string`](Self::connection_string), or a
/// [`namespace`](Self::namespace) and a [`token_provider`](Self::token_provider).
///
/// ```
/// use std::time::Duration;
/// use servicebus_processor::{Error, ServiceBusClient};
///
/// fn impatient_client(connection_string: &str) -> Result<ServiceBusClient, Error> {
///     ServiceBusClient::builder()
///         .connection_string(connection_string)
///         .try_timeout(Duration::from_secs(10))
///         .max_retries(1)
///         .build()
/// }
/// ```
#[must_use]
pub struct ClientBuilder {
    settings: Option<Result<ConnectionString, Error>>,
    options: Options,
    max_retries: u32,
    retry_delay: Duration,
    publishers: Vec<Arc<dyn MetricPublisher>>,
    metric_queue_capacity: usize,
    providers: Providers,
}

impl Default for ClientBuilder {
    fn default() -> Self {
        Self {
            settings: None,
            options: Options::default(),
            max_retries: 3,
            retry_delay: Duration::from_millis(800),
            publishers: Vec::new(),
            metric_queue_capacity: DEFAULT_QUEUE_CAPACITY,
            providers: Providers::default(),
        }
    }
}

impl ClientBuilder {
    /// A Service Bus connection string, or an `amqp://` or `amqps://` URL of a RabbitMQ 4 broker.
    ///
    /// Quotes, blanks and the `NAME=` of a line from a `.env` file are ignored. An error names the
    /// key that is wrong, and never shows a value.
    ///
    /// Keys may come in any order and case, `HostName` is an alias of `Endpoint`, and the keys of
    /// other SDKs are skipped. The limit is 16 KiB. An endpoint with port 443, as Azure prints a
    /// new namespace's, means port 5671 for AMQP.
    ///
    /// A plain AMQP broker gets a batch as single messages. A retry repeats only those that it did
    /// not take, which can change their order. It also refuses changes of properties on an abandon,
    /// and properties that are time spans, date-time offsets or URIs.
    pub fn connection_string(mut self, connection_string: &str) -> Self {
        self.settings = Some(ConnectionString::parse(connection_string));
        self
    }

    /// The namespace's host name, such as `contoso.servicebus.windows.net`, in place of a
    /// connection string.
    pub fn namespace(mut self, host: &str) -> Self {
        self.settings = Some(ConnectionString::of_namespace(host));
        self
    }

    /// Where tokens come from. It takes the place of any key in the connection string.
    ///
    /// With `UseDevelopmentEmulator=true`, which turns TLS off, the broker has to be on loopback.
    ///
    /// One token serves all of the client's entities, and the next is fetched at half its life. If
    /// the provider fails, panics, hangs or gives an expired token, the client keeps the current
    /// one and asks again with back-off.
    pub fn token_provider(mut self, provider: impl TokenProvider) -> Self {
        self.options.token_provider = Some(Arc::new(provider));
        self
    }

    /// TCP or WebSockets. The default is the connection string's `TransportType`, or else TCP.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.options.transport = Some(transport);
        self
    }

    /// A `host` or `host:port` to dial instead of the namespace, such as a gateway.
    ///
    /// The certificate has to be valid for this host. Tokens still name the namespace.
    pub fn custom_endpoint(mut self, endpoint: impl Into<String>) -> Self {
        self.options.custom_endpoint = Some(endpoint.into());
        self
    }

    /// An HTTP proxy, as `http://host:port` or `http://user:password@host:port`.
    ///
    /// [WebSockets](Transport::WebSockets) and administration go through it, by `CONNECT` and with
    /// Basic credentials. AMQP over TCP does not. No proxy is taken from the environment.
    ///
    /// Percent-encode any `/`, `?` or `#` in the password. A proxy that speaks TLS or SOCKS is not
    /// supported. Its 408, 429 or 5xx is transient, and any other refusal is not.
    pub fn proxy(mut self, url: impl Into<String>) -> Self {
        self.options.proxy = Some(url.into());
        self
    }

    /// Trusts the certificates in a PEM file's content, beside the platform's and any added before.
    ///
    /// TLS 1.2 or 1.3 is spoken through the process's default rustls provider if it has one, and
    /// else ring.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.options.root_certificates.push(pem.into());
        self
    }

    /// Says that the RabbitMQ queues which this client receives from have a dead-letter exchange.
    ///
    /// RabbitMQ drops a dead letter where there is none, and AMQP has no way to ask. So without this, a
    /// dead-lettering fails as [`Unsupported`](ErrorKind::Unsupported), and the message stays
    /// unacknowledged until its processor or receiver closes. Other brokers ignore it.
    ///
    /// A quorum queue without such an exchange also drops a message at its own delivery limit, which
    /// no client can prevent.
    pub fn has_dead_letter_exchange(mut self) -> Self {
        self.options.has_dead_letter_exchange = true;
        self
    }

    /// How long to wait for each answer of the broker: 60 s by default, from 10 ms to a day.
    ///
    /// It does not bound a whole call, which may connect, attach and retry. It starts again
    /// whenever the link gets through something ahead of the request, so a long line of sends that
    /// moves never times out. A link that stays silent for so long is replaced.
    pub fn try_timeout(mut self, timeout: Duration) -> Self {
        self.options.try_timeout = timeout;
        self
    }

    /// How often a sender or receiver tries again after a transient failure. The default is 3.
    ///
    /// A processor is not bound by this: it never stops trying to receive.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = retries;
        self
    }

    /// The first pause between retries: 800 ms by default, a minute at most. Pauses double, with
    /// jitter, up to a minute. The first retry after a lost connection does not wait.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.retry_delay = delay;
        self
    }

    /// How long the broker may be silent before the connection counts as dead: 90 s by default,
    /// from 100 ms to a day.
    ///
    /// The broker is asked for a heartbeat within two thirds of it. Azure refuses a connection that
    /// asks for them too often, and the error then gives its minimum.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.idle_timeout = timeout;
        self
    }

    /// How long the tokens signed with a shared access key last: an hour by default, from a second
    /// to a day. Each is replaced when half of that has passed.
    pub fn token_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.token_lifetime = lifetime;
        self
    }

    /// Records this client's metrics with an OpenTelemetry `MeterProvider`, in place of the global one.
    pub fn meter_provider(mut self, provider: impl MeterProvider + Send + Sync + 'static) -> Self {
        self.providers.meter = Some(Arc::new(provider));
        self
    }

    /// Makes this client's spans with an OpenTelemetry `TracerProvider`, in place of the global one.
    ///
    /// A span that a `tracing-opentelemetry` layer sees goes to that layer instead, so that the
    /// handler's own `tracing` spans nest under it.
    pub fn tracer_provider(
        mut self,
        provider: impl ObjectSafeTracerProvider + Send + Sync + 'static,
    ) -> Self {
        self.providers.tracer = Some(Arc::new(provider));
        self
    }

    /// Adds a publisher of each operation's figures. Publishers are called in the order added.
    pub fn metric_publisher(mut self, publisher: impl MetricPublisher) -> Self {
        self.publishers.push(Arc::new(publisher));
        self
    }

    /// How many metric collections may wait for the publishers: 128 by default, from 1 to 2^20.
    pub fn metric_queue_capacity(mut self, capacity: usize) -> Self {
        self.metric_queue_capacity = capacity;
        self
    }

    #[cfg(feature = "test-bus")]
    pub(crate) fn in_memory(
        mut self,
        dial: Arc<dyn Fn() -> std::io::Result<tokio::io::DuplexStream> + Send + Sync>,
    ) -> Self {
        self.options.in_memory = Some(dial);
        self
    }

    /// Checks the options, naming one that is wrong. It does not connect, and needs no runtime.
    ///
    /// Install OpenTelemetry's global providers first: the client binds them now.
    pub fn build(self) -> Result<ServiceBusClient, Error> {
        let (options, capacity) = (self.options, self.metric_queue_capacity);
        check("try_timeout", options.try_timeout, Duration::from_millis(10)..=DAY)?;
        check("idle_timeout", options.idle_timeout, Duration::from_millis(100)..=DAY)?;
        check("token_lifetime", options.token_lifetime, Duration::from_secs(1)..=DAY)?;
        check("retry_delay", self.retry_delay, Duration::ZERO..=LONGEST_PAUSE)?;
        check("metric_queue_capacity", capacity, 1..=MAX_QUEUE_CAPACITY)?;
        let settings = self.settings.ok_or_else(|| {
            let text = "a client needs a `connection_string` or a `namespace`";
            Error::new(ErrorKind::InvalidConfiguration, text)
        })??;
        let namespace = Arc::new(Namespace::new(settings, options)?);
        Ok(ServiceBusClient {
            telemetry: Telemetry::with_providers(
                namespace.host(),
                namespace.port(),
                self.publishers,
                capacity,
                self.providers,
            ),
            retry: Retrier::new(namespace.clone(), self.max_retries, self.retry_delay),
            namespace,
        })
    }
}

fn check<T: PartialOrd + fmt::Debug>(
    option: &str,
    value: T,
    allowed: RangeInclusive<T>,
) -> Result<(), Error> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    let text = format!("`{option}` is {value:?}, and has to be from {least:?} to {most:?}");
    Err(Error::new(ErrorKind::InvalidConfiguration, text))
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").finish_non_exhaustive()
    }
}
