//! Duplicate detection.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use crate::clock::Millis;

/// The message ids that an entity has taken within its window.
#[derive(Default)]
pub(super) struct SeenIds {
    ids: HashSet<Arc<str>>,
    by_age: VecDeque<(Millis, Arc<str>)>,
}

impl SeenIds {
    /// Notes an id, and tells whether it is new. A repeat does not restart the window.
    pub fn admit(&mut self, id: &Arc<str>, now: Millis, window: Millis) -> bool {
        while let Some((_, old)) = self.by_age.pop_front_if(|(at, _)| *at + window <= now) {
            self.ids.remove(&old);
        }
        let is_new = self.ids.insert(id.clone());
        if is_new {
            self.by_age.push_back((now, id.clone()));
        }
        is_new
    }
}
