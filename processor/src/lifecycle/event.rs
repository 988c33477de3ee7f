//! What the lifecycle is told, and what it asks for. `M` is a delivered message, which it never opens.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::{Evidence, Target};
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::health::ParkedMessage;

/// All that the lifecycle asks of a message.
pub(crate) trait Delivered: Send + 'static {
    /// Whether its lock is known to be lost.
    fn is_lost(&self) -> bool;

    /// Its size in bytes, as it came.
    fn size(&self) -> usize;

    fn sequence_number(&self) -> i64;
}

/// A message that waits is dead-lettered at most so long before a time to live would end.
pub(crate) const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

/// A message of a session, as a peek showed it.
pub(crate) struct Seen {
    pub(crate) sequence_number: i64,
    /// The end of its time to live, less the margin.
    pub(crate) deadline: Option<Instant>,
}

/// Ids only rise and are never used twice, so an event from an old link cannot reach a new one.
pub(crate) type LinkId = u64;
pub(crate) type JobId = u64;
/// The same for every delivery of a message, and for its copies.
pub(crate) type MessageKey = u64;
/// Only a batch has more than one.
pub(crate) type Messages<M> = SmallVec<[M; 1]>;

/// What the user last asked for. Once it is `Close` or beyond, it never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DesiredState {
    Stop,
    Run,
    Close,
    /// The processor was dropped: close, and wait for no handler.
    CloseNow,
}

pub(crate) enum Event<M> {
    Commanded {
        desired: DesiredState,
        concurrency: usize,
    },
    /// An attach ended, with the session that it was granted.
    Opened(LinkId, Result<Option<String>, Error>),
    /// A wait for a session has lasted long enough to show that the broker does not refuse it.
    AwaitingSession(LinkId),
    NoSessionFree(LinkId),
    Link(LinkId, LinkNews<M>),
    /// A release was answered, and took effect or not.
    HandedBack {
        released: bool,
    },
    /// The broker confirmed a settlement, so long after it was sent. Only `auto_prefetch` is told.
    Confirmed(Duration),
    /// The broker said that it is busy, and is left to rest for so long.
    Throttled(Duration),
    /// The tower service was not ready when a job asked.
    ServiceBusy,
    /// The tower service was called for this job, and was ready `at_once` or after a wait.
    ServiceCalled {
        job: JobId,
        at_once: bool,
    },
    /// A dependency wants no call for so long.
    Paused(Duration),
    /// Committed outputs lie in the transfer dead-letter queue, or no longer do.
    Undelivered(Option<Error>),
    /// An error went to the error handler or the log.
    Reported(Error),
    /// A job's handler has begun to wait for the broker, or has ended that.
    AwaitsBroker(JobId, bool),
    /// A job's user code has ended, and its settlements are on their way.
    Concluding(JobId, Concluding),
    /// They were not applied, so its handler runs again.
    CallingAgain(JobId),
    JobEnded(JobId, JobEnd<M>),
}

/// Messages of one job that have failed.
pub(crate) struct FailedMessages {
    pub(crate) job: JobId,
    pub(crate) keys: Vec<MessageKey>,
    /// Whether others of their batch have just succeeded.
    pub(crate) beside_a_success: bool,
    /// Whether all have failed for good, so that none will come again.
    pub(crate) are_permanent: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Concluding {
    /// Whether its handler has succeeded.
    pub(crate) succeeded: bool,
    /// Whether every message of the job is on its way out of the entity.
    pub(crate) removing: bool,
    /// How many of them may stay in their slot.
    pub(crate) staying: usize,
    /// How many bytes it is sending.
    pub(crate) output: usize,
    /// Whether the handler gets the messages again if the settlement is not applied.
    pub(crate) may_call_again: bool,
    pub(crate) cut_off: bool,
}

pub(crate) enum LinkNews<M> {
    Delivered(M),
    Drained,
    ProbeAnswered,
    LookedAhead(Vec<Seen>),
    /// The link or its session's lock is gone, or the link ignores a probe.
    Failed(Error),
    /// Nothing more will come from the link.
    Closed,
    HookEnded(Result<(), Error>),
    ReleaseRequested,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    SessionOpened,
    SessionClosing,
}

pub(crate) enum Action<M> {
    Open(LinkId, Target),
    /// Attach a link to the retry queue.
    OpenRetryQueue(LinkId),
    Grant(LinkId, u32),
    Drain(LinkId),
    Probe(LinkId),
    /// Peek at the messages of a session, from this sequence number on.
    LookAhead(LinkId, i64),
    Close(LinkId),
    /// The link is closed, and nothing more will be asked of it.
    Forget(LinkId),
    RunHook(LinkId, Hook),
    Dispatch(Job<M>),
    /// Release a message that no handler has seen, or that was parked.
    HandBack(M),
    /// Let go of a message without settling it. A session's returns when its link closes.
    Discard(M),
    /// A link ended undrained, and up to so many deleted messages may have been on their way.
    PossiblyLost {
        messages: usize,
        cause: Option<Error>,
    },
    /// End all user code.
    CutOff,
    /// As many messages as were asked for have been processed.
    Exhausted,
    Fault {
        error: Error,
        routine: bool,
    },
    Recovered,
    Stalled(Error),
    CircuitOpened(Option<Error>),
    CircuitClosed,
}

/// The messages that get one slot.
pub(crate) struct Job<M> {
    pub(crate) id: JobId,
    pub(crate) messages: Messages<M>,
    pub(crate) kind: JobKind,
}

pub(crate) enum JobKind {
    Fresh,
    Parked {
        /// What is known of each message by now.
        evidence: Vec<Evidence>,
        /// Whether they are to go back, since `max_messages` is reached.
        is_ending: bool,
    },
    /// A time to live is about to end, its own or one in its session. No handler is called, so the
    /// job has no slot.
    Expiring,
}

/// What became of a message.
pub(crate) enum Fate<M> {
    /// It is out of the way: completed, deferred or dead-lettered. One that may have failed before
    /// has its key.
    Removed(Option<MessageKey>),
    /// It is back in the entity, and the delivery has counted.
    Returned,
    /// It is back, or returns with its session, and the delivery has not counted.
    Released,
    /// It was not settled.
    Left,
    /// The broker did not confirm its settlement.
    Unconfirmed,
    Parked(Box<Parked<M>>),
    /// It is still locked, and has to wait for an earlier message or for the circuit to close.
    Behind(M),
}

pub(crate) struct JobEnd<M> {
    pub(crate) fates: SmallVec<[Fate<M>; 1]>,
    /// Whether the handler succeeded for a message, and the broker took what followed.
    pub(crate) succeeded: bool,
    /// How many of the messages were cut off at the drain timeout.
    pub(crate) cut_off: usize,
}

impl<M> Default for JobEnd<M> {
    fn default() -> Self {
        Self { fates: SmallVec::new(), succeeded: false, cut_off: 0 }
    }
}

/// A failed message, still locked, that comes due after `delay`.
pub(crate) struct Parked<M> {
    pub(crate) message: M,
    pub(crate) key: MessageKey,
    pub(crate) delay: Duration,
    pub(crate) keeps_slot: bool,
    /// When it comes due whatever else holds, since a time to live is about to end.
    pub(crate) expires: Option<Instant>,
    /// What the health says of it.
    pub(crate) shown: ParkedMessage,
}
