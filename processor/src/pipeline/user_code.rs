//! Every call into the user's code, with the guards around it: panics, timeouts and the cut-off.

use std::{any::Any, error::Error as _, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use servicebus_message::{BoxError, Error, ErrorKind};
use servicebus_settlement::Failure;
use tokio::{sync::mpsc, time::timeout};

use super::{
    Channel, Pipeline,
    gate::{Gate, Turn},
};
use crate::{
    ErrorContext, ErrorSource, SessionContext,
    context::SharedError,
    handler::{Assembled, Batch, Callback, HandlerSetup, Hooks},
    lifecycle::{Event, Hook, JobId},
};

/// For the error handler and the session hooks.
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

/// What a panic said.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Panic(String);

pub(super) struct UserCode {
    pub(super) pipeline: Arc<Pipeline>,
    handler: Handler,
    hooks: Hooks,
}

enum Handler {
    Function(Callback<Batch>),
    Service(Gate),
}

/// The handler, ready for one call.
pub(super) enum Ready<'a> {
    Function(&'a Callback<Batch>),
    Service(Turn<'a>),
}

impl UserCode {
    /// Layers are applied here and not in `build()`, since some of them need a runtime.
    pub(super) fn new(
        pipeline: &Arc<Pipeline>,
        HandlerSetup { handler, layers, hooks }: HandlerSetup,
    ) -> Self {
        let handler = match handler.assemble(layers) {
            Assembled::Function(function) => Handler::Function(function),
            Assembled::Service(service) => Handler::Service(Gate::new(service)),
        };
        Self { pipeline: Arc::clone(pipeline), handler, hooks }
    }

    /// Waits until the handler can be called, which only a tower service can put off.
    pub(super) async fn ready(&self) -> Ready<'_> {
        match &self.handler {
            Handler::Function(handler) => Ready::Function(handler),
            Handler::Service(gate) => Ready::Service(Box::pin(gate.turn(&self.pipeline)).await),
        }
    }

    /// Runs the handler once. Only a batch handler is given more than one message.
    pub(super) async fn handle(
        &self,
        handler: Ready<'_>,
        job: JobId,
        contexts: Batch,
    ) -> Result<(), BoxError> {
        let _running = self.pipeline.telemetry.handler_running();
        catching(async {
            let call = match handler {
                Ready::Function(handler) => handler(contexts),
                Ready::Service(turn) => turn.call(&self.pipeline, job, contexts),
            };
            match self.pipeline.options.handler_timeout {
                Some(limit) => Box::pin(within(limit, call)).await,
                None => call.await,
            }
        })
        .await
    }

    pub(super) fn has_error_handler(&self) -> bool {
        self.hooks.error.is_some()
    }

    pub(super) async fn report(&self, error: ErrorContext) {
        self.pipeline.tell(Event::Reported(summary(&error)));
        let Some(handler) = &self.hooks.error else {
            return log(&error);
        };
        let call = catching(async { within(HOOK_TIMEOUT, handler(error.clone())).await });
        if let Err(failure) = call.await {
            tracing::error!(%failure, "the error handler failed on this: {error:#}");
        }
    }

    /// Serves the queue of errors until the pipeline has ended and the queue is empty.
    pub(super) async fn report_queued(self: Arc<Self>, mut errors: mpsc::Receiver<ErrorContext>) {
        let pipeline = &self.pipeline;
        while let Some(Some(error)) = pipeline.ended.run_until_cancelled(errors.recv()).await {
            pipeline.calling(self.report(error)).await;
        }
        errors.close();
        while let Some(error) = errors.recv().await {
            pipeline.calling(self.report(error)).await;
        }
    }

    pub(super) async fn run_hook(
        self: Arc<Self>,
        hook: Hook,
        channel: Arc<Channel>,
    ) -> Result<(), Error> {
        let (hook, source) = match hook {
            Hook::SessionOpened => (&self.hooks.session_opened, ErrorSource::AcceptSession),
            Hook::SessionClosing => (&self.hooks.session_closing, ErrorSource::CloseSession),
        };
        let Some(hook) = hook else {
            return Ok(());
        };
        let pipeline = &self.pipeline;
        let call = catching(async {
            within(HOOK_TIMEOUT, hook(SessionContext(Arc::clone(&channel)))).await
        });
        let result = pipeline.cut_off.run_until_cancelled(pipeline.calling(call)).await;
        let cut_off = || Err(Error::new(ErrorKind::Closed, "cut off at the drain timeout").into());
        result.unwrap_or_else(cut_off).map_err(|error| {
            let cause = Error::new(ErrorKind::Handler, format!("a session hook failed: {error}"));
            pipeline.report(
                ErrorContext::new(pipeline, source, error).about(None, channel.session_id()),
            );
            cause
        })
    }
}

/// Turns a panic into an error.
pub(super) fn catching<T>(
    call: impl Future<Output = Result<T, BoxError>>,
) -> impl Future<Output = Result<T, BoxError>> {
    AssertUnwindSafe(call)
        .catch_unwind()
        .map(|result| result.unwrap_or_else(|panic| Err(panicked(&*panic).into())))
}

/// The value of `error.type` in the span and the metrics of a failed handler.
pub(super) fn error_type(error: &SharedError) -> &'static str {
    let error = error.downcast_ref().map_or(&**error, Failure::get_ref);
    match error.downcast_ref::<Error>() {
        Some(own) if own.source().is_some_and(|source| source.is::<Panic>()) => "panic",
        own => own.map_or(ErrorKind::Handler, Error::kind).as_str(),
    }
}

/// The error with its causes, for the health to keep.
pub(super) fn summary(error: &ErrorContext) -> Error {
    let text = format!("{} failed: {}", error.source(), Failure::chain(error.error()));
    Error::new(error.kind(), text)
}

fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let panic = Panic(text.unwrap_or("no message").to_owned());
    Error::new(ErrorKind::Handler, format!("panicked: {panic}")).with_source(panic)
}

async fn within(
    limit: Duration,
    call: impl Future<Output = Result<(), BoxError>>,
) -> Result<(), BoxError> {
    let late = |_| {
        Err(Error::new(ErrorKind::Timeout, format!("it did not finish within {limit:?}")).into())
    };
    timeout(limit, call).await.unwrap_or_else(late)
}

/// What the processor mends by itself is a warning. What needs a person is an error.
fn log(error: &ErrorContext) {
    let mends_itself = match error.error().downcast_ref::<Error>() {
        _ if error.source() == ErrorSource::Handler => false,
        Some(own) => {
            own.is_transient()
                || matches!(own.kind(), ErrorKind::LockLost | ErrorKind::SessionLockLost)
        }
        None => false,
    };
    match mends_itself {
        true => tracing::warn!(kind = error.kind().as_str(), "{error:#}"),
        false => tracing::error!(kind = error.kind().as_str(), "{error:#}"),
    }
}
