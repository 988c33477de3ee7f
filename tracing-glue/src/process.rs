//! The span that covers a handler, its error handler and the settlement.

use std::fmt::{self, Display};
use std::sync::Arc;

use parking_lot::Mutex;
use servicebus_message::ReceivedMessage;

use crate::publisher::Figures;
use crate::recording::{Details, Recording, Started};
use crate::{EntityTelemetry, InTrace, Operation, TraceContext, headers};

impl EntityTelemetry {
    /// Starts the process span of a message that is being dispatched, and counts it as consumed.
    ///
    /// The parent is the message's context. Without a valid one, the span starts a new trace.
    pub fn process(&self, message: &ReceivedMessage) -> ProcessSpan {
        let parent = TraceContext::remote(headers::of_received(message));
        let figures = || Figures {
            message_count: 1,
            delivery_count: Some(message.delivery_count()),
            lag: self.0.consumed(Operation::Process, message),
        };
        self.start_processing(parent, || Details::of_message(message), figures)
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
        let figures = || {
            let mut figures = Figures::default();
            for message in messages.clone() {
                self.0.consumed(Operation::Process, message);
                figures.message_count += 1;
            }
            figures
        };
        self.start_processing(TraceContext::remote(None), details, figures)
    }

    fn start_processing(
        &self,
        parent: TraceContext,
        details: impl FnOnce() -> Details,
        figures: impl FnOnce() -> Figures,
    ) -> ProcessSpan {
        let span = Started::new(&self.0, Operation::Process, parent, details);
        if !span.owned && !self.0.is_measured() {
            return ProcessSpan { context: span.context, recording: None };
        }
        let context = span.context.clone();
        let recording = Recording::new(self, Operation::Process, span, figures());
        ProcessSpan { context, recording: Some(Arc::new(Mutex::new(Some(recording)))) }
    }
}

/// The processing of one message or batch. Clones are cheap, and are all the same span.
///
/// If its last clone is dropped before [`end`](Self::end) is called, it ends as cancelled.
#[derive(Clone)]
pub struct ProcessSpan {
    context: TraceContext,
    recording: Option<Arc<Mutex<Option<Recording>>>>,
}

impl ProcessSpan {
    /// The context that the span's children take.
    pub fn context(&self) -> &TraceContext {
        &self.context
    }

    /// Runs `future` inside the span, on whichever task polls it.
    pub fn scope<F: IntoFuture>(&self, future: F) -> InTrace<F::IntoFuture> {
        self.context.scope(future)
    }

    /// Marks the processing as failed. Only the first failure is kept.
    ///
    /// `error_type` becomes the attribute `error.type` of the span and of its metrics.
    pub fn fail(&self, error_type: &'static str, description: &dyn Display) {
        if let Some(recording) = &self.recording
            && let Some(recording) = &mut *recording.lock()
        {
            recording.fail(error_type, description);
        }
    }

    /// Ends the span and records its duration, whatever clones remain. Later calls do nothing.
    pub fn end(&self) {
        let recording = self.recording.as_ref().and_then(|shared| shared.lock().take());
        if let Some(recording) = recording {
            recording.finish();
        }
    }
}

impl fmt::Debug for ProcessSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProcessSpan").field(&self.context).finish()
    }
}
