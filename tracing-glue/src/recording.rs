//! One operation from start to end: its span, its measurements and its metric collection.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use opentelemetry::trace::{Link, SpanBuilder, SpanContext, SpanRef, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use servicebus_message::{ReceivedMessage, clock};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::entity::{DESTINATION, Described};
use crate::publisher::Figures;
use crate::queue::KeepOpen;
use crate::route::{ROUTE, Route};
use crate::{EntityTelemetry, FailedAttempt, MetricCollection, Operation, TraceContext};

const MESSAGE_ID: &str = "messaging.message.id";
const ORIGINAL_ID: &str = "messaging.servicebus.message.original_id";
const ATTEMPT: &str = "messaging.servicebus.message.attempt";
const ERROR_TYPE: &str = "error.type";
pub(crate) const CONVERSATION_ID: &str = "messaging.message.conversation_id";

/// What a span says about its messages. It is built only for a span that someone sees.
#[derive(Default)]
pub(crate) struct Details {
    pub(crate) message_id: Option<String>,
    pub(crate) original_id: Option<String>,
    pub(crate) attributes: Vec<KeyValue>,
    pub(crate) links: Vec<SpanContext>,
    pub(crate) route: Option<Arc<str>>,
}

impl Details {
    pub(crate) fn of_message(message: &ReceivedMessage) -> Self {
        let mut attributes = vec![KeyValue::new(
            "messaging.servicebus.message.delivery_count",
            i64::from(message.delivery_count()),
        )];
        let enqueued = message
            .enqueued_time()
            .and_then(|time| i64::try_from(time.duration_since(UNIX_EPOCH).ok()?.as_secs()).ok());
        if let Some(seconds) = enqueued {
            attributes.push(KeyValue::new("messaging.servicebus.message.enqueued_time", seconds));
        }
        if let Some(id) = message.correlation_id() {
            attributes.push(KeyValue::new(CONVERSATION_ID, id.to_string()));
        }
        Self {
            message_id: message.message_id().map(str::to_owned),
            original_id: message.original_message_id().map(str::to_owned),
            attributes,
            links: crate::headers::of_received(message).into_iter().collect(),
            route: None,
        }
    }

    pub(crate) fn of_batch(count: usize, links: impl Iterator<Item = SpanContext>) -> Self {
        let count = i64::try_from(count).unwrap_or(i64::MAX);
        Self {
            attributes: vec![KeyValue::new("messaging.batch.message_count", count)],
            links: links.collect(),
            ..Self::default()
        }
    }
}

/// A span that has begun. Where OpenTelemetry records nothing, its context is its parent's.
pub(crate) struct Started {
    pub(crate) context: TraceContext,
    /// Whether the OpenTelemetry span in `context` is this one, and so ours to change and end.
    pub(crate) owned: bool,
}

impl Started {
    pub(crate) fn new(
        entity: &Described,
        operation: Operation,
        parent: TraceContext,
        details: impl FnOnce() -> Details,
    ) -> Self {
        let span = operation.tracing_span(&parent.span);
        let tracer = Some(&entity.sinks.tracer).filter(|tracer| !tracer.is_no_op());
        let mut own = None;
        if !span.is_disabled() || tracer.is_some() {
            let details = details();
            span.record(DESTINATION, &*entity.destination);
            span.record(MESSAGE_ID, details.message_id.as_deref());
            span.record(ORIGINAL_ID, details.original_id.as_deref());
            span.record(ROUTE, details.route.as_deref());
            own = through_tracing(&span, entity, operation, &parent.otel, &details)
                .or_else(|| tracer?.start(span_builder(entity, operation, details), &parent.otel))
                .filter(|own| own.span().span_context().is_valid());
        }
        Self {
            owned: own.is_some(),
            context: TraceContext { otel: own.unwrap_or(parent.otel), span },
        }
    }

    pub(crate) fn end(&self) {
        // Left to itself, the span would last as long as any task that was given its context.
        if self.owned {
            self.context.otel.span().end();
        }
    }
}

fn span_name(entity: &Described, operation: Operation) -> String {
    format!("{operation} {}", entity.destination)
}

/// Gives `None` if there is no `tracing-opentelemetry` layer, or a filter hides the span from it.
fn through_tracing(
    span: &tracing::Span,
    entity: &Described,
    operation: Operation,
    parent: &Context,
    details: &Details,
) -> Option<Context> {
    span.set_parent(parent.clone()).ok()?;
    span.record("otel.name", span_name(entity, operation));
    span.record("otel.kind", operation.span_kind().1);
    let attributes = entity.attributes(operation).iter().chain(&details.attributes);
    // The destination, the ids and the route are fields of the span already.
    for attribute in attributes.filter(|attribute| attribute.key.as_str() != DESTINATION) {
        span.set_attribute(attribute.key.clone(), attribute.value.clone());
    }
    for link in &details.links {
        span.add_link(link.clone());
    }
    Some(span.context()).filter(Context::has_active_span)
}

fn span_builder(entity: &Described, operation: Operation, details: Details) -> SpanBuilder {
    let attributes = (entity.attributes(operation).iter().cloned())
        .chain(details.attributes)
        .chain(details.message_id.map(|id| KeyValue::new(MESSAGE_ID, id)))
        .chain(details.original_id.map(|id| KeyValue::new(ORIGINAL_ID, id)))
        .chain(details.route.map(|name| KeyValue::new(ROUTE, name)));
    SpanBuilder::from_name(span_name(entity, operation))
        .with_kind(operation.span_kind().0)
        .with_attributes(attributes)
        .with_links(details.links.into_iter().map(Link::with_context).collect())
}

/// An operation under way. It ends when it is dropped: as cancelled, unless it was `finish`ed.
pub(crate) struct Recording {
    entity: EntityTelemetry,
    operation: Operation,
    /// There is none where nothing could see it.
    pub(crate) span: Option<Started>,
    pub(crate) figures: Figures,
    /// The number of the latest attempt, in the processing of one message.
    pub(crate) attempt: Option<u32>,
    started: Instant,
    error_type: Option<&'static str>,
    finished: bool,
    _publishers: Option<KeepOpen>,
}

impl Recording {
    pub(crate) fn new(
        entity: &EntityTelemetry,
        operation: Operation,
        span: Option<Started>,
        figures: Figures,
    ) -> Self {
        Self {
            entity: entity.clone(),
            operation,
            span,
            figures,
            attempt: None,
            started: Instant::now(),
            error_type: None,
            finished: false,
            _publishers: entity.keep_publishing(),
        }
    }

    /// The first failure is the cause of the others, so it is the one that is kept.
    pub(crate) fn fail(&mut self, error_type: &'static str, description: &dyn Display) {
        if self.error_type.is_some() {
            return;
        }
        self.error_type = Some(error_type);
        if let Some(span) = self.own_span() {
            span.set_attribute(KeyValue::new(ERROR_TYPE, error_type));
            span.set_status(Status::error(description.to_string()));
        }
    }

    pub(crate) fn attempt_failed(&self, failed: &FailedAttempt<'_>) {
        let entity = &self.entity.0;
        let error_type = KeyValue::new(ERROR_TYPE, failed.error_type);
        if let Some(span) = self.own_span() {
            let mut attributes = vec![
                KeyValue::new(ATTEMPT, i64::from(failed.attempt)),
                error_type.clone(),
                KeyValue::new("error.message", failed.error.to_string()),
            ];
            attributes
                .extend(failed.original_id.map(|id| KeyValue::new(ORIGINAL_ID, id.to_owned())));
            span.add_event("attempt failed", attributes);
        }
        let route = self.figures.route.as_deref();
        let attributes = route.map_or(entity.attributes(self.operation), Route::attributes);
        entity.sinks.instruments.failed_attempts.add(1, &[attributes, &[error_type]].concat());
    }

    /// The OpenTelemetry span, if this operation has one of its own.
    pub(crate) fn own_span(&self) -> Option<SpanRef<'_>> {
        self.span.as_ref().filter(|span| span.owned).map(|span| span.context.otel.span())
    }

    pub(crate) fn finish(mut self) {
        self.finished = true;
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if !self.finished {
            self.fail("cancelled", &"cancelled before it ended");
        }
        if let (Some(span), Some(attempt)) = (self.own_span(), self.attempt) {
            span.set_attribute(KeyValue::new(ATTEMPT, i64::from(attempt)));
        }
        if let Some(span) = &self.span {
            span.end();
        }
        let (duration, error_type) = (self.started.elapsed(), self.error_type);
        measure(&self.entity.0, self.operation, duration, &self.figures, error_type);
    }
}

pub(crate) fn measure(
    entity: &Described,
    operation: Operation,
    duration: Duration,
    figures: &Figures,
    error_type: Option<&'static str>,
) {
    let instruments = &entity.sinks.instruments;
    let mut attributes =
        figures.route.as_deref().map_or(entity.attributes(operation), Route::attributes);
    let with_error;
    if let Some(error_type) = error_type {
        with_error = [attributes, &[KeyValue::new(ERROR_TYPE, error_type)]].concat();
        attributes = &with_error;
    }
    let histogram = match operation {
        Operation::Process => &instruments.process_duration,
        _ => &instruments.operation_duration,
    };
    histogram.record(duration.as_secs_f64(), attributes);
    let count = figures.message_count as u64;
    match operation {
        Operation::Send | Operation::Schedule => instruments.sent.add(count, attributes),
        Operation::RenewMessageLock | Operation::RenewSessionLock => {
            instruments.renewals.add(count.max(1), attributes);
        }
        _ => {}
    }
    if let Some(queue) = &entity.sinks.queue {
        queue.submit(MetricCollection {
            operation,
            namespace: Arc::clone(&entity.sinks.host),
            entity_path: Arc::clone(&entity.path),
            ended_at: clock::now(),
            duration,
            figures: figures.clone(),
            error_type,
        });
    }
}
