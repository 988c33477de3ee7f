//! The annotation and property names that Service Bus gives a meaning to.

/// The number that the broker gave a message.
pub const SEQUENCE_NUMBER: &str = "x-opt-sequence-number";
/// The number that a message had before it was forwarded.
pub const ENQUEUE_SEQUENCE_NUMBER: &str = "x-opt-enqueue-sequence-number";
/// When the broker took a message in.
pub const ENQUEUED_TIME: &str = "x-opt-enqueued-time";
/// When a message's lock runs out.
pub const LOCKED_UNTIL: &str = "x-opt-locked-until";
/// A message's lock token, among its delivery annotations.
pub const LOCK_TOKEN: &str = "x-opt-lock-token";
/// Whether a message is active, deferred or scheduled.
pub const MESSAGE_STATE: &str = "x-opt-message-state";
/// The entity in which a forwarded dead letter died.
pub const DEAD_LETTER_SOURCE: &str = "x-opt-deadletter-source";
/// When a scheduled message becomes available.
pub const SCHEDULED_ENQUEUE_TIME: &str = "x-opt-scheduled-enqueue-time";
/// The key that picks a partition.
pub const PARTITION_KEY: &str = "x-opt-partition-key";
/// The key that picks a partition of the transfer queue.
pub const VIA_PARTITION_KEY: &str = "x-opt-via-partition-key";

/// The annotations that only a broker writes.
pub const BROKER_ANNOTATIONS: [&str; 9] = [
    SEQUENCE_NUMBER,
    ENQUEUE_SEQUENCE_NUMBER,
    ENQUEUED_TIME,
    LOCKED_UNTIL,
    LOCK_TOKEN,
    MESSAGE_STATE,
    DEAD_LETTER_SOURCE,
    "x-opt-partition-id",
    "x-opt-offset",
];

/// The application property that says why a message was dead-lettered.
pub const DEAD_LETTER_REASON: &str = "DeadLetterReason";
/// The application property that goes with [`DEAD_LETTER_REASON`].
pub const DEAD_LETTER_DESCRIPTION: &str = "DeadLetterErrorDescription";

/// The application property that holds a W3C trace parent.
pub const TRACEPARENT: &str = "traceparent";
/// The application property that holds a W3C trace state.
pub const TRACESTATE: &str = "tracestate";
/// The application property in which Microsoft's SDKs repeat the trace parent.
pub const DIAGNOSTIC_ID: &str = "Diagnostic-Id";
/// The application properties that carry trace context.
pub(crate) const TRACE_HEADERS: [&str; 3] = [TRACEPARENT, TRACESTATE, DIAGNOSTIC_ID];

/// The application property of a rescheduled copy that numbers the attempt it is for, from 2.
pub const RETRY_ATTEMPT: &str = "retry-attempt";
/// The application property of a rescheduled copy that holds the first message's id.
pub const RETRY_ORIGINAL_MESSAGE_ID: &str = "retry-original-message-id";
/// The application property of a rescheduled copy that names the entity whose attempts it counts,
/// so that a message forwarded to another entity starts afresh there.
pub const RETRY_ENTITY: &str = "retry-entity";

/// The application property of a dead letter that says why it died, in a form that can be grouped.
pub const FAILURE_KIND: &str = "failure-kind";
/// The application property of a dead letter that counts the attempts made on it.
pub const FAILURE_ATTEMPTS: &str = "failure-attempts";
/// The application property that names the delivery in which a failing message's grace ended.
pub const FAILURE_GRACE_ENDED: &str = "failure-grace-ended";
