//! Seeding, inspecting and disturbing one entity.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use servicebus_message::{Message, ReceivedMessage};

use crate::condition::{Condition, Refusal};
use crate::description::Status;
use crate::entities::EntityId;
use crate::entities::address::{DEAD_LETTERS, TRANSFER_DEAD_LETTERS};
use crate::entities::content::{Content, View, check_session_id};
use crate::entities::store::Store;
use crate::entities::stored::StoredMessage;
use crate::error::{Error, ErrorKind};
use crate::ledger::{Counts, Event, Ledger};
use crate::net::Shared;
use crate::server::Server;

/// A queue, topic, subscription or dead-letter queue of a running broker.
///
/// The handle stands for a path. While no entity is there, it reads as empty and cannot be sent to.
#[derive(Clone)]
pub struct EntityHandle {
    shared: Arc<Shared>,
    path: Arc<str>,
}

/// Seeding.
impl EntityHandle {
    /// Sends a message with no client, under the rules that a client's would meet, and gives its
    /// sequence number.
    pub fn send(&self, message: impl Into<Message>) -> Result<i64, Error> {
        let bytes = message.into().encode();
        let bytes = bytes.map_err(|error| Error::new(ErrorKind::Refused, error.to_string()))?;
        self.change(|server, id| server.seed(id, bytes))
    }

    /// Sends each message in turn, and stops at the first that is refused.
    pub fn send_all<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Error> {
        messages.into_iter().try_for_each(|message| self.send(message).map(drop))
    }

    /// Enqueues bytes that are delivered as a whole message just as they are, however malformed.
    pub fn send_raw(
        &self,
        bytes: impl Into<Bytes>,
        session_id: Option<&str>,
    ) -> Result<i64, Error> {
        let content = Content::verbatim(bytes.into(), session_id);
        self.change(|server, id| server.namespace.send_one(id, content, server.skew))
    }

    /// Sets or clears a session's state.
    pub fn set_session_state(&self, session_id: &str, state: Option<&[u8]>) -> Result<(), Error> {
        let state = state.map(Bytes::copy_from_slice);
        self.change(|server, id| {
            check_session_id(session_id)?;
            server.namespace.update(id, |store, effects| {
                if !store.options.requires_session {
                    let text = format!("'{}' has no sessions.", store.path);
                    return Err(Condition::NotAllowed.because(text));
                }
                store.set_session_state(&session_id.into(), state, effects.now);
                Ok(())
            })
        })
    }
}

/// Inspection.
impl EntityHandle {
    pub(crate) fn new(shared: Arc<Shared>, path: Arc<str>) -> Self {
        Self { shared, path }
    }

    /// The entity's path.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The dead-letter queue of this queue or subscription.
    pub fn dead_letter_queue(&self) -> Self {
        let path = format!("{}{DEAD_LETTERS}", self.path);
        Self::new(self.shared.clone(), path.into())
    }

    /// Where messages go that were sent via this entity, or forwarded by it, and that their
    /// destination could not take.
    pub fn transfer_dead_letter_queue(&self) -> Self {
        let path = format!("{}{TRANSFER_DEAD_LETTERS}", self.path);
        Self::new(self.shared.clone(), path.into())
    }

    /// How many messages it holds, by state.
    pub fn counts(&self) -> Counts {
        self.shared.read(|Server { namespace, .. }| {
            let counts = namespace.find(&self.path).and_then(|id| namespace.counts(id));
            counts.unwrap_or_default()
        })
    }

    /// Its totals of credit, locks, renewals and outcomes.
    pub fn ledger(&self) -> Ledger {
        self.look(|store| store.ledger)
    }

    /// Its part of the broker's [events](crate::Broker::events).
    pub fn events(&self) -> Vec<Event> {
        self.shared.read(|server| {
            let events = server.namespace.effects.log.events.iter();
            events.filter(|event| event.entity() == Some(&self.path)).cloned().collect()
        })
    }

    /// The messages that it holds in any state, as a peek shows them. The bytes given to
    /// [`send_raw`](Self::send_raw), or a body that cannot be decoded, appear as binary.
    pub fn messages(&self) -> Vec<ReceivedMessage> {
        let stored: Vec<StoredMessage> =
            self.look(|store| store.browse(0, None).cloned().collect());
        let decode = |message: &StoredMessage| {
            let mut bytes = Vec::new();
            message.encode(View::Inspection, 0, &mut bytes);
            ReceivedMessage::peeked(bytes.into()).ok()
        };
        let inspect =
            |message: StoredMessage| decode(&message).or_else(|| decode(&message.into_verbatim()));
        stored.into_iter().filter_map(inspect).collect()
    }

    /// The messages in its dead-letter queue.
    pub fn dead_letters(&self) -> Vec<ReceivedMessage> {
        self.dead_letter_queue().messages()
    }

    /// A session's state.
    pub fn session_state(&self, session_id: &str) -> Option<Bytes> {
        self.look(|store| store.session_state(session_id))
    }

    /// Waits until no message is available, locked or scheduled.
    ///
    /// The future owns a handle, so it can serve as a processor's signal to shut down.
    pub fn drained(&self) -> impl Future<Output = ()> + Send + use<> {
        self.wait_until(|entity| {
            let counts = entity.counts();
            counts.available + counts.locked + counts.scheduled == 0
        })
    }

    /// Waits until `condition` holds. It is tried again whenever anything happens in the broker.
    ///
    /// ```
    /// # async fn example(orders: servicebus_broker::EntityHandle) {
    /// orders.wait_until(|orders| orders.ledger().completed == 3).await;
    /// # }
    /// ```
    pub fn wait_until<F>(&self, mut condition: F) -> impl Future<Output = ()> + use<F>
    where
        F: FnMut(&Self) -> bool,
    {
        let entity = self.clone();
        async move { entity.shared.wait_until(|| condition(&entity)).await }
    }

    fn look<T: Default>(&self, look: impl FnOnce(&Store) -> T) -> T {
        self.shared.read(|Server { namespace, .. }| {
            let entity = namespace.find(&self.path).and_then(|id| namespace.get(id));
            entity.map(|entity| look(&entity.store)).unwrap_or_default()
        })
    }
}

/// Changes and faults.
impl EntityHandle {
    /// Disables or enables the entity. Links that it no longer takes are detached.
    pub fn set_status(&self, status: Status) -> Result<(), Error> {
        self.change(|server, id| server.set_status(id, status))
    }

    /// Deletes the entity with its messages, and detaches its links.
    pub fn delete(&self) -> Result<(), Error> {
        self.change(Server::remove_entity)
    }

    /// Detaches its open send and receive links with an error.
    pub fn detach_links(&self, condition: Condition) {
        self.disturb(|server, id| server.detach_links(Some(id), condition));
    }

    /// Forgets its open send and receive links without a word. They deliver nothing more and
    /// answer nothing, not even a detach, while their connections live on.
    pub fn forget_links(&self) {
        self.disturb(|server, id| server.forget_links(Some(id)));
    }

    /// Makes every message and session lock run out now.
    pub fn expire_locks(&self) {
        self.disturb(|server, id| server.namespace.apply(id, Store::void_all));
    }

    /// An entity that is gone has no links or locks left to disturb.
    fn disturb(&self, disturb: impl FnOnce(&mut Server, EntityId)) {
        self.shared.update(|server| {
            if let Ok(id) = server.namespace.find(&self.path) {
                disturb(server, id);
            }
        });
    }

    fn change<T>(
        &self,
        change: impl FnOnce(&mut Server, EntityId) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let result =
            self.shared.update(|server| change(server, server.namespace.find(&self.path)?));
        result.map_err(Error::refused)
    }
}

impl fmt::Debug for EntityHandle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("EntityHandle"))
            .field("path", &self.path)
            .field("counts", &self.counts())
            .finish_non_exhaustive()
    }
}
