//! Receiving on demand, peeking, and fetching deferred messages.

mod cursor;
mod deferred;
mod link;
mod session;
mod settle;
mod stream;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::FutureExt;
use parking_lot::Mutex;
use servicebus_amqp_receiver::{AmqpSource, Management};
use servicebus_message::{Entity, Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{
    DeadLetterOptions, Delivery, Holder, OpenLink, Outcome, ReceiveLink, ReceiveMode, Settler,
    Source, Target, later,
};
use servicebus_tracing_glue::{EntityTelemetry, Operation};
use tokio::sync::watch;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use self::cursor::PeekCursor;
use self::link::{GRACE, PulledLink};
use self::settle::Unsettled;
use crate::client::ServiceBusClient;
use crate::client::partitions::key_of_partition;
use crate::send::Senders;

pub use session::SessionReceiver;
pub(crate) use settle::{lock_token, operation_of};

/// A longer wait is cut into turns, each of which ends in a drain that shows the link to be alive.
const LONGEST_TURN: Duration = Duration::from_secs(60);

/// Takes messages when asked to, and leaves settling them and renewing their locks to its user.
///
/// It locks no message ahead of a call. For continuous work, use a processor instead. Clones share
/// one link, which is attached on first use and again after each loss.
///
/// ```
/// use std::time::Duration;
/// use servicebus_processor::{Error, ServiceBusClient};
///
/// async fn print_some(client: &ServiceBusClient) -> Result<(), Error> {
///     let receiver = client.receiver("orders");
///     for message in receiver.receive(10, Duration::from_secs(5)).await? {
///         println!("{}", message.text()?);
///         receiver.complete(&message).await?;
///     }
///     receiver.close().await;
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct Receiver(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) client: ServiceBusClient,
    entity: Entity,
    pub(crate) mode: ReceiveMode,
    /// Why nothing can be received from this entity, if that is known without asking the broker.
    source: Result<Arc<AmqpSource>, Error>,
    pub(crate) telemetry: EntityTelemetry,
    pub(crate) holds_session: bool,
    session_locked_until: Mutex<Option<SystemTime>>,
    attach: Mutex<Option<Attach>>,
    /// Makes requests in the name of the latest link.
    management: Mutex<Option<Arc<Management>>>,
    held: Mutex<Unsettled>,
    peeked: Mutex<PeekCursor>,
    /// Those of its transactions.
    pub(crate) senders: Senders,
    /// The key of the last message received. It names the partition for a transaction's sends that come
    /// before any settlement.
    pub(crate) latest_key: Mutex<Option<String>>,
    /// Until it is closed.
    access: Mutex<Option<Arc<Access>>>,
    closed: CancellationToken,
    on_malformed: OnceLock<Arc<dyn Fn(ReceivedMessage) + Send + Sync>>,
}

/// The latest attach. It runs in a task, so that it goes on if a call is dropped or no longer polled.
#[derive(Clone)]
struct Attach(watch::Receiver<Option<Result<Arc<PulledLink>, Error>>>);

impl Attach {
    async fn link(mut self) -> Result<Arc<PulledLink>, Error> {
        let ended = self.0.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        ended.unwrap_or_else(|| Err(Error::new(ErrorKind::Connection, "the attach was cut short")))
    }
}

/// What a receiver shares with those of its sessions, and the last of them to close lets go: the
/// entity's token, and a transactional receiver's own connection.
struct Access {
    source: Arc<AmqpSource>,
    client: ServiceBusClient,
}

impl Drop for Access {
    fn drop(&mut self) {
        self.source.disconnect();
        if self.client.is_transactional() {
            self.client.namespace.request_close();
        }
    }
}

impl ServiceBusClient {
    /// A receiver from a queue, a subscription or a dead-letter queue, in peek-lock mode.
    pub fn receiver(&self, entity: impl Into<Entity>) -> Receiver {
        self.receiver_with_mode(entity, ReceiveMode::PeekLock)
    }

    /// A receiver in the given mode.
    pub fn receiver_with_mode(&self, entity: impl Into<Entity>, mode: ReceiveMode) -> Receiver {
        Receiver::new(self, entity.into(), mode)
    }
}

impl Receiver {
    pub(crate) fn new(client: &ServiceBusClient, entity: Entity, mode: ReceiveMode) -> Self {
        let source = client.node(&entity).map(|node| AmqpSource::new(node, mode));
        let source = source.map(|source| Arc::new(source.with_tokens_for_all()));
        let telemetry = client.telemetry.entity(&entity);
        let access = source.clone().ok().map(|source| Access { source, client: client.clone() });
        Self(Arc::new(Inner {
            access: access.map(Arc::new).into(),
            ..Inner::new(client.clone(), entity, mode, source, telemetry)
        }))
    }

    /// A receiver whose every call fails with `error`.
    pub(crate) fn refusing(client: &ServiceBusClient, entity: Entity, error: Error) -> Self {
        let (mode, telemetry) = (ReceiveMode::PeekLock, client.telemetry.entity(&entity));
        Self(Arc::new(Inner::new(client.clone(), entity, mode, Err(error), telemetry)))
    }

    /// A receiver of the same entity, on the link of a session.
    fn on_session_link(&self, open: OpenLink, management: Arc<Management>) -> Self {
        let Inner { client, entity, mode, source, telemetry, .. } = &*self.0;
        let pulled = self.pull(open, Holder::of(*mode, true, true));
        Self(Arc::new(Inner {
            holds_session: true,
            on_malformed: self.0.on_malformed.clone(),
            attach: Some(Attach(watch::channel(Some(Ok(pulled))).1)).into(),
            management: Some(management).into(),
            access: self.0.access.lock().clone().into(),
            ..Inner::new(client.clone(), entity.clone(), *mode, source.clone(), telemetry.clone())
        }))
    }

    /// For the `servicebus` command, which holds messages for long and decides on malformed ones.
    ///
    /// A peek hands `on_malformed` what can be read of such a message, and `receive` gives a message
    /// of no bytes with its lock. No unsettled message is forgotten.
    #[doc(hidden)]
    pub fn operate(&self, on_malformed: impl Fn(ReceivedMessage) + Send + Sync + 'static) {
        self.0.on_malformed.get_or_init(|| Arc::new(on_malformed));
    }

    /// With this, the `servicebus` command renews many locks in one request.
    #[doc(hidden)]
    pub fn settler(&self) -> Result<Arc<dyn Settler>, Error> {
        Ok(self.management()?)
    }

    /// The entity that it receives from.
    pub fn entity(&self) -> &Entity {
        &self.0.entity
    }

    /// Waits up to `max_wait` for a message, and gives it with those that are ready behind it, up to
    /// `max_messages` in all. No message in that time is an empty list, not an error.
    ///
    /// It returns within `max_wait` + 3 s, which is for the messages that are on their way. If the
    /// receiver has no link when it is called, the time that it takes to connect comes on top.
    /// Concurrent calls share the messages, and each keeps its own wait.
    ///
    /// Messages that come too late, or after the future was dropped, go to the next call. In peek-lock
    /// mode without a session they are released after 3 s, so that none is given with a stale lock.
    pub async fn receive(
        &self,
        max_messages: usize,
        max_wait: Duration,
    ) -> Result<Vec<ReceivedMessage>, Error> {
        let max = u32::try_from(at_least_one(max_messages)?).unwrap_or(u32::MAX);
        let retry = &self.0.client.retry;
        let receiving = async {
            retry.run(|| self.open_link()).await?;
            let until = later(Instant::now(), max_wait);
            let turns = async {
                loop {
                    let messages = retry.run(|| self.take_turn(max, until)).await?;
                    if !messages.is_empty() || Instant::now() >= until {
                        return Ok(messages);
                    }
                }
            };
            timeout_at(until + GRACE, turns).await.unwrap_or(Ok(Vec::new()))
        };
        self.0.telemetry.observe_fetch(Operation::Receive, receiving).await
    }

    async fn take_turn(&self, max: u32, until: Instant) -> Result<Vec<ReceivedMessage>, Error> {
        let pulled = self.open_link().await?;
        let until = until.min(Instant::now() + LONGEST_TURN);
        let deliveries = pulled.take(max, until, &self.0.closed).await;
        match self.spent(&pulled) {
            Some(cause) if deliveries.is_empty() => Err(cause),
            _ => {
                Ok(deliveries.into_iter().filter_map(|it| self.admit(it, pulled.link())).collect())
            }
        }
    }

    /// The current link, or a new one if that has nothing more to give.
    async fn open_link(&self) -> Result<Arc<PulledLink>, Error> {
        let attach = {
            let mut latest = self.0.attach.lock();
            self.source()?;
            match latest.clone().and_then(|attach| unconstrained(attach.link()).now_or_never()) {
                Some(Ok(pulled)) => match self.spent(&pulled) {
                    None => return Ok(pulled),
                    // Attaching again would silently take a session that others may have worked on since.
                    Some(cause) if self.0.holds_session => return Err(cause),
                    Some(_) => *latest = None,
                },
                Some(Err(_)) => *latest = None,
                None => {}
            }
            latest.get_or_insert_with(|| self.start_attach()).clone()
        };
        attach.link().await
    }

    fn start_attach(&self) -> Attach {
        let (receiver, (ended, attach)) = (self.clone(), watch::channel(None));
        tokio::spawn(async move { ended.send(Some(receiver.attach().await)).is_ok() });
        Attach(attach)
    }

    async fn attach(&self) -> Result<Arc<PulledLink>, Error> {
        let opened = self.open(Target::Messages, Duration::MAX).await?;
        let (open, management) = opened.ok_or_else(closed)?;
        *self.0.management.lock() = Some(management);
        Ok(self.pull(open, self.holder()))
    }

    fn pull(&self, open: OpenLink, holder: Holder) -> Arc<PulledLink> {
        let (entity, try_timeout) = (self.0.entity.path(), self.0.client.namespace.try_timeout());
        Arc::new(PulledLink::new(open.link, open.events, holder, entity, try_timeout))
    }

    /// Attaches a link, unless the receiver is closed meanwhile.
    async fn open(
        &self,
        target: Target,
        patience: Duration,
    ) -> Result<Option<(OpenLink, Arc<Management>)>, Error> {
        let opening = self.source()?.open_within(target, patience);
        let opened = self.0.closed.run_until_cancelled(opening).await;
        opened.ok_or_else(closed)?
    }

    fn spent(&self, pulled: &PulledLink) -> Option<Error> {
        pulled.spent().map(|cause| match self.0.holds_session {
            true => session_lock_lost(cause),
            false => cause,
        })
    }

    fn admit(&self, delivery: Delivery, link: &Arc<dyn ReceiveLink>) -> Option<ReceivedMessage> {
        let Delivery { id, lock_token, message } = delivery;
        let is_operated = self.0.on_malformed.get().is_some();
        let message = match message {
            Err(_) if is_operated => ReceivedMessage::delivered(Bytes::new(), lock_token),
            message => message,
        };
        let error = match message {
            Ok(message) => {
                if let Some(token) = lock_token {
                    let expires = self.holder() == Holder::MessageLock && !is_operated;
                    self.0.held.lock().insert(token, link, id, expires);
                }
                *self.0.latest_key.lock() = key_of_partition(&message).map(str::to_owned);
                return Some(message);
            }
            Err(error) => error,
        };
        tracing::warn!(entity = %self.0.entity, %error, "received a message that cannot be read");
        if self.0.entity.is_dead_letter_queue() {
            link.forget(id);
        } else if lock_token.is_some() {
            drop(link.settle(id, &Outcome::DeadLetter(DeadLetterOptions::malformed(&error))));
        }
        None
    }

    /// Looks at up to `max_messages` without locking them, going on from where the last peek ended.
    ///
    /// It shows locked, deferred and scheduled messages too. The broker may give fewer than there
    /// are (250 at most), so only an empty list marks the end. A message whose encoding is invalid
    /// is skipped with a warning. A partitioned entity shows one partition after another, and at the
    /// end those that were passed are checked for new messages, at a request for each.
    pub async fn peek(&self, max_messages: usize) -> Result<Vec<ReceivedMessage>, Error> {
        let cursor = self.0.peeked.lock().clone();
        let peek = |from, count| self.peek_page(from, count);
        let messages = cursor.unseen(max_messages, peek).await?;
        self.0.peeked.lock().pass(&messages);
        Ok(messages)
    }

    /// Peeks from `sequence_number` on. If that finds any, [`peek`](Self::peek) goes on after them.
    pub async fn peek_from(
        &self,
        sequence_number: i64,
        max_messages: usize,
    ) -> Result<Vec<ReceivedMessage>, Error> {
        let messages = self.peek_page(sequence_number, max_messages).await?;
        if !messages.is_empty() {
            let mut cursor = self.0.peeked.lock();
            *cursor = PeekCursor::at(sequence_number);
            cursor.pass(&messages);
        }
        Ok(messages)
    }

    async fn peek_page(&self, from: i64, count: usize) -> Result<Vec<ReceivedMessage>, Error> {
        let (max, management) = (at_least_one(count)?, self.management()?);
        let on_malformed = self.0.on_malformed.get().map(Arc::as_ref);
        let peeking = self.0.client.retry.run(|| management.peek(from, max, on_malformed));
        self.0.telemetry.observe_fetch(Operation::Peek, peeking).await
    }

    /// Detaches the link, and gives up the session if it holds one. Later calls fail. A transactional
    /// receiver's connection ends too, once its sessions are closed, and rolls back what is open.
    ///
    /// Messages that no call was given are released. Those that were received and not settled stay
    /// locked until their lock expires; in a session, they return at once. In receive-and-delete
    /// mode, messages that came after the last call had ended are lost, and logged as an error.
    pub async fn close(&self) {
        self.0.closed.cancel();
        // Taken together, so that a second close does not end the connection under the first.
        let (attach, _access) = {
            let mut latest = self.0.attach.lock();
            (latest.take(), self.0.access.lock().take())
        };
        if let Some(attach) = attach
            && let Ok(pulled) = attach.link().await
        {
            pulled.close().await;
        }
    }

    fn source(&self) -> Result<&AmqpSource, Error> {
        match self.0.closed.is_cancelled() {
            true => Err(closed()),
            false => self.0.source.as_deref().map_err(Error::clone),
        }
    }

    pub(crate) fn management(&self) -> Result<Arc<Management>, Error> {
        let source = self.source()?;
        Ok(self.0.management.lock().get_or_insert_with(|| source.management()).clone())
    }

    fn holder(&self) -> Holder {
        let is_service_bus = self.0.source.as_ref().is_ok_and(|source| source.is_service_bus());
        Holder::of(self.0.mode, self.0.holds_session, is_service_bus)
    }
}

impl Inner {
    fn new(
        client: ServiceBusClient,
        entity: Entity,
        mode: ReceiveMode,
        source: Result<Arc<AmqpSource>, Error>,
        telemetry: EntityTelemetry,
    ) -> Self {
        Self {
            senders: Senders::new(client.clone()),
            latest_key: Mutex::default(),
            client,
            entity,
            mode,
            source,
            telemetry,
            holds_session: false,
            session_locked_until: None.into(),
            attach: None.into(),
            management: None.into(),
            held: Mutex::default(),
            peeked: PeekCursor::at(1).into(),
            access: Mutex::default(),
            closed: CancellationToken::new(),
            on_malformed: OnceLock::new(),
        }
    }
}

fn at_least_one(max_messages: usize) -> Result<usize, Error> {
    let refusal = || Error::new(ErrorKind::InvalidArgument, "`max_messages` has to be at least 1");
    (max_messages > 0).then_some(max_messages).ok_or_else(refusal)
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the receiver is closed")
}

/// A session's lock ends with its link.
fn session_lock_lost(cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::SessionLockLost | ErrorKind::Closed => cause,
        _ => Error::new(ErrorKind::SessionLockLost, format!("the session is lost: {cause}")),
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("entity", &self.0.entity.path())
            .field("mode", &self.0.mode)
            .finish_non_exhaustive()
    }
}
