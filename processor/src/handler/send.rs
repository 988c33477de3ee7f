//! What a handler sends with its message's completion.

use servicebus_message::{Entity, Error, Message, Value};
use servicebus_settlement::Advice;

use super::{MessageContext, reply_to};

impl MessageContext {
    /// Notes a message for the queue or topic `to`. It is sent only if this message is completed,
    /// automatically or by [`complete`](Self::complete).
    ///
    /// Any other outcome, and each failed attempt, discards it. If the broker refuses it, the attempt
    /// fails. With [`atomic`](crate::ProcessorBuilder::atomic) it leaves in one transaction with the
    /// completion. Without, it is confirmed first, so a crash in between sends it again.
    ///
    /// A message with no id of its own gets one that is the same each time this message is handled,
    /// so that duplicate detection drops a repeat. It continues the current trace, and loses
    /// the marks that it inherited from a retry, a replay or a dead letter. A dead letter that goes
    /// home unchanged is marked as a replay's copy.
    ///
    /// It fails in receive-and-delete mode, once this message is settled or the attempt has ended,
    /// for an invalid message or destination, and past 10,000 messages (100 with `atomic`).
    ///
    /// Nothing leaves until every destination has accepted a link and each message's size.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use servicebus_processor::{BoxError, Message, MessageContext};
    /// async fn bill(context: MessageContext) -> Result<(), BoxError> {
    ///     context.send("invoices", Message::from(context.message()))?;
    ///     context.send("reminders", Message::new("unpaid?").with_delay(Duration::from_secs(86_400)))?;
    ///     Ok(())
    /// }
    /// ```
    pub fn send(&self, to: impl Into<Entity>, message: impl Into<Message>) -> Result<(), Error> {
        self.held.note_send(self.call, &self.message, to.into(), message.into())
    }

    /// [Sends](Self::send) a message to the entity that this one's `reply_to` names, if `allowed`
    /// covers it.
    ///
    /// The requester chooses `reply_to`, so without a limit it could make this service write to any
    /// entity that its key reaches. `allowed` is a name, or several between commas, in which `*` stands
    /// for any text and case does not count. `"*"` allows all. A `reply_to` may also be the URL of an
    /// entity in this namespace.
    ///
    /// Unless it was given a correlation id, the reply gets this message's
    /// [original id](Self::original_message_id). It goes to the session that `reply_to_session_id`
    /// names, if there is one.
    ///
    /// A `reply_to` that is missing fails as [`InvalidArgument`](crate::ErrorKind::InvalidArgument), and one
    /// that is not allowed as [`NotAllowed`](crate::ErrorKind::NotAllowed). Both are
    /// [permanent](crate::Failure::permanent), so a handler that returns them dead-letters the request.
    ///
    /// ```
    /// # use servicebus_processor::{BoxError, MessageContext};
    /// async fn answer(context: MessageContext) -> Result<(), BoxError> {
    ///     Ok(context.reply("replies-*", "pong")?)
    /// }
    /// ```
    pub fn reply(&self, allowed: &str, message: impl Into<Message>) -> Result<(), Error> {
        let (request, mut reply) = (self.message(), message.into());
        let to = reply_to::entity(request.reply_to(), self.namespace(), allowed)
            .and_then(|to| self.held.consumer().output.check(&to).map(|()| to))
            .map_err(|error| Advice::Permanent.attach(error))?;
        if !reply.has_own_correlation_id() {
            let id: Value = match self.original_message_id() {
                // The requester may be waiting for the id in the AMQP type that it sent.
                id if id == request.message_id() => request.raw_message_id().into(),
                id => id.into(),
            };
            reply = reply.with_correlation_id(id);
        }
        if let Some(session_id) = request.reply_to_session_id() {
            reply = reply.with_session_id(session_id);
        }
        self.send(to, reply)
    }
}
