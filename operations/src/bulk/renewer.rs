//! Renewing the locks that a job holds.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Receiver, SessionReceiver};
use servicebus_settlement::{Lock, LockKeeper, Now, Renew};
use tokio_util::task::AbortOnDropHandle;

/// Renews locks of one entity as a processor does, until it is dropped.
pub struct Renewer {
    keeper: LockKeeper<Locked>,
    _running: AbortOnDropHandle<()>,
}

/// A lock that is renewed until this is dropped. It does not keep its message in memory.
pub struct Renewed(Lock<Locked>);

struct Locked {
    receiver: Receiver,
    /// A message with nothing but the lock's token, or `None` for the lock of the session.
    stub: Option<ReceivedMessage>,
}

impl Renewer {
    pub fn start() -> Self {
        let keeper = LockKeeper::new(true);
        Self { _running: AbortOnDropHandle::new(tokio::spawn(keeper.run())), keeper }
    }

    pub fn message(&self, receiver: &Receiver, message: &ReceivedMessage) -> Option<Renewed> {
        let stub = ReceivedMessage::delivered(Bytes::new(), message.lock_token()).ok()?;
        let locked = Locked { receiver: receiver.clone(), stub: Some(stub) };
        Some(Renewed(self.keeper.track_message(locked, Some(message), Now::read())))
    }

    pub fn session(&self, session: &SessionReceiver) -> Renewed {
        let locked = Locked { receiver: Receiver::clone(session), stub: None };
        Renewed(self.keeper.track_session(locked, session.locked_until()))
    }
}

impl Renewed {
    /// Hands a message back with its delivery count unchanged, and tells whether that worked.
    pub async fn release(self) -> bool {
        let Locked { receiver, stub: Some(stub) } = self.0.subject() else {
            return true;
        };
        receiver.release(stub).await.is_ok()
    }
}

impl Drop for Renewed {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// Nobody is told of a failure: the settlement that needs the lock will show it.
impl Renew for Locked {
    async fn renew(locks: &[&Self]) -> Result<Vec<SystemTime>, Error> {
        let Some(first) = locks.first() else {
            return Ok(Vec::new());
        };
        let settler = first.receiver.settler()?;
        let tokens: Vec<_> = locks.iter().filter_map(|it| it.stub.as_ref()?.lock_token()).collect();
        match first.stub {
            Some(_) => settler.renew_locks(&tokens).await,
            None => Ok(vec![settler.renew_session_lock().await?]),
        }
    }

    fn shares_requests(&self) -> bool {
        self.stub.is_some()
    }

    async fn broker_time(&self) -> Result<Option<Range<SystemTime>>, Error> {
        self.receiver.settler()?.broker_time().await
    }

    fn kind_of_loss(&self) -> ErrorKind {
        self.stub.as_ref().map_or(ErrorKind::SessionLockLost, |_| ErrorKind::LockLost)
    }

    fn failed(&self, error: &Error, _first: bool) {
        tracing::debug!(entity = %self.receiver.entity(), %error, "trying a lock renewal again");
    }

    fn late(&self, by: Duration) {
        tracing::debug!(entity = %self.receiver.entity(), late_by = ?by, "lock renewal ran late");
    }

    fn lost(&self, error: &Error) {
        tracing::debug!(entity = %self.receiver.entity(), %error, "a lock is lost");
    }
}
