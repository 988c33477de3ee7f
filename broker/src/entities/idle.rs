//! When an entity was last used, and finding those that are to be deleted for being idle.
//!
//! Use only notes the time. An entity's alarm looks again when it rings, and sets itself anew.

use super::EntityId;
use super::namespace::{Entity, Namespace};
use crate::clock::{Millis, millis};

#[derive(Clone, Copy)]
pub(crate) struct Times {
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    pub created_at: Millis,
    pub updated_at: Millis,
    /// The last send, receive or request.
    pub accessed_at: Option<Millis>,
    /// The last use of a subscription that the topic no longer has.
    pub(super) inherited_at: Millis,
    pub(super) idle_alarm: Option<Millis>,
}

impl Times {
    pub(super) fn new(now: Millis) -> Self {
        Self {
            created_at: now,
            updated_at: now,
            accessed_at: None,
            inherited_at: now,
            idle_alarm: None,
        }
    }

    /// SDKs expect each change to show as later than the one before, however soon it follows.
    #[cfg(feature = "admin")]
    pub fn note_update(&mut self, now: Millis) {
        self.updated_at = now.max(self.updated_at + 1);
    }

    pub fn note_access(&mut self, now: Millis) {
        self.accessed_at = Some(now.max(self.updated_at + 1));
    }
}

impl Namespace {
    /// Notes a send, a receive or a request.
    pub fn touch(&mut self, id: EntityId) {
        if let Some(entity) = self.entities.get_mut(&id) {
            entity.times.note_access(self.effects.now);
        }
    }

    /// Takes the next entity that has been idle for as long as it may be.
    ///
    /// `is_awaited` tells whether a receiver waits for one of an entity's sessions.
    pub fn next_idle(&mut self, is_awaited: impl Fn(EntityId) -> bool) -> Option<EntityId> {
        let now = self.effects.now;
        while let Some(&(at, id)) = self.idle_alarms.first()
            && at <= now
        {
            self.idle_alarms.pop_first();
            let since = if self.is_in_use(id, &is_awaited) { now } else { self.last_used(id) };
            if self.set_idle_alarm(id, since).is_some_and(|at| at <= now) {
                return Some(id);
            }
        }
        None
    }

    /// Replaces the entity's alarm with one for the end of an idle time that begins at `since`.
    pub(super) fn set_idle_alarm(&mut self, id: EntityId, since: Millis) -> Option<Millis> {
        let entity = self.entities.get_mut(&id)?;
        let alarm = entity.store.options.auto_delete_on_idle.map(|idle| since + millis(idle));
        if let Some(old) = std::mem::replace(&mut entity.times.idle_alarm, alarm) {
            self.idle_alarms.remove(&(old, id));
        }
        self.idle_alarms.extend(alarm.map(|at| (at, id)));
        alarm
    }

    /// The use of a subscription or dead-letter queue counts for its owner too.
    pub(super) fn last_used(&self, id: EntityId) -> Millis {
        self.get(id).map_or(0, |entity| {
            let Times { updated_at, accessed_at, inherited_at, .. } = entity.times;
            let beneath = entity.children().map(|child| self.last_used(child));
            beneath.chain(accessed_at).fold(updated_at.max(inherited_at), Millis::max)
        })
    }

    fn is_in_use(&self, id: EntityId, is_awaited: &impl Fn(EntityId) -> bool) -> bool {
        let is_busy = |entity: &Entity| {
            let store = &entity.store;
            store.ledger.credit + store.ledger.sessions_held > 0
                || store.counts.scheduled > 0
                || store.forward_target().is_some()
                || entity.children().any(|child| self.is_in_use(child, is_awaited))
        };
        is_awaited(id) || self.get(id).is_ok_and(is_busy)
    }
}
