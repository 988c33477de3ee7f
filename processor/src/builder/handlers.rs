//! The builder's methods that take the user's code.

use std::{sync::Arc, time::Duration};

use serde::de::DeserializeOwned;
use servicebus_message::{BoxError, Error};
use servicebus_settlement::Failure;
use tower::{Layer, Service};

use super::ProcessorBuilder;
use crate::{
    config::{Batch, invalid},
    control::ErrorContext,
    handler::{
        Handler, HandlerService, Layers, MessageContext, MessageHandler, SessionContext, callback,
    },
};

const HANDLER_METHODS: &str =
    "process_message, process_json, process_batch, process_json_batch, handler or service";

impl ProcessorBuilder {
    /// Handles each message with a clone of `handler`.
    ///
    /// `Ok` completes the message. `Err` or a panic goes to the error handler, and abandons it after
    /// a back-off.
    pub fn process_message<F, Fut>(mut self, handler: F) -> Self
    where
        F: FnOnce(MessageContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.handlers.push(Handler::Message(callback(handler)));
        self
    }

    /// Decodes each body as JSON for `handler`. One that does not fit is dead-lettered, with the
    /// decoder's message as the reason.
    ///
    /// ```
    /// # use servicebus_processor::ProcessorBuilder;
    /// #[derive(serde::Deserialize)]
    /// struct Order {
    ///     id: u64,
    /// }
    ///
    /// # fn configure(builder: ProcessorBuilder) -> ProcessorBuilder {
    /// builder.process_json(|order: Order, _context| async move {
    ///     println!("order {}", order.id);
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn process_json<T, F, Fut>(self, handler: F) -> Self
    where
        T: DeserializeOwned + Send + 'static,
        F: FnOnce(T, MessageContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.process_message(|context| async move {
            let body = context.message().json().map_err(Failure::permanent)?;
            handler(body, context).await
        })
    }

    /// Handles up to `max_messages` at a time, or what has come within `max_wait` of the first.
    ///
    /// The handler may settle or [fail](MessageContext::fail) any message, and the rest follow its
    /// result. Each batch takes one slot of `max_concurrent_calls`. Closing flushes a batch that is
    /// still filling. With sessions a batch holds the next messages of one session, in order.
    ///
    /// A batch that fails runs again in halves, and those in halves, so that the failure falls only on
    /// the messages that cause it. One bad message among 100 costs up to 15 calls.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use servicebus_processor::ProcessorBuilder;
    /// # fn configure(builder: ProcessorBuilder) -> ProcessorBuilder {
    /// builder.process_batch(100, Duration::from_secs(1), |batch| async move {
    ///     for context in &batch {
    ///         if context.message().text().is_err() {
    ///             context.dead_letter("NotText").await?;
    ///         }
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn process_batch<F, Fut>(
        mut self,
        max_messages: usize,
        max_wait: Duration,
        handler: F,
    ) -> Self
    where
        F: FnOnce(Vec<MessageContext>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.batch = Some(Batch { max_messages, max_wait });
        self.handlers.push(Handler::Batch(callback(handler)));
        self
    }

    /// Like [`process_batch`](Self::process_batch), with each body decoded as JSON. One that does not
    /// fit is left out and dead-lettered. In a session the batch ends before it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use servicebus_processor::{MessageContext, ProcessorBuilder};
    /// # fn configure(builder: ProcessorBuilder) -> ProcessorBuilder {
    /// let wait = Duration::from_secs(1);
    /// builder.process_json_batch(100, wait, |readings: Vec<(f64, MessageContext)>| async move {
    ///     println!("{}", readings.iter().map(|(value, _)| value).sum::<f64>());
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn process_json_batch<T, F, Fut>(
        self,
        max_messages: usize,
        max_wait: Duration,
        handler: F,
    ) -> Self
    where
        T: DeserializeOwned + Send + 'static,
        F: FnOnce(Vec<(T, MessageContext)>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.process_batch(max_messages, max_wait, |batch| async move {
            let mut decoded = Vec::with_capacity(batch.len());
            for context in batch {
                match context.message().json() {
                    Ok(body) => decoded.push((body, context)),
                    Err(error) => {
                        context.fail(Failure::permanent(error));
                        if context.holds_up_later_messages() {
                            break;
                        }
                    }
                }
            }
            if decoded.is_empty() { Ok(()) } else { handler(decoded).await }
        })
    }

    /// Handles each message with a [`MessageHandler`], such as a [`Router`](crate::Router).
    pub fn handler(mut self, handler: impl MessageHandler) -> Self {
        self.routes = handler.route_table();
        let handler = Arc::new(handler);
        self.process_message(|context| async move { handler.handle(context).await })
    }

    /// Handles each message with a tower service. While it is not ready, no more messages are asked for.
    ///
    /// It is asked whether it is ready only while a message waits for it, so processors can share a
    /// concurrency limit. Only a call gives tower's permit back, so if that message then needs none,
    /// as a repeat under an outbox does, the permit waits for this processor's next message.
    ///
    /// If `poll_ready` fails, that is reported, and it is asked again every
    /// [`monitor_interval`](Self::monitor_interval).
    pub fn service<S>(mut self, service: S) -> Self
    where
        S: Service<MessageContext, Response = (), Error: Into<BoxError>, Future: Send + 'static>,
        S: Send + 'static,
    {
        self.handlers.push(Handler::Service(HandlerService::new(service)));
        self
    }

    /// Wraps the handler in a tower layer. The layer added first is the outermost.
    ///
    /// Lock renewal, retries and settlement stay outside all layers.
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<HandlerService> + Send + 'static,
        L::Service:
            Service<MessageContext, Response = (), Error: Into<BoxError>, Future: Send + 'static>,
        L::Service: Send + 'static,
    {
        self.layers.message.push(Box::new(move |inner| HandlerService::new(layer.layer(inner))));
        self
    }

    /// Wraps a batch handler in a tower layer, as [`layer`](Self::layer) does any other.
    pub fn batch_layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<HandlerService<Vec<MessageContext>>> + Send + 'static,
        L::Service: Service<
                Vec<MessageContext>,
                Response = (),
                Error: Into<BoxError>,
                Future: Send + 'static,
            >,
        L::Service: Send + 'static,
    {
        self.layers.batch.push(Box::new(move |inner| HandlerService::new(layer.layer(inner))));
        self
    }

    /// Hands each error to a clone of `handler`. Without one, errors are logged through `tracing`.
    ///
    /// A call has 30 s. Its own error, panic or timeout is logged, and settlement goes on.
    ///
    /// An error of a handler or a settlement is reported before the message's job goes on. All
    /// others pass through a queue of 256, so that they never delay recovery or renewal; when that
    /// is full they are dropped, and counted in the log. Service Bus closes idle links as a matter
    /// of course, so the first loss of a sound link is no error.
    pub fn process_error<F, Fut>(mut self, handler: F) -> Self
    where
        F: FnOnce(ErrorContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.hooks.error = Some(callback(handler));
        self
    }

    /// Runs `hook` when a session has been accepted, before its first message.
    ///
    /// A call has 30 s. If it fails, that is reported and the session is given up untouched.
    pub fn on_session_open<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(SessionContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.hooks.session_opened = Some(callback(hook));
        self
    }

    /// Runs `hook` before a session is given up, once its work is settled, or after it was lost.
    ///
    /// A call has 30 s. It does not run for a session that was never opened, nor past the drain timeout.
    pub fn on_session_close<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(SessionContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.hooks.session_closing = Some(callback(hook));
        self
    }
}

/// The one handler that a processor has, which has to fit its layers.
pub(super) fn the_only(mut handlers: Vec<Handler>, layers: &Layers) -> Result<Handler, Error> {
    Err(invalid(match (handlers.pop(), handlers.len()) {
        (None, _) => format!("a processor needs a handler: call {HANDLER_METHODS}"),
        (_, 1..) => format!("a processor takes only one of {HANDLER_METHODS}"),
        (Some(Handler::Batch(_)), _) if !layers.message.is_empty() => {
            "layer: a layer wraps one message's handler; with process_batch, use batch_layer".into()
        }
        (Some(Handler::Message(_) | Handler::Service(_)), _) if !layers.batch.is_empty() => {
            "batch_layer needs process_batch; for single messages, use layer".into()
        }
        (Some(handler), _) => return Ok(handler),
    }))
}
