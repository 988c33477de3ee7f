//! How a processor reaches its broker through a client: to receive, to send, and to commit.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use servicebus_amqp_connection::Dialect;
use servicebus_amqp_receiver::AmqpSource;
use servicebus_message::{Entity, Error};
use tokio::time::Instant;

use crate::{
    client::ServiceBusClient,
    config::Config,
    delivery::{Backend, EntityClient, Mailbox, Output},
    lifecycle::Event,
    send::{Outgoing, Senders},
    transaction::{Commit, Committer, TransferWatch},
};

impl Backend for ServiceBusClient {
    fn namespace(&self) -> &str {
        self.namespace()
    }

    fn is_service_bus(&self) -> bool {
        self.namespace.dialect() == Dialect::ServiceBus
    }

    fn client_for(
        &self,
        entity: &Entity,
        config: &Config,
        mailbox: &Mailbox,
    ) -> Result<EntityClient, Error> {
        let mut client = match config.settling.atomic {
            true => self.transactional(entity).map_err(|error| error.context("atomic"))?,
            false => Self { retry: self.retry.towards(entity), ..self.clone() },
        };
        let mailbox = mailbox.clone();
        client.retry.on_throttling =
            Some(Arc::new(move |rest| mailbox.tell(Event::Throttled(rest))));
        let source = Arc::new(AmqpSource::new(client.node(entity)?, config.receive_mode));
        let telemetry = self.telemetry.entity(entity);
        let output = Arc::new(ClientOutput {
            committer: Committer::new(entity, source.management(), telemetry.clone()),
            transfers: TransferWatch::new(self, entity),
            senders: Senders::new(client),
            source: Arc::clone(&source),
        });
        Ok(EntityClient { entity: entity.clone(), source, output, telemetry })
    }
}

struct ClientOutput {
    source: Arc<AmqpSource>,
    senders: Senders,
    committer: Committer,
    transfers: TransferWatch,
}

#[async_trait]
impl Output for ClientOutput {
    fn check(&self, to: &Entity) -> Result<(), Error> {
        self.senders.check(to)
    }

    async fn prepare(&self) -> Result<(), Error> {
        match self.senders.client.is_transactional() {
            true => {
                self.committer.prove().await.map_err(|it| it.context("atomic() needs transactions"))
            }
            false => Ok(()),
        }
    }

    async fn rehearse(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        self.senders.rehearse(messages).await
    }

    async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        self.senders.send(messages).await
    }

    async fn commit(&self, commit: Commit, lost: BoxFuture<'_, Error>) -> Result<Instant, Error> {
        let is_routed = commit.sends.iter().any(|it| self.transfers.is_routed(&it.to));
        let committed = self.committer.commit(&self.senders, commit, lost).await;
        if is_routed {
            self.transfers.look_soon();
        }
        committed
    }

    async fn undelivered(&self) -> Option<Error> {
        self.transfers.changed().await
    }

    async fn close(&self) {
        self.senders.clear();
        self.committer.clear();
        self.source.disconnect();
        if self.senders.client.is_transactional() {
            self.senders.client.namespace.close().await;
        }
    }
}
