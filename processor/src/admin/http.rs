//! One attempt at an HTTP request, over the client's own dialer and with its own credential.

use std::error::Error as _;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue, IF_MATCH, USER_AGENT};
use hyper::{Method, StatusCode, Uri};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use servicebus_amqp_connection::Namespace;
use servicebus_message::{Error, ErrorKind};
use servicebus_topology::atom;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::timeout;

const API_VERSION: &str = "2024-05";
const AGENT: &str = concat!("servicebus-processor/", env!("CARGO_PKG_VERSION"));
/// Each request in flight has a connection to itself.
const MAX_IN_FLIGHT: usize = 16;
/// Load balancers drop an idle connection without a word, Azure's after four minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const MAX_DETAIL_CHARS: usize = 1000;

#[derive(Default)]
pub(super) struct Request {
    pub method: Method,
    /// Escaped, and with no slash before it.
    pub path: String,
    /// What follows the API's version in the query.
    pub query: String,
    pub body: Bytes,
    pub is_update: bool,
    /// Headers that prove the right to manage another entity, each with that entity's path.
    pub targets: Vec<(HeaderName, String)>,
}

pub(super) struct Http {
    pub namespace: Arc<Namespace>,
    client: Client<HttpDialer, Full<Bytes>>,
    slots: Semaphore,
}

impl Http {
    pub fn new(namespace: Arc<Namespace>) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(KEEP_ALIVE)
            .build(HttpDialer(namespace.clone()));
        Self { namespace, client, slots: Semaphore::new(MAX_IN_FLIGHT) }
    }

    /// The body of a successful answer.
    pub async fn send(&self, request: &Request) -> Result<Bytes, Error> {
        self.namespace.dialect().require_service_bus("administration")?;
        let deadline = self.namespace.try_timeout();
        let attempt = async {
            let _slot = self.slots.acquire().await;
            let token = self.namespace.http().token(&request.path).await?;
            let outgoing = self.build(request, token.header()).await?;
            let answer = timeout(deadline, self.exchange(outgoing)).await.unwrap_or_else(|_| {
                let text = format!("there was no answer within {deadline:?}");
                Err(unanswered(&request.method, ErrorKind::Timeout, text))
            });
            let (status, body) = answer?;
            if status == StatusCode::UNAUTHORIZED {
                self.namespace.http().refused(&token);
            }
            if status.is_success() {
                Ok(body)
            } else {
                Err(refusal(&request.method, status, &body))
            }
        };
        self.namespace.unless_closed(attempt).await
    }

    async fn build(
        &self,
        request: &Request,
        token: String,
    ) -> Result<hyper::Request<Full<Bytes>>, Error> {
        let Request { path, query, .. } = request;
        let origin = self.namespace.http().origin();
        let mut builder = hyper::Request::builder()
            .method(&request.method)
            .uri(format!("{origin}/{path}?api-version={API_VERSION}{query}"))
            .header(USER_AGENT, AGENT)
            .header(AUTHORIZATION, secret(token)?);
        if !request.body.is_empty() {
            builder = builder.header(CONTENT_TYPE, atom::ENTRY_TYPE);
        }
        if request.is_update {
            builder = builder.header(IF_MATCH, "*");
        }
        for (header, target) in &request.targets {
            builder = builder
                .header(header, secret(self.namespace.http().token(target).await?.header())?);
        }
        let built = builder.body(Full::new(request.body.clone()));
        built.map_err(|cause| Error::new(ErrorKind::InvalidArgument, cause.to_string()))
    }

    async fn exchange(
        &self,
        request: hyper::Request<Full<Bytes>>,
    ) -> Result<(StatusCode, Bytes), Error> {
        let method = request.method().clone();
        let lost = |cause: &dyn std::error::Error| {
            let text = format!("the connection was lost before the answer: {cause}");
            unanswered(&method, ErrorKind::Connection, text)
        };
        let answer = self.client.request(request).await.map_err(|error: legacy::Error| {
            let cause = error.source().unwrap_or(&error);
            cause.downcast_ref().cloned().unwrap_or_else(|| lost(cause))
        })?;
        let status = answer.status();
        match Limited::new(answer.into_body(), atom::MAX_SIZE).collect().await {
            Ok(body) => Ok((status, body.to_bytes())),
            Err(cause) if cause.is::<LengthLimitError>() => {
                let text = format!("the answer is larger than {} bytes", atom::MAX_SIZE);
                Err(Error::new(ErrorKind::InvalidEncoding, text))
            }
            Err(cause) => Err(lost(&*cause)),
        }
    }
}

fn secret(token: String) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::try_from(token).map_err(|_| {
        Error::new(ErrorKind::Unauthorized, "the token holds a character that HTTP does not allow")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// A change that got no answer may have been made.
fn unanswered(method: &Method, kind: ErrorKind, text: String) -> Error {
    Error::new(if method.is_safe() { kind } else { ErrorKind::OutcomeUnknown }, text)
}

fn refusal(method: &Method, status: StatusCode, body: &[u8]) -> Error {
    let detail = atom::read_error(body).unwrap_or_default();
    let detail = detail.split_whitespace().collect::<Vec<_>>().join(" ");
    let detail: String = detail.chars().take(MAX_DETAIL_CHARS).collect();
    let text = format!("{detail} (HTTP {status})").trim_start().to_owned();
    // Azure tells some cases apart only by a sub-code in its text.
    let has_code = |code: &str| detail.split([' ', '=', '.', ':', ',']).any(|word| word == code);
    let kind = match status.as_u16() {
        400 | 413 | 414 => ErrorKind::InvalidArgument,
        401 => ErrorKind::Unauthorized,
        403 if has_code("40301") => ErrorKind::NotAllowed,
        403 => ErrorKind::QuotaExceeded,
        404 | 410 => ErrorKind::EntityNotFound,
        // Another change of the same entity is under way.
        409 if has_code("40901") => ErrorKind::Busy,
        409 => ErrorKind::AlreadyExists,
        429 | 503 => ErrorKind::Busy,
        408 | 504 => return unanswered(method, ErrorKind::Timeout, text),
        500 | 502 => return unanswered(method, ErrorKind::Broker, text),
        // A redirect is not followed, since the token would go along.
        _ => ErrorKind::Unsupported,
    };
    Error::new(kind, text)
}

#[derive(Clone)]
struct HttpDialer(Arc<Namespace>);

impl tower::Service<Uri> for HttpDialer {
    type Response = TokioIo<Box<dyn Dialed>>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let namespace = self.0.clone();
        Box::pin(async move {
            // Shorter than the request's deadline, so that what was never sent is never in doubt.
            let deadline = namespace.try_timeout() / 2;
            let stream = timeout(deadline, namespace.http().dial()).await.map_err(|_| {
                let text =
                    format!("can't connect to {} within {deadline:?}", namespace.http().origin());
                Error::new(ErrorKind::Timeout, text)
            })??;
            Ok(TokioIo::new(Box::new(stream) as Box<dyn Dialed>))
        })
    }
}

/// Any stream, under a trait of this crate, for which hyper's `Connection` can be implemented.
trait Dialed: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Dialed for S {}

impl Connection for Box<dyn Dialed> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
