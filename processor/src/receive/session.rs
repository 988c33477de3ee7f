//! Receiving from one session.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Settler, Target};
use servicebus_tracing_glue::{Operation, Subject};
use tokio::time::{Instant, sleep_until};

use super::Receiver;

/// The broker needs a moment even to grant a session that is free.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// A [`Receiver`] that holds one session, until it is closed or dropped or the lock runs out.
///
/// Once the session is lost, calls fail with [`SessionLockLost`](ErrorKind::SessionLockLost). It is
/// never accepted again silently.
///
/// ```
/// use std::time::Duration;
/// use servicebus_processor::{Error, ServiceBusClient};
///
/// async fn take_one_step(client: &ServiceBusClient) -> Result<(), Error> {
///     let session = client.receiver("orders").accept_session("order-17").await?;
///     for message in session.receive(1, Duration::from_secs(5)).await? {
///         session.set_session_state(message.bytes()?).await?;
///         session.complete(&message).await?;
///     }
///     session.close().await;
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct SessionReceiver {
    receiver: Receiver,
    id: Arc<str>,
}

impl Receiver {
    /// Locks the session called `session_id`, whether or not it has messages.
    ///
    /// If another receiver holds it, this fails with
    /// [`SessionCannotBeLocked`](ErrorKind::SessionCannotBeLocked).
    pub async fn accept_session(
        &self,
        session_id: impl Into<String>,
    ) -> Result<SessionReceiver, Error> {
        let target = Target::Session(session_id.into());
        let accepting = async {
            let accepted = self.0.client.retry.run(|| self.accept(target.clone(), Duration::MAX));
            accepted.await?.ok_or_else(|| Error::new(ErrorKind::Timeout, "no session was granted"))
        };
        self.observe(Operation::AcceptSession, accepting).await
    }

    /// Locks the next session that has messages and is free, or gives `None` after `max_wait`.
    pub async fn accept_next_session(
        &self,
        max_wait: Duration,
    ) -> Result<Option<SessionReceiver>, Error> {
        let started = Instant::now();
        let left = || max_wait.saturating_sub(started.elapsed());
        let accepting = async {
            loop {
                let earliest_repeat = Instant::now() + SHORTEST_WAIT;
                let accept = || self.accept(Target::NextSession, left().max(SHORTEST_WAIT));
                let accepted = self.0.client.retry.run(accept).await?;
                if accepted.is_some() || left().is_zero() {
                    return Ok(accepted);
                }
                sleep_until(earliest_repeat).await;
            }
        };
        self.observe(Operation::AcceptSession, accepting).await
    }

    /// The ids of up to `max_sessions` sessions that have messages or state, after the first `skip`.
    ///
    /// It locks none, and lists those that others hold too. The broker may give fewer than there are,
    /// so only an empty list marks the end.
    pub async fn list_sessions(
        &self,
        skip: usize,
        max_sessions: usize,
    ) -> Result<Vec<String>, Error> {
        let management = self.management()?;
        self.0.client.retry.run(|| management.sessions(skip, max_sessions)).await
    }

    async fn accept(
        &self,
        target: Target,
        wait: Duration,
    ) -> Result<Option<SessionReceiver>, Error> {
        let opened = self.open(target, wait).await?;
        Ok(opened.and_then(|(mut open, management)| {
            let grant = open.session.take()?;
            let receiver = self.on_session_link(open, management);
            *receiver.0.session_locked_until.lock() = grant.locked_until;
            Some(SessionReceiver { receiver, id: grant.id.into() })
        }))
    }

    async fn observe<T>(
        &self,
        operation: Operation,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.0.telemetry.observe(operation, Subject::Entity, call).await
    }
}

impl SessionReceiver {
    /// The session's id.
    pub fn session_id(&self) -> &str {
        &self.id
    }

    /// When the session's lock runs out, by the broker's clock.
    pub fn locked_until(&self) -> Option<SystemTime> {
        *self.0.session_locked_until.lock()
    }

    /// Extends the session's lock, and gives its new end by the broker's clock.
    pub async fn renew_session_lock(&self) -> Result<SystemTime, Error> {
        let management = self.management()?;
        let renewing = self.0.client.retry.run(|| management.renew_session_lock());
        let end = self.observe(Operation::RenewSessionLock, renewing).await?;
        *self.0.session_locked_until.lock() = Some(end);
        Ok(end)
    }

    /// The session's state, if it has any.
    pub async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        let management = self.management()?;
        let reading = self.0.client.retry.run(|| management.session_state());
        self.observe(Operation::GetSessionState, reading).await
    }

    /// Stores the session's state. It outlives the session's messages, until it is cleared.
    pub async fn set_session_state(&self, state: impl Into<Bytes>) -> Result<(), Error> {
        self.write_state(Some(state.into())).await
    }

    /// Removes the session's state.
    pub async fn clear_session_state(&self) -> Result<(), Error> {
        self.write_state(None).await
    }

    async fn write_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        let management = self.management()?;
        let writing = self.0.client.retry.run(|| management.set_session_state(state.clone()));
        self.observe(Operation::SetSessionState, writing).await
    }
}

impl Deref for SessionReceiver {
    type Target = Receiver;

    fn deref(&self) -> &Receiver {
        &self.receiver
    }
}
