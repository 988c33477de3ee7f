//! The forms that a handler takes.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use servicebus_message::{BoxError, Error};
use servicebus_tracing_glue::RouteTable;
use tower::{Service, ServiceExt, util::BoxService};

use crate::{ErrorContext, MessageContext, SessionContext};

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
/// layers that were added later.
pub struct HandlerService(BoxService<MessageContext, (), BoxError>);

impl HandlerService {
    pub(crate) fn new<S>(service: S) -> Self
    where
        S: Service<MessageContext, Response = (), Error: Into<BoxError>, Future: Send + 'static>,
        S: Send + 'static,
    {
        Self(BoxService::new(service.map_err(Into::into)))
    }
}

impl Service<MessageContext> for HandlerService {
    type Response = ();
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<(), BoxError>>;

    fn poll_ready(&mut self, task: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(task)
    }

    fn call(&mut self, context: MessageContext) -> Self::Future {
        self.0.call(context)
    }
}

impl fmt::Debug for HandlerService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandlerService").finish_non_exhaustive()
    }
}

pub(crate) type Call = BoxFuture<'static, Result<(), BoxError>>;
pub(crate) type Callback<T> = Box<dyn Fn(T) -> Call + Send + Sync>;
pub(crate) type Layer = Box<dyn FnOnce(HandlerService) -> HandlerService + Send>;

pub(crate) fn callback<T, F, Fut>(function: F) -> Callback<T>
where
    F: FnOnce(T) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    Box::new(move |argument| Box::pin(function.clone()(argument)))
}

/// `S` is the form in which a tower service is kept.
pub(crate) enum Handler<S = HandlerService> {
    Message(Callback<MessageContext>),
    Batch(Callback<Vec<MessageContext>>),
    Service(S),
}

/// The user's code beside the handler.
#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) error: Option<Callback<ErrorContext>>,
    pub(crate) session_opened: Option<Callback<SessionContext>>,
    pub(crate) session_closing: Option<Callback<SessionContext>>,
}

/// All of the user's code, as the builder collected it.
pub(crate) struct Recipe {
    pub(crate) handler: Handler,
    pub(crate) layers: Vec<Layer>,
    pub(crate) hooks: Hooks,
}
