//! One receive link, with the session that it holds, as its messages and their handlers see it.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use servicebus_message::{BackOff, Error, ErrorKind};
use servicebus_settlement::{
    BUSY_REST, DeliveryId, Holder, Lock, ReceiveLink, Renew, SessionGrant, Settler,
};
use servicebus_tracing_glue::{Operation, Subject};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Consumer,
    renewal::{Locked, Renewal},
    with_blame,
};
use crate::lifecycle::{Event, LinkId, LinkNews};

/// With these, a state operation outlasts a few seconds of throttling.
const STATE_PAUSES: BackOff =
    BackOff { first: Duration::from_millis(250), longest: Duration::from_secs(8) };
const STATE_RETRIES: u32 = 5;

pub(crate) struct Link {
    pub(crate) consumer: Arc<Consumer>,
    pub(crate) receiver: Arc<dyn ReceiveLink>,
    pub(super) settler: Arc<dyn Settler>,
    /// The lock on all of the link's messages, where they have none of their own: a session's, or
    /// on a plain AMQP broker the link itself.
    pub(super) lock: Option<Lock<Renewal>>,
    /// Notified when the handler of one of its messages is about to be cancelled.
    pub(super) warned: Notify,
    state: Mutex<SessionState>,
    id: LinkId,
    release_requested: AtomicBool,
    broke_at: OnceLock<Instant>,
}

#[derive(Default)]
struct SessionState {
    /// What we last committed. Nobody else can change it while we hold the session.
    stored: Option<Option<Bytes>>,
    /// What the running call of the handler has set, in order, and through which message's context.
    noted: Vec<(DeliveryId, Option<Bytes>)>,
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
            self.consumer.inbox.tell(Event::Link(self.id, LinkNews::ReleaseRequested));
        }
    }

    pub(crate) async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        if let (Some(state), None) = (&self.state.lock().stored, self.loss()) {
            return Ok(state.clone());
        }
        self.in_session(Operation::GetSessionState, || self.settler.session_state()).await
    }

    /// Writes the state at once, in place of any that was noted.
    pub(crate) async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        *self.state.lock() = SessionState::default();
        self.in_session(Operation::SetSessionState, || {
            self.settler.set_session_state(state.clone())
        })
        .await
    }

    /// Takes the state that the call has noted.
    pub(crate) fn take_state(&self) -> Option<Option<Bytes>> {
        self.session_id()?;
        self.state.lock().noted.drain(..).next_back().map(|(_, state)| state)
    }

    /// Takes the state as it was last set for one message, for that message's own settlement. What was
    /// set for later ones of its batch stays, or they would be counted in it and yet could come again.
    pub(super) fn take_state_for(&self, id: DeliveryId) -> Result<Option<Option<Bytes>>, Error> {
        let noted = &mut self.state.lock().noted;
        let Some(last) = noted.iter().rposition(|(message, _)| *message == id) else {
            return Ok(None);
        };
        if self.consumer.settling.atomic && noted.len() > 1 {
            let text = "the session's state was set for several messages of this batch, so they \
                        have to be settled together: return from the handler, or use context.fail";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        Ok(noted.drain(..=last).next_back().map(|(_, state)| state))
    }

    pub(super) fn noted_state(&self) -> Option<Option<Bytes>> {
        self.state.lock().noted.last().map(|(_, state)| state.clone())
    }

    pub(super) fn note_state(&self, message: DeliveryId, new: Option<Bytes>) {
        let noted = &mut self.state.lock().noted;
        noted.pop_if(|(last, _)| *last == message);
        noted.push((message, new));
    }

    pub(super) fn remember_state(&self, stored: Option<Option<Bytes>>) {
        self.state.lock().stored = stored;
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

    async fn in_session<T, F>(
        &self,
        operation: Operation,
        request: impl Fn() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let Some(lock) = self.lock.as_ref().filter(|_| self.session_id().is_some()) else {
            let text = "session state needs a processor built with client.session_processor(..)";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        };
        let while_held = async {
            tokio::select! {
                biased;
                loss = lock.lost() => Err(loss),
                result = self.retrying(request) => result,
            }
        };
        self.consumer
            .telemetry
            .observe(operation, Subject::Entity, while_held)
            .await
            .map_err(with_blame)
    }

    async fn retrying<T, F>(&self, request: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        for failures in 1..=STATE_RETRIES {
            let pause = match request().await {
                Err(error) if error.kind() == ErrorKind::Busy => {
                    let rest = BUSY_REST + STATE_PAUSES.after(failures);
                    self.consumer.inbox.tell(Event::Throttled(rest));
                    rest
                }
                Err(error) if error.is_transient() => STATE_PAUSES.after(failures),
                result => return result,
            };
            sleep(pause).await;
        }
        request().await
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.give_up();
    }
}
