//! The way to a namespace's HTTP API: the same host, roots, proxy and credential as for AMQP.

use std::time::Duration;

use servicebus_message::{Error, ErrorKind};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::auth::{Keyring, Token};
use crate::dialer::Dialer;
use crate::{Endpoint, Options};

/// A byte stream to the HTTP API, inside TLS where the namespace has that.
pub trait HttpStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> HttpStream for S {}

/// Dials a namespace's HTTP API, and makes its tokens.
pub struct HttpAccess {
    dialer: Dialer,
    origin: String,
    namespace: Endpoint,
    keyring: Keyring,
    token_lifetime: Duration,
}

/// A token for one path.
pub struct HttpToken(Token);

impl HttpAccess {
    /// `dialled` is the namespace, or a custom endpoint that stands for it.
    pub(crate) fn new(
        namespace: &Endpoint,
        dialled: &Endpoint,
        tls: bool,
        keyring: &Keyring,
        options: &Options,
    ) -> Result<Self, Error> {
        let port = dialled.http_port(tls);
        let origin = match (tls, port) {
            (true, 443) => format!("https://{dialled}"),
            (true, _) => format!("https://{dialled}:{port}"),
            (false, _) => format!("http://{dialled}:{port}"),
        };
        Ok(Self {
            dialer: Dialer::for_http(dialled.with_port(port), tls, options)?,
            origin,
            namespace: namespace.clone(),
            keyring: keyring.clone(),
            token_lifetime: options.token_lifetime,
        })
    }

    /// The scheme, host and port of every request.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// The URL by which the namespace knows the entity with this escaped path.
    pub fn url_of(&self, path: &str) -> String {
        format!("https://{}/{path}", self.namespace)
    }

    /// Opens a connection. It has no deadline of its own.
    pub async fn dial(&self) -> Result<Box<dyn HttpStream>, Error> {
        let (reader, writer) = self.dialer.dial().await?;
        Ok(Box::new(tokio::io::join(reader, writer)))
    }

    /// A token for the entity with this escaped path.
    pub async fn token(&self, path: &str) -> Result<HttpToken, Error> {
        let token = self.keyring.current().token(&self.url_of(path), self.token_lifetime).await?;
        let missing =
            || Error::new(ErrorKind::Unsupported, "administration needs a key or a token");
        token.map(HttpToken).ok_or_else(missing)
    }

    /// Makes sure that a token which was refused is not offered again.
    pub fn refused(&self, token: &HttpToken) {
        self.keyring.current().refused(&token.0);
    }
}

impl HttpToken {
    /// The value of an `Authorization` header.
    pub fn header(&self) -> String {
        match self.0.text.reveal() {
            signature if signature.starts_with("SharedAccessSignature ") => signature.to_owned(),
            bearer => format!("Bearer {bearer}"),
        }
    }
}
