//! Descriptions of faults to inject.

use std::time::Duration;

use crate::condition::Condition;

/// Something that a client asks of the broker, and that a [`Fault`] can strike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Opening a connection. A refused one is reset at once, whatever the condition.
    Connect,
    /// Putting a token to `$cbs`.
    PutToken,
    /// Attaching a send or receive link, with or without a session.
    Attach,
    /// Attaching a receive link that asks for a session.
    AcceptSession,
    /// Keeping a send or receive link whose attach has just been answered. A refusal detaches the
    /// link at once; the other effects leave it alone.
    KeepLink,
    /// Sending or scheduling messages.
    Send,
    /// Settling a message on its link or by lock token.
    Settle,
    /// Settling a message on its link only.
    SettleOnLink,
    /// Renewing a message lock or a session lock.
    Renew,
    /// Draining a link's credit. A refused drain detaches the link.
    Drain,
    /// Any request to `$management`.
    Request,
    /// Detaching a send or receive link.
    Detach,
    /// Any request to the administration API but `/health`. A refusal has the condition's HTTP
    /// status, and `EntityAlreadyExists` is the passing conflict with another change (40901).
    Administer,
    /// Declaring a transaction, which belongs to no entity yet.
    Declare,
    /// Committing a transaction or rolling it back. Its entity is the queue or topic that it works
    /// in. A refused one is rolled back, and an ignored one stays open until its time limit.
    Discharge,
    /// Committing a transaction: a [`Discharge`](Self::Discharge) that is no rollback.
    Commit,
    /// Giving a receive link more credit. The answer is the deliveries: until then the credit takes
    /// no message, and a drain does not end. A refusal detaches the link.
    Receive,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    Refuse(Condition),
    Ignore,
    Delay(Duration),
    Hold,
    DelayReply(Duration),
    LoseReply,
}

/// A way for an [`Operation`] to go wrong. Unless narrowed, it strikes every time, on every
/// entity, until it is cleared.
///
/// ```
/// use std::time::Duration;
/// use servicebus_broker::{Condition, Fault, Operation};
///
/// let throttled = Fault::refuse(Operation::Settle, Condition::ServerBusy)
///     .on("orders")
///     .lasting(Duration::from_secs(3));
/// let unconfirmed = Fault::lose_reply(Operation::Send).times(1);
/// ```
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is passed to `Broker::inject`"]
pub struct Fault {
    pub(crate) operation: Operation,
    pub(crate) effect: Effect,
    pub(crate) entity: Option<String>,
    pub(crate) skip: u64,
    pub(crate) times: Option<u64>,
    pub(crate) lasting: Option<Duration>,
}

impl Fault {
    fn new(operation: Operation, effect: Effect) -> Self {
        Self { operation, effect, entity: None, skip: 0, times: None, lasting: None }
    }

    /// The operation is not carried out, and is answered with an error.
    pub fn refuse(operation: Operation, condition: Condition) -> Self {
        Self::new(operation, Effect::Refuse(condition))
    }

    /// The operation is neither carried out nor answered.
    pub fn ignore(operation: Operation) -> Self {
        Self::new(operation, Effect::Ignore)
    }

    /// The operation is carried out and answered late. Others overtake it.
    pub fn delay(operation: Operation, by: Duration) -> Self {
        Self::new(operation, Effect::Delay(by))
    }

    /// The operation waits until the fault is cleared, which orders events without a timer.
    pub fn hold(operation: Operation) -> Self {
        Self::new(operation, Effect::Hold)
    }

    /// The operation is carried out at once, and answered late.
    pub fn delay_reply(operation: Operation, by: Duration) -> Self {
        Self::new(operation, Effect::DelayReply(by))
    }

    /// The operation is carried out, and never answered.
    pub fn lose_reply(operation: Operation) -> Self {
        Self::new(operation, Effect::LoseReply)
    }

    /// Strikes only the entity at this path. For a token, that is its audience.
    pub fn on(mut self, entity: impl ToString) -> Self {
        self.entity = Some(entity.to_string());
        self
    }

    /// Lets this many operations through before it first strikes.
    pub fn after(mut self, operations: u64) -> Self {
        self.skip = operations;
        self
    }

    /// Strikes at most this many times.
    pub fn times(mut self, times: u64) -> Self {
        self.times = Some(times);
        self
    }

    /// Clears itself this long after it is injected.
    pub fn lasting(mut self, duration: Duration) -> Self {
        self.lasting = Some(duration);
        self
    }
}
