//! What the lifecycle is told, and what it asks for. `M` is a delivered message, which it never opens.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::Target;

use crate::ParkedMessage;

/// All that the lifecycle asks of a message.
pub(crate) trait Delivered: Send + 'static {
    /// Whether its lock is known to be lost.
    fn is_lost(&self) -> bool;

    /// Its size in bytes, as it came.
    fn size(&self) -> usize;
}

/// Ids only rise and are never used twice, so an event from an old link cannot reach a new one.
pub(crate) type LinkId = u64;
pub(crate) type JobId = u64;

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
    /// The broker said that it is busy.
    Throttled,
    /// The tower service was not ready when a job asked.
    ServiceBusy,
    /// The tower service was called for this job, and was ready `at_once` or after a wait.
    ServiceCalled {
        job: JobId,
        at_once: bool,
    },
    /// A job's messages had an attempt. It is `healthy` unless all `failed`, through no fault of their
    /// own. Only a circuit breaker is told of attempts without a failure.
    Attempted {
        job: JobId,
        failed: bool,
        healthy: bool,
    },
    /// An error went to the error handler or the log.
    Reported(Error),
    /// The handler has succeeded, and its sends or its commit are on their way. Credit follows them,
    /// but the slot is kept if the handler `may_run_again` in it.
    Sending {
        job: JobId,
        may_run_again: bool,
    },
    /// `removing` says that every message of the job is on its way out of the entity, and `parking`
    /// how many it will park.
    UserCodeEnded {
        job: JobId,
        removing: bool,
        parking: usize,
        cut_off: bool,
    },
    JobEnded(JobId, Summary<M>),
}

pub(crate) enum LinkNews<M> {
    Delivered(M),
    Drained,
    ProbeAnswered,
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
    OpenCompanion(LinkId),
    Grant(LinkId, u32),
    Drain(LinkId),
    Probe(LinkId),
    Close(LinkId),
    /// The link is closed, and nothing more will be asked of it.
    Forget(LinkId),
    RunHook(LinkId, Hook),
    Dispatch(Job<M>),
    /// Release a message that no handler has seen, or that served as a probe.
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
}

/// The messages for one call of the handler.
pub(crate) struct Job<M> {
    pub(crate) id: JobId,
    pub(crate) messages: Vec<M>,
    /// Whether the job tests what an open circuit breaker protects.
    pub(crate) probe: bool,
    /// Whether its messages were parked.
    pub(crate) parked: bool,
}

/// What became of a job's messages, from the best case for a session's order to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    /// They are out of the way: completed, deferred or dead-lettered.
    Removed,
    /// They are back in the entity.
    Returned,
    /// They were not settled, and return with their session.
    Unsettled,
    /// The broker did not confirm their settlement.
    Unconfirmed,
}

pub(crate) struct Summary<M> {
    pub(crate) fate: Fate,
    /// Whether the handler succeeded for a message, and the broker did not refuse what followed.
    pub(crate) succeeded: bool,
    pub(crate) finished: usize,
    pub(crate) cut_off: usize,
    pub(crate) released: usize,
    pub(crate) unconfirmed: usize,
    /// A failed probe, still locked, so that the next probe is another message.
    pub(crate) set_aside: Vec<M>,
    /// The messages of a session's batch that came after a failed one, and must run again.
    pub(crate) behind: Vec<M>,
    pub(crate) parked: Option<Parked<M>>,
}

/// Failed messages, still locked, that are to have another attempt after `delay`.
pub(crate) struct Parked<M> {
    pub(crate) messages: Vec<M>,
    pub(crate) delay: Duration,
    /// What the health says of the first of them.
    pub(crate) first: ParkedMessage,
}

impl<M> Summary<M> {
    pub(crate) fn new(fate: Fate) -> Self {
        Self {
            fate,
            succeeded: false,
            finished: 0,
            cut_off: 0,
            released: 0,
            unconfirmed: 0,
            set_aside: Vec::new(),
            behind: Vec::new(),
            parked: None,
        }
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.fate = self.fate.max(other.fate);
        self.succeeded |= other.succeeded;
        self.finished += other.finished;
        self.cut_off += other.cut_off;
        self.released += other.released;
        self.unconfirmed += other.unconfirmed;
        self.set_aside.extend(other.set_aside);
        self.behind.extend(other.behind);
        match (&mut self.parked, other.parked) {
            (Some(parked), Some(more)) => {
                parked.messages.extend(more.messages);
                parked.delay = parked.delay.max(more.delay);
            }
            (parked @ None, more) => *parked = more,
            (Some(_), None) => {}
        }
        self
    }
}
