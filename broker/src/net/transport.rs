//! What lies between TCP and AMQP: TLS, WebSockets, both or neither.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::error::Error;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

#[derive(Clone, Default)]
pub(crate) struct Transport {
    pub tls: Option<TlsAcceptor>,
    pub websockets: bool,
}

impl Transport {
    pub(super) async fn accept<'a>(
        &self,
        tcp: &'a mut impl Stream,
    ) -> io::Result<Box<dyn Stream + 'a>> {
        let stream: Box<dyn Stream> = match &self.tls {
            Some(acceptor) => Box::new(acceptor.accept(tcp).await?),
            None => Box::new(tcp),
        };
        #[cfg(feature = "websockets")]
        if self.websockets {
            return Ok(Box::new(super::websocket::accept(stream).await?));
        }
        Ok(stream)
    }
}

pub(crate) fn tls_acceptor(certificates: &[u8], key: &[u8]) -> Result<TlsAcceptor, Error> {
    let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| Error::config("the TLS certificate is not in PEM form"))?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| Error::config("the TLS key is not a private key in PEM form"))?;
    // Ring has no post-quantum key exchange, which a broker for tests can do without.
    #[allow(deprecated)]
    let provider = Arc::new(crypto::ring::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map(|config| TlsAcceptor::from(Arc::new(config)))
        .map_err(|error| {
            Error::config(format!("the TLS certificate and key are unusable: {error}"))
        })
}
