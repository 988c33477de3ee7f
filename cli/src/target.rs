//! The options that name a namespace and an entity.

use std::time::Duration;

use clap::Args;
use servicebus_processor::{BoxError, Entity, Error, ErrorKind, ServiceBusClient};

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// The namespace's connection string. Other users can see an argument, so prefer the variable
    #[arg(long, value_name = "TEXT", env = "SERVICEBUS_CONNECTION_STRING", hide_env_values = true)]
    connection_string: Option<String>,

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

    /// How long to wait for each answer of the broker
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = duration)]
    try_timeout: Duration,
}

impl Target {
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
        if self.topic.is_some() && self.subscription.is_none() {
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
        let connection_string = (self.connection_string.as_deref())
            .filter(|text| !text.trim().is_empty())
            .ok_or("set SERVICEBUS_CONNECTION_STRING, or give --connection-string")?;
        let client = ServiceBusClient::builder()
            .connection_string(connection_string)
            .try_timeout(self.try_timeout)
            .build()
            .map_err(|error| in_flags(&error))?;
        let name = (self.queue.as_deref().or(self.topic.as_deref()))
            .or(client.entity_path())
            .ok_or("name an entity with --queue or --topic")?;
        let mut entity = match &self.subscription {
            Some(subscription) => Entity::subscription(name, subscription),
            None => Entity::from(name),
        };
        if self.dead_letter {
            entity = entity.dead_letter_queue();
        }
        entity.validate()?;
        Ok((client, entity))
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| "expected a time such as 500ms, 30s or 5m".into())
}

/// A broker's own text can be obscure, so the likely cause goes before it.
pub fn explained(error: &Error) -> String {
    let cause = match error.kind() {
        ErrorKind::Unauthorized => "the key is wrong, or lacks the right: ",
        ErrorKind::EntityNotFound => "there is no such entity: ",
        _ => "",
    };
    format!("{cause}{}", in_flags(error))
}

/// The library's errors name its options, which have other names here.
pub fn in_flags(error: &Error) -> String {
    const FLAGS: [(&str, &str); 14] = [
        ("use client.session_processor(..)", "add --sessions N"),
        ("use client.processor(..)", "leave out --sessions"),
        ("RetryPolicy::in_place()", "--retry in-place"),
        ("session_processor", "--sessions"),
        ("max_concurrent_sessions", "--sessions"),
        ("max_concurrent_calls", "--concurrency"),
        ("prefetch_count", "--prefetch"),
        ("max_messages", "--max-messages"),
        ("handler_timeout", "--timeout"),
        ("try_timeout", "--try-timeout"),
        ("max_attempts", "--max-attempts"),
        ("initial_delay", "--retry-delay"),
        ("max_delay", "--max-retry-delay"),
        ("retry: ", "--retry: "),
    ];
    let text = error.to_string();
    match error.kind() {
        ErrorKind::InvalidConfiguration | ErrorKind::Unsupported | ErrorKind::NotAllowed => {
            FLAGS.iter().fold(text, |text, (option, flag)| text.replace(option, flag))
        }
        _ => text,
    }
}
