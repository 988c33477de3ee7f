//! Which sessions to ask for, and when.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use servicebus_message::BackOff;
use servicebus_settlement::{Target, later};
use tokio::time::Instant;

use crate::lifecycle::{Action, LinkId, intake::Shared, recovery::Recovery};

/// How many accepts may wait at once while free sessions are scarce.
const MIN_WINDOW: usize = 16;
/// The service allows 5,000 concurrent receives on an entity, for all of its consumers together.
const MAX_WINDOW: usize = 256;
/// A session that is granted so soon was free already, and there may be more.
const PROMPT_GRANT: Duration = Duration::from_secs(1);
/// A broker that answers "none free" at once must not be asked in a tight loop.
const NONE_FREE_PERIOD: Duration = Duration::from_millis(500);
const HELD_ELSEWHERE_PAUSE: Duration = Duration::from_secs(1);
/// A session's message returns uncharged after a refused settlement, so nothing else ends that loop.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// The broker grants a named session whether it has messages or not, and bills for it.
const FIRST_EMPTY_PAUSE: Duration = Duration::from_secs(1);

/// How the holding of a session went, as far as the next accept is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holding {
    Ordinary,
    /// It ran dry without a single message.
    Empty,
    /// A settlement failed on a working link, and so may well fail again.
    Refused,
    /// It was given up only to put its messages in order again, so many messages into its turn.
    Interrupted(usize),
}

pub(super) struct Accepts {
    pending: HashMap<LinkId, (Target, Instant)>,
    /// How many accepts may be pending. Each prompt grant adds one, so it doubles with every round
    /// trip through a backlog of sessions.
    window: usize,
    wanted: Wanted,
    /// How many holdings in a row have been empty, for each named session whose last one was.
    empty_holdings: HashMap<String, u32>,
    /// How much of its turn each named session has had that was interrupted.
    interrupted: HashMap<String, usize>,
}

enum Wanted {
    Any {
        not_before: Instant,
    },
    /// The names that are neither held nor asked for, in the order of their turns.
    Named(BTreeMap<(Instant, u64), String>, u64),
}

impl Accepts {
    pub(super) fn new(names: Option<&[String]>, now: Instant) -> Self {
        let wanted = match names {
            Some(_) => Wanted::Named(BTreeMap::new(), 0),
            None => Wanted::Any { not_before: now },
        };
        let mut accepts = Self {
            pending: HashMap::new(),
            window: MIN_WINDOW,
            wanted,
            empty_holdings: HashMap::new(),
            interrupted: HashMap::new(),
        };
        for name in names.unwrap_or_default() {
            accepts.ask_again(Target::Session(name.clone()), now);
        }
        accepts
    }

    /// Asks for up to `free` sessions, and tells when more can be asked for.
    pub(super) fn ask<M>(
        &mut self,
        free: usize,
        recovery: &Recovery,
        shared: &mut Shared<M>,
    ) -> Option<Instant> {
        while self.pending.len() < free && self.has_room(recovery, shared) {
            let not_before = match &self.wanted {
                Wanted::Any { not_before } => *not_before,
                Wanted::Named(names, _) => names.keys().next()?.0,
            };
            let own_wait = (shared.now < not_before).then_some(not_before);
            if let Some(wait) = recovery.wait(shared.now).max(own_wait) {
                return Some(wait);
            }
            let target = match &mut self.wanted {
                Wanted::Any { .. } => Target::NextSession,
                Wanted::Named(names, _) => Target::Session(names.pop_first()?.1),
            };
            let link = shared.new_link();
            self.pending.insert(link, (target.clone(), shared.now));
            shared.actions.push(Action::Open(link, target));
        }
        None
    }

    /// After a failure, allow one pending accept. Accepts that began before the failure do not count.
    fn has_room<M>(&self, recovery: &Recovery, shared: &Shared<M>) -> bool {
        match recovery.is_stable(shared) {
            true => self.pending.len() < self.window,
            false => !self.pending.keys().any(|link| recovery.is_current(*link)),
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn granted(&mut self, link: LinkId, now: Instant) {
        if let Some((_, asked)) = self.pending.remove(&link) {
            let window = if now < asked + PROMPT_GRANT { self.window + 1 } else { self.window - 1 };
            self.window = window.clamp(MIN_WINDOW, MAX_WINDOW);
        }
    }

    pub(super) fn failed(&mut self, link: LinkId, now: Instant) {
        self.retry(link, |_| now);
    }

    /// While the broker says so without waiting for a session, one accept at a time is enough.
    pub(super) fn none_free(&mut self, link: LinkId, now: Instant) {
        let is_prompt =
            self.pending.get(&link).is_some_and(|(_, asked)| now < *asked + PROMPT_GRANT);
        self.retry(link, |asked| asked + NONE_FREE_PERIOD);
        if is_prompt {
            self.window = 1;
        }
    }

    pub(super) fn held_elsewhere(&mut self, link: LinkId, now: Instant) {
        self.retry(link, |_| now + HELD_ELSEWHERE_PAUSE);
    }

    pub(super) fn given_up<M>(&mut self, name: String, holding: Holding, shared: &Shared<M>) {
        let empty_before = self.empty_holdings.remove(&name).unwrap_or(0);
        let pause = match (holding, &self.wanted) {
            // Behind all the others, its failed step could expire before it is tried again.
            (Holding::Interrupted(turn), Wanted::Named(names, _)) => {
                let first =
                    names.keys().next().map_or(shared.now, |(time, _)| shared.now.min(*time));
                let ahead = first.checked_sub(Duration::from_nanos(1)).unwrap_or(first);
                self.interrupted.insert(name.clone(), turn);
                return self.ask_again(Target::Session(name), ahead);
            }
            (Holding::Refused, _) => REFUSAL_PAUSE,
            (Holding::Empty, Wanted::Named(..)) => {
                let empty = empty_before.saturating_add(1);
                self.empty_holdings.insert(name.clone(), empty);
                BackOff { first: FIRST_EMPTY_PAUSE, longest: shared.flow.monitor_interval }
                    .after(empty)
            }
            _ => Duration::ZERO,
        };
        self.ask_again(Target::Session(name), later(shared.now, pause));
    }

    /// How many messages of its turn a session that was just granted has had already.
    pub(super) fn resume_turn(&mut self, name: &str) -> usize {
        self.interrupted.remove(name).unwrap_or(0)
    }

    fn retry(&mut self, link: LinkId, when: impl FnOnce(Instant) -> Instant) {
        self.window = MIN_WINDOW;
        if let Some((target, asked)) = self.pending.remove(&link) {
            self.ask_again(target, when(asked));
        }
    }

    fn ask_again(&mut self, target: Target, time: Instant) {
        match (&mut self.wanted, target) {
            (Wanted::Named(names, turns), Target::Session(name)) => {
                *turns += 1;
                names.insert((time, *turns), name);
            }
            (Wanted::Any { not_before }, _) => *not_before = time.max(*not_before),
            (Wanted::Named(..), _) => {}
        }
    }
}
