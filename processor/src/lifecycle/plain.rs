//! The intake of an entity without sessions: its link, that of its retry queue if it has one, and
//! the messages of both that wait for a slot.

use std::{iter, time::Duration};

use servicebus_message::Error;
use tokio::time::Instant;

use super::{
    Action, LinkId, LinkNews, Messages,
    credit::Credit,
    demand::Demand,
    feed::{Feed, Role},
    intake::{Aftermath, Intake, Shared, earliest},
    recovery::Connectivity,
    waiting::WaitingLine,
};

/// Credit that the main link has not used for so long makes way for the retry queue.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Credit that goes unused for so long is drained, if it matters whether the entity is empty.
const DRY_AFTER: Duration = Duration::from_millis(250);

pub(super) struct PlainIntake<M> {
    main: Feed,
    /// It has one credit at a time, beyond the demand, so an empty retry queue takes no capacity.
    retry_queue: Option<Feed>,
    /// Whether the main link has made way, and so has only one credit until it delivers.
    main_is_idle: bool,
    /// The open links, and the old ones that are still closing.
    links: usize,
    /// Messages outlive their link, since their locks do.
    waiting: WaitingLine<M>,
}

impl<M> PlainIntake<M> {
    pub(super) fn new(has_retry_queue: bool) -> Self {
        Self {
            main: Feed::new(Role::Main),
            retry_queue: has_retry_queue.then(|| Feed::new(Role::RetryQueue)),
            main_is_idle: false,
            links: 0,
            waiting: WaitingLine::new(),
        }
    }

    fn feeds(&mut self) -> impl Iterator<Item = &mut Feed> {
        iter::once(&mut self.main).chain(&mut self.retry_queue)
    }

    fn credits(&self) -> impl Iterator<Item = &Credit> {
        iter::once(&self.main).chain(&self.retry_queue).filter_map(Feed::credit)
    }

    fn capacity(&self, demand: &Demand) -> usize {
        demand.capacity + usize::from(self.retry_queue.is_some() && demand.admitting)
    }

    /// Gives back what has waited out the renewal cap, and tells when that is next the case.
    fn shed_stale(&mut self, shared: &mut Shared<M>) -> Option<Instant> {
        let cap = shared.flow.longest_wait?;
        while self.waiting.waited_by(cap)? <= shared.now {
            shared.actions.extend(self.waiting.take_first(1).map(Action::HandBack));
        }
        self.waiting.waited_by(cap)
    }

    fn shed_surplus(&mut self, demand: &Demand, shared: &mut Shared<M>) {
        if shared.flow.is_peek_lock {
            // A message that is released while the broker still has credit can come straight back.
            let awaits_drain = self.credits().any(Credit::is_draining) && !demand.cut_off;
            let kept = if awaits_drain { demand.memory_limit } else { self.capacity(demand) };
            shared.actions.extend(self.waiting.take_beyond(kept).map(Action::HandBack));
        } else if demand.cut_off {
            shared.actions.extend(self.waiting.take_beyond(0).map(Action::Discard));
        }
    }

    /// Silence may be a slow network. Only a drain shows that the entity has nothing more.
    fn find_out_if_dry(&mut self, shared: &mut Shared<M>) -> Option<Instant> {
        let main = self.main.credit_mut().filter(|it| it.is_flowing() && it.outstanding() > 0)?;
        let due = main.silent_since() + DRY_AFTER;
        if due <= shared.now {
            main.withdraw(shared);
        }
        (shared.now < due).then_some(due)
    }

    /// Brings the credit in line with `demand`, and tells when to look again.
    fn adjust_credit(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Instant> {
        let outstanding: usize = self.credits().map(Credit::outstanding).sum();
        if outstanding + self.waiting.len() > self.capacity(demand) {
            self.feeds().filter_map(Feed::credit_mut).for_each(|credit| credit.withdraw(shared));
        }
        let wanted = demand.credit_target.saturating_sub(self.waiting.len());
        if let Some(main) = self.main.credit_mut() {
            main.raise_to(if self.main_is_idle { wanted.min(1) } else { wanted }, shared);
        }
        // The retry queue gets credit only when the main link does, so under load they take turns.
        let retry_queue = self.retry_queue.as_mut()?.credit_mut()?;
        if wanted == 0 || retry_queue.outstanding() > 0 {
            return None;
        }
        if self.main.outstanding() <= wanted {
            retry_queue.raise_to(1, shared);
            return None;
        }
        let main = self.main.credit_mut()?;
        let idle_from = main.silent_since() + IDLE_AFTER;
        if idle_from <= shared.now {
            self.main_is_idle = true;
            main.withdraw(shared);
        }
        (shared.now < idle_from).then_some(idle_from)
    }
}

impl<M: Send> Intake<M> for PlainIntake<M> {
    fn opened(
        &mut self,
        link: LinkId,
        result: Result<Option<String>, Error>,
        shared: &mut Shared<M>,
    ) {
        self.links += usize::from(result.is_ok());
        if let Some(feed) = self.feeds().find(|feed| feed.has(link)) {
            feed.opened(link, result.err(), shared);
        }
    }

    fn link_news(&mut self, link: LinkId, news: LinkNews<M>, shared: &mut Shared<M>) {
        if matches!(news, LinkNews::Drained) && self.main.has(link) {
            shared.drain_found_nothing = self.main.outstanding() > 0 && self.waiting.is_empty();
        }
        self.feeds().for_each(|feed| feed.link_news(link, &news, shared));
        match news {
            LinkNews::Delivered(message) => {
                self.main_is_idle &= !self.main.has(link);
                self.waiting.push(message, shared);
            }
            LinkNews::Closed => {
                self.links -= 1;
                shared.actions.push(Action::Forget(link));
            }
            _ => {}
        }
    }

    fn job_ended(&mut self, _: LinkId, aftermath: Aftermath<M>, shared: &mut Shared<M>) {
        self.waiting.put_back(aftermath.behind, shared);
    }

    fn take_back(&mut self, _: LinkId, message: M, shared: &mut Shared<M>) {
        self.waiting.push(message, shared);
    }

    fn next_job(
        &mut self,
        demand: &Demand,
        shared: &mut Shared<M>,
    ) -> Option<(LinkId, Messages<M>)> {
        let already_deleted = !shared.flow.is_peek_lock;
        if !(demand.admitting || demand.flush || already_deleted) {
            return None;
        }
        let more_may_come = demand.admitting
            || already_deleted && !demand.flush && self.credits().any(Credit::may_deliver);
        self.waiting.ready(more_may_come, demand, shared)?;
        Some((LinkId::default(), self.waiting.take_first(demand.job_size).collect()))
    }

    fn waited_by(&self, wait: Duration) -> Option<Instant> {
        self.waiting.waited_by(wait)
    }

    fn advance(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Instant> {
        let stale_due = self.shed_stale(shared);
        let credit_due = self.adjust_credit(demand, shared);
        let dry_due = demand.wonders_if_dry.then(|| self.find_out_if_dry(shared)).flatten();
        let wants_credit = demand.capacity > self.waiting.len();
        let advance = |feed: &mut Feed| feed.advance(demand.running, wants_credit, shared);
        let link_due = self.feeds().filter_map(advance).min();
        self.shed_surplus(demand, shared);
        earliest([stale_due, credit_due, dry_due, link_due, self.waiting.batch_due(shared)])
    }

    fn restart(&mut self, now: Instant) {
        self.feeds().for_each(|feed| feed.recovery.restart(now));
    }

    fn connectivity(&self) -> &Connectivity {
        match (&self.main.recovery.connectivity, &self.retry_queue) {
            (Connectivity::Up { .. }, Some(retry_queue)) => &retry_queue.recovery.connectivity,
            (main, _) => main,
        }
    }

    fn is_quiet(&self) -> bool {
        !self.credits().any(Credit::is_draining)
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    fn close_links(&mut self, shared: &mut Shared<M>) {
        self.feeds().for_each(|feed| feed.close(shared));
    }

    fn links(&self) -> usize {
        self.links
    }
}
