//! The task that has fe2o3 begin a session, attach its links, and take them down again.
//!
//! It is a task of its own because a begin that is cancelled can close the whole connection.

use std::sync::Arc;

use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::session::{BeginError, SessionHandle};
use fe2o3_amqp::{Receiver, Sender};
use fe2o3_amqp_types::definitions::{Fields, ReceiverSettleMode, SenderSettleMode};
use fe2o3_amqp_types::messaging::Source;
use fe2o3_amqp_types::primitives::{Symbol, Value};
use futures::future::{OptionFuture, join};
use servicebus_message::{Error, ErrorKind};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::session::{Session, WINDOW};
use super::{Plan, Route, SESSION_FILTER, Settling, late};
use crate::connection::{Wire, margin};
use crate::tap::{GRACE, lost};

pub(super) struct Driver {
    pub(super) wire: Arc<Wire>,
    pub(super) route: Arc<Route>,
    pub(super) plan: Plan,
    pub(super) name: String,
}

type Links = (Option<Sender>, Option<Receiver>);

impl Driver {
    /// Drops `attached` unsent if the link fails. The route then has the cause.
    pub(super) async fn run(self, attached: oneshot::Sender<()>) {
        let outcome = self.hold_session(attached).await;
        let cause = outcome.err().unwrap_or_else(|| self.route.why_unusable());
        self.route.update(|session| session.end(&cause));
    }

    /// The session ends by being dropped: `SessionHandle::end` spins a core until the reply.
    async fn hold_session(&self, attached: oneshot::Sender<()>) -> Result<(), Error> {
        let mut session = self.begin().await?;
        let deadline = self.plan.patience + margin(self.wire.try_timeout);
        let attaching = timeout(deadline, self.attach(&mut session));
        let (sender, receiver) = tokio::select! {
            biased;
            () = self.route.unusable.cancelled() => return Ok(()),
            links = attaching => links
                .unwrap_or_else(|_| Err(late("attach the link", deadline)))
                .inspect_err(|cause| self.route.update(|session| session.end(cause)))?,
        };
        let _ = attached.send(());
        tokio::select! {
            () = self.expire_settlements() => {}
            () = self.route.unusable.cancelled() => {}
        }
        let detach_sender = OptionFuture::from(sender.map(Sender::close));
        let detach_receiver = OptionFuture::from(receiver.map(Receiver::close));
        let _ = timeout(GRACE, join(detach_sender, detach_receiver)).await;
        Ok(())
    }

    async fn begin(&self) -> Result<SessionHandle<()>, Error> {
        let Wire { tap, engine, try_timeout } = &*self.wire;
        let mut engine = tokio::select! {
            engine = engine.lock() => engine,
            () = self.route.unusable.cancelled() => return Err(self.route.why_unusable()),
        };
        tap.expect_begin(self.route.clone());
        let builder =
            fe2o3_amqp::Session::builder().incoming_window(WINDOW).outgoing_window(WINDOW);
        let begun = tokio::select! {
            begun = timeout(*try_timeout, builder.begin(&mut engine)) => begun,
            cause = tap.stopped() => return Err(cause),
        };
        match begun {
            Ok(Ok(session)) => Ok(session),
            Ok(Err(BeginError::LocalChannelMaxReached)) => Err(Error::new(
                ErrorKind::QuotaExceeded,
                "this client has as many links as one connection allows",
            )),
            Ok(Err(fault)) => Err(tap.kill(lost(fault))),
            Err(_) => Err(tap.kill(late("begin a session", *try_timeout))),
        }
    }

    async fn attach(&self, session: &mut SessionHandle<()>) -> Result<Links, Error> {
        let mut links = (None, None);
        if self.plan.sends {
            let suffix = if self.plan.receives.is_some() { "-requests" } else { "" };
            let sender = Sender::builder()
                .name(format!("{}{suffix}", self.name))
                .source(self.name.clone())
                .target(self.plan.address.clone())
                .sender_settle_mode(SenderSettleMode::Unsettled)
                .properties(self.properties())
                .verify_incoming_source(false)
                .verify_incoming_target(false);
            links.0 = Some(sender.attach(session).await.map_err(not_attached)?);
        }
        if let Some(settling) = self.plan.receives {
            let (theirs, ours) = match settling {
                Settling::OnSend => (SenderSettleMode::Settled, ReceiverSettleMode::First),
                Settling::Unconfirmed => (SenderSettleMode::Unsettled, ReceiverSettleMode::First),
                Settling::Confirmed => (SenderSettleMode::Unsettled, ReceiverSettleMode::Second),
            };
            let receiver = Receiver::builder()
                .name(self.name.clone())
                .source(self.source())
                .target(self.name.clone())
                .sender_settle_mode(theirs)
                .receiver_settle_mode(ours)
                .credit_mode(CreditMode::Manual)
                .properties(self.properties())
                .verify_incoming_source(false)
                .verify_incoming_target(false);
            links.1 = Some(receiver.attach(session).await.map_err(not_attached)?);
        }
        Ok(links)
    }

    fn source(&self) -> Source {
        let mut source = Source::from(self.plan.address.clone());
        if let Some(session_id) = &self.plan.session {
            let wanted = session_id.clone().map_or(Value::Null, Value::String);
            source.filter = Some([(Symbol::from(SESSION_FILTER), wanted)].into_iter().collect());
        }
        source
    }

    fn properties(&self) -> Fields {
        let millis = u32::try_from(self.plan.patience.as_millis()).unwrap_or(u32::MAX);
        let timeout = (Symbol::from("com.microsoft:timeout"), Value::Uint(millis));
        [timeout].into_iter().collect()
    }

    /// One timer serves all of a link's settlements. It fires about once per timeout when all is well.
    async fn expire_settlements(&self) {
        let try_timeout = self.wire.try_timeout;
        loop {
            let now = Instant::now();
            let expire = |session: &mut Session| session.receiver()?.settlements.expire(now);
            let next = self.route.update(expire).unwrap_or(now + try_timeout);
            sleep_until(next.max(now + try_timeout / 32)).await;
        }
    }
}

/// Where the broker refused the link, the route has its words already, and they win.
fn not_attached(fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Connection, format!("the link could not be attached: {fault}"))
}
