//! One held session, from its acceptance until its link is closed and its work has ended.

use servicebus_message::Error;
use servicebus_settlement::later;
use tokio::time::Instant;

use super::accepts::Holding;
use crate::lifecycle::{
    Action, Fate, Hook, LinkId,
    credit::Credit,
    intake::{Demand, Ended, Step, earliest},
    waiting::Waiting,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It waits for the work of an earlier holding of the same session.
    Accepted,
    InHook(Hook),
    Serving,
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    None,
    /// So many messages are in a job, or are parked.
    Running(usize),
    /// The job's messages are all on their way out, so credit may go with their settlements. After
    /// any other settlement it must wait for the answer, or the next message could overtake.
    Removing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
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

pub(super) struct Session<M> {
    pub(super) name: String,
    pub(super) credit: Credit,
    pub(super) waiting: Waiting<M>,
    /// Whether it takes no new work, and is given up once its work is settled.
    pub(super) retiring: bool,
    pub(super) holding: Holding,
    stage: Stage,
    work: Work,
    link: Link,
    turn: usize,
    idle: Idle,
}

/// Where a session stands among the others.
pub(super) struct Standing {
    pub(super) first_of_its_name: bool,
    pub(super) all_slots_taken: bool,
}

impl<M> Session<M> {
    pub(super) fn new(name: String, link: LinkId, step: &Step<M>) -> Self {
        Self {
            name,
            credit: Credit::new(link, step),
            waiting: Waiting::new(),
            retiring: false,
            holding: Holding::Ordinary,
            stage: Stage::Accepted,
            work: Work::None,
            link: Link::Attached,
            turn: 0,
            idle: Idle::No,
        }
    }

    /// The place of the first message of a job that may start now.
    pub(super) fn next_in_line(&self, demand: &Demand, step: &Step<M>) -> Option<u64> {
        let is_draining = self.link == Link::Attached && self.credit.awaits_deleted();
        let more_may_come = !demand.flush && (!self.retiring || is_draining);
        self.waiting.ready(more_may_come, demand, step).filter(|_| self.work == Work::None)
    }

    pub(super) fn start_job(&mut self, size: usize) -> Vec<M> {
        let messages: Vec<M> = self.waiting.take_first(size).collect();
        self.work = Work::Running(messages.len());
        self.turn += messages.len();
        messages
    }

    pub(super) fn user_code_ended(&mut self, removing: bool) {
        if removing {
            self.work = Work::Removing;
        }
    }

    pub(super) fn job_ended(&mut self, ended: Ended<M>, step: &mut Step<M>) {
        let Ended { fate, behind, parked } = ended;
        self.work = if parked > 0 { Work::Running(parked) } else { Work::None };
        self.turn = self.turn.saturating_sub(behind.len());
        self.waiting.put_back(behind, step);
        self.retiring |= match fate {
            Fate::Removed => false,
            // The messages fetched ahead would now run before the one that came back.
            Fate::Returned => {
                most_held(step) > 1 || self.waiting.len() + self.credit.outstanding() > 0
            }
            Fate::Unsettled | Fate::Unconfirmed => true,
        };
        if fate == Fate::Unconfirmed && self.link == Link::Attached {
            self.holding = Holding::Refused;
        }
    }

    /// The messages return with the link, in order and uncharged.
    pub(super) fn take_back(&mut self, messages: Vec<M>, step: &mut Step<M>) {
        self.waiting.put_back(messages, step);
        (self.work, self.retiring) = (Work::None, true);
    }

    /// Tells whether it was the opening hook that ended.
    pub(super) fn hook_ended(&mut self, succeeded: bool) -> bool {
        let opening = self.stage == Stage::InHook(Hook::SessionOpened);
        self.stage = if opening && succeeded { Stage::Serving } else { Stage::Leaving };
        opening
    }

    /// Tells whether the failure is news, and not the end of a link that we are closing.
    pub(super) fn link_failed(&mut self, cause: &Error, step: &mut Step<M>) -> bool {
        let news = self.link == Link::Attached;
        if news {
            self.credit.close(Some(cause), step);
            (self.link, self.retiring) = (Link::Failed, true);
        }
        news
    }

    pub(super) fn link_closed(&mut self) {
        self.link = Link::Closed;
    }

    pub(super) fn detach(&mut self, step: &mut Step<M>) {
        self.retiring = true;
        if self.link == Link::Attached {
            self.link = Link::Detaching;
            self.credit.close(None, step);
        }
    }

    pub(super) fn is_withdrawing(&self) -> bool {
        self.link == Link::Detaching || self.link == Link::Attached && self.credit.awaits_deleted()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.stage == Stage::Leaving && self.link == Link::Closed && self.has_no_work()
    }

    pub(super) fn lacks_credit(&self, step: &Step<M>) -> bool {
        self.stage == Stage::Serving
            && !self.retiring
            && self.credit.outstanding() < self.wanted_credit(step)
    }

    /// Moves the session on as far as it can go, and tells when to look at it again.
    pub(super) fn steer(
        &mut self,
        standing: &Standing,
        demand: &Demand,
        step: &mut Step<M>,
    ) -> Option<Instant> {
        let turn_is_used = self.turn >= step.options.max_messages_per_session_turn();
        self.retiring |=
            !(demand.admitting || demand.flush) || turn_is_used && standing.all_slots_taken;
        if self.stage == Stage::Accepted {
            if self.retiring {
                self.stage = Stage::Leaving;
            } else if standing.first_of_its_name {
                self.enter(Hook::SessionOpened, Stage::Serving, step);
            }
        }
        let idle_due = (self.stage == Stage::Serving).then(|| self.serve(demand, step)).flatten();
        if self.retiring && (step.options.is_peek_lock() || demand.cut_off) {
            step.actions.extend(self.waiting.take_beyond(0).map(Action::Discard));
        }
        let attached = self.link == Link::Attached;
        // Deleted messages may be on their way, and only a drain shows that the last has come.
        if attached && self.retiring && !step.options.is_peek_lock() {
            self.credit.withdraw(step);
        }
        let silence_due = attached.then(|| self.credit.watch(step)).flatten();
        if self.stage == Stage::Serving
            && self.retiring
            && self.has_no_work()
            && !self.is_withdrawing()
        {
            match demand.cut_off {
                true => self.stage = Stage::Leaving,
                false => self.enter(Hook::SessionClosing, Stage::Leaving, step),
            }
        }
        if self.stage == Stage::Leaving {
            self.detach(step);
        }
        earliest([idle_due, silence_due, self.waiting.batch_due(step)])
    }

    fn enter(&mut self, hook: Hook, after: Stage, step: &mut Step<M>) {
        self.stage = after;
        if step.options.session_hooks {
            self.stage = Stage::InHook(hook);
            step.actions.push(Action::RunHook(self.credit.link, hook));
        }
    }

    /// Keeps up the credit, and gives the time at which a silent session is drained.
    fn serve(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<Instant> {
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
        if demand.appetite > 0 {
            self.credit.raise_to(self.wanted_credit(step), step);
        }
        if !self.has_no_work() || self.credit.outstanding() == 0 {
            return None;
        }
        let since = if let Idle::Since(since) = self.idle { since } else { step.now };
        let due = later(since, step.options.session_idle_timeout());
        if step.now < due {
            self.idle = Idle::Since(since);
            return Some(due);
        }
        self.idle = Idle::Draining;
        self.credit.withdraw(step);
        None
    }

    fn wanted_credit(&self, step: &Step<M>) -> usize {
        let in_work = if let Work::Running(messages) = self.work { messages } else { 0 };
        most_held(step).saturating_sub(self.waiting.len() + in_work)
    }

    fn has_no_work(&self) -> bool {
        self.work == Work::None && self.waiting.is_empty()
    }
}

/// How many messages of one session may be here or on their way.
fn most_held<M>(step: &Step<M>) -> usize {
    step.options.batch_size() + step.options.prefetch_count
}
