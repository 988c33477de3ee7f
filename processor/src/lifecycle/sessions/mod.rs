//! The intake of an entity with sessions: a link for each held session, and one line for the slots.
//!
//! A step looks only at the sessions that something happened to, so its cost does not grow with
//! their number.

mod accepts;
mod session;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use servicebus_message::{Error, ErrorKind};
use tokio::time::Instant;

use super::{
    Action, LinkId, LinkNews,
    intake::{Demand, Ended, Intake, Step, earliest},
};
use accepts::Accepts;
use session::{Session, Standing};

pub(super) struct SessionIntake<M> {
    accepts: Accepts,
    held: BTreeMap<LinkId, Entry<M>>,
    /// A session that is lost can be granted again while its old handler still runs.
    holdings_by_name: HashMap<String, VecDeque<LinkId>>,
    touched: BTreeSet<LinkId>,
    lacking_credit: BTreeSet<LinkId>,
    withdrawing: BTreeSet<LinkId>,
    timers: BTreeSet<(Instant, LinkId)>,
    line: BTreeSet<(u64, LinkId)>,
    /// The sessions that are held without a session slot, since a message of theirs was parked.
    parked: BTreeSet<LinkId>,
    /// The parts of the demand that concern every session, as they were at the last step.
    concerns_all: (bool, bool, bool, usize),
}

/// A session, and its keys in the sets above.
struct Entry<M> {
    session: Session<M>,
    timer: Option<Instant>,
    place: Option<u64>,
}

impl<M> SessionIntake<M> {
    pub(super) fn new(names: Option<&[String]>, now: Instant) -> Self {
        Self {
            accepts: Accepts::new(names, now),
            held: BTreeMap::new(),
            holdings_by_name: HashMap::new(),
            touched: BTreeSet::new(),
            lacking_credit: BTreeSet::new(),
            withdrawing: BTreeSet::new(),
            timers: BTreeSet::new(),
            line: BTreeSet::new(),
            parked: BTreeSet::new(),
            concerns_all: Default::default(),
        }
    }

    fn touch(&mut self, link: LinkId) -> Option<&mut Session<M>> {
        let entry = self.held.get_mut(&link)?;
        self.touched.insert(link);
        Some(&mut entry.session)
    }

    fn slots_taken(&self) -> usize {
        self.held.len() - self.parked.len()
    }

    fn steer_touched(&mut self, demand: &Demand, step: &mut Step<M>) {
        let concerns_all = (demand.admitting, demand.flush, demand.cut_off, demand.job_size);
        if std::mem::replace(&mut self.concerns_all, concerns_all) != concerns_all {
            self.touched.extend(self.held.keys());
        }
        if demand.appetite > 0 && !self.lacking_credit.is_empty() {
            self.touched.append(&mut self.lacking_credit);
        }
        let due = self.timers.range(..=(step.now, LinkId::MAX));
        self.touched.extend(due.map(|(_, link)| link));
        while let Some(link) = self.touched.pop_first() {
            self.steer_one(link, demand, step);
        }
    }

    fn steer_one(&mut self, link: LinkId, demand: &Demand, step: &mut Step<M>) {
        let all_slots_taken = self.slots_taken() >= step.options.max_concurrent_sessions();
        let Some(Entry { session, timer, place }) = self.held.get_mut(&link) else {
            return;
        };
        let holdings = self.holdings_by_name.get(&session.name);
        let first_of_its_name = holdings.and_then(VecDeque::front) == Some(&link);
        let standing = Standing { first_of_its_name, all_slots_taken };
        let next_timer = session.steer(&standing, demand, step);
        refile(&mut self.timers, link, timer, next_timer);
        refile(&mut self.line, link, place, session.next_in_line(demand, step));
        mark(&mut self.lacking_credit, link, session.lacks_credit(step));
        mark(&mut self.withdrawing, link, session.is_withdrawing());
        if session.is_finished() {
            step.actions.push(Action::Forget(link));
            self.remove(link, step);
        }
    }

    fn remove(&mut self, link: LinkId, step: &Step<M>) {
        let Some(Entry { session, .. }) = self.held.remove(&link) else {
            return;
        };
        self.parked.remove(&link);
        if let Some(mut holdings) = self.holdings_by_name.remove(&session.name) {
            holdings.retain(|holding| *holding != link);
            if let Some(next) = holdings.front() {
                self.touched.insert(*next);
                self.holdings_by_name.insert(session.name.clone(), holdings);
            }
        }
        self.accepts.given_up(session.name, session.holding, step);
    }
}

impl<M: Send> Intake<M> for SessionIntake<M> {
    fn opened(&mut self, link: LinkId, result: Result<Option<String>, Error>, step: &mut Step<M>) {
        match result {
            Ok(name) => {
                let name = name.unwrap_or_default();
                self.accepts.granted(link, step.now);
                self.holdings_by_name.entry(name.clone()).or_default().push_back(link);
                let session = Session::new(name, link, step);
                self.held.insert(link, Entry { session, timer: None, place: None });
                self.touched.insert(link);
                step.link_works(link);
            }
            Err(error) if error.kind() == ErrorKind::SessionCannotBeLocked => {
                self.accepts.held_elsewhere(link, step.now);
                step.link_works(link);
            }
            Err(error) => {
                self.accepts.failed(link, step.now);
                step.link_failed(link, error);
            }
        }
    }

    fn no_session_free(&mut self, link: LinkId, step: &mut Step<M>) {
        self.accepts.none_free(link);
        step.link_works(link);
    }

    fn hear(&mut self, link: LinkId, news: LinkNews<M>, step: &mut Step<M>) {
        let Some(session) = self.touch(link) else {
            return;
        };
        match news {
            LinkNews::Delivered(message) => {
                session.credit.delivered(step.now);
                session.waiting.push(message, step);
                step.recovery.delivered(link);
            }
            LinkNews::Drained => session.credit.drained(),
            LinkNews::ProbeAnswered => session.credit.probe_answered(step.now),
            LinkNews::Failed(error) => {
                // One session's lost lock says nothing about the entity or the connection.
                if session.link_failed(&error, step) && error.kind() != ErrorKind::SessionLockLost {
                    step.link_failed(link, error);
                }
            }
            LinkNews::Closed => session.link_closed(),
            LinkNews::HookEnded(result) => {
                // The hook's failure has been reported. This only paces the next attempt.
                if let (true, Err(error)) = (session.hook_ended(result.is_ok()), result) {
                    step.recovery.link_failed(link, &error, step.now);
                }
            }
            LinkNews::ReleaseRequested => session.retiring = true,
        }
    }

    fn user_code_ended(&mut self, link: LinkId, removing: bool) {
        if let Some(session) = self.touch(link) {
            session.user_code_ended(removing);
        }
    }

    /// A session whose parked message is settled takes a slot again, or else its turn is over.
    fn job_ended(&mut self, link: LinkId, ended: Ended<M>, step: &mut Step<M>) {
        let needs_slot = ended.parked == 0 && self.parked.contains(&link);
        let has_slot =
            self.slots_taken() + self.accepts.pending() < step.options.max_concurrent_sessions();
        if needs_slot && has_slot {
            self.parked.remove(&link);
        }
        if let Some(session) = self.touch(link) {
            session.job_ended(ended, step);
            session.retiring |= needs_slot && !has_slot;
        }
    }

    fn parked(&mut self, link: LinkId) {
        if self.held.contains_key(&link) {
            self.parked.insert(link);
        }
    }

    fn take_back(&mut self, link: LinkId, messages: Vec<M>, step: &mut Step<M>) {
        if let Some(session) = self.touch(link) {
            session.take_back(messages, step);
        }
    }

    fn next_job(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<(LinkId, Vec<M>)> {
        self.steer_touched(demand, step);
        let (_, link) = *self.line.first()?;
        Some((link, self.touch(link)?.start_job(demand.job_size)))
    }

    fn steer(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<Instant> {
        self.steer_touched(demand, step);
        let slots = step.options.max_concurrent_sessions();
        let wanted = match demand {
            Demand { appetite: 0, .. } => 0,
            Demand { probing: true, .. } => slots.min(demand.slots_kept + 1),
            _ => slots,
        };
        let accept = self.accepts.ask(wanted.saturating_sub(self.slots_taken()), step);
        earliest([accept, self.timers.first().map(|(time, _)| *time)])
    }

    fn is_quiet(&self) -> bool {
        self.withdrawing.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    fn close_links(&mut self, step: &mut Step<M>) {
        for entry in self.held.values_mut() {
            entry.session.detach(step);
        }
    }

    fn links(&self) -> usize {
        self.held.len()
    }
}

fn refile<K: Ord + Copy>(
    set: &mut BTreeSet<(K, LinkId)>,
    link: LinkId,
    filed: &mut Option<K>,
    key: Option<K>,
) {
    if *filed != key {
        if let Some(old) = std::mem::replace(filed, key) {
            set.remove(&(old, link));
        }
        set.extend(key.map(|key| (key, link)));
    }
}

fn mark(set: &mut BTreeSet<LinkId>, link: LinkId, member: bool) {
    match member {
        true => set.insert(link),
        false => set.remove(&link),
    };
}
