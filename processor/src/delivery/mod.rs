//! A delivered message: its lock, what its handler has noted, and its settlement.
//!
//! A [`Consumer`] of an entity has [`Link`]s, and a link delivers [`Held`] messages under a
//! [`renewal`]. A handler notes [`Effects`] on them, and may settle [`by_hand`]. Whoever settles does
//! so through [`conclude()`]. Between two jobs, a failed message keeps its [`History`].

mod by_hand;
mod conclude;
mod copies;
mod effects;
mod expiry;
mod held;
mod link;
mod output;
mod renewal;
mod session_state;
mod settle;

use std::sync::Arc;

use servicebus_message::Entity;
use servicebus_settlement::{Evidence, Holder, LockKeeper, Source};
use servicebus_tracing_glue::EntityTelemetry;
use tokio::sync::{mpsc, oneshot};

pub(crate) use conclude::{Concluded, conclude};
pub(crate) use effects::{CallId, Effects};
pub(crate) use held::{Held, History};
pub(crate) use link::Link;
pub(crate) use output::{Backend, EntityClient, Output, with_blame};

use crate::{
    config::Settling,
    control::Control,
    lifecycle::{Event, FailedMessages},
};
use renewal::Renewal;

/// An entity that a processor consumes: its own, or its retry queue.
pub(crate) struct Consumer {
    pub(crate) control: Arc<Control>,
    pub(crate) mailbox: Mailbox,
    pub(crate) settling: Settling,
    pub(crate) entity: Entity,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) output: Arc<dyn Output>,
    pub(crate) telemetry: EntityTelemetry,
    /// Where the copies of rescheduled retries wait.
    retry_queue: Option<Entity>,
    /// One renewal cannot name two entities.
    keeper: LockKeeper<Renewal>,
}

/// What the supervisor is told. It is bounded by the jobs and links there are, each of which has only
/// a few things to say.
#[derive(Clone)]
pub(crate) struct Mailbox(pub(crate) mpsc::UnboundedSender<Mail>);

pub(crate) enum Mail {
    Event(Event<Held>),
    /// Their job waits for the evidence on each.
    Failures(FailedMessages, oneshot::Sender<Vec<Evidence>>),
}

impl Mailbox {
    pub(crate) fn tell(&self, event: Event<Held>) {
        let _ = self.0.send(Mail::Event(event));
    }

    pub(crate) async fn judge(&self, failures: FailedMessages) -> Vec<Evidence> {
        let (reply, evidence) = oneshot::channel();
        let _ = self.0.send(Mail::Failures(failures, reply));
        evidence.await.unwrap_or_default()
    }
}

impl Consumer {
    pub(crate) fn new(
        control: &Arc<Control>,
        mailbox: &Mailbox,
        settling: &Settling,
        retry_queue: Option<Entity>,
        EntityClient { entity, source, output, telemetry }: EntityClient,
    ) -> Arc<Self> {
        Arc::new(Self {
            control: Arc::clone(control),
            mailbox: mailbox.clone(),
            settling: settling.clone(),
            keeper: LockKeeper::new(settling.renewal_cap.is_some()),
            entity,
            source,
            output,
            telemetry,
            retry_queue,
        })
    }

    /// Renews the entity's locks for as long as it is polled.
    pub(crate) fn keep_locks(&self) -> impl Future<Output = ()> + Send + use<> {
        self.keeper.run()
    }

    pub(crate) fn holder(&self) -> Holder {
        self.settling.rules.holder
    }

    pub(crate) fn is_retry_queue(&self) -> bool {
        self.retry_queue.as_ref() == Some(&self.entity)
    }
}
