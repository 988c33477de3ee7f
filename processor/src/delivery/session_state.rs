//! The state of a held session: what its handler has noted, and what the broker has.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use servicebus_message::{BackOff, BoxError, Error, ErrorKind};
use servicebus_settlement::{Advice, BUSY_REST, DeliveryId, Holder};
use servicebus_tracing_glue::{Operation, Subject};
use tokio::time::sleep;

use super::{Link, with_blame};
use crate::{
    control::{ErrorContext, ErrorSource},
    lifecycle::Event,
    unit_of_work::{Session, UnitOfWork},
};

/// With these, a state operation outlasts a few seconds of throttling.
const STATE_PAUSES: BackOff =
    BackOff { first: Duration::from_millis(250), longest: Duration::from_secs(8) };
const STATE_RETRIES: u32 = 5;

#[derive(Default)]
pub(super) struct SessionState {
    /// What we last committed. Nobody else can change it while we hold the session.
    stored: Option<Option<Bytes>>,
    /// What the running call of the handler has set, in order, and through which message's context.
    noted: Vec<(DeliveryId, Option<Bytes>)>,
    /// Whether the broker is known to have the last state that a unit of work has committed.
    has_caught_up: bool,
}

impl Link {
    pub(crate) async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        if let (Some(state), None) = (&self.state.lock().stored, self.loss()) {
            return Ok(state.clone());
        }
        self.in_session(Operation::GetSessionState, || self.settler.session_state()).await
    }

    /// Writes the state at once, in place of any that was noted.
    pub(crate) async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        {
            let known = &mut *self.state.lock();
            (known.stored, known.noted) = Default::default();
        }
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
        let known = &mut *self.state.lock();
        (known.has_caught_up, known.stored) = (stored.is_some(), stored);
    }

    /// The session as a unit of work knows it, if one is held under its lock.
    pub(crate) fn session(&self) -> Option<Session> {
        let id = self.session_id().filter(|_| self.consumer.holder() == Holder::SessionLock)?;
        Some(Session { entity_path: self.consumer.control.entity_path.clone(), id: id.to_owned() })
    }

    /// A unit of work may have committed a state that the broker does not have.
    pub(crate) fn doubt_state(&self) {
        self.state.lock().has_caught_up = false;
    }

    /// Gives the broker the state that was committed in `store`, if its step did not get that far.
    pub(crate) async fn catch_up(&self, store: &dyn UnitOfWork) -> Result<(), BoxError> {
        let Some(session) = self.session().filter(|_| !self.state.lock().has_caught_up) else {
            return Ok(());
        };
        if let Some(pending) = store.pending_state(&session).await? {
            match self.set_session_state(pending.state.clone()).await {
                // To insist would stop the session for ever.
                Err(error) if matches!(Advice::of(&error), Some(Advice::Permanent)) => {
                    let control = &self.consumer.control;
                    let error = Arc::new(error.context("a committed session state is dropped"));
                    let report = ErrorContext::new(control, ErrorSource::Complete, error);
                    control.report(report.about(None, self.session_id()));
                }
                stored => stored.map_err(|error| error.context("storing the session's state"))?,
            }
            store.state_stored(&session, &pending).await?;
        }
        self.state.lock().has_caught_up = true;
        Ok(())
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
                    self.consumer.mailbox.tell(Event::Throttled(rest));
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
