//! The intake of an entity with sessions: a link for each held session, and one line for the slots.
//!
//! A step looks only at the sessions that something happened to, so its cost does not grow with
//! their number.

mod accepts;
mod lookahead;
mod session;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use servicebus_message::{Error, ErrorKind};
use tokio::time::Instant;

use super::{
    Action, Delivered, LinkId, LinkNews, Messages,
    demand::Demand,
    intake::{Aftermath, Expiring, Intake, Shared, earliest},
    recovery::{Connectivity, Recovery},
};
use crate::config::Sessions;
use accepts::Accepts;
use session::{HeldSession, Standing};

pub(super) struct SessionIntake<M> {
    config: Sessions,
    accepts: Accepts,
    recovery: Recovery,
    held: BTreeMap<LinkId, Indexed<M>>,
    /// A session that is lost can be granted again while its old handler still runs.
    holdings_by_name: HashMap<String, VecDeque<LinkId>>,
    touched: BTreeSet<LinkId>,
    lacking_credit: BTreeSet<LinkId>,
    withdrawing: BTreeSet<LinkId>,
    expiring: BTreeSet<LinkId>,
    timers: BTreeSet<(Instant, LinkId)>,
    line: BTreeSet<(u64, LinkId)>,
    /// The sessions that are held without a session slot, since a message of theirs was parked.
    parked: BTreeSet<LinkId>,
    /// The parts of the demand that concern every session, as they were at the last step.
    concerns_all: ([bool; 5], usize),
}

/// A session, and its keys in the sets above.
struct Indexed<M> {
    session: HeldSession<M>,
    timer: Option<Instant>,
    place: Option<u64>,
}

impl<M: Delivered> SessionIntake<M> {
    pub(super) fn new(config: Sessions, now: Instant) -> Self {
        Self {
            accepts: Accepts::new(config.ids.as_deref(), now),
            config,
            recovery: Recovery::default(),
            held: BTreeMap::new(),
            holdings_by_name: HashMap::new(),
            touched: BTreeSet::new(),
            lacking_credit: BTreeSet::new(),
            withdrawing: BTreeSet::new(),
            expiring: BTreeSet::new(),
            timers: BTreeSet::new(),
            line: BTreeSet::new(),
            parked: BTreeSet::new(),
            concerns_all: Default::default(),
        }
    }

    fn touch(&mut self, link: LinkId) -> Option<&mut HeldSession<M>> {
        let entry = self.held.get_mut(&link)?;
        self.touched.insert(link);
        Some(&mut entry.session)
    }

    fn slots_taken(&self) -> usize {
        self.held.len() - self.parked.len()
    }

    fn advance_touched(&mut self, demand: &Demand, shared: &mut Shared<M>) {
        let Demand { running, admitting, paused, flush, cut_off, job_size, .. } = *demand;
        let concerns_all = ([running, admitting, paused, flush, cut_off], job_size);
        if std::mem::replace(&mut self.concerns_all, concerns_all) != concerns_all {
            self.touched.extend(self.held.keys());
        }
        if demand.credit_target > 0 && !self.lacking_credit.is_empty() {
            self.touched.append(&mut self.lacking_credit);
        }
        let due = self.timers.range(..=(shared.now, LinkId::MAX));
        self.touched.extend(due.map(|(_, link)| link));
        while let Some(link) = self.touched.pop_first() {
            self.advance_one(link, demand, shared);
        }
    }

    fn advance_one(&mut self, link: LinkId, demand: &Demand, shared: &mut Shared<M>) {
        let all_slots_taken = self.slots_taken() >= self.config.max_concurrent;
        let Some(Indexed { session, timer, place }) = self.held.get_mut(&link) else {
            return;
        };
        let holdings = self.holdings_by_name.get(&session.name);
        let first_of_its_name = holdings.and_then(VecDeque::front) == Some(&link);
        let standing = Standing { config: &self.config, first_of_its_name, all_slots_taken };
        let next_timer = session.advance(&standing, demand, shared);
        refile(&mut self.timers, link, timer, next_timer);
        refile(&mut self.line, link, place, session.next_in_line(demand, shared));
        mark(&mut self.lacking_credit, link, session.lacks_credit(shared));
        mark(&mut self.withdrawing, link, session.is_withdrawing());
        mark(&mut self.expiring, link, session.has_expiring(demand, shared.now));
        if session.is_finished() {
            shared.actions.push(Action::Forget(link));
            self.remove(link, shared);
        }
    }

    fn remove(&mut self, link: LinkId, shared: &Shared<M>) {
        let Some(Indexed { session, .. }) = self.held.remove(&link) else {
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
        self.accepts.given_up(session.name, session.holding, shared);
    }
}

impl<M: Delivered> Intake<M> for SessionIntake<M> {
    fn opened(
        &mut self,
        link: LinkId,
        result: Result<Option<String>, Error>,
        shared: &mut Shared<M>,
    ) {
        match result {
            Ok(name) => {
                let name = name.unwrap_or_default();
                self.accepts.granted(link, shared.now);
                self.holdings_by_name.entry(name.clone()).or_default().push_back(link);
                let turn = self.accepts.resume_turn(&name);
                let session = HeldSession::new(name, link, turn, shared);
                self.held.insert(link, Indexed { session, timer: None, place: None });
                self.touched.insert(link);
                self.recovery.link_works(link, shared);
            }
            Err(error) if error.kind() == ErrorKind::SessionCannotBeLocked => {
                self.accepts.held_elsewhere(link, shared.now);
                self.recovery.link_works(link, shared);
            }
            Err(error) => {
                self.accepts.failed(link, shared.now);
                self.recovery.link_failed(link, error, shared);
            }
        }
    }

    fn awaiting_session(&mut self, link: LinkId, shared: &mut Shared<M>) {
        self.recovery.link_works(link, shared);
    }

    fn no_session_free(&mut self, link: LinkId, shared: &mut Shared<M>) {
        self.accepts.none_free(link, shared.now);
        self.recovery.link_works(link, shared);
    }

    fn link_news(&mut self, link: LinkId, news: LinkNews<M>, shared: &mut Shared<M>) {
        let Some(session) = self.touch(link) else {
            return;
        };
        match news {
            LinkNews::Delivered(message) => {
                session.credit.delivered(shared.now);
                session.waiting.push(message, shared);
                self.recovery.delivered(link);
            }
            LinkNews::Drained => session.credit.drained(),
            LinkNews::ProbeAnswered => session.credit.probe_answered(shared.now),
            LinkNews::LookedAhead(page) => session.looked_ahead(page, shared.now),
            LinkNews::Failed(error) => {
                // One session's lost lock says nothing about the entity or the connection.
                if session.link_failed(&error, shared) && error.kind() != ErrorKind::SessionLockLost
                {
                    self.recovery.link_failed(link, error, shared);
                }
            }
            LinkNews::Closed => session.link_closed(),
            LinkNews::HookEnded(result) => {
                // The hook's failure has been reported. This only paces the next attempt.
                if let (true, Err(error)) = (session.hook_ended(result.is_ok()), result) {
                    self.recovery.back_off(link, &error, shared);
                }
            }
            LinkNews::ReleaseRequested => session.retiring = true,
        }
    }

    fn removing(&mut self, link: LinkId) {
        if let Some(session) = self.touch(link) {
            session.removing();
        }
    }

    /// A session whose parked message is settled takes a slot again, or else its turn is over.
    fn job_ended(&mut self, link: LinkId, aftermath: Aftermath<M>, shared: &mut Shared<M>) {
        let needs_slot = aftermath.parked.is_none() && self.parked.contains(&link);
        let free = self.config.max_concurrent.saturating_sub(self.slots_taken());
        let promised = self.accepts.pending();
        let Some(session) = self.touch(link) else { return };
        session.job_ended(aftermath, shared);
        // Its steps would die untried if it gave way to an accept, which may find nothing.
        let has_slot = free > if session.is_out_of_time(shared.now) { 0 } else { promised };
        session.retiring |= needs_slot && !has_slot;
        if needs_slot && has_slot {
            self.parked.remove(&link);
        }
    }

    fn parked(&mut self, link: LinkId) {
        if self.held.contains_key(&link) {
            self.parked.insert(link);
        }
    }

    fn take_back(&mut self, link: LinkId, message: M, shared: &mut Shared<M>) {
        if let Some(session) = self.touch(link) {
            session.take_back(message, shared);
        }
    }

    fn next_job(
        &mut self,
        demand: &Demand,
        shared: &mut Shared<M>,
    ) -> Option<(LinkId, Messages<M>)> {
        self.advance_touched(demand, shared);
        let (_, link) = *self.line.first()?;
        Some((link, self.touch(link)?.start_job(demand.job_size)))
    }

    fn next_expiring(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Expiring<M>> {
        self.advance_touched(demand, shared);
        let link = self.expiring.pop_first()?;
        Some(match self.held.get(&link)?.session.is_parked() {
            true => Expiring::Parked(link),
            false => Expiring::Untried(link, self.touch(link)?.start_job(1).pop()?),
        })
    }

    fn advance(&mut self, demand: &Demand, shared: &mut Shared<M>) -> Option<Instant> {
        self.advance_touched(demand, shared);
        let slots = self.config.max_concurrent;
        let wanted = match demand {
            Demand { credit_target: 0, .. } => 0,
            Demand { probing: true, .. } => slots.min(demand.slots_kept + demand.capacity),
            _ => slots,
        };
        let accept =
            self.accepts.ask(wanted.saturating_sub(self.slots_taken()), &self.recovery, shared);
        earliest([accept, self.timers.first().map(|(time, _)| *time)])
    }

    fn restart(&mut self, now: Instant) {
        self.recovery.restart(now);
    }

    fn connectivity(&self) -> &Connectivity {
        &self.recovery.connectivity
    }

    fn is_quiet(&self) -> bool {
        self.withdrawing.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    fn close_links(&mut self, shared: &mut Shared<M>) {
        for entry in self.held.values_mut() {
            entry.session.detach(shared);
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
