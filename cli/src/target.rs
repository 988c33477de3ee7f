//! The options that name an entity.

use std::time::Duration;

use clap::Args;
use servicebus_processor::{BoxError, Entity, Error, ErrorKind, ServiceBusClient};

use crate::connection::ConnectionArgs;

pub const NO_ENTITY: &str = "name an entity with --queue or --topic";

#[derive(Args)]
#[command(next_help_heading = "Entity")]
pub struct EntityArgs {
    /// A queue [default: the connection string's EntityPath]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["topic", "subscription"])]
    queue: Option<String>,

    /// A topic
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,

    /// A subscription of the topic
    #[arg(long, value_name = "NAME")]
    subscription: Option<String>,

    /// The dead-letter queue of that queue or subscription
    #[arg(long)]
    dead_letter: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl EntityArgs {
    /// The client, and the queue or topic to send to.
    pub fn destination(&self) -> Result<(ServiceBusClient, Entity), BoxError> {
        if self.subscription.is_some() || self.dead_letter {
            return Err("only a queue or a topic can be sent to: \
                        leave out --subscription and --dead-letter"
                .into());
        }
        self.resolve()
    }

    /// The client, and the queue, subscription or dead-letter queue to read.
    pub fn source(&self) -> Result<(ServiceBusClient, Entity), BoxError> {
        if self.is_bare_topic() {
            return Err("a topic's messages are in its subscriptions: add --subscription".into());
        }
        self.resolve()
    }

    /// The client, and the queue or topic in which scheduled messages wait.
    pub fn schedule(&self) -> Result<(ServiceBusClient, Entity), BoxError> {
        if self.subscription.is_some() || self.dead_letter {
            return Err("scheduled messages wait in a queue or a topic: \
                        leave out --subscription and --dead-letter"
                .into());
        }
        self.resolve()
    }

    fn resolve(&self) -> Result<(ServiceBusClient, Entity), BoxError> {
        let (client, entity) = self.entity_if_any()?;
        let entity = entity.ok_or(NO_ENTITY)?;
        Ok((client, if self.dead_letter { entity.dead_letter_queue() } else { entity }))
    }

    /// The client, and the queue, topic or subscription if one is named.
    pub fn entity_if_any(&self) -> Result<(ServiceBusClient, Option<Entity>), BoxError> {
        let client = self.connection.client()?;
        let name = self.queue.as_deref().or(self.topic.as_deref()).or(client.entity_path());
        let entity = match (name, &self.subscription) {
            (Some(topic), Some(subscription)) => Some(Entity::subscription(topic, subscription)),
            (None, Some(_)) => return Err(NO_ENTITY.into()),
            (name, None) => name.map(Entity::from),
        };
        entity.iter().try_for_each(Entity::validate)?;
        Ok((client, entity))
    }

    pub fn is_bare_topic(&self) -> bool {
        self.topic.is_some() && self.subscription.is_none()
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| "expected a time such as 500ms, 30s or 5m".into())
}

/// A broker's own text can be obscure, so the likely cause goes before it.
pub fn explained(error: &Error) -> String {
    let cause = match error.kind() {
        ErrorKind::Unauthorized => "the key is wrong, or the key or identity lacks the right: ",
        ErrorKind::EntityNotFound => "there is no such entity: ",
        _ => "",
    };
    format!("{cause}{error}")
}
