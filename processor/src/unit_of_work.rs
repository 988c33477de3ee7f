//! How a database's transaction takes part in a message's way: what `servicebus-outbox` implements,
//! and what a store on another driver would.
//!
//! 1. [`UnitOfWork::begin`] opens a transaction, and claims each input in an inbox.
//! 2. The handler is called for the inputs that are [`Claim::First`], and writes through the [`Work`].
//! 3. If it succeeds and its outputs can be sent, [`Work::commit`] stores them with its writes.
//! 4. The outputs are sent, and the input is completed.
//! 5. [`UnitOfWork::completed`] hears of that, and may delete the stored outputs.
//!
//! After any failure the work is dropped, which has to roll it back. An input that comes again after
//! a commit is a [`Claim::Repeat`], and goes on at step 4 with what was stored.
//!
//! A session's state is committed in step 3, and reaches the broker in step 4. Its message may die
//! in between, so the store keeps it for the session, as a [`PendingState`].

use std::{any::Any, fmt, sync::Arc, time::SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use servicebus_message::{BoxError, Entity, Message, ReceivedMessage, copies};
use servicebus_settlement::Failure;

/// A store that makes a handler's writes happen once, for
/// [`ProcessorBuilder::unit_of_work`](crate::ProcessorBuilder::unit_of_work).
#[async_trait]
pub trait UnitOfWork: Send + Sync + 'static {
    /// Begins a transaction, and gives one claim for each input. Only a batch has several.
    ///
    /// An error counts as a failure of the handler, so a database that is down is an outage.
    /// A [session](Input::session) has one transaction at a time, so this waits for an open one.
    async fn begin(&self, inputs: &[Input]) -> Result<(Arc<dyn Work>, Vec<Claim>), BoxError>;

    /// The broker has confirmed the input's effects and its completion. It must not block.
    fn completed(&self, input: &Input);

    /// The last state that was committed for `session`, unless the broker is known to have it. Like
    /// [`begin`](Self::begin), it waits for the session's open transaction.
    ///
    /// It is asked before a session's first step, after a step that is in doubt, and when a hook
    /// uses the state.
    async fn pending_state(&self, session: &Session) -> Result<Option<PendingState>, BoxError>;

    /// The broker has that state now, so it must not be given again. A later commit's stays pending.
    async fn state_stored(&self, session: &Session, state: &PendingState) -> Result<(), BoxError>;

    /// A processor is closing, and waits a moment for what [`completed`](Self::completed) has put off.
    async fn flush(&self) {}
}

/// An open transaction, which the handler reaches through [`work`](crate::MessageContext::work).
#[async_trait]
pub trait Work: Any + Send + Sync {
    /// Stores the effects of each input that was [`Claim::First`], in their order, and commits.
    ///
    /// An error may leave the outcome unknown. Nothing is sent then, and the next claim tells.
    async fn commit(&self, effects: &[Effects]) -> Result<(), BoxError>;
}

/// What the inbox says of an input.
#[derive(Debug)]
pub enum Claim {
    /// It is new, and the transaction holds it.
    First,
    /// It has been handled. These outputs may not have reached the broker yet.
    Repeat(Vec<(Entity, Message)>),
    /// It fails so, and no handler sees it.
    Refused(Failure),
}

/// What a handler has noted for the broker.
#[derive(Clone, Default)]
pub struct Effects {
    /// Its outputs in their order, each with its id and its trace context.
    pub sends: Vec<(Entity, Message)>,
    /// The session's new state, if it changes. The inner `None` clears it.
    pub session_state: Option<Option<Bytes>>,
}

/// A session that a processor holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Session {
    /// The path of its queue or subscription.
    pub entity_path: String,
    /// Its id.
    pub id: String,
}

/// A session's state that is committed, and that the broker may not have.
#[derive(Clone)]
pub struct PendingState {
    /// `None` clears it.
    pub state: Option<Bytes>,
    /// Whatever tells the store which commit has set it.
    pub commit: Vec<u8>,
}

/// A message that is about to be handled.
#[derive(Clone, Debug)]
pub struct Input {
    pub(crate) message: ReceivedMessage,
    pub(crate) entity_path: String,
    pub(crate) session: Option<Session>,
    pub(crate) is_atomic: bool,
}

impl Input {
    /// The message.
    pub fn message(&self) -> &ReceivedMessage {
        &self.message
    }

    /// The path of the processor's queue or subscription.
    pub fn entity_path(&self) -> &str {
        &self.entity_path
    }

    /// The session of which it is a step, in a processor with sessions.
    pub fn session(&self) -> Option<&Session> {
        self.session.as_ref()
    }

    /// The id that the message was first sent with.
    pub fn original_message_id(&self) -> Option<&str> {
        copies::original_message_id_in(&self.message, &self.entity_path)
    }

    /// The sequence number and the enqueue time of its first arrival. Its redeliveries, retries and
    /// replays have the same, and a sender's duplicate has others.
    pub fn origin(&self) -> (i64, Option<SystemTime>) {
        copies::first_arrival_in(&self.message, &self.entity_path)
    }

    /// Whether its outputs and its completion are [one transaction](crate::ProcessorBuilder::atomic).
    pub fn is_atomic(&self) -> bool {
        self.is_atomic
    }
}

impl fmt::Debug for Effects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Effects")
            .field("sends", &self.sends)
            .field("sets_session_state", &self.session_state.is_some())
            .finish()
    }
}

impl fmt::Debug for PendingState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingState").finish_non_exhaustive()
    }
}
