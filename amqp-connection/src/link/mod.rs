//! Links. Each has an AMQP session to itself, or shares one with the link for its replies.

mod driver;
mod incoming;
mod outgoing;
mod route;
mod session;
mod settlements;
mod state;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use servicebus_message::{Error, ErrorKind};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

pub use incoming::{Event, Settling, Transfer};
pub(crate) use route::Route;
pub use session::Attached;
pub use state::DeliveryState;

use self::driver::Driver;
use self::incoming::Incoming;
use self::outgoing::Outgoing;
use self::session::Session;
use crate::Live;
use crate::connection::Wire;
use crate::tap::Outbox;

/// The key of the source filter that asks for a session, and that names the one granted.
pub const SESSION_FILTER: &str = "com.microsoft:session-filter";

/// What happens on a receive link, in the order of the wire.
pub type Events = mpsc::UnboundedReceiver<Event>;

type Reply = oneshot::Sender<Result<(), Error>>;

/// What to attach.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The broker's node.
    pub address: String,
    /// Whether to attach a sender.
    pub sends: bool,
    /// Whether to attach a receiver, and how it settles.
    pub receives: Option<Settling>,
    /// The session to lock: the one named, or else the next free one.
    pub session: Option<Option<String>>,
    /// How long the broker may take. We wait a little longer, so that it gives up first.
    pub patience: Duration,
}

impl Plan {
    pub(crate) fn route(&self, outbox: Arc<Outbox>) -> (Arc<Route>, Events) {
        let (sink, events) = mpsc::unbounded_channel();
        // fe2o3 numbers handles in the order of attaching, and the sender goes first.
        let receiver_handle = u32::from(self.sends);
        let incoming = self.receives.map(|settling| Incoming::new(receiver_handle, settling, sink));
        let session = Session::new(self.sends.then(Outgoing::default), incoming);
        (Route::new(session, outbox), events)
    }
}

/// An attached link. Calls take effect in their order, and none blocks. Dropping it detaches.
pub struct Link {
    route: Arc<Route>,
    name: String,
    attached: Attached,
    try_timeout: Duration,
}

impl Link {
    pub(crate) fn new(route: Arc<Route>, try_timeout: Duration) -> Self {
        Self { route, name: Uuid::new_v4().to_string(), attached: Attached::default(), try_timeout }
    }

    /// If this is cancelled, the session is ended, which withdraws a pending attach.
    pub(crate) async fn attach(wire: &Arc<Wire>, plan: Plan) -> Result<(Self, Events), Error> {
        let (route, events) = plan.route(wire.tap.outbox.clone());
        let mut link = Self::new(route.clone(), wire.try_timeout);
        let name = link.name.clone();
        let (attached, outcome) = oneshot::channel();
        let wire = wire.clone();
        tokio::spawn(Driver { wire, route, plan, name }.run(attached));
        if outcome.await.is_err() {
            link.route.ended.cancelled().await;
            return Err(link.route.why_unusable());
        }
        link.attached = link.route.update(Session::hand_to_user);
        Ok((link, events))
    }

    /// The link's name, which is also its address for replies.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the broker's Attach said.
    pub fn attached(&self) -> &Attached {
        &self.attached
    }

    /// Queues an encoded message now. The future gives the broker's answer.
    ///
    /// A link that misses the deadline is ended, since the broker may have forgotten it.
    pub fn send(&self, payload: Bytes, format: u32) -> impl Future<Output = Result<(), Error>> {
        let (reply, mut answer) = oneshot::channel();
        self.route.update(|session| session.send(payload, format, reply));
        let deadline = Instant::now() + self.try_timeout;
        async move {
            if let Ok(answer) = timeout_at(deadline, &mut answer).await {
                return flatten(answer);
            }
            self.give_up("take the message");
            flatten(answer.await)
        }
    }

    /// Adds credit.
    pub fn grant(&self, credit: u32) {
        self.with_receiver(|incoming| incoming.grant(credit));
    }

    /// Asks the broker to use or withdraw all credit. [`Event::Drained`] follows.
    pub fn drain(&self) {
        self.with_receiver(Incoming::drain);
    }

    /// Queues a settlement now. The future gives the broker's answer, and need not be polled.
    pub fn settle(
        &self,
        id: u32,
        state: DeliveryState,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (reply, answer) = oneshot::channel();
        let deadline = Instant::now() + self.try_timeout;
        self.route.update(|session| session.settle(id, state, deadline, reply));
        async { flatten(answer.await) }
    }

    /// Drops what is kept for a delivery that will not be settled on this link.
    pub fn forget(&self, id: u32) {
        self.with_receiver(|incoming| incoming.settlements.forget(id));
    }

    /// Asks the broker to echo the link's flow state, and waits for it.
    pub async fn probe(&self) -> Result<(), Error> {
        let (reply, answer) = oneshot::channel();
        self.with_receiver(|incoming| incoming.probe(reply));
        match timeout(self.try_timeout, answer).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(self.route.why_unusable())),
            Err(_) => Err(self.late("answer a probe of the link")),
        }
    }

    /// Detaches, and waits a short while for the broker's reply.
    pub async fn close(&self) {
        self.route.update(Session::close);
        self.route.ended.cancelled().await;
    }

    /// Ends a link on which the broker did not do `what` in time.
    pub(crate) fn give_up(&self, what: &str) -> Error {
        let cause = self.late(what);
        self.route.update(|session| session.end(&cause));
        cause
    }

    fn late(&self, what: &str) -> Error {
        late(what, self.try_timeout)
    }

    fn with_receiver(&self, change: impl FnOnce(&mut Incoming)) {
        self.route.update(|session| session.receiver().map(change));
    }
}

impl Live for Link {
    fn is_live(&self) -> bool {
        !self.route.unusable.is_cancelled()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.route.update(Session::close);
    }
}

fn flatten(answer: Result<Result<(), Error>, oneshot::error::RecvError>) -> Result<(), Error> {
    answer.unwrap_or_else(|_| Err(unanswered("the link is gone")))
}

pub(crate) fn late(what: &str, deadline: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format!("the broker did not {what} within {deadline:?}"))
}

pub(crate) fn unanswered(cause: impl Display) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, format!("the outcome is unknown: {cause}"))
}

/// A broker that reports a timeout may have carried the operation out all the same.
pub(crate) fn unknown_if_late(refusal: Error) -> Error {
    match refusal.kind() {
        ErrorKind::Timeout => unanswered(refusal),
        _ => refusal,
    }
}
