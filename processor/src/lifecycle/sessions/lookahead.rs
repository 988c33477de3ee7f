//! When the messages behind a failed step expire. Service Bus expires all of a session with the
//! first, and tells nobody, so they have to be peeked at.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::lifecycle::{Action, EXPIRY_MARGIN, LinkId, Seen, intake::Shared};

/// Each look is a request, and an outage can hold up a thousand sessions.
const INTERVAL: Duration = Duration::from_secs(10);
/// More steps than this could not make way in time.
const MAX_SEEN: usize = 2_500;

pub(super) struct Lookahead {
    /// Missing while the answer is awaited.
    next_look: Option<Instant>,
    first_unseen: i64,
    seen: usize,
    /// By sequence number, the messages that expire before all later ones.
    deadlines: VecDeque<(i64, Instant)>,
}

impl Lookahead {
    pub(super) fn new(now: Instant) -> Self {
        Self { next_look: Some(now), first_unseen: i64::MIN, seen: 0, deadlines: VecDeque::new() }
    }

    /// All messages before this one have left the session.
    pub(super) fn reach(&mut self, step: i64) {
        while self.deadlines.pop_front_if(|(number, _)| *number < step).is_some() {}
        if self.first_unseen <= step {
            (self.first_unseen, self.seen) = (step, 0);
        }
    }

    /// When the steps before the first message to expire have to be out of its way.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|(_, deadline)| *deadline)
    }

    /// Forgets the messages that have expired after all, and tells when the next one does.
    pub(super) fn forget_expired(&mut self, now: Instant) -> Option<Instant> {
        while self.deadlines.pop_front_if(|(_, due)| *due + EXPIRY_MARGIN <= now).is_some() {}
        self.deadline().map(|deadline| deadline + EXPIRY_MARGIN)
    }

    /// Asks for the next page if that is due, and tells when to ask again.
    pub(super) fn look<M>(&mut self, link: LinkId, shared: &mut Shared<M>) -> Option<Instant> {
        if self.seen < MAX_SEEN && self.next_look.take_if(|due| *due <= shared.now).is_some() {
            shared.actions.push(Action::LookAhead(link, self.first_unseen));
        }
        self.next_look.filter(|due| shared.now < *due)
    }

    pub(super) fn take_in(&mut self, page: Vec<Seen>, now: Instant) {
        self.next_look = Some(if page.is_empty() { now + INTERVAL } else { now });
        for Seen { sequence_number, deadline } in page {
            if sequence_number < self.first_unseen {
                continue;
            }
            (self.first_unseen, self.seen) = (sequence_number.saturating_add(1), self.seen + 1);
            if let Some(deadline) = deadline {
                while self.deadlines.pop_back_if(|(_, earlier)| *earlier >= deadline).is_some() {}
                self.deadlines.push_back((sequence_number, deadline));
            }
        }
    }
}
