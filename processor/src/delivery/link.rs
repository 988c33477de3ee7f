//! One receive link, with the session that it holds, as its messages and their handlers see it.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use servicebus_message::Error;
use servicebus_settlement::{Holder, Lock, ReceiveLink, Renew, SessionGrant, Settler};
use tokio::{sync::Notify, time::Instant};

use super::{
    Consumer,
    renewal::{Locked, Renewal},
    session_state::SessionState,
};
use crate::lifecycle::{Event, LinkId, LinkNews};

pub(crate) struct Link {
    pub(crate) consumer: Arc<Consumer>,
    pub(crate) receiver: Arc<dyn ReceiveLink>,
    pub(super) settler: Arc<dyn Settler>,
    /// The lock on all of the link's messages, where they have none of their own: a session's, or
    /// on a plain AMQP broker the link itself.
    pub(super) lock: Option<Lock<Renewal>>,
    /// Notified when the handler of one of its messages is about to be cancelled.
    pub(super) warned: Notify,
    pub(super) state: Mutex<SessionState>,
    id: LinkId,
    release_requested: AtomicBool,
    broke_at: OnceLock<Instant>,
}

impl Link {
    pub(crate) fn new(
        consumer: Arc<Consumer>,
        id: LinkId,
        receiver: Arc<dyn ReceiveLink>,
        settler: Arc<dyn Settler>,
        session: Option<SessionGrant>,
    ) -> Arc<Self> {
        let renewal = |locked| Renewal::new(&consumer, &settler, locked);
        let lock = match session {
            Some(SessionGrant { id: name, locked_until }) => Some(
                consumer
                    .keeper
                    .track_session(renewal(Locked::Session { link: id, name }), locked_until),
            ),
            None if consumer.holder() == Holder::Link => {
                Some(consumer.keeper.untimed(renewal(Locked::Link)))
            }
            None => None,
        };
        Arc::new(Self {
            consumer,
            receiver,
            settler,
            lock,
            warned: Notify::new(),
            state: Mutex::default(),
            id,
            release_requested: AtomicBool::new(false),
            broke_at: OnceLock::new(),
        })
    }

    pub(crate) fn session_id(&self) -> Option<&str> {
        self.lock.as_ref()?.subject().session_id()
    }

    pub(crate) fn loss(&self) -> Option<Error> {
        self.lock.as_ref()?.loss()
    }

    pub(crate) fn release_session(&self) {
        if self.session_id().is_some() && !self.release_requested.swap(true, Relaxed) {
            self.consumer.mailbox.tell(Event::Link(self.id, LinkNews::ReleaseRequested));
        }
    }

    pub(super) fn broke_at(&self) -> Option<Instant> {
        self.broke_at.get().copied()
    }

    /// The link has ended, and taken its lock along.
    pub(crate) fn failed(&self, cause: &Error) {
        self.broke_at.get_or_init(Instant::now);
        let Some(lock) = &self.lock else {
            return;
        };
        let renewal = lock.subject();
        let taken_by_broker = cause.kind() == renewal.kind_of_loss();
        let loss = match taken_by_broker {
            true => cause.clone(),
            false => {
                Error::new(renewal.kind_of_loss(), format!("the lock ended with its link: {cause}"))
            }
        };
        // An idle session that goes with its connection has cost nothing.
        if lock.lose(loss.clone()) && (taken_by_broker || renewal.is_in_use()) {
            renewal.report_loss(loss);
        }
    }

    /// We are closing the link. Whatever still holds a context must not act in its name.
    pub(crate) fn give_up(&self) {
        if let Some(lock) = &self.lock {
            lock.lose(Error::new(
                lock.subject().kind_of_loss(),
                "the lock was given up with its link",
            ));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.give_up();
    }
}
