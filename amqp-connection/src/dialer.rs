//! Opens the byte stream of a connection: TCP, then a proxy's tunnel, then TLS, then a WebSocket.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use servicebus_amqp_proto::frame::MAX_FRAME_SIZE;
use servicebus_message::{Error, ErrorKind};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

use crate::config::DialInMemory;
use crate::proxy::Proxy;
use crate::{Endpoint, Options, Transport};

pub(crate) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(crate) struct Dialer {
    endpoint: Endpoint,
    port: u16,
    transport: Transport,
    tls: Option<Tls>,
    route: Route,
    in_memory: Option<DialInMemory>,
}

enum Route {
    Direct,
    Through(Proxy),
    /// There is a proxy, which carries only what begins as HTTP.
    Past(Proxy),
}

struct Tls {
    extra_roots: RootCertStore,
    connector: OnceCell<TlsConnector>,
}

impl Dialer {
    /// For the HTTP API, at the port that `endpoint` names.
    pub(crate) fn for_http(
        endpoint: Endpoint,
        tls: bool,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut dialer = Self::new(endpoint, Transport::Tcp, tls, options)?;
        if let Route::Past(proxy) = dialer.route {
            dialer.route = Route::Through(proxy);
        }
        Ok(dialer)
    }

    pub(crate) fn new(
        endpoint: Endpoint,
        transport: Transport,
        tls: bool,
        options: &Options,
    ) -> Result<Self, Error> {
        if transport == Transport::WebSockets && !cfg!(feature = "websockets") {
            let text =
                "AMQP over WebSockets needs the `websockets` feature of servicebus-processor";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let extra_roots = parse_roots(&options.root_certificates)?;
        let route = match options.proxy.as_deref().map(Proxy::parse).transpose()? {
            None => Route::Direct,
            Some(proxy) if transport == Transport::WebSockets => Route::Through(proxy),
            Some(proxy) => Route::Past(proxy),
        };
        if !tls && options.in_memory.is_none() {
            check_plain_text(&endpoint, &route, options)?;
        }
        Ok(Self {
            port: endpoint.port_or_default(transport, tls),
            endpoint,
            transport,
            tls: tls.then(|| Tls { extra_roots, connector: OnceCell::new() }),
            route,
            in_memory: options.in_memory.clone(),
        })
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    fn address(&self) -> String {
        format!("{}:{}", self.endpoint, self.port)
    }

    pub(crate) async fn dial(&self) -> Result<(Reader, Writer), Error> {
        if let Some(dial) = &self.in_memory {
            return self.secure(dial().map_err(|cause| self.unreachable(cause))?).await;
        }
        let socket = if let Route::Through(proxy) = &self.route {
            proxy.tunnel(&self.address()).await.map_err(|cause| self.failed(cause))?
        } else {
            let socket = TcpStream::connect((self.endpoint.host(), self.port)).await;
            socket.map_err(|cause| self.unreachable(cause))?
        };
        socket.set_nodelay(true).map_err(|cause| self.unreachable(cause))?;
        self.secure(socket).await
    }

    async fn secure<S>(&self, socket: S) -> Result<(Reader, Writer), Error>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let Some(tls) = &self.tls else {
            return self.carry(socket).await;
        };
        let name = ServerName::try_from(self.endpoint.host().to_owned());
        let name = name.map_err(|cause| self.untrusted(cause))?;
        let connector = tls.connector.get_or_try_init(|| connector(tls.extra_roots.clone()));
        let connector = connector.await.map_err(|cause| self.unreachable(cause))?;
        // On its own, rustls asks the socket for 4 KiB at a time.
        let stream =
            connector.connect(name, BufReader::with_capacity(MAX_FRAME_SIZE, socket)).await;
        self.carry(stream.map_err(|cause| self.handshake_failed(&cause))?).await
    }

    async fn carry<S>(&self, stream: S) -> Result<(Reader, Writer), Error>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        match self.transport {
            #[cfg(feature = "websockets")]
            Transport::WebSockets => {
                let upgraded = crate::websocket::upgrade(stream, &self.address()).await;
                upgraded.map_err(|cause| self.unreachable(cause))
            }
            _ => {
                let (reader, writer) = tokio::io::split(stream);
                Ok((Box::new(reader), Box::new(writer)))
            }
        }
    }

    fn handshake_failed(&self, cause: &io::Error) -> Error {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => self.untrusted(cause),
            _ => self.unreachable(format!(
                "the TLS handshake failed: {cause} (a local broker without TLS needs \
                 `UseDevelopmentEmulator=true`)"
            )),
        }
    }

    fn untrusted(&self, cause: impl Display) -> Error {
        let text = format!("the certificate of {} is not trusted: {cause}", self.address());
        Error::new(ErrorKind::Connection, text).lasting()
    }

    fn unreachable(&self, cause: impl Display) -> Error {
        self.failed(Error::new(ErrorKind::Connection, cause.to_string()))
    }

    pub(crate) fn failed(&self, cause: Error) -> Error {
        let route = match &self.route {
            Route::Direct => String::new(),
            Route::Through(proxy) => format!(" through the proxy {proxy}"),
            Route::Past(proxy) => format!(" directly (only WebSockets use the proxy {proxy})"),
        };
        cause.context(format!("can't connect to {}{route}", self.address()))
    }
}

/// Refuses to go without TLS where that would show a token to the network.
fn check_plain_text(endpoint: &Endpoint, route: &Route, options: &Options) -> Result<(), Error> {
    let is_local = match route {
        Route::Direct => endpoint.is_loopback(),
        Route::Through(proxy) | Route::Past(proxy) => endpoint.is_loopback() && proxy.is_loopback(),
    };
    let fault = if endpoint.is_azure() {
        "which a namespace on Azure always needs"
    } else if options.token_provider.is_some() && !is_local {
        "and a token provider's tokens go without it only over loopback"
    } else {
        return Ok(());
    };
    let text = format!("`UseDevelopmentEmulator=true` turns TLS off for {endpoint}, {fault}");
    Err(Error::new(ErrorKind::InvalidConfiguration, text))
}

fn parse_roots(files: &[Vec<u8>]) -> Result<RootCertStore, Error> {
    let invalid = |fault: &str| {
        Error::new(ErrorKind::InvalidConfiguration, format!("`root_certificates` {fault}"))
    };
    let mut roots = RootCertStore::empty();
    for file in files {
        let before = roots.len();
        for certificate in CertificateDer::pem_slice_iter(file) {
            let added = certificate.ok().and_then(|certificate| roots.add(certificate).ok());
            added.ok_or_else(|| invalid("holds a malformed certificate"))?;
        }
        if roots.len() == before {
            return Err(invalid("holds no PEM certificate"));
        }
    }
    Ok(roots)
}

async fn connector(mut roots: RootCertStore) -> io::Result<TlsConnector> {
    let platform = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
    roots.add_parsable_certificates(platform.certs);
    if roots.is_empty() {
        return Err(io::Error::other(
            "this system has no root certificates; install `ca-certificates` or set `SSL_CERT_FILE`",
        ));
    }
    // rustls frowns on ring for having no post-quantum key exchange. An application that wants
    // that, or FIPS, installs its own provider.
    #[allow(deprecated)]
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    let provider = CryptoProvider::get_default().cloned().unwrap_or_else(ring);
    let config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(TlsConnector::from(Arc::new(config)))
}
