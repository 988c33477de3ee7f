//! How a receiver settles: on the message's link while that lives, and else by lock token.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use servicebus_message::{Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{
    AbandonOptions, DeadLetterOptions, DeferOptions, DeliveryId, Holder, Outcome, ReceiveLink,
    Settlement, Settler, was_never_sent,
};
use servicebus_tracing_glue::{Operation, Subject};
use tokio::time::Instant;
use uuid::Uuid;

use super::Receiver;

/// Twice the longest lock. A message that is still locked after this is settled by its token.
const REMEMBERED_FOR: Duration = Duration::from_secs(10 * 60);

/// The link and delivery of each message that was received and is not settled yet.
#[derive(Default)]
pub(super) struct Unsettled {
    deliveries: HashMap<Uuid, OnLink>,
    sweep_at_len: usize,
    /// The deferred messages of a session. Its others are never settled by token once off their link.
    pub(super) fetched: HashSet<Uuid>,
}

#[derive(Clone)]
struct OnLink {
    link: Weak<dyn ReceiveLink>,
    id: DeliveryId,
    forget_at: Option<Instant>,
}

impl Unsettled {
    /// What is never settled must not pile up, so a message that `expires` is forgotten in time.
    pub(super) fn insert(
        &mut self,
        token: Uuid,
        link: &Arc<dyn ReceiveLink>,
        id: DeliveryId,
        expires: bool,
    ) {
        let now = Instant::now();
        if self.deliveries.len() >= self.sweep_at_len {
            self.deliveries.retain(|_, delivery| delivery.is_worth_keeping(now));
            self.sweep_at_len = 2 * self.deliveries.len() + 64;
        }
        let (link, forget_at) = (Arc::downgrade(link), expires.then(|| now + REMEMBERED_FOR));
        self.deliveries.insert(token, OnLink { link, id, forget_at });
    }
}

impl OnLink {
    fn is_worth_keeping(&self, now: Instant) -> bool {
        let Some(link) = self.link.upgrade() else {
            return false;
        };
        let is_stale = self.forget_at.is_some_and(|at| at <= now);
        if is_stale {
            link.forget(self.id);
        }
        !is_stale
    }
}

/// Each settlement returns once the broker has confirmed it. If the message's link is gone or
/// silent, or the broker is throttling, it is made by lock token. It goes on if its future is
/// dropped while it waits for the broker's answer.
impl Receiver {
    /// Removes the message.
    pub async fn complete(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.settle(message, Outcome::Complete).await
    }

    /// Makes the message available again, and raises its delivery count.
    pub async fn abandon(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.abandon_with(message, AbandonOptions::new()).await
    }

    /// Abandons the message, and changes its properties.
    pub async fn abandon_with(
        &self,
        message: &ReceivedMessage,
        options: AbandonOptions,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::Abandon(options)).await
    }

    /// Sets the message aside, for [`receive_deferred`](Self::receive_deferred) alone to get.
    pub async fn defer(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.defer_with(message, DeferOptions::new()).await
    }

    /// Defers the message, and changes its properties.
    pub async fn defer_with(
        &self,
        message: &ReceivedMessage,
        options: DeferOptions,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::Defer(options)).await
    }

    /// Moves the message to the dead-letter queue. A string is taken as the reason.
    pub async fn dead_letter(
        &self,
        message: &ReceivedMessage,
        options: impl Into<DeadLetterOptions>,
    ) -> Result<(), Error> {
        self.settle(message, Outcome::DeadLetter(options.into())).await
    }

    /// Makes the message available again, and leaves its delivery count as it is.
    ///
    /// This works only while the link that delivered the message lives.
    pub async fn release(&self, message: &ReceivedMessage) -> Result<(), Error> {
        self.settle(message, Outcome::Release).await
    }

    /// Extends the message's lock, and gives its new end by the broker's clock.
    ///
    /// A session's messages have no lock of their own, so for them the session's is renewed.
    pub async fn renew_lock(&self, message: &ReceivedMessage) -> Result<SystemTime, Error> {
        let (token, management) = (lock_token(message)?, self.management()?);
        let renewing = self.0.client.retry.run(|| async {
            match self.0.holds_session {
                true => management.renew_session_lock().await,
                false => management.renew_lock(token).await,
            }
        });
        let subject = Subject::Message(message);
        let end = self.0.telemetry.observe(Operation::RenewMessageLock, subject, renewing).await?;
        if self.0.holds_session {
            *self.0.session_locked_until.lock() = Some(end);
        }
        Ok(end)
    }

    async fn settle(&self, message: &ReceivedMessage, outcome: Outcome) -> Result<(), Error> {
        let (token, management) = (lock_token(message)?, self.management()?);
        let (client, operation) = (&self.0.client, operation_of(&outcome));
        let settlement = Settlement {
            holder: self.holder_of(token),
            token: Some(token),
            settler: &*management,
            retries: client.retry.for_settling(),
            may_abandon: false,
            throttled: &|| {},
        };
        let closed = || async {
            let Err(closed) =
                client.namespace.unless_closed(pending::<Result<Infallible, _>>()).await;
            closed
        };
        let settling = async {
            let on_link = self.settle_on_link(token, &outcome).await;
            settlement.confirm(outcome, on_link, closed).await?;
            self.forget(token);
            Ok(())
        };
        self.0.telemetry.observe(operation, Subject::Message(message), settling).await
    }

    /// Where a transaction settles the message. It stays on its link, for after a rollback.
    pub(crate) fn on_link(&self, token: Uuid) -> Option<(Arc<dyn ReceiveLink>, DeliveryId)> {
        let delivery = self.0.held.lock().deliveries.get(&token).cloned()?;
        Some((delivery.link.upgrade()?, delivery.id))
    }

    /// Drops what is kept for a message that is settled.
    pub(crate) fn forget(&self, token: Uuid) {
        let mut held = self.0.held.lock();
        held.deliveries.remove(&token);
        held.fetched.remove(&token);
    }

    pub(crate) fn holder_of(&self, token: Uuid) -> Holder {
        let is_fetched = self.0.held.lock().fetched.contains(&token);
        if is_fetched { Holder::MessageLock } else { self.holder() }
    }

    /// `None` if no link of this receiver holds the message.
    async fn settle_on_link(&self, token: Uuid, outcome: &Outcome) -> Option<Result<(), Error>> {
        let delivery = self.0.held.lock().deliveries.remove(&token)?;
        let answer = delivery.link.upgrade()?.settle(delivery.id, outcome);
        let result = answer.await;
        if result.as_ref().is_err_and(was_never_sent) {
            self.0.held.lock().deliveries.insert(token, delivery);
        }
        Some(result)
    }
}

pub(crate) fn operation_of(outcome: &Outcome) -> Operation {
    match outcome {
        Outcome::Complete => Operation::Complete,
        Outcome::Abandon(_) => Operation::Abandon,
        Outcome::Defer(_) => Operation::Defer,
        Outcome::DeadLetter(_) => Operation::DeadLetter,
        Outcome::Release => Operation::Release,
    }
}

pub(crate) fn lock_token(message: &ReceivedMessage) -> Result<Uuid, Error> {
    message.lock_token().ok_or_else(|| {
        let text = "the message has no lock: it was peeked, or received in receive-and-delete mode";
        Error::new(ErrorKind::AlreadySettled, text)
    })
}
