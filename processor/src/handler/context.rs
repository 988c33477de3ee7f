//! What a handler is given.

use std::{any::Any, fmt, sync::Arc, time::SystemTime};

use bytes::Bytes;
use servicebus_message::{BoxError, Error, ReceivedMessage};
use servicebus_settlement::{AbandonOptions, DeadLetterOptions, DeferOptions, Holder, Outcome};

use super::session_methods;
use crate::{
    control::{Control, processor_methods},
    delivery::{CallId, Held, Link},
    lifecycle::{Event, JobId},
    unit_of_work::Work,
};

/// One message, and what a handler can do with it. Clones are the same delivery.
///
/// A settlement does nothing until it is polled. The first one polled claims the message, and goes
/// on if its future is dropped. A later one fails with
/// [`AlreadySettled`](crate::ErrorKind::AlreadySettled), and no automatic settlement follows, even
/// if the broker refused the first. `Ok` means that the broker has confirmed it. In a session's
/// batch, a completion is refused until the messages before it are settled.
///
/// Processing ends when the handler's future does. A clone kept for longer has no lock renewal.
#[derive(Clone)]
pub struct MessageContext {
    pub(crate) held: Held,
    pub(crate) message: ReceivedMessage,
    pub(crate) attempt: u32,
    pub(crate) job: JobId,
    pub(crate) call: CallId,
}

impl MessageContext {
    /// The message.
    pub fn message(&self) -> &ReceivedMessage {
        &self.message
    }

    /// Which attempt this is, from 1, as the retry policy counts. Without one, the delivery count.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Whether the retry policy gives up if this attempt fails.
    ///
    /// Without a policy it is `false`: a processor is not told the entity's maximum delivery count.
    pub fn is_last_attempt(&self) -> bool {
        self.held.consumer().settling.rules.retry.is_last_attempt(self.attempt)
    }

    /// The id that the message was first sent with. A rescheduled retry and a replayed dead letter
    /// are copies with ids of their own.
    pub fn original_message_id(&self) -> Option<&str> {
        self.held.original_id()
    }

    /// Gives this message a failure of its own, whatever the handler returns. It is for batches.
    ///
    /// When the handler ends, `error` is treated as if it had been returned for this message alone:
    /// it goes to the error handler and through the retry policy. Only the first call counts. In a
    /// session the messages after this one run again once it is settled, so stop at it.
    ///
    /// ```
    /// # use servicebus_processor::{BoxError, MessageContext};
    /// # async fn store(_: &str) -> Result<(), BoxError> { Ok(()) }
    /// async fn handle(batch: Vec<MessageContext>) -> Result<(), BoxError> {
    ///     for context in &batch {
    ///         if let Err(error) = store(context.message().text()?).await {
    ///             context.fail(error);
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn fail(&self, error: impl Into<BoxError>) {
        self.held.fail(error.into().into());
    }

    /// The transaction that the processor's [unit of work](crate::unit_of_work) has begun for this
    /// call, if it is a `W` and the call has not ended.
    pub fn work<W: Work>(&self) -> Option<Arc<W>> {
        (self.held.work(self.call)? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Whether its failure would make the rest of its batch run again.
    pub(crate) fn holds_up_later_messages(&self) -> bool {
        self.held.consumer().holder() == Holder::SessionLock
    }

    /// Removes the message, and sends what was [noted](Self::send).
    ///
    /// If those sends or their transaction fail, the message is not settled, and the attempt has
    /// failed whatever the handler returns.
    pub async fn complete(&self) -> Result<(), Error> {
        self.settle(Outcome::Complete).await
    }

    /// Makes the message available again, and raises its delivery count.
    pub async fn abandon(&self) -> Result<(), Error> {
        self.abandon_with(AbandonOptions::new()).await
    }

    /// Abandons the message, and changes its properties.
    pub async fn abandon_with(&self, options: AbandonOptions) -> Result<(), Error> {
        self.settle(Outcome::Abandon(options)).await
    }

    /// Sets the message aside, to be received only by its sequence number.
    pub async fn defer(&self) -> Result<(), Error> {
        self.defer_with(DeferOptions::new()).await
    }

    /// Defers the message, and changes its properties.
    pub async fn defer_with(&self, options: DeferOptions) -> Result<(), Error> {
        self.settle(Outcome::Defer(options)).await
    }

    /// Moves the message to the dead-letter queue. A string is taken as the reason.
    pub async fn dead_letter(&self, options: impl Into<DeadLetterOptions>) -> Result<(), Error> {
        self.settle(Outcome::DeadLetter(options.into())).await
    }

    /// Makes the message available again, and leaves its delivery count as it is.
    ///
    /// It comes straight back unless the processor is stopping. If its link is gone it is abandoned
    /// instead. A session's message returns as its session is given up, when the handler has ended.
    pub async fn release(&self) -> Result<(), Error> {
        self.settle(Outcome::Release).await
    }

    /// Renews the lock now, the session's if there is one, and gives its new end by the broker's clock.
    ///
    /// Locks are renewed without this, up to `max_auto_lock_renew_duration`.
    pub async fn renew_lock(&self) -> Result<SystemTime, Error> {
        self.at_broker(self.held.renew_lock()).await
    }

    /// Waits until the lock is lost, and gives the cause. If it never is, this never resolves.
    ///
    /// A handler is cancelled when its session is lost, and before its lock would run out past
    /// `max_auto_lock_renew_duration`. This resolves a second earlier, so that it can clean up.
    ///
    /// ```
    /// # use servicebus_processor::{BoxError, MessageContext};
    /// # async fn render(_: &str) -> Result<(), BoxError> { Ok(()) }
    /// async fn handle(context: MessageContext) -> Result<(), BoxError> {
    ///     tokio::select! {
    ///         result = render(context.message().text()?) => result,
    ///         cause = context.lock_lost() => Err(cause.into()),
    ///     }
    /// }
    /// ```
    pub async fn lock_lost(&self) -> Error {
        tokio::select! {
            biased;
            cause = self.held.lost() => cause,
            cause = self.held.warned() => cause,
        }
    }

    /// The id of the session that is held, in a processor with sessions.
    pub fn session_id(&self) -> Option<&str> {
        self.link().session_id()
    }

    session_methods!();
    processor_methods!();

    fn link(&self) -> &Link {
        &self.held.link
    }

    fn control(&self) -> &Arc<Control> {
        &self.held.consumer().control
    }

    async fn settle(&self, outcome: Outcome) -> Result<(), Error> {
        self.at_broker(self.held.settle_by_hand(self.call, outcome)).await
    }

    async fn read_state(&self) -> Result<Option<Bytes>, Error> {
        self.at_broker(self.held.session_state()).await
    }

    async fn write_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        self.at_broker(self.held.set_session_state(self.call, state)).await
    }

    /// A handler that waits for the broker is not stuck, and a restart would not help it.
    async fn at_broker<T>(&self, request: impl Future<Output = T>) -> T {
        struct Waiting<'a>(&'a MessageContext);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.held.consumer().mailbox.tell(Event::AwaitsBroker(self.0.job, false));
            }
        }

        self.held.consumer().mailbox.tell(Event::AwaitsBroker(self.job, true));
        let _waiting = Waiting(self);
        request.await
    }
}

impl fmt::Debug for MessageContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageContext")
            .field("entity_path", &self.entity_path())
            .field("message", &self.message)
            .field("attempt", &self.attempt)
            .finish()
    }
}
