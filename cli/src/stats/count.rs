//! Getting counts: from the administration API, or by peeking.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use servicebus_processor::admin::{Admin, Topic};
use servicebus_processor::{Entity, Error, ErrorKind, ServiceBusClient};
use tokio::time::{Instant, sleep_until};

use super::line::{EntityStats, EntityType};
use crate::output::due_time;
use crate::peek::Pages;
use crate::terminal::{ProgressLine, messages};

/// A request costs 10 of the 1,000 credits that a Standard namespace has in a second, and its
/// consumers need the rest.
const TOPICS_A_SECOND: usize = 20;

pub enum Scope {
    Namespace,
    Topic(String),
    /// A subscription, a queue, or from `EntityPath` perhaps a topic.
    Entity(Entity),
}

impl Scope {
    pub fn new(entity: Option<Entity>, is_topic: bool) -> Self {
        let Some(entity) = entity else {
            return Self::Namespace;
        };
        // A dead-letter queue is counted as part of its owner.
        match (entity.name(), entity.subscription_name()) {
            (topic, Some(name)) => Self::Entity(Entity::subscription(topic, name)),
            (name, None) if is_topic => Self::Topic(name.to_owned()),
            (name, None) => Self::Entity(Entity::queue(name)),
        }
    }
}

pub struct BacklogCounter(Admin);

impl BacklogCounter {
    pub fn new(client: &ServiceBusClient) -> Self {
        Self(client.admin())
    }

    pub async fn count(&self, scope: &Scope) -> Result<Vec<EntityStats>, Error> {
        let entity = match scope {
            Scope::Namespace => return self.namespace().await,
            Scope::Topic(name) => return self.topic(name).await,
            Scope::Entity(entity) => entity,
        };
        match (entity.name(), entity.subscription_name()) {
            (topic, Some(name)) => match self.0.subscription(topic, name).await? {
                Some(subscription) => Ok(vec![EntityStats::of_subscription(topic, &subscription)]),
                None => Err(not_found(&entity.path())),
            },
            (name, None) => match self.0.queue(name).await? {
                Some(queue) => Ok(vec![EntityStats::of_queue(&queue)]),
                None => self.topic(name).await,
            },
        }
    }

    async fn namespace(&self) -> Result<Vec<EntityStats>, Error> {
        let (queues, topics) = tokio::try_join!(self.0.queues(), self.0.topics())?;
        let (started, mut progress) = (Instant::now(), ProgressLine::new());
        let paced = async |(position, topic)| {
            sleep_until(started + Duration::from_secs((position / TOPICS_A_SECOND) as u64)).await;
            match self.with_subscriptions(topic).await {
                // It has been deleted since it was listed.
                Err(error) if error.kind() == ErrorKind::EntityNotFound => Ok(Vec::new()),
                lines => lines,
            }
        };
        let mut lines: Vec<_> = queues.iter().map(EntityStats::of_queue).collect();
        let mut topics =
            stream::iter(topics.iter().enumerate()).map(paced).buffered(TOPICS_A_SECOND);
        while let Some(more) = topics.try_next().await? {
            lines.extend(more);
            progress.show(format!("counted {} entities", lines.len()));
        }
        // Scheduled messages are all that a topic holds itself.
        lines.retain(|line| {
            line.kind != EntityType::Topic || line.scheduled > 0 || line.is_unusual()
        });
        Ok(lines)
    }

    async fn topic(&self, name: &str) -> Result<Vec<EntityStats>, Error> {
        self.with_subscriptions(&self.0.topic(name).await?.ok_or_else(|| not_found(name))?).await
    }

    async fn with_subscriptions(&self, topic: &Topic) -> Result<Vec<EntityStats>, Error> {
        let subscriptions = self.0.subscriptions(topic.name()).await?;
        let lines = subscriptions.iter().map(|it| EntityStats::of_subscription(topic.name(), it));
        Ok([EntityStats::of_topic(topic)].into_iter().chain(lines).collect())
    }
}

fn not_found(path: &str) -> Error {
    Error::new(ErrorKind::EntityNotFound, path)
}

pub async fn by_peeking(client: &ServiceBusClient, scope: &Scope) -> Result<EntityStats, String> {
    let (entity, kind) = match scope {
        Scope::Namespace => return Err("--peek counts one entity: add --queue or --topic".into()),
        Scope::Topic(name) => (Entity::topic(name), EntityType::Topic),
        Scope::Entity(entity) if entity.subscription_name().is_some() => {
            (entity.clone(), EntityType::Subscription)
        }
        Scope::Entity(entity) => (entity.clone(), EntityType::Queue),
    };
    let mut line = EntityStats::new(entity.path(), kind);
    (line.active, line.scheduled) = peek_all(client, &entity).await?;
    if kind != EntityType::Topic {
        let (due, early) = peek_all(client, &entity.dead_letter_queue()).await?;
        line.dead_letters = due + early;
    }
    Ok(line)
}

/// How many messages are due, and how many are scheduled.
async fn peek_all(client: &ServiceBusClient, entity: &Entity) -> Result<(u64, u64), String> {
    let receiver = client.receiver(entity);
    let (mut pages, mut progress) = (Pages::new(&receiver, 1), ProgressLine::new());
    let (mut all, mut scheduled) = (0, 0);
    while let Some(page) = pages.next(usize::MAX).await? {
        all += page.len();
        scheduled += page.iter().filter_map(due_time).count();
        progress.show(format!("counted {} in {entity}", messages(all)));
    }
    Ok(((all - scheduled) as u64, scheduled as u64))
}
