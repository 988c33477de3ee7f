//! The senders of a processor or a transaction, which name their destinations as they go.

use std::collections::{BTreeMap, VecDeque};

use futures::TryFutureExt;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use servicebus_message::{Entity, Error, Message};
use servicebus_tracing_glue::TraceContext;

use super::{Prepared, Sender};
use crate::client::ServiceBusClient;

/// Each holds a link and a token. Past this, the one that has gone unused longest is closed.
const MAX_SENDERS: usize = 128;

/// A message that is sent later than it was made, and perhaps by another task.
#[derive(Clone)]
pub(crate) struct Outgoing {
    pub(crate) to: Entity,
    pub(crate) message: Message,
    /// The trace that it continues, if not the one that it is sent from.
    pub(crate) trace: Option<TraceContext>,
}

impl Outgoing {
    /// Roughly how many bytes it takes.
    pub(crate) fn size(&self) -> usize {
        const BESIDE_BODY: usize = 256;
        BESIDE_BODY + self.message.body().bytes().map_or(0, |body| body.len())
    }

    /// The same for every spelling of the entity's name. Derived ids are made from it.
    pub(crate) fn destination(&self) -> String {
        self.to.path().to_lowercase()
    }
}

pub(crate) struct Senders {
    pub(crate) client: ServiceBusClient,
    /// The most recently used first.
    cached: Mutex<VecDeque<Sender>>,
}

impl Senders {
    pub(crate) fn new(client: ServiceBusClient) -> Self {
        Self { client, cached: Mutex::default() }
    }

    fn get(&self, entity: &Entity) -> Sender {
        let mut cached = self.cached.lock();
        let found = cached.iter().position(|sender| sender.entity() == entity);
        let sender = found.and_then(|index| cached.remove(index));
        let sender = sender.unwrap_or_else(|| self.client.sender(entity));
        cached.truncate(MAX_SENDERS - 1);
        cached.push_front(sender.clone());
        sender
    }

    /// Refuses a destination that is known to be wrong, without making another's sender give way.
    pub(crate) fn check(&self, entity: &Entity) -> Result<(), Error> {
        let cached = self.cached.lock().iter().find(|sender| sender.entity() == entity).cloned();
        cached.unwrap_or_else(|| self.client.sender(entity)).amqp().map(drop)
    }

    pub(crate) fn clear(&self) {
        self.cached.lock().clear();
    }

    /// Sends to all destinations at once, and to each in order. It ends only when every send has.
    pub(crate) async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        let prepared = self.prepare(messages)?;
        // Otherwise the good destinations would get their messages again with each failed attempt.
        if prepared.len() > 1 {
            check_all(&prepared).await?;
        }
        let sends = prepared.iter().map(|it| it.send().map_err(|error| it.sender.name_in(error)));
        join_all(sends).await.into_iter().collect()
    }

    /// Does all that [`send`](Self::send) does before it sends.
    pub(crate) async fn rehearse(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        check_all(&self.prepare(messages)?).await
    }

    /// Each destination's sender, and its messages in their order.
    pub(crate) fn by_destination(
        &self,
        messages: Vec<Outgoing>,
    ) -> impl Iterator<Item = (Sender, Vec<(Message, Option<TraceContext>)>)> {
        let mut destinations: BTreeMap<String, (Sender, Vec<_>)> = BTreeMap::new();
        for outgoing in messages {
            let entry = destinations.entry(outgoing.destination());
            let (_, messages) = entry.or_insert_with(|| (self.get(&outgoing.to), Vec::new()));
            messages.push((outgoing.message, outgoing.trace));
        }
        destinations.into_values()
    }

    fn prepare(&self, messages: Vec<Outgoing>) -> Result<Vec<Prepared>, Error> {
        self.by_destination(messages)
            .map(|(sender, all)| Prepared::new(&sender, all).map_err(|it| sender.name_in(it)))
            .collect()
    }
}

async fn check_all(prepared: &[Prepared]) -> Result<(), Error> {
    let checks = prepared.iter().map(|it| it.check().map_err(|error| it.sender.name_in(error)));
    try_join_all(checks).await.map(drop)
}
