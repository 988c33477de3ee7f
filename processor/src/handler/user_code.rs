//! Every call into the user's code, with the guards around it: panics, timeouts and the cut-off.

use std::{any::Any, error::Error as _, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use servicebus_message::{BoxError, Error, ErrorKind};
use servicebus_settlement::Failure;
use tokio::{sync::mpsc, time::timeout};

use super::{
    MessageContext, SessionContext,
    forms::{Batch, Callback, Handler, HandlerSetup, Hooks, singly},
    gate::{Gate, ReadyService},
    session::RunningHook,
};
use crate::{
    config::{Calls, Config},
    control::{ErrorContext, ErrorSource, SharedError},
    delivery::{Consumer, Link, Mailbox},
    lifecycle::{Event, Hook, JobId, Messages},
    unit_of_work::UnitOfWork,
};

/// For the error handler and the session hooks.
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

/// What a panic said.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Panic(String);

pub(crate) struct UserCode {
    /// That of the processor's own entity.
    pub(crate) consumer: Arc<Consumer>,
    pub(crate) calls: Calls,
    pub(crate) unit_of_work: Option<Box<dyn UnitOfWork>>,
    handler: Assembled,
    hooks: Hooks,
}

enum Assembled {
    Message(Callback<MessageContext>),
    Batch(Callback<Batch>),
    Service(Gate),
}

/// The handler, ready for one call.
pub(crate) enum Ready<'a> {
    Message(&'a Callback<MessageContext>),
    Batch(&'a Callback<Batch>),
    Service(ReadyService<'a>),
}

impl Ready<'_> {
    /// Lets other jobs go ahead, as a call would.
    pub(crate) fn pass(self, mailbox: &Mailbox, job: JobId) {
        if let Self::Service(_) = self {
            mailbox.tell(Event::ServiceCalled { job, at_once: false });
        }
    }
}

impl UserCode {
    /// Layers are applied here and not in `build()`, since some of them need a runtime.
    pub(crate) fn new(consumer: Arc<Consumer>, config: &Config, setup: HandlerSetup) -> Self {
        let HandlerSetup { handler, layers, hooks, unit_of_work } = setup;
        let handler = match handler {
            Handler::Message(function) if layers.is_empty() => Assembled::Message(function),
            Handler::Batch(function) if layers.is_empty() => Assembled::Batch(function),
            _ => Assembled::Service(Gate::new(
                handler.into_service(layers),
                config.flow.monitor_interval,
            )),
        };
        Self { consumer, calls: config.calls, unit_of_work, handler, hooks }
    }

    /// Waits until the handler can be called, which only a tower service can put off.
    pub(crate) async fn ready(&self) -> Ready<'_> {
        match &self.handler {
            Assembled::Message(handler) => Ready::Message(handler),
            Assembled::Batch(handler) => Ready::Batch(handler),
            Assembled::Service(gate) => Ready::Service(Box::pin(gate.ready(&self.consumer)).await),
        }
    }

    /// Runs the handler once. Only a batch handler is given more than one message.
    pub(crate) async fn handle(
        &self,
        handler: Ready<'_>,
        job: JobId,
        mut contexts: Messages<MessageContext>,
    ) -> Result<(), BoxError> {
        let _running = self.consumer.telemetry.handler_running();
        catching(async {
            let call = match handler {
                Ready::Message(handler) => singly(contexts.pop(), handler),
                Ready::Batch(handler) => handler(contexts.into_vec()),
                Ready::Service(service) => {
                    service.call(&self.consumer.mailbox, job, contexts.into_vec())
                }
            };
            match self.calls.timeout {
                Some(limit) => Box::pin(within(limit, call)).await,
                None => call.await,
            }
        })
        .await
    }

    pub(crate) fn has_error_handler(&self) -> bool {
        self.hooks.error.is_some()
    }

    pub(crate) async fn report(&self, error: ErrorContext) {
        self.consumer.mailbox.tell(Event::Reported(error.summary()));
        let Some(handler) = &self.hooks.error else {
            return error.log();
        };
        let call = catching(async { within(HOOK_TIMEOUT, handler(error.clone())).await });
        if let Err(failure) = call.await {
            tracing::error!(%failure, "the error handler failed on this: {error:#}");
        }
    }

    /// Serves the queue of errors until the processor has ended and the queue is empty.
    pub(crate) async fn report_queued(self: Arc<Self>, mut errors: mpsc::Receiver<ErrorContext>) {
        let control = &self.consumer.control;
        while let Some(Some(error)) = control.ended.run_until_cancelled(errors.recv()).await {
            control.calling(self.report(error)).await;
        }
        errors.close();
        while let Some(error) = errors.recv().await {
            control.calling(self.report(error)).await;
        }
    }

    pub(crate) async fn run_hook(
        self: Arc<Self>,
        hook: Hook,
        link: Arc<Link>,
    ) -> Result<(), Error> {
        let (hook, source) = match hook {
            Hook::SessionOpened => (&self.hooks.session_opened, ErrorSource::AcceptSession),
            Hook::SessionClosing => (&self.hooks.session_closing, ErrorSource::CloseSession),
        };
        let Some(hook) = hook else {
            return Ok(());
        };
        let control = &self.consumer.control;
        let call = catching(async {
            let running = Arc::new(RunningHook(Arc::clone(&self)));
            let context = SessionContext::new(Arc::clone(&link), &running);
            within(HOOK_TIMEOUT, hook(context)).await
        });
        let result = control.cut_off.run_until_cancelled(control.calling(call)).await;
        let cut_off = || Err(Error::new(ErrorKind::Closed, "cut off at the drain timeout").into());
        result.unwrap_or_else(cut_off).map_err(|error| {
            let cause = Error::new(ErrorKind::Handler, format!("a session hook failed: {error}"));
            control.report(
                ErrorContext::new(control, source, error.into()).about(None, link.session_id()),
            );
            cause
        })
    }
}

/// Turns a panic into an error.
pub(crate) fn catching<T>(
    call: impl Future<Output = Result<T, BoxError>>,
) -> impl Future<Output = Result<T, BoxError>> {
    AssertUnwindSafe(call)
        .catch_unwind()
        .map(|result| result.unwrap_or_else(|panic| Err(panicked(&*panic).into())))
}

/// The value of `error.type` in the span and the metrics of a failed handler.
pub(crate) fn error_type(error: &SharedError) -> &'static str {
    if let Some(fault) = servicebus_settlement::senders_fault(&**error) {
        return fault;
    }
    let error = error.downcast_ref().map_or(&**error, Failure::get_ref);
    match error.downcast_ref::<Error>() {
        Some(own) if own.source().is_some_and(|source| source.is::<Panic>()) => "panic",
        own => own.map_or(ErrorKind::Handler, Error::kind).as_str(),
    }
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
