//! The span that covers a handler, its error handler and the settlement.

use std::fmt::{self, Display};
use std::sync::Arc;

use parking_lot::Mutex;
use servicebus_message::ReceivedMessage;

use crate::publisher::Figures;
use crate::recording::{Details, Recording, Started};
use crate::route::Route;
use crate::{EntityTelemetry, InTrace, Operation, TraceContext, headers};

impl EntityTelemetry {
    /// Starts the process span of a message that is being dispatched, and counts it as consumed.
    ///
    /// The parent is the message's context. Without a valid one, the span starts a new trace.
    pub fn process(&self, message: &ReceivedMessage) -> ProcessSpan {
        if !self.0.is_watched() {
            return ProcessSpan { context: TraceContext::of_message(message), recording: None };
        }
        let route = self.0.routes.as_ref().and_then(|routes| routes.of(message));
        let details = || Details {
            route: route.as_ref().map(|route| Arc::clone(&route.name)),
            ..Details::of_message(message)
        };
        let attributes =
            route.as_deref().map_or(self.0.attributes(Operation::Process), Route::attributes);
        let figures = Figures {
            message_count: 1,
            delivery_count: Some(message.delivery_count()),
            lag: self.0.consumed(attributes, message),
            route: route.clone(),
        };
        self.start_processing(TraceContext::of_message(message), details, figures)
    }

    /// Starts the process span of a batch, and counts its messages as consumed.
    ///
    /// The span starts a new trace, and links to the context of each message.
    pub fn process_batch<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a ReceivedMessage, IntoIter: Clone>,
    ) -> ProcessSpan {
        let messages = messages.into_iter();
        let details = || {
            let links = messages.clone().filter_map(headers::of_received);
            Details::of_batch(messages.clone().count(), links)
        };
        let mut figures = Figures::default();
        for message in messages.clone() {
            self.0.consumed(self.0.attributes(Operation::Process), message);
            figures.message_count += 1;
        }
        self.start_processing(TraceContext::remote(None), details, figures)
    }

    fn start_processing(
        &self,
        parent: TraceContext,
        details: impl FnOnce() -> Details,
        figures: Figures,
    ) -> ProcessSpan {
        let span = Started::new(&self.0, Operation::Process, parent, details);
        let context = span.context.clone();
        let recording = Recording::new(self, Operation::Process, Some(span), figures);
        ProcessSpan { context, recording: Some(Arc::new(Mutex::new(Some(recording)))) }
    }
}

/// An attempt on one message that failed.
pub struct FailedAttempt<'a> {
    /// Its number, from 1.
    pub attempt: u32,
    /// The id that the message was first sent with.
    pub original_id: Option<&'a str>,
    /// The value of `error.type`.
    pub error_type: &'static str,
    /// What went wrong.
    pub error: &'a dyn Display,
}

/// The processing of one message or batch. Clones are cheap, and are all the same span.
///
/// If its last clone is dropped before [`end`](Self::end) is called, it ends as cancelled.
#[derive(Clone)]
pub struct ProcessSpan {
    context: TraceContext,
    /// Missing where nothing could see it.
    recording: Option<Arc<Mutex<Option<Recording>>>>,
}

impl ProcessSpan {
    /// The context that the span's children take.
    pub fn context(&self) -> &TraceContext {
        &self.context
    }

    /// Whether nothing is recorded and no trace passes through, so that nothing needs its scope.
    pub fn is_idle(&self) -> bool {
        self.recording.is_none() && self.context.is_empty()
    }

    /// Runs `future` inside the span, on whichever task polls it.
    pub fn scope<F: IntoFuture>(&self, future: F) -> InTrace<F::IntoFuture> {
        self.context.scope(future)
    }

    /// Notes the number of the attempt that begins. The span ends with the last.
    pub fn attempt(&self, number: u32) {
        self.record(|recording| recording.attempt = Some(number));
    }

    /// Counts a failed attempt and adds it to the span as an event, whatever follows it.
    pub fn attempt_failed(&self, failed: &FailedAttempt<'_>) {
        self.record(|recording| recording.attempt_failed(failed));
    }

    /// Marks the processing as failed. Only the first failure is kept.
    ///
    /// `error_type` becomes the attribute `error.type` of the span and of its metrics.
    pub fn fail(&self, error_type: &'static str, description: &dyn Display) {
        self.record(|recording| recording.fail(error_type, description));
    }

    /// Ends the span and records its duration, whatever clones remain. Later calls do nothing.
    pub fn end(&self) {
        if let Some(recording) = self.recording.as_ref().and_then(|it| it.lock().take()) {
            recording.finish();
        }
    }

    fn record(&self, change: impl FnOnce(&mut Recording)) {
        if let Some(shared) = &self.recording
            && let Some(recording) = &mut *shared.lock()
        {
            change(recording);
        }
    }
}

impl fmt::Debug for ProcessSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProcessSpan").field(&self.context).finish()
    }
}
