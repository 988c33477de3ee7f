//! How a lock is renewed, and who hears when that fails.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{FutureExt, TryFutureExt, future::join_all};
use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{BUSY_REST, Renew, Settler};
use servicebus_tracing_glue::{Operation, Subject, TraceContext};
use tokio::time::Instant;
use uuid::Uuid;

use super::Consumer;
use crate::{
    control::{ErrorContext, ErrorSource},
    lifecycle::{Event, LinkId, LinkNews},
};

pub(super) enum Locked {
    Message {
        token: Uuid,
        message: Option<ReceivedMessage>,
    },
    Session {
        link: LinkId,
        name: String,
    },
    /// Every message of a plain AMQP broker's link, for as long as the link lives.
    Link,
}

pub(super) struct Renewal {
    consumer: Arc<Consumer>,
    settler: Arc<dyn Settler>,
    locked: Locked,
    /// The message that is being processed under the lock, and its process span.
    in_use: Mutex<Option<(ReceivedMessage, TraceContext)>>,
}

impl Renewal {
    pub(super) fn new(
        consumer: &Arc<Consumer>,
        settler: &Arc<dyn Settler>,
        locked: Locked,
    ) -> Self {
        let (consumer, settler) = (Arc::clone(consumer), Arc::clone(settler));
        Self { consumer, settler, locked, in_use: Mutex::new(None) }
    }

    pub(super) fn session_id(&self) -> Option<&str> {
        match &self.locked {
            Locked::Session { name, .. } => Some(name),
            _ => None,
        }
    }

    pub(super) fn set_use(&self, in_use: Option<(ReceivedMessage, TraceContext)>) {
        if !matches!(self.locked, Locked::Link) {
            *self.in_use.lock() = in_use;
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.in_use.lock().is_some()
    }

    pub(super) fn report_loss(&self, loss: Error) {
        self.consumer.telemetry.lock_lost();
        self.report(loss);
    }

    fn token(&self) -> Option<Uuid> {
        match self.locked {
            Locked::Message { token, .. } => Some(token),
            _ => None,
        }
    }

    /// Each lock's renewal shows in its own message's trace, though they share one request.
    async fn observe(
        &self,
        operation: Operation,
        request: impl Future<Output = Result<(), Error>>,
    ) {
        let telemetry = &self.consumer.telemetry;
        let in_use = self.in_use.lock().clone();
        let Some((message, trace)) = in_use else {
            // No span, since it would start a trace of its own for a processor that is doing nothing.
            let started = Instant::now();
            let result = request.await;
            return telemetry.measure(operation, started.elapsed(), result.as_ref().err());
        };
        let observed =
            async { telemetry.observe(operation, Subject::Message(&message), request).await };
        let _ = trace.scope(observed).await;
    }

    fn report(&self, error: Error) {
        let message = match &self.locked {
            Locked::Message { message, .. } => message.clone(),
            _ => self.in_use.lock().as_ref().map(|(message, _)| message.clone()),
        };
        let context =
            ErrorContext::new(&self.consumer.control, ErrorSource::RenewLock, Arc::new(error));
        self.consumer.control.report(context.about(message.as_ref(), self.session_id()));
    }
}

impl Renew for Renewal {
    async fn renew(locks: &[&Self]) -> Result<Vec<SystemTime>, Error> {
        let Some(first) = locks.first() else {
            return Ok(Vec::new());
        };
        let (operation, request) = match first.locked {
            Locked::Message { .. } => {
                let tokens: Vec<Uuid> = locks.iter().filter_map(|lock| lock.token()).collect();
                let request = async move { first.settler.renew_locks(&tokens).await };
                (Operation::RenewMessageLock, request.boxed())
            }
            Locked::Session { .. } => {
                let request = first.settler.renew_session_lock().map_ok(|end| vec![end]);
                (Operation::RenewSessionLock, request.boxed())
            }
            Locked::Link => {
                let text = "a plain AMQP broker has no locks to renew: a message is ours while its link lives";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        };
        let request = request.shared();
        let answered = || request.clone().map_ok(drop);
        join_all(locks.iter().map(|lock| lock.observe(operation, answered()))).await;
        request.await
    }

    fn shares_requests(&self) -> bool {
        self.token().is_some()
    }

    async fn broker_time(&self) -> Result<Option<Range<SystemTime>>, Error> {
        self.settler.broker_time().await
    }

    fn kind_of_loss(&self) -> ErrorKind {
        match self.locked {
            Locked::Session { .. } => ErrorKind::SessionLockLost,
            _ => ErrorKind::LockLost,
        }
    }

    fn failed(&self, error: &Error, first: bool) {
        if error.kind() == ErrorKind::Busy {
            self.consumer.mailbox.tell(Event::Throttled(BUSY_REST));
        }
        if error.is_transient() || !first {
            tracing::debug!(entity = self.consumer.control.entity_path, %error, "trying a lock renewal again");
        } else {
            self.report(error.clone());
        }
    }

    fn late(&self, by: Duration) {
        tracing::warn!(
            entity = self.consumer.control.entity_path,
            late_by = ?by,
            "lock renewal ran late, so locks may be lost: the process was suspended, or something \
             blocks the runtime; a handler should do blocking work in `spawn_blocking`"
        );
    }

    fn lost(&self, error: &Error) {
        self.report_loss(error.clone());
        if let Locked::Session { link, .. } = self.locked {
            self.consumer.mailbox.tell(Event::Link(link, LinkNews::Failed(error.clone())));
        }
    }
}
