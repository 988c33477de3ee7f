//! The shared access keys that belong to one queue or topic.

use super::address::owner_of;
use super::namespace::Namespace;
use crate::description::AccessKey;

impl Namespace {
    /// The keys of the queue or topic that the key `path` names, or that it lies beneath.
    pub fn keys_for(&self, path: &str) -> Vec<&AccessKey> {
        // By the path and not by the entity, since a topic's key may create a subscription.
        let owner = self.find(owner_of(path)).and_then(|id| self.get(id));
        owner.into_iter().flat_map(|owner| &owner.store.options.keys).collect()
    }

    /// Every entity's keys, each with the entity's path.
    pub fn all_keys(&self) -> impl Iterator<Item = (&str, &AccessKey)> {
        let stores = self.entities.values().map(|entity| &entity.store);
        stores.flat_map(|store| store.options.keys.iter().map(|key| (&*store.path, key)))
    }
}
