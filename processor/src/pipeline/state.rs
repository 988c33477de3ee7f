//! A session's state in an atomic processor, where a handler's change waits for its settlement.

use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::DeliveryId;

use super::{Held, origin::SessionState, outbox::CallId};

#[derive(Default)]
pub(super) struct StateCache {
    /// What we last committed. Nobody else can change it while we hold the session.
    pub(super) stored: Option<SessionState>,
    /// What the running call of the handler has set.
    noted: Option<SessionState>,
    /// The messages through whose contexts it did so.
    noted_for: Vec<DeliveryId>,
}

impl StateCache {
    pub(super) fn is_changed(&self) -> bool {
        self.noted.is_some()
    }

    pub(super) fn take_noted(&mut self) -> Option<SessionState> {
        self.noted_for.clear();
        self.noted.take()
    }

    /// The change that goes with one message's own settlement. A change that was made for others of
    /// its batch too cannot, or they would be counted in the state and yet could come again.
    pub(super) fn take_for(&mut self, id: DeliveryId) -> Result<Option<SessionState>, Error> {
        match &self.noted_for[..] {
            [only] if *only == id => Ok(self.take_noted()),
            several if several.contains(&id) => Err(Error::new(
                ErrorKind::NotAllowed,
                "the session's state was set for several messages of this batch, so they have to \
                 be settled together: return from the handler, or use context.fail",
            )),
            _ => Ok(None),
        }
    }
}

impl Held {
    pub(crate) async fn session_state(&self) -> Result<SessionState, Error> {
        let noted = self.channel.state.lock().noted.clone();
        match noted {
            Some(state) if self.loss().is_none() => Ok(state),
            _ => self.channel.session_state().await,
        }
    }

    pub(crate) async fn set_session_state(
        &self,
        call: CallId,
        state: SessionState,
    ) -> Result<(), Error> {
        if !self.pipeline().options.atomic || self.channel.session_id().is_none() {
            return self.channel.set_session_state(state).await;
        }
        self.loss().map_or(Ok(()), Err)?;
        let outbox = &mut self.settling.lock().outbox;
        let too_late = |error: Error| error.context("with atomic(), set the state before settling");
        outbox.admit(call).map_err(too_late)?;
        let cache = &mut *self.channel.state.lock();
        cache.noted = Some(state);
        if cache.noted_for.last() != Some(&self.id) {
            cache.noted_for.push(self.id);
        }
        Ok(())
    }
}
