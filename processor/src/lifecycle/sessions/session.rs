//! One held session, from its acceptance until its link is closed and its work has ended.

use servicebus_message::Error;
use servicebus_settlement::later;
use tokio::time::Instant;

use super::{accepts::Holding, lookahead::Lookahead};
use crate::config::Sessions;
use crate::lifecycle::{
    Action, Delivered, Hook, LinkId, Messages, Seen,
    credit::Credit,
    demand::Demand,
    intake::{Aftermath, Order, Shared, earliest},
    waiting::WaitingLine,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// It waits for the work of an earlier holding of the same session.
    Accepted,
    InHook(Hook),
    Serving,
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    None,
    /// So many messages are in a job.
    Running(usize),
    /// A step has failed, and waits or is being tried again.
    Parked,
    /// The job's messages are all on their way out, so credit may go with their settlements. After
    /// any other settlement it must wait for the answer, or the next message could overtake.
    Removing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LinkState {
    Attached,
    /// We are giving the session up, and `stop()` waits for that.
    Detaching,
    Failed,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Idle {
    No,
    Since(Instant),
    /// Silence may be a slow network or a large message. Only a drain shows that nothing is coming.
    Draining,
}

pub(super) struct HeldSession<M> {
    pub(super) name: String,
    pub(super) credit: Credit,
    pub(super) waiting: WaitingLine<M>,
    /// Whether it takes no new work, and is given up once its work is settled.
    pub(super) retiring: bool,
    pub(super) holding: Holding,
    phase: Phase,
    work: Activity,
    link: LinkState,
    turn: usize,
    idle: Idle,
    /// The sequence number of the last message that went to a job.
    last_started: i64,
    /// From a step's failure until the next success.
    lookahead: Option<Lookahead>,
}

/// Where a session stands among the others.
pub(super) struct Standing<'a> {
    pub(super) config: &'a Sessions,
    pub(super) first_of_its_name: bool,
    pub(super) all_slots_taken: bool,
}

impl<M: Delivered> HeldSession<M> {
    pub(super) fn new(name: String, link: LinkId, turn: usize, shared: &Shared<M>) -> Self {
        Self {
            name,
            credit: Credit::new(link, shared),
            waiting: WaitingLine::new(),
            retiring: false,
            holding: Holding::Ordinary,
            phase: Phase::Accepted,
            work: Activity::None,
            link: LinkState::Attached,
            turn,
            idle: Idle::No,
            last_started: 0,
            lookahead: None,
        }
    }

    /// The place of the first message of a job that may start now.
    pub(super) fn next_in_line(&self, demand: &Demand, shared: &Shared<M>) -> Option<u64> {
        let is_draining = self.link == LinkState::Attached && self.credit.awaits_deleted();
        let more_may_come = !demand.flush && (!self.retiring || is_draining);
        let may_start = self.work == Activity::None && !self.makes_way(demand, shared.now);
        self.waiting.ready(more_may_come, demand, shared).filter(|_| may_start)
    }

    /// Whether its first message has to be dead-lettered now, to save it or those behind it.
    pub(super) fn has_expiring(&self, demand: &Demand, now: Instant) -> bool {
        match self.work {
            Activity::Parked => self.is_endangered(demand, now),
            Activity::None => self.makes_way(demand, now) && !self.waiting.is_empty(),
            Activity::Running(_) | Activity::Removing => false,
        }
    }

    pub(super) fn is_out_of_time(&self, now: Instant) -> bool {
        self.lookahead.as_ref().and_then(Lookahead::deadline).is_some_and(|due| due <= now)
    }

    pub(super) fn is_parked(&self) -> bool {
        self.work == Activity::Parked
    }

    pub(super) fn looked_ahead(&mut self, page: Vec<Seen>, now: Instant) {
        if let Some(lookahead) = &mut self.lookahead {
            lookahead.take_in(page, now);
        }
    }

    pub(super) fn start_job(&mut self, size: usize) -> Messages<M> {
        let messages: Messages<M> = self.waiting.take_first(size).collect();
        self.work = Activity::Running(messages.len());
        self.turn += messages.len();
        self.last_started = messages.last().map_or(0, M::sequence_number);
        messages
    }

    pub(super) fn removing(&mut self) {
        self.work = Activity::Removing;
    }

    pub(super) fn job_ended(&mut self, aftermath: Aftermath<M>, shared: &mut Shared<M>) {
        let Aftermath { order, succeeded, parked, behind } = aftermath;
        self.work = if parked.is_some() { Activity::Parked } else { Activity::None };
        self.turn = self.turn.saturating_sub(behind.len());
        self.waiting.put_back(behind, shared);
        let is_out_of_order = match order {
            Order::Kept => false,
            // The messages fetched ahead would now run before the one that came back.
            Order::Returned => {
                most_held(shared) > 1 || self.waiting.len() + self.credit.outstanding() > 0
            }
            Order::Unsettled | Order::Unconfirmed => true,
        };
        if order == Order::Returned && is_out_of_order && !self.retiring {
            self.holding = Holding::Interrupted(self.turn);
        }
        self.retiring |= is_out_of_order;
        if is_out_of_order || succeeded && parked.is_none() || !shared.flow.is_peek_lock {
            self.lookahead = None;
        } else {
            let next = self.last_started.saturating_add((order == Order::Kept).into());
            let step = parked.or(self.waiting.first().map(M::sequence_number)).unwrap_or(next);
            self.lookahead.get_or_insert_with(|| Lookahead::new(shared.now)).reach(step);
        }
        if order == Order::Unconfirmed && self.link == LinkState::Attached {
            self.holding = Holding::Refused;
        }
    }

    /// The message returns with the link, in order and uncharged.
    pub(super) fn take_back(&mut self, message: M, shared: &mut Shared<M>) {
        self.waiting.put_back(vec![message], shared);
        (self.work, self.retiring, self.lookahead) = (Activity::None, true, None);
    }

    /// Tells whether it was the opening hook that ended.
    pub(super) fn hook_ended(&mut self, succeeded: bool) -> bool {
        let opening = self.phase == Phase::InHook(Hook::SessionOpened);
        self.phase = if opening && succeeded { Phase::Serving } else { Phase::Leaving };
        opening
    }

    /// Tells whether the failure is news, and not the end of a link that we are closing.
    pub(super) fn link_failed(&mut self, cause: &Error, shared: &mut Shared<M>) -> bool {
        let news = self.link == LinkState::Attached;
        if news {
            self.credit.close(Some(cause), shared);
            (self.link, self.retiring) = (LinkState::Failed, true);
        }
        news
    }

    pub(super) fn link_closed(&mut self) {
        self.link = LinkState::Closed;
    }

    pub(super) fn detach(&mut self, shared: &mut Shared<M>) {
        self.retiring = true;
        if self.link == LinkState::Attached {
            self.link = LinkState::Detaching;
            self.credit.close(None, shared);
        }
    }

    pub(super) fn is_withdrawing(&self) -> bool {
        self.link == LinkState::Detaching
            || self.link == LinkState::Attached && self.credit.awaits_deleted()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.phase == Phase::Leaving && self.link == LinkState::Closed && self.has_no_work()
    }

    pub(super) fn lacks_credit(&self, shared: &Shared<M>) -> bool {
        self.phase == Phase::Serving
            && !self.retiring
            && self.credit.outstanding() < self.wanted_credit(shared)
    }

    /// Moves the session on as far as it can go, and tells when to look at it again.
    pub(super) fn advance(
        &mut self,
        standing: &Standing<'_>,
        demand: &Demand,
        shared: &mut Shared<M>,
    ) -> Option<Instant> {
        let config = standing.config;
        let expiry_due = self.watch_expiry(demand, shared);
        let turn_is_used =
            self.turn >= config.max_messages_per_turn && !self.is_endangered(demand, shared.now);
        self.retiring |=
            !(demand.admitting || demand.flush) || turn_is_used && standing.all_slots_taken;
        if self.work == Activity::None && self.makes_way(demand, shared.now) {
            self.credit.raise_to(self.waiting.is_empty().into(), shared);
            return earliest([expiry_due, self.credit.watch(shared)]);
        }
        if self.phase == Phase::Accepted {
            if self.retiring {
                self.phase = Phase::Leaving;
            } else if standing.first_of_its_name {
                self.enter(Hook::SessionOpened, Phase::Serving, config, shared);
            }
        }
        let idle_due =
            (self.phase == Phase::Serving).then(|| self.serve(config, demand, shared)).flatten();
        // Those behind a step may yet have to make way, which they can only do while they are here.
        let keeps_waiting = self.work != Activity::None && self.is_guarded(demand);
        if self.retiring && !keeps_waiting && (shared.flow.is_peek_lock || demand.cut_off) {
            shared.actions.extend(self.waiting.take_beyond(0).map(Action::Discard));
        }
        let attached = self.link == LinkState::Attached;
        // Deleted messages may be on their way, and only a drain shows that the last has come.
        if attached && self.retiring && !shared.flow.is_peek_lock {
            self.credit.withdraw(shared);
        }
        let silence_due = attached.then(|| self.credit.watch(shared)).flatten();
        if self.phase == Phase::Serving
            && self.retiring
            && self.has_no_work()
            && !self.is_withdrawing()
        {
            match demand.cut_off {
                true => self.phase = Phase::Leaving,
                false => self.enter(Hook::SessionClosing, Phase::Leaving, config, shared),
            }
        }
        if self.phase == Phase::Leaving {
            self.detach(shared);
        }
        earliest([expiry_due, idle_due, silence_due, self.waiting.batch_due(shared)])
    }

    /// Looks ahead while a failure holds the session up, and tells when to come back.
    fn watch_expiry(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Instant> {
        let (is_guarded, is_held_up) = (self.is_guarded(demand), self.is_parked() || demand.paused);
        let lookahead = self.lookahead.as_mut().filter(|_| is_guarded)?;
        let mut too_late = None;
        match (self.work, self.waiting.first()) {
            (Activity::None, Some(next)) => lookahead.reach(next.sequence_number()),
            (Activity::None, None) => too_late = lookahead.forget_expired(shared.now),
            _ => {}
        }
        let next_look = is_held_up.then(|| lookahead.look(self.credit.link, shared)).flatten();
        earliest([next_look, lookahead.deadline().filter(|it| shared.now < *it), too_late])
    }

    fn is_guarded(&self, demand: &Demand) -> bool {
        demand.running && self.link == LinkState::Attached && self.phase == Phase::Serving
    }

    fn is_endangered(&self, demand: &Demand, now: Instant) -> bool {
        self.is_out_of_time(now) && self.is_guarded(demand)
    }

    /// Whether its steps go untried, since no handler would be called before a time to live ends.
    fn makes_way(&self, demand: &Demand, now: Instant) -> bool {
        (self.retiring || demand.paused) && self.is_endangered(demand, now)
    }

    fn enter(&mut self, hook: Hook, after: Phase, config: &Sessions, shared: &mut Shared<M>) {
        self.phase = after;
        if config.has_hooks {
            self.phase = Phase::InHook(hook);
            shared.actions.push(Action::RunHook(self.credit.link, hook));
        }
    }

    /// Keeps up the credit, and gives the time at which a silent session is drained.
    fn serve(
        &mut self,
        config: &Sessions,
        demand: &Demand,
        shared: &mut Shared<M>,
    ) -> Option<Instant> {
        if !self.has_no_work() {
            self.idle = Idle::No;
        }
        let is_empty = self.idle == Idle::Draining && self.credit.is_flowing();
        if is_empty && self.turn == 0 {
            self.holding = Holding::Empty;
        }
        self.retiring |= is_empty || self.credit.is_drain_ignored();
        if self.retiring || !self.credit.is_flowing() {
            return None;
        }
        if demand.credit_target > 0 {
            self.credit.raise_to(self.wanted_credit(shared), shared);
        }
        if !self.has_no_work() || self.credit.outstanding() == 0 {
            return None;
        }
        let since = if let Idle::Since(since) = self.idle { since } else { shared.now };
        let due = later(since, config.idle_timeout);
        if shared.now < due {
            self.idle = Idle::Since(since);
            return Some(due);
        }
        self.idle = Idle::Draining;
        self.credit.withdraw(shared);
        None
    }

    fn wanted_credit(&self, shared: &Shared<M>) -> usize {
        let in_work = match self.work {
            Activity::Running(messages) => messages,
            work => usize::from(work == Activity::Parked),
        };
        most_held(shared).saturating_sub(self.waiting.len() + in_work)
    }

    fn has_no_work(&self) -> bool {
        self.work == Activity::None && self.waiting.is_empty()
    }
}

/// How many messages of one session may be here or on their way.
fn most_held<M>(shared: &Shared<M>) -> usize {
    shared.flow.batch_size() + shared.flow.prefetch_count()
}
