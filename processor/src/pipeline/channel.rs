//! One receive link, with the session that it holds, as its messages and their handlers see it.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{
    BUSY_REST, Lock, LockKeeper, ReceiveLink, Renew, SessionGrant, Settler,
};
use servicebus_tracing_glue::{Operation, Subject};
use tokio::time::Instant;

use super::{
    Endpoint, Pipeline,
    renewal::{Locked, Renewal},
    state::StateCache,
};
use crate::lifecycle::{Event, LinkId, LinkNews};

/// With these, a state operation outlasts a few seconds of throttling.
const FIRST_STATE_RETRY: Duration = Duration::from_millis(250);
const STATE_RETRIES: usize = 5;

pub(crate) struct Channel {
    pub(crate) pipeline: Arc<Pipeline>,
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) link: Arc<dyn ReceiveLink>,
    pub(super) settler: Arc<dyn Settler>,
    /// The lock on all of the link's messages, where they have none of their own: a session's, or
    /// on a plain AMQP broker the link itself.
    pub(super) lock: Option<Lock<Renewal>>,
    pub(super) state: Mutex<StateCache>,
    id: LinkId,
    release_requested: AtomicBool,
    broke_at: OnceLock<Instant>,
}

impl Channel {
    pub(super) fn new(
        pipeline: &Arc<Pipeline>,
        endpoint: Arc<Endpoint>,
        id: LinkId,
        link: Arc<dyn ReceiveLink>,
        settler: Arc<dyn Settler>,
        session: Option<SessionGrant>,
        keeper: &LockKeeper<Renewal>,
    ) -> Arc<Self> {
        let renewal = |locked| Renewal::new(pipeline, &settler, locked);
        let lock = match session {
            Some(SessionGrant { id: name, locked_until }) => Some(
                keeper.track_session(renewal(Locked::Session { link: id, name }), locked_until),
            ),
            None if endpoint.source.is_service_bus() || !pipeline.options.is_peek_lock() => None,
            None => Some(keeper.untimed(renewal(Locked::Link))),
        };
        Arc::new(Self {
            pipeline: Arc::clone(pipeline),
            endpoint,
            link,
            settler,
            lock,
            state: Mutex::default(),
            id,
            release_requested: AtomicBool::new(false),
            broke_at: OnceLock::new(),
        })
    }

    pub(super) fn is_companion(&self) -> bool {
        !Arc::ptr_eq(&self.endpoint, &self.pipeline.endpoint)
    }

    pub(crate) fn session_id(&self) -> Option<&str> {
        self.lock.as_ref()?.subject().session_id()
    }

    pub(crate) fn loss(&self) -> Option<Error> {
        self.lock.as_ref()?.loss()
    }

    pub(crate) fn release_session(&self) {
        if self.session_id().is_some() && !self.release_requested.swap(true, Relaxed) {
            self.pipeline.tell(Event::Link(self.id, LinkNews::ReleaseRequested));
        }
    }

    pub(crate) async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        if let (Some(state), None) = (&self.state.lock().stored, self.loss()) {
            return Ok(state.clone());
        }
        self.in_session(Operation::GetSessionState, || self.settler.session_state()).await
    }

    pub(crate) async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        self.state.lock().stored = None;
        self.in_session(Operation::SetSessionState, || {
            self.settler.set_session_state(state.clone())
        })
        .await
    }

    pub(super) fn broke_at(&self) -> Option<Instant> {
        self.broke_at.get().copied()
    }

    /// The link has ended, and taken its lock along.
    pub(super) fn failed(&self, cause: &Error) {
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
    pub(super) fn give_up(&self) {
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
        request: impl FnMut() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let Some(lock) = self.lock.as_ref().filter(|_| self.session_id().is_some()) else {
            let text = "session state needs a processor built with client.session_processor(..)";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_STATE_RETRY)
            .with_max_times(STATE_RETRIES);
        let rest_if_busy = |error: &Error, pause: Option<Duration>| match error.kind() {
            ErrorKind::Busy => {
                self.pipeline.tell(Event::Throttled);
                pause.map(|pause| pause + BUSY_REST)
            }
            _ => pause,
        };
        let retrying = request.retry(pauses.with_jitter()).when(Error::is_transient);
        let while_held = async {
            tokio::select! {
                biased;
                loss = lock.lost() => Err(loss),
                result = retrying.adjust(rest_if_busy) => result,
            }
        };
        self.pipeline.telemetry.observe(operation, Subject::Entity, while_held).await
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.give_up();
    }
}
