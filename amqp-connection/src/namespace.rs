//! A client's one connection, opened on first use and again after each loss.

use std::sync::Arc;
use std::time::Duration;

use servicebus_message::{Entity, Error, ErrorKind};
use tokio_util::sync::CancellationToken;

use crate::auth::{Credential, Issuer, TokenCache};
use crate::connection::{Connection, margin};
use crate::dialer::Dialer;
use crate::tap::closed;
use crate::{ConnectionString, Dialect, Endpoint, HttpAccess, Options, Slot, Transport};

/// The broker that a client talks to. Its connection closes when this is dropped.
pub struct Namespace {
    settings: ConnectionString,
    options: Options,
    credential: Credential,
    dialer: Dialer,
    http: HttpAccess,
    connection: Slot<Connection>,
    closed: CancellationToken,
}

impl Namespace {
    /// Checks the settings, and does no I/O.
    pub fn new(settings: ConnectionString, options: Options) -> Result<Self, Error> {
        let invalid = |text: String| Error::new(ErrorKind::InvalidConfiguration, text);
        let credential = match &options.token_provider {
            Some(provider) => {
                settings.dialect.require_service_bus("token providers")?;
                let cache = TokenCache::new(provider.clone(), options.try_timeout);
                Credential::Provider(Arc::new(cache))
            }
            None => settings.credential.clone().ok_or_else(|| {
                invalid(
                    "there is no credential: give a `token_provider`, or a connection string with \
                     `SharedAccessKeyName` and `SharedAccessKey`, or with `SharedAccessSignature`"
                        .into(),
                )
            })?,
        };
        let transport = options.transport.unwrap_or(settings.transport);
        if transport == Transport::WebSockets {
            settings.dialect.require_service_bus("WebSockets")?;
        }
        let endpoint = match &options.custom_endpoint {
            Some(text) => Endpoint::parse(text)
                .map_err(|fault| invalid(format!("`custom_endpoint` {fault}")))?,
            None => settings.endpoint.clone(),
        };
        let namespace = &settings.endpoint;
        Ok(Self {
            http: HttpAccess::new(namespace, &endpoint, settings.tls, &credential, &options)?,
            dialer: Dialer::new(endpoint, transport, settings.tls, &options)?,
            settings,
            options,
            credential,
            connection: Slot::default(),
            closed: CancellationToken::new(),
        })
    }

    /// The namespace's host name.
    pub fn host(&self) -> &str {
        self.settings.endpoint.host()
    }

    /// The port that is dialled.
    pub fn port(&self) -> u16 {
        self.dialer.port()
    }

    /// The connection string's `EntityPath`.
    pub fn entity_path(&self) -> Option<&str> {
        self.settings.entity_path.as_deref()
    }

    /// The way to its HTTP API.
    pub fn http(&self) -> &HttpAccess {
        &self.http
    }

    /// The kind of broker.
    pub fn dialect(&self) -> Dialect {
        self.settings.dialect
    }

    /// The deadline of one attempt at anything.
    pub fn try_timeout(&self) -> Duration {
        self.options.try_timeout
    }

    /// How long the broker is given for a request, which is less than we wait for its answer.
    pub fn patience(&self) -> Duration {
        self.try_timeout() - margin(self.try_timeout())
    }

    /// Closes the connection for good, and waits a short while for the broker's reply.
    pub async fn close(&self) {
        self.closed.cancel();
        if let Some(connection) = self.connection.current() {
            connection.wire.tap.close();
            connection.wire.tap.stopped().await;
        }
    }

    /// Runs `work` until it ends or the client is closed.
    pub async fn unless_closed<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.closed.cancelled() => Err(closed()),
            result = work => result,
        }
    }

    pub(crate) fn issuer(&self, entity: &Entity) -> Issuer {
        Issuer {
            credential: self.credential.clone(),
            audience: format!("sb://{}/{entity}", self.settings.endpoint),
            lifetime: self.options.token_lifetime,
        }
    }

    pub(crate) async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>, Error> {
        let this = self.clone();
        let open = || async move { this.unless_closed(this.connect()).await };
        let connection = self.connection.get(open).await?;
        if self.closed.is_cancelled() {
            connection.wire.tap.close();
            return Err(closed());
        }
        Ok(connection)
    }

    async fn connect(&self) -> Result<Connection, Error> {
        let hostname = match &self.settings.virtual_host {
            Some(name) => format!("vhost:{name}"),
            None => self.host().to_owned(),
        };
        let sasl = self.credential.sasl_profile();
        let connection = Connection::open(&self.dialer, &hostname, sasl, &self.options).await;
        let connection = connection.map_err(|error| match &self.settings.virtual_host {
            // RabbitMQ refuses one by resetting the socket, which looks like any other fault.
            Some(name) if error.is_transient() => error
                .context(format!("the virtual host {name:?} is unreachable, missing or forbidden")),
            _ => error,
        })?;
        tracing::debug!(namespace = self.host(), "connected");
        Ok(connection)
    }
}
