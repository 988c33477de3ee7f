//! What a processor needs from a client, or in `testing::deliver` from memory.

use std::{future::pending, sync::Arc};

use async_trait::async_trait;
use futures::future::BoxFuture;
use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_settlement::{Advice, Source};
use servicebus_tracing_glue::EntityTelemetry;
use tokio::time::Instant;

use super::Mailbox;
use crate::{config::Config, send::Outgoing, transaction::Commit};

pub(crate) trait Backend: Send + Sync {
    fn namespace(&self) -> &str;

    fn is_service_bus(&self) -> bool;

    fn client_for(
        &self,
        entity: &Entity,
        config: &Config,
        mailbox: &Mailbox,
    ) -> Result<EntityClient, Error>;
}

/// The way in from an entity, and the way out for what its messages send.
pub(crate) struct EntityClient {
    pub(crate) entity: Entity,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) output: Arc<dyn Output>,
    pub(crate) telemetry: EntityTelemetry,
}

#[async_trait]
pub(crate) trait Output: Send + Sync {
    /// Refuses a destination that is known to be wrong without asking the broker.
    fn check(&self, _to: &Entity) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if the broker lacks the transactions that the processor needs.
    async fn prepare(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Attaches the links for these messages, and refuses one that is too large. Nothing is sent.
    async fn rehearse(&self, _messages: Vec<Outgoing>) -> Result<(), Error> {
        Ok(())
    }

    /// Ends when the broker has answered for every message.
    async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error>;

    /// Does it all in one transaction, and tells when the commit itself was sent. After any error but
    /// `OutcomeUnknown`, none of it has taken effect.
    ///
    /// If the lock is `lost` before the commit is sent, it ends with that error.
    async fn commit(&self, commit: Commit, lost: BoxFuture<'_, Error>) -> Result<Instant, Error>;

    /// Waits until committed messages are found not to have arrived, or those are gone again.
    async fn undelivered(&self) -> Option<Error> {
        pending().await
    }

    async fn close(&self) {}
}

/// Says whose fault the failure of a send, a commit or a session's state is, where its kind tells.
/// Any other, such as a destination that does not exist, is judged like a handler's.
pub(crate) fn with_blame(error: Error) -> Error {
    use ErrorKind::*;
    let advice = match error.kind() {
        _ if Advice::of(&error).is_some() => return error,
        MessageTooLarge | InvalidArgument => Advice::Permanent,
        QuotaExceeded if error.condition().is_none() => Advice::Permanent,
        QuotaExceeded | EntityDisabled => Advice::BrokersFault,
        _ if error.is_transient() => Advice::BrokersFault,
        _ => return error,
    };
    advice.attach(error)
}
