//! Changing the settings of an entity that may hold messages.

use super::EntityId;
use super::namespace::Namespace;
use super::ranges;
use super::store::Store;
use crate::condition::{Condition, Refusal};
use crate::description::Settings;

impl Namespace {
    /// Replaces an entity's settings. Locks and lifetimes that have begun keep their lengths.
    pub fn change_settings(&mut self, id: EntityId, settings: Settings) -> Result<(), Refusal> {
        let entity = self.get(id)?;
        ranges::check(&entity.kind, &settings, self.tier).map_err(|problem| {
            Condition::ArgumentError.because(format!("'{}': {problem}", entity.store.path))
        })?;
        let (dead_letters, now) = (entity.dead_letters, self.effects.now);
        for queue in dead_letters.into_iter().chain(entity.transfer_dead_letters) {
            self.get_mut(queue)?.store.options.lock_duration = settings.lock_duration;
        }
        let forwards_dead_letters = settings.forward_dead_letters_to.is_some();
        self.note_message_size(&settings);
        self.get_mut(id)?.times.note_update(now);
        // If it now forwards, this also carries off the messages that it holds.
        self.apply(id, |store, _| store.options = settings);
        self.set_idle_alarm(id, now);
        if let Some(queue) = dead_letters.filter(|_| forwards_dead_letters) {
            let take = |store: &mut Store, _: &mut _| Ok(store.take_available());
            for message in self.update(queue, take)? {
                self.bury(id, message, 0)?;
            }
        }
        Ok(())
    }
}
