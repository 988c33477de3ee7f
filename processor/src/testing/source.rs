//! A source that delivers one message, and confirms whatever it is asked.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, channel::mpsc, future::BoxFuture};
use parking_lot::Mutex;
use servicebus_message::{
    Confirmation, Entity, Error, ErrorKind, Message, ReceivedMessage, clock, names,
};
use servicebus_settlement::{
    self as settlement, Delivery, DeliveryId, LinkEvent, OpenLink, ReceiveLink, SessionGrant,
    Settler, Source, Target,
};
use servicebus_tracing_glue::{DEFAULT_QUEUE_CAPACITY, Telemetry};
use tokio::time::Instant;
use uuid::Uuid;

use super::Outcome;
use crate::{
    config::Config,
    delivery::{Backend, EntityClient, Mailbox, Output},
    send::Outgoing,
    transaction::Commit,
};

const HOST: &str = "localhost";
const LOCK_DURATION: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct OneMessage(Arc<Mutex<State>>);

struct State {
    delivery: Option<Delivery>,
    session_id: Option<String>,
    session_state: Option<Bytes>,
    events: mpsc::UnboundedSender<LinkEvent>,
    unopened: Option<mpsc::UnboundedReceiver<LinkEvent>>,
    outcome: Outcome,
}

impl OneMessage {
    pub(super) fn new(message: &Message) -> Result<Self, Error> {
        let lock_token = Some(Uuid::new_v4());
        let received = ReceivedMessage::delivered(message.encode()?, lock_token)?;
        let (events, unopened) = mpsc::unbounded();
        Ok(Self(Arc::new(Mutex::new(State {
            delivery: Some(Delivery { id: 0, lock_token, message: Ok(received) }),
            session_id: message.session_id().map(str::to_owned),
            session_state: None,
            events,
            unopened: Some(unopened),
            outcome: Outcome::Unsettled,
        }))))
    }

    pub(super) fn outcome(&self) -> Outcome {
        self.0.lock().outcome.clone()
    }

    fn record(&self, outcome: Outcome) {
        let mut state = self.0.lock();
        if state.outcome == Outcome::Unsettled {
            state.outcome = outcome;
        }
    }

    fn emit(&self, event: LinkEvent) {
        let _ = self.0.lock().events.unbounded_send(event);
    }
}

impl Backend for OneMessage {
    fn namespace(&self) -> &str {
        HOST
    }

    fn is_service_bus(&self) -> bool {
        true
    }

    fn client_for(
        &self,
        entity: &Entity,
        config: &Config,
        _: &Mailbox,
    ) -> Result<EntityClient, Error> {
        let mut state = self.0.lock();
        if !config.flow.is_peek_lock {
            state.delivery.iter_mut().for_each(|delivery| delivery.lock_token = None);
            state.outcome = Outcome::Completed;
        }
        Ok(EntityClient {
            entity: entity.clone(),
            source: Arc::new(self.clone()),
            output: Arc::new(self.clone()),
            telemetry: Telemetry::new(HOST, 0, Vec::new(), DEFAULT_QUEUE_CAPACITY).entity(entity),
        })
    }
}

#[async_trait]
impl Output for OneMessage {
    async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        if messages.iter().any(|it| it.message.property(names::RETRY_ENTITY).is_some()) {
            self.record(Outcome::Rescheduled);
        }
        Ok(())
    }

    async fn commit(&self, commit: Commit, _: BoxFuture<'_, Error>) -> Result<Instant, Error> {
        self.send(commit.sends).await?;
        if let Some(state) = commit.state {
            self.set_session_state(state).await?;
        }
        for disposition in commit.dispositions {
            ReceiveLink::settle(self, 0, &disposition.outcome).await?;
        }
        Ok(Instant::now())
    }
}

#[async_trait]
impl Source for OneMessage {
    async fn connect(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn open(&self, _: Target) -> Result<Option<OpenLink>, Error> {
        let Some(events) = self.0.lock().unopened.take() else {
            return pending().await;
        };
        let session_id = self.0.lock().session_id.clone();
        Ok(Some(OpenLink {
            link: Arc::new(self.clone()),
            settler: Arc::new(self.clone()),
            events: events.boxed(),
            session: session_id.map(|id| SessionGrant { id, locked_until: None }),
        }))
    }

    fn is_service_bus(&self) -> bool {
        true
    }
}

#[async_trait]
impl ReceiveLink for OneMessage {
    fn grant(&self, _: u32) {
        let delivery = self.0.lock().delivery.take();
        if let Some(delivery) = delivery {
            self.emit(LinkEvent::Delivery(delivery));
        }
    }

    fn drain(&self) {
        self.emit(LinkEvent::Drained);
    }

    fn settle(&self, _: DeliveryId, outcome: &settlement::Outcome) -> Confirmation {
        self.record(match outcome {
            settlement::Outcome::Complete => Outcome::Completed,
            settlement::Outcome::Abandon(_) => Outcome::Abandoned,
            settlement::Outcome::Defer(_) => Outcome::Deferred,
            settlement::Outcome::DeadLetter(options) => {
                Outcome::DeadLettered(options.reason.clone().unwrap_or_default())
            }
            settlement::Outcome::Release => Outcome::Released,
        });
        Confirmation::given(Ok(()))
    }

    fn forget(&self, _: DeliveryId) {}

    async fn probe(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn close(&self) {
        if self.0.lock().session_id.is_some() {
            self.record(Outcome::Released);
        }
        self.emit(LinkEvent::Ended(Error::new(ErrorKind::Closed, "the link is closed")));
        self.0.lock().events.close_channel();
    }
}

#[async_trait]
impl Settler for OneMessage {
    async fn renew_locks(&self, tokens: &[Uuid]) -> Result<Vec<SystemTime>, Error> {
        Ok(vec![clock::after(LOCK_DURATION); tokens.len()])
    }

    async fn settle(&self, _: Uuid, outcome: &settlement::Outcome) -> Result<(), Error> {
        ReceiveLink::settle(self, 0, outcome).await
    }

    async fn renew_session_lock(&self) -> Result<SystemTime, Error> {
        Ok(clock::after(LOCK_DURATION))
    }

    async fn session_state(&self) -> Result<Option<Bytes>, Error> {
        Ok(self.0.lock().session_state.clone())
    }

    async fn set_session_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        self.0.lock().session_state = state;
        Ok(())
    }
}
