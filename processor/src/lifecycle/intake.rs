//! What the two sources of deliveries, a plain entity and its sessions, have in common.

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

use super::{Action, LinkId, LinkNews, Messages, demand::Demand, recovery::Connectivity};
use crate::config::Flow;

/// What a job did to its session's order, from the best case to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Order {
    Kept,
    /// A message is back in the entity.
    Returned,
    /// A message returns only with its session.
    Unsettled,
    /// Nobody knows whether a message is still there.
    Unconfirmed,
}

/// What a job leaves to the intake.
pub(super) struct Aftermath<M> {
    pub(super) order: Order,
    pub(super) succeeded: bool,
    /// The sequence number of a message that is parked. A session has one at most.
    pub(super) parked: Option<i64>,
    /// They are to run again before all others.
    pub(super) behind: Vec<M>,
}

/// What has to make way in a session, before a time to live ends there.
pub(super) enum Expiring<M> {
    Parked(LinkId),
    Untried(LinkId, M),
}

/// The part of the lifecycle that its intake works with too.
pub(super) struct Shared<M> {
    /// The time that the lifecycle was last given.
    pub(super) now: Instant,
    pub(super) flow: Flow,
    /// Whether a drain has found the entity empty, and no untried message has failed since.
    pub(super) drain_found_nothing: bool,
    pub(super) next_link: LinkId,
    /// How many messages have joined a line, which orders them across links.
    pub(super) arrivals: u64,
    /// What the supervisor has yet to be told to do.
    pub(super) actions: Vec<Action<M>>,
}

impl<M> Shared<M> {
    pub(super) fn new(flow: Flow, now: Instant) -> Self {
        Self {
            now,
            flow,
            drain_found_nothing: false,
            next_link: 0,
            arrivals: 0,
            actions: Vec::new(),
        }
    }

    pub(super) fn new_link(&mut self) -> LinkId {
        self.next_link += 1;
        self.next_link - 1
    }
}

pub(super) trait Intake<M>: Send {
    fn opened(
        &mut self,
        link: LinkId,
        result: Result<Option<String>, Error>,
        shared: &mut Shared<M>,
    );

    fn awaiting_session(&mut self, _link: LinkId, _shared: &mut Shared<M>) {}

    fn no_session_free(&mut self, _link: LinkId, _shared: &mut Shared<M>) {}

    fn link_news(&mut self, link: LinkId, news: LinkNews<M>, shared: &mut Shared<M>);

    /// The messages of the link's job are all on their way out.
    fn removing(&mut self, _link: LinkId) {}

    fn job_ended(&mut self, link: LinkId, aftermath: Aftermath<M>, shared: &mut Shared<M>);

    /// The link's failed messages have found room to park, so it needs no slot.
    fn parked(&mut self, _link: LinkId) {}

    /// Takes a parked message that will have no other attempt, to let go of it as of any that wait.
    fn take_back(&mut self, link: LinkId, message: M, shared: &mut Shared<M>);

    /// Takes the messages for the next job, if any are ready, and names the link that they hold up.
    fn next_job(
        &mut self,
        demand: &Demand,
        shared: &mut Shared<M>,
    ) -> Option<(LinkId, Messages<M>)>;

    fn next_expiring(&mut self, _demand: &Demand, _shared: &mut Shared<M>) -> Option<Expiring<M>> {
        None
    }

    /// When the first message that was fetched ahead will have waited for `wait`.
    fn waited_by(&self, _wait: Duration) -> Option<Instant> {
        None
    }

    /// Brings links and credit in line with `demand`, and gives the time of the next step due.
    fn advance(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Instant>;

    /// Lets the next attach go ahead without waiting out its back-off.
    fn restart(&mut self, now: Instant);

    fn connectivity(&self) -> &Connectivity;

    /// Whether what a stop must withdraw has been withdrawn.
    fn is_quiet(&self) -> bool;

    /// Whether no message waits and no hook runs, so that closing links would disturb nothing.
    fn is_idle(&self) -> bool;

    fn close_links(&mut self, shared: &mut Shared<M>);

    /// How many links are attached or still closing.
    fn links(&self) -> usize;
}

pub(super) fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}
