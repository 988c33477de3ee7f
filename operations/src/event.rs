//! How long work tells of its progress.

use std::sync::Arc;

use crate::counts::EntityStats;

/// A step of progress. Each number is a total so far.
#[derive(Clone, Debug)]
pub enum Event {
    /// It is reading an entity's messages, and changes nothing.
    Looked {
        /// How many messages it has peeked at.
        seen: usize,
        /// How many of those are selected.
        selected: usize,
    },
    /// It is counting a namespace, and has these further lines: first those of all queues and
    /// topics, and then those of one topic's subscriptions at a time.
    Counted(Vec<EntityStats>),
    /// It is making changes.
    Advanced {
        /// How many are made.
        done: usize,
        /// How many it means to make.
        total: usize,
    },
    /// A careful replay waits for its copies to be handled.
    Watching,
    /// A sentence that the operator should see, such as why one message was refused.
    Note(String),
}

/// Is told of each [`Event`], on the task that does the work. The default ignores them.
#[derive(Clone, Default)]
pub struct Observer(Option<Arc<dyn Fn(Event) + Send + Sync>>);

impl Observer {
    /// An observer that calls `observe`, which must not block.
    pub fn new(observe: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(observe)))
    }

    pub(crate) fn tell(&self, event: Event) {
        if let Some(observe) = &self.0 {
            observe(event);
        }
    }

    pub(crate) fn note(&self, sentence: String) {
        self.tell(Event::Note(sentence));
    }
}
