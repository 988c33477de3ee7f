//! OpenTelemetry's global tracer and meter, where the application has installed real ones.
//!
//! OpenTelemetry hands out do-nothing stand-ins otherwise, and has no call that tells them apart.
//! Knowing it saves reading the clock and building attributes for every message.

use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::metrics::{Counter, Histogram, Meter, UpDownCounter};
use opentelemetry::trace::{
    Span, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState, Tracer,
};
use opentelemetry::{Context, InstrumentationScope};

fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("servicebus-processor")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// The stand-in echoes a span's parent. A real tracer never does, and exports nothing for a probe
/// that is both suppressed and unsampled.
pub(crate) fn installed_tracer() -> Option<BoxedTracer> {
    let (trace, span) = (TraceId::from(1), SpanId::from(1));
    let parent = SpanContext::new(trace, span, TraceFlags::NOT_SAMPLED, true, TraceState::NONE);
    let context = Context::new().with_telemetry_suppressed().with_remote_span_context(parent);
    let tracer = global::tracer_with_scope(scope());
    let probe = tracer.start_with_context("probe", &context);
    (probe.span_context().span_id() != span).then_some(tracer)
}

/// The stand-in is a provider of no size, which has nowhere to keep a measurement.
pub(crate) fn installed_instruments() -> Option<Instruments> {
    let provider = global::meter_provider();
    (size_of_val(&*provider) > 0).then(|| Instruments::new(&provider.meter_with_scope(scope())))
}

pub(crate) struct Instruments {
    pub(crate) operation_duration: Histogram<f64>,
    pub(crate) process_duration: Histogram<f64>,
    pub(crate) lag: Histogram<f64>,
    pub(crate) sent: Counter<u64>,
    pub(crate) consumed: Counter<u64>,
    pub(crate) renewals: Counter<u64>,
    pub(crate) lost_locks: Counter<u64>,
    pub(crate) reconnects: Counter<u64>,
    pub(crate) running_handlers: UpDownCounter<i64>,
    pub(crate) held_sessions: UpDownCounter<i64>,
}

/// The boundaries that the messaging conventions advise, in seconds.
const DURATION_BUCKETS: &[f64] =
    &[0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];

/// A backlog is measured in minutes and hours.
const LAG_BUCKETS: &[f64] =
    &[0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 21600.0, 86400.0];

impl Instruments {
    fn new(meter: &Meter) -> Self {
        let seconds = |name: &'static str, buckets: &[f64], description: &'static str| {
            let histogram = meter.f64_histogram(name).with_boundaries(buckets.to_vec());
            histogram.with_unit("s").with_description(description).build()
        };
        let counter = |name: &'static str, unit: &'static str, description: &'static str| {
            let counter = meter.u64_counter(name);
            counter.with_unit(unit).with_description(description).build()
        };
        let level = |name: &'static str, unit: &'static str, description: &'static str| {
            let level = meter.i64_up_down_counter(name);
            level.with_unit(unit).with_description(description).build()
        };
        Self {
            operation_duration: seconds(
                "messaging.client.operation.duration",
                DURATION_BUCKETS,
                "Time taken by a call to the broker, with its retries",
            ),
            process_duration: seconds(
                "messaging.process.duration",
                DURATION_BUCKETS,
                "Time taken by a handler, its error handler and the settlement",
            ),
            lag: seconds(
                "messaging.servicebus.receiver.lag",
                LAG_BUCKETS,
                "Time from a message's enqueuing to its delivery to the application",
            ),
            sent: counter(
                "messaging.client.sent.messages",
                "{message}",
                "Messages that the application tried to send or schedule",
            ),
            consumed: counter(
                "messaging.client.consumed.messages",
                "{message}",
                "Messages delivered to the application",
            ),
            renewals: counter(
                "messaging.servicebus.lock.renewals",
                "{renewal}",
                "Attempts to renew the lock of a message or a session",
            ),
            lost_locks: counter(
                "messaging.servicebus.lock.losses",
                "{lock}",
                "Locks of messages and sessions that were lost",
            ),
            reconnects: counter(
                "messaging.servicebus.processor.reconnects",
                "{reconnect}",
                "Receive links that a processor replaced after a fault",
            ),
            running_handlers: level(
                "messaging.servicebus.processor.running_handlers",
                "{handler}",
                "Handlers that are running",
            ),
            held_sessions: level(
                "messaging.servicebus.processor.held_sessions",
                "{session}",
                "Sessions that are locked by a processor",
            ),
        }
    }
}
