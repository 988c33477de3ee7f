//! The trace that a piece of work belongs to, and how it travels with a future.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use opentelemetry::Context;
use opentelemetry::baggage::{Baggage, BaggageExt};
use opentelemetry::trace::{SpanContext, TraceContextExt};
use pin_project_lite::pin_project;
use servicebus_message::{Message, ReceivedMessage};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{baggage, headers};

/// Carries the current trace into a future that will run somewhere else.
///
/// A spawned task starts outside any trace. Wrapped in this, its logs, spans and sends belong to
/// the handler that spawned it.
///
/// ```
/// # use servicebus_tracing_glue::in_current_trace;
/// # async fn notify() {}
/// # async fn handler() {
/// tokio::spawn(in_current_trace(async { notify().await }));
/// # }
/// ```
pub fn in_current_trace<F: IntoFuture>(future: F) -> InTrace<F::IntoFuture> {
    TraceContext::current().into_scope(future.into_future())
}

/// A place in a distributed trace: what new spans and sent messages take as their parent.
///
/// Inside a handler the current context is that of the message's process span. Where nothing
/// records spans it is the context that came with the message, so a trace passes through intact.
///
/// A message that already has a valid context is sent as it is, with no `create` span. An invalid
/// one counts as none.
///
/// Up to 64 members and 8,192 bytes of baggage are passed on, and none is put on spans or metrics.
/// A message's own `baggage` property only gains the keys that it lacks. A batch handler has no
/// baggage, since its messages may differ.
///
/// ```
/// # use servicebus_message::Message;
/// # use servicebus_tracing_glue::TraceContext;
/// let header = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
/// let request = TraceContext::parse(header, None).expect("a valid traceparent");
///
/// let mut message = Message::new("ship it");
/// request.inject(&mut message);
///
/// let seen = request.in_scope(|| TraceContext::current().traceparent());
/// assert_eq!(seen.as_deref(), Some(header));
/// ```
#[derive(Clone)]
pub struct TraceContext {
    pub(crate) otel: Context,
    pub(crate) span: Span,
}

impl TraceContext {
    /// The context of the code that is running. Outside any trace it has no `traceparent`.
    pub fn current() -> Self {
        let span = Span::current();
        let mut otel = Context::current();
        // `tracing-opentelemetry` can be told not to keep OpenTelemetry's own context up to date.
        if !otel.has_active_span() && !span.is_disabled() {
            otel = Some(span.context()).filter(Context::has_active_span).unwrap_or(otel);
        }
        Self { otel, span }
    }

    /// Reads W3C `traceparent` and `tracestate` values, such as those of an HTTP request.
    ///
    /// Gives `None` if `traceparent` is invalid. An invalid `tracestate` is left out.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        headers::parse(traceparent, tracestate).map(|parent| Self::remote(Some(parent)))
    }

    /// The context that a message's sender gave it, in `traceparent` or else in `Diagnostic-Id`,
    /// with its `baggage`.
    pub fn extract(message: &ReceivedMessage) -> Option<Self> {
        Some(Self::of_message(message)).filter(Self::has_trace)
    }

    /// Makes this context the message's parent, whichever trace it is later sent from.
    ///
    /// It sets `traceparent`, `Diagnostic-Id` and `tracestate`. A context with no `traceparent`
    /// leaves those as they are. Its baggage is added to what the message has in `baggage`.
    pub fn inject(&self, message: &mut Message) {
        self.read(|context| headers::write(context, message));
        baggage::write(self.otel.baggage(), message);
    }

    /// The W3C `traceparent` value, to pass on in an HTTP header or an environment variable.
    pub fn traceparent(&self) -> Option<String> {
        self.read(headers::traceparent)
    }

    /// The W3C `tracestate` value, if the trace has one.
    pub fn tracestate(&self) -> Option<String> {
        self.read(headers::tracestate).flatten()
    }

    /// The W3C `baggage` value, if there is any baggage.
    pub fn baggage(&self) -> Option<String> {
        baggage::header(self.otel.baggage())
    }

    /// The value that the baggage has for `key`. Any sender can set it, so it proves nothing.
    pub fn baggage_value(&self, key: &str) -> Option<&str> {
        self.otel.baggage().get(key).map(|value| value.as_str())
    }

    /// Adds the members of a W3C `baggage` value, such as `tenant=contoso,plan=gold`, each in
    /// place of any with its key. Invalid members are left out.
    #[must_use]
    pub fn with_baggage(mut self, header: &str) -> Self {
        if let Some(added) = baggage::parse(header) {
            self.otel = self.otel.with_baggage(copied(self.otel.baggage().iter().chain(&added)));
        }
        self
    }

    /// The same place in the trace, without keeping its span from ending.
    pub fn detached(&self) -> Self {
        let mut detached = Self::remote(self.span_context());
        if !self.otel.baggage().is_empty() {
            detached.otel = detached.otel.with_baggage(copied(self.otel.baggage().iter()));
        }
        detached
    }

    /// Whether it has neither a trace nor baggage.
    pub fn is_empty(&self) -> bool {
        !self.has_trace() && self.otel.baggage().is_empty()
    }

    /// Makes this context the current one whenever `future` is polled, on any thread.
    pub fn scope<F: IntoFuture>(&self, future: F) -> InTrace<F::IntoFuture> {
        self.clone().into_scope(future.into_future())
    }

    /// Makes this context the current one during a call: for threads and `spawn_blocking`.
    pub fn in_scope<T>(&self, call: impl FnOnce() -> T) -> T {
        let _entered = self.span.enter();
        let _attached = self.otel.clone().attach();
        call()
    }

    pub(crate) fn of_message(message: &ReceivedMessage) -> Self {
        let headers = headers::Received::of(message);
        let context = Self::remote(headers.parent());
        match headers.baggage {
            Some(baggage) => context.with_baggage(baggage),
            None => context,
        }
    }

    fn has_trace(&self) -> bool {
        self.otel.span().span_context().is_valid()
    }

    pub(crate) fn remote(parent: Option<SpanContext>) -> Self {
        let root = Context::new();
        Self {
            otel: match parent {
                Some(parent) => root.with_remote_span_context(parent),
                None => root,
            },
            span: Span::none(),
        }
    }

    pub(crate) fn span_context(&self) -> Option<SpanContext> {
        self.read(SpanContext::clone)
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&SpanContext) -> T) -> Option<T> {
        let span = self.otel.span();
        let context = span.span_context();
        context.is_valid().then(|| read(context))
    }

    fn into_scope<F>(self, future: F) -> InTrace<F> {
        InTrace { future, context: self }
    }
}

/// Of two members with one key, the later counts.
fn copied<'a>(members: impl Iterator<Item = <&'a Baggage as IntoIterator>::Item>) -> Baggage {
    members.map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl fmt::Debug for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceContext")
            .field("traceparent", &self.traceparent())
            .finish_non_exhaustive()
    }
}

pin_project! {
    /// A future that runs in a [`TraceContext`]. See [`in_current_trace`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless they are awaited or spawned"]
    pub struct InTrace<F> {
        #[pin]
        future: F,
        context: TraceContext,
    }
}

impl<F: Future> Future for InTrace<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.context.in_scope(|| this.future.poll(cx))
    }
}
