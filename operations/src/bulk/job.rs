//! What an operator asks for.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use servicebus_processor::{Entity, Error};

use crate::Selection;
use crate::text::refusal;

/// Work on many messages. [`plan`](Self::plan) is its first step.
#[derive(Clone)]
pub struct Job {
    /// What to do with them.
    pub action: Action,
    /// Where they are: for a replay, a dead-letter queue.
    pub source: Entity,
    /// Which of them.
    pub selection: Selection,
    /// At most this many, the oldest first.
    pub limit: Option<NonZeroUsize>,
    /// At most this many a second.
    pub rate: Option<NonZeroU32>,
    /// A file that has each message's line on disk before the message is touched.
    pub save: Option<PathBuf>,
}

/// What a job does with each message.
#[derive(Clone)]
pub enum Action {
    /// Sends a copy of a dead letter, and removes the dead letter.
    Replay {
        /// The queue or topic to send to, if not the queue in which it died.
        to: Option<String>,
        /// A mended body. Exactly one message must then be selected.
        body: Option<Bytes>,
        /// Sends one copy and then ever more, and stops if one dies again. Each time it waits this
        /// long at most for the copies to be handled.
        careful: Option<Duration>,
    },
    /// Sends a copy, and removes the original.
    Move {
        /// The queue or topic to send to.
        to: String,
    },
    /// Deletes it.
    Purge,
    /// Deletes it, if it is scheduled and its time is still ahead.
    Cancel,
}

impl Action {
    /// Its verb, and that verb's past tense.
    pub fn verbs(&self) -> (&'static str, &'static str) {
        match self {
            Self::Replay { .. } => ("replay", "replayed"),
            Self::Move { .. } => ("move", "moved"),
            Self::Purge => ("purge", "purged"),
            Self::Cancel => ("cancel", "cancelled"),
        }
    }
}

impl Job {
    /// A job on every message of `source`, at full speed.
    pub fn new(action: Action, source: Entity) -> Self {
        let selection = Selection::default();
        Self { action, source, selection, limit: None, rate: None, save: None }
    }

    /// Refuses what can be refused without the broker, and gives the entity that gets copies.
    pub fn check(&self) -> Result<Option<Entity>, Error> {
        let source = &self.source;
        self.selection.check_for_removal(source)?;
        let to = match &self.action {
            Action::Cancel if self.selection.deferred => {
                return Err(refusal("a scheduled message is never deferred: leave out --deferred"));
            }
            Action::Purge | Action::Cancel => return Ok(None),
            Action::Replay { .. } if !source.is_dead_letter_queue() => {
                return Err(refusal(format!("{source} is not a dead-letter queue")));
            }
            Action::Move { to } | Action::Replay { to: Some(to), .. } => Entity::from(to),
            Action::Replay { .. } if source.is_transfer_dead_letter_queue() => {
                return Err(refusal(
                    "replaying transfer dead letters needs --to, since they were on their way to \
                     another entity, and do not say which",
                ));
            }
            Action::Replay { .. } if source.subscription_name().is_some() => {
                return Err(refusal(
                    "replaying from a subscription needs --to, since its topic would copy each \
                     message to every subscriber; name its retry queue, say",
                ));
            }
            Action::Replay { .. } => Entity::queue(source.name()),
        };
        Ok(Some(to))
    }

    pub(super) fn mended_body(&self) -> Option<&Bytes> {
        match &self.action {
            Action::Replay { body, .. } => body.as_ref(),
            _ => None,
        }
    }
}
