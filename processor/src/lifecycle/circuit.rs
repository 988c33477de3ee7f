//! The circuit: it opens when messages fail one after another, and the next success closes it.
//!
//! While it is open, each round lets a few messages through as probes.

use std::{collections::VecDeque, time::Duration};

use servicebus_settlement::later;
use tokio::time::Instant;

use super::{MessageKey, evidence::Tick};
use crate::config::Trigger;

/// A failure after so long with none begins a new outage, unless a message is still parked.
const OUTAGE_ENDS_AFTER: Duration = Duration::from_secs(300);

pub(super) struct Circuit {
    trigger: Trigger,
    grace: Duration,
    /// The latest calls, each with its message and its start if it failed.
    recent: VecDeque<Option<(MessageKey, Tick)>>,
    /// The first and the last failure since the last success.
    failing: Option<(Instant, Instant)>,
    open: Option<Open>,
    /// It closed only for want of a message to probe with, so one more failure opens it again.
    is_unproven: bool,
}

struct Open {
    /// When the first of the calls that opened it began. An earlier one may have come before the outage.
    since: Tick,
    rounds: u32,
    next_round: Instant,
    /// How many untried messages this round may take, and how many of them it has yet to.
    size: usize,
    left: usize,
    may_try_parked: bool,
}

/// What the rest of the lifecycle has in hand.
#[derive(Clone, Copy)]
pub(super) struct Situation {
    /// Whether the broker is known to have no untried message.
    pub(super) is_dry: bool,
    pub(super) has_work: bool,
    /// How many more failed probes could be parked.
    pub(super) room: usize,
}

impl Circuit {
    pub(super) fn new(trigger: Trigger, grace: Duration) -> Self {
        Self {
            trigger,
            grace,
            recent: VecDeque::new(),
            failing: None,
            open: None,
            is_unproven: false,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// A call that `began` at that tick has succeeded.
    pub(super) fn succeeded(&mut self, began: Tick) {
        self.open.take_if(|open| open.since < began);
        if self.open.is_none() {
            self.is_unproven = false;
            self.note(None);
        }
    }

    /// The broker has taken what followed a success.
    pub(super) fn confirmed(&mut self) {
        self.failing.take_if(|_| self.open.is_none());
    }

    /// A message has failed, and nothing shows that to be its own fault.
    pub(super) fn failed(
        &mut self,
        key: MessageKey,
        began: Tick,
        has_parked: bool,
        is_dry: bool,
        now: Instant,
    ) {
        let ongoing =
            self.failing.filter(|(_, last)| has_parked || now < *last + OUTAGE_ENDS_AFTER);
        if self.failing.is_some() && ongoing.is_none() {
            self.recent.clear();
            self.is_unproven = false;
        }
        self.failing = Some((ongoing.map_or(now, |(first, _)| first), now));
        let is_counted = || self.recent.iter().flatten().any(|(counted, _)| *counted == key);
        if self.open.is_some() || self.trigger.backs_off && is_counted() {
            return;
        }
        self.note(Some((key, began)));
        let is_tripped =
            self.is_unproven || self.recent.iter().flatten().count() >= self.trigger.failures;
        if is_tripped && !self.has_given_up(is_dry, now) {
            self.open = Some(Open {
                since: self
                    .recent
                    .drain(..)
                    .flatten()
                    .map(|(_, began)| began)
                    .min()
                    .unwrap_or(began),
                rounds: 1,
                next_round: later(now, self.trigger.pauses.first),
                size: 0,
                left: 0,
                may_try_parked: false,
            });
        }
    }

    /// Begins a round or closes, where that is due, and tells when the next round is.
    pub(super) fn advance(&mut self, situation: Situation, now: Instant) -> Option<Instant> {
        let has_given_up = self.has_given_up(situation.is_dry, now);
        let open = self.open.as_mut()?;
        if now < open.next_round {
            return Some(open.next_round);
        }
        let found_none = open.left > 0;
        if has_given_up || found_none && !situation.has_work {
            (self.open, self.is_unproven) = (None, !has_given_up && self.trigger.backs_off);
            return None;
        }
        // Each round takes twice as many, to get past a run of bad messages. A probe that cannot be
        // parked is lost or charged, so there they stay single.
        let doubles = !found_none && self.trigger.backs_off;
        let size = if doubles { open.size.saturating_mul(2) } else { open.size };
        open.size = size.max(1).min(situation.room);
        (open.left, open.may_try_parked) = (open.size, found_none || open.size == 0);
        open.rounds = open.rounds.saturating_add(1);
        open.next_round = later(now, self.trigger.pauses.exactly_after(open.rounds));
        Some(open.next_round)
    }

    /// How many more untried messages may start, if the circuit is open.
    pub(super) fn probes_left(&self) -> Option<usize> {
        self.open.as_ref().map(|open| open.left)
    }

    pub(super) fn admits_parked(&self) -> bool {
        self.open.as_ref().is_none_or(|open| open.may_try_parked)
    }

    pub(super) fn started(&mut self, was_parked: bool) {
        match &mut self.open {
            Some(open) if was_parked => open.may_try_parked = false,
            Some(open) => open.left = open.left.saturating_sub(1),
            None => {}
        }
    }

    /// Messages that are all bad look like an outage. With nothing else to save, they get to die.
    fn has_given_up(&self, is_dry: bool, now: Instant) -> bool {
        is_dry && self.failing.is_some_and(|(first, _)| later(first, self.grace) <= now)
    }

    fn note(&mut self, call: Option<(MessageKey, Tick)>) {
        if self.recent.len() == self.trigger.calls {
            self.recent.pop_front();
        }
        self.recent.push_back(call);
        // Successes before the first failure count for nothing, so a healthy processor keeps none.
        while self.recent.pop_front_if(|call| call.is_none()).is_some() {}
    }
}
