//! The forms that a handler takes.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use futures::future::{BoxFuture, ready};
use servicebus_message::{BoxError, Error};
use servicebus_tracing_glue::RouteTable;
use tower::{Service, ServiceExt, service_fn, util::BoxService};

use super::{MessageContext, SessionContext};
use crate::{control::ErrorContext, unit_of_work::UnitOfWork};

/// A handler that is a type of its own, for [`ProcessorBuilder::handler`](crate::ProcessorBuilder::handler).
///
/// ```
/// use servicebus_processor::{BoxError, MessageContext, MessageHandler, async_trait};
///
/// struct Printer {
///     prefix: String,
/// }
///
/// #[async_trait]
/// impl MessageHandler for Printer {
///     async fn handle(&self, context: MessageContext) -> Result<(), BoxError> {
///         println!("{} {}", self.prefix, context.message().text()?);
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
#[diagnostic::on_unimplemented(note = "a closure or an async function goes to `process_message`")]
pub trait MessageHandler: Send + Sync + 'static {
    /// Processes one message. Several calls may run at once.
    async fn handle(&self, context: MessageContext) -> Result<(), BoxError>;

    /// The routes of a [`Router`](crate::Router), or why it cannot be used.
    #[doc(hidden)]
    fn route_table(&self) -> Result<Option<RouteTable>, Error> {
        Ok(None)
    }
}

#[async_trait]
impl<H: MessageHandler + ?Sized> MessageHandler for Arc<H> {
    async fn handle(&self, context: MessageContext) -> Result<(), BoxError> {
        H::handle(self, context).await
    }

    fn route_table(&self) -> Result<Option<RouteTable>, Error> {
        H::route_table(self)
    }
}

/// The tower service that a [layer](crate::ProcessorBuilder::layer) wraps: the handler, inside the
/// layers that were added later. For a [batch's layer](crate::ProcessorBuilder::batch_layer), `R` is
/// `Vec<MessageContext>`.
pub struct HandlerService<R = MessageContext>(BoxService<R, (), BoxError>);

impl<R: 'static> HandlerService<R> {
    pub(crate) fn new<S>(service: S) -> Self
    where
        S: Service<R, Response = (), Error: Into<BoxError>, Future: Send + 'static>,
        S: Send + 'static,
    {
        Self(BoxService::new(service.map_err(Into::into)))
    }
}

impl<R> Service<R> for HandlerService<R> {
    type Response = ();
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<(), BoxError>>;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(task)
    }

    fn call(&mut self, request: R) -> Self::Future {
        self.0.call(request)
    }
}

impl<R> fmt::Debug for HandlerService<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandlerService").finish_non_exhaustive()
    }
}

pub(crate) type Call = BoxFuture<'static, Result<(), BoxError>>;
pub(crate) type Callback<T> = Box<dyn Fn(T) -> Call + Send + Sync>;
pub(crate) type Layer<R> = Box<dyn FnOnce(HandlerService<R>) -> HandlerService<R> + Send>;
/// The messages of one call. Only a batch handler is given more than one.
pub(crate) type Batch = Vec<MessageContext>;

pub(crate) fn callback<T, F, Fut>(function: F) -> Callback<T>
where
    F: FnOnce(T) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    Box::new(move |argument| Box::pin(function.clone()(argument)))
}

/// A handler as the builder was given it.
pub(crate) enum Handler {
    Message(Callback<MessageContext>),
    Batch(Callback<Batch>),
    Service(HandlerService),
}

/// The outermost comes first. `build()` allows only those that fit the handler.
#[derive(Default)]
pub(crate) struct Layers {
    pub(crate) message: Vec<Layer<MessageContext>>,
    pub(crate) batch: Vec<Layer<Batch>>,
}

impl Layers {
    pub(crate) fn is_empty(&self) -> bool {
        self.message.is_empty() && self.batch.is_empty()
    }
}

impl Handler {
    /// The handler inside its layers, as one service that is called with batches.
    pub(super) fn into_service(self, layers: Layers) -> HandlerService<Batch> {
        let service = match self {
            Self::Batch(handler) => {
                return wrap(HandlerService::new(service_fn(handler)), layers.batch);
            }
            Self::Message(handler) => HandlerService::new(service_fn(handler)),
            Self::Service(service) => service,
        };
        HandlerService::new(Singly(wrap(service, layers.message)))
    }
}

fn wrap<R>(service: HandlerService<R>, layers: Vec<Layer<R>>) -> HandlerService<R> {
    layers.into_iter().rfold(service, |inner, layer| layer(inner))
}

pub(super) fn singly(
    only: Option<MessageContext>,
    call: impl FnOnce(MessageContext) -> Call,
) -> Call {
    only.map_or_else(|| Box::pin(ready(Ok(()))) as Call, call)
}

/// A service of single messages, called with batches of one.
struct Singly(HandlerService);

impl Service<Batch> for Singly {
    type Response = ();
    type Error = BoxError;
    type Future = Call;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(task)
    }

    fn call(&mut self, mut batch: Batch) -> Call {
        singly(batch.pop(), |context| self.0.call(context))
    }
}

/// The user's code beside the handler.
#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) error: Option<Callback<ErrorContext>>,
    pub(crate) session_opened: Option<Callback<SessionContext>>,
    pub(crate) session_closing: Option<Callback<SessionContext>>,
}

/// All of the user's code, as the builder collected it.
pub(crate) struct HandlerSetup {
    pub(crate) handler: Handler,
    pub(crate) layers: Layers,
    pub(crate) hooks: Hooks,
    pub(crate) unit_of_work: Option<Box<dyn UnitOfWork>>,
}
