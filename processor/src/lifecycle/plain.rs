//! The intake of an entity without sessions: one retained link, and the messages that wait for a slot.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::Target;
use tokio::time::Instant;

use super::{
    Action, LinkId, LinkNews,
    credit::Credit,
    intake::{Demand, Intake, Step, earliest},
    waiting::Waiting,
};

enum Link {
    Absent,
    Opening,
    Open(Credit),
}

pub(super) struct PlainIntake<M> {
    link: Link,
    /// The open link, and the old ones that are still closing.
    links: usize,
    /// Messages outlive their link, since their locks do.
    waiting: Waiting<M>,
}

impl<M> PlainIntake<M> {
    pub(super) fn new() -> Self {
        Self { link: Link::Absent, links: 0, waiting: Waiting::new() }
    }

    fn close_link(&mut self, cause: Option<&Error>, step: &mut Step<M>) {
        if let Link::Open(credit) = &self.link {
            credit.close(cause, step);
            self.link = Link::Absent;
        }
    }

    /// Gives back what has waited out the renewal cap, and tells when that is next the case.
    fn shed_stale(&mut self, step: &mut Step<M>) -> Option<Instant> {
        let cap = step.options.renewal_cap().filter(|_| step.options.is_peek_lock())?;
        while self.waiting.waited_by(cap)? <= step.now {
            step.actions.extend(self.waiting.take_first(1).map(Action::HandBack));
        }
        self.waiting.waited_by(cap)
    }

    fn shed_surplus(&mut self, demand: &Demand, step: &mut Step<M>) {
        if !step.options.is_peek_lock() {
            if demand.cut_off {
                step.actions.extend(self.waiting.take_beyond(0).map(Action::Discard));
            }
        // Released while the broker still has credit, they would come straight back.
        } else if !self.is_draining() || demand.cut_off {
            step.actions.extend(self.waiting.take_beyond(demand.room).map(Action::HandBack));
        }
    }

    fn has_credit(&self) -> bool {
        matches!(&self.link, Link::Open(credit) if credit.outstanding() > 0 && !credit.is_drain_ignored())
    }

    fn is_draining(&self) -> bool {
        matches!(&self.link, Link::Open(credit) if credit.is_draining())
    }

    fn steer_link(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<Instant> {
        if let Link::Open(credit) = &mut self.link {
            let waiting = self.waiting.len();
            if credit.outstanding() + waiting > demand.room {
                credit.withdraw(step);
            }
            credit.raise_to(demand.appetite.saturating_sub(waiting), step);
            let next = credit.watch(step);
            // Until credit is wanted again, the link is still the best way to settle and release.
            if credit.is_flowing() || credit.is_draining() || demand.room <= waiting {
                return next;
            }
            self.close_link(None, step);
        }
        if !demand.running || matches!(self.link, Link::Opening) {
            return None;
        }
        let wait = step.recovery.wait(step.now);
        if wait.is_none() {
            self.link = Link::Opening;
            step.actions.push(Action::Open(step.recovery.attempt(), Target::Messages));
        }
        wait
    }
}

impl<M: Send> Intake<M> for PlainIntake<M> {
    fn opened(&mut self, link: LinkId, result: Result<Option<String>, Error>, step: &mut Step<M>) {
        match result {
            Ok(_) => {
                self.link = Link::Open(Credit::new(link, step));
                self.links += 1;
                step.link_works(link);
            }
            Err(error) => {
                self.link = Link::Absent;
                step.link_failed(link, error);
            }
        }
    }

    fn hear(&mut self, link: LinkId, news: LinkNews<M>, step: &mut Step<M>) {
        let current = match &mut self.link {
            Link::Open(credit) if credit.link == link => Some(credit),
            _ => None,
        };
        match (news, current) {
            (LinkNews::Delivered(message), credit) => {
                if let Some(credit) = credit {
                    credit.delivered(step.now);
                    step.recovery.delivered(link);
                }
                self.waiting.push(message, step);
            }
            (LinkNews::Drained, Some(credit)) => credit.drained(),
            (LinkNews::ProbeAnswered, Some(credit)) => credit.probe_answered(step.now),
            (LinkNews::Failed(error), Some(_)) => {
                self.close_link(Some(&error), step);
                step.link_failed(link, error);
            }
            (LinkNews::Closed, _) => {
                self.links -= 1;
                step.actions.push(Action::Forget(link));
            }
            _ => {}
        }
    }

    fn take_back(&mut self, _: LinkId, messages: Vec<M>, step: &mut Step<M>) {
        messages.into_iter().for_each(|message| self.waiting.push(message, step));
    }

    fn next_job(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<(LinkId, Vec<M>)> {
        let already_deleted = !step.options.is_peek_lock();
        if !(demand.admitting || demand.flush || already_deleted) {
            return None;
        }
        let more_may_come =
            demand.admitting || already_deleted && !demand.flush && self.has_credit();
        self.waiting.ready(more_may_come, demand, step)?;
        Some((LinkId::default(), self.waiting.take_first(demand.job_size).collect()))
    }

    fn waited_by(&self, wait: Duration) -> Option<Instant> {
        self.waiting.waited_by(wait)
    }

    fn steer(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<Instant> {
        let stale = self.shed_stale(step);
        let link = self.steer_link(demand, step);
        self.shed_surplus(demand, step);
        earliest([stale, link, self.waiting.batch_due(step)])
    }

    fn is_quiet(&self) -> bool {
        !self.is_draining()
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    fn close_links(&mut self, step: &mut Step<M>) {
        self.close_link(None, step);
    }

    fn links(&self) -> usize {
        self.links
    }
}
