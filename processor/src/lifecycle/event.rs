//! What the lifecycle is told, and what it asks for. `M` is a delivered message, which it never opens.

use servicebus_message::Error;
use servicebus_settlement::Target;

/// Ids only rise and are never used twice, so an event from an old link cannot reach a new one.
pub(crate) type LinkId = u64;
pub(crate) type JobId = u64;

/// What the user last asked for. Once it is `Close` or beyond, it never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wish {
    Stop,
    Run,
    Close,
    /// The processor was dropped: close, and wait for no handler.
    CloseNow,
}

pub(crate) enum Event<M> {
    Wished {
        wish: Wish,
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
    /// The broker said that it is busy.
    Throttled,
    /// The tower service was called for this job, and is ready for another or not.
    ServiceCalled {
        job: JobId,
        ready: bool,
    },
    ServiceReady,
    /// A handler ran once. It is `healthy` unless it failed through no fault of the message.
    Attempted {
        job: JobId,
        healthy: bool,
    },
    /// `removing` says that no message of the job is on its way back to the entity.
    UserCodeEnded {
        job: JobId,
        removing: bool,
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
}

/// The messages for one call of the handler.
pub(crate) struct Job<M> {
    pub(crate) id: JobId,
    pub(crate) messages: Vec<M>,
    /// Whether the job tests what an open circuit breaker protects.
    pub(crate) probe: bool,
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
    pub(crate) finished: usize,
    pub(crate) cut_off: usize,
    pub(crate) released: usize,
    pub(crate) unconfirmed: usize,
    /// A failed probe, still locked, so that the next probe is another message.
    pub(crate) set_aside: Vec<M>,
}

impl<M> Summary<M> {
    pub(crate) fn new(fate: Fate) -> Self {
        Self { fate, finished: 0, cut_off: 0, released: 0, unconfirmed: 0, set_aside: Vec::new() }
    }
}
