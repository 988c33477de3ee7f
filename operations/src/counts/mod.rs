//! How many messages entities hold: from the administration API, or by peeking.

mod entity;
mod namespace;
mod trend;

use servicebus_processor::admin::Admin;
use servicebus_processor::{Entity, Error, ErrorKind, Receiver, ServiceBusClient};

pub use self::entity::{Details, EntityStats, EntityType};
pub(crate) use self::namespace::REQUESTS_A_SECOND;
pub use self::trend::{Trend, Trends};
use crate::peek::{Pages, check_source, due_time};
use crate::text::{explained, refusal};
use crate::{Event, Observer, Share};

/// What to count.
#[derive(Clone, Debug)]
pub enum Scope {
    /// Every queue and subscription, and each topic of which there is something to say.
    Namespace,
    /// A topic and its subscriptions.
    Topic(String),
    /// A subscription, or a queue or topic by its name. A dead-letter queue stands for its owner.
    Entity(Entity),
}

/// Counts by the administration API, which a backlog does not slow. It needs the Manage right.
pub async fn count(
    client: &ServiceBusClient,
    scope: &Scope,
    observer: &Observer,
) -> Result<Vec<EntityStats>, Error> {
    let mut lines = count_with_quiet_topics(client, scope, observer).await?;
    if matches!(scope, Scope::Namespace) {
        lines.retain(|line| !line.is_quiet_topic());
    }
    Ok(lines)
}

/// Like [`count`], and it leaves no topic out of a namespace.
pub async fn count_with_quiet_topics(
    client: &ServiceBusClient,
    scope: &Scope,
    observer: &Observer,
) -> Result<Vec<EntityStats>, Error> {
    let admin = client.admin();
    let counted = match scope {
        Scope::Namespace => namespace::count(&admin, observer).await,
        Scope::Topic(name) => topic(&admin, name).await,
        Scope::Entity(entity) => one(&admin, entity).await,
    };
    counted.map_err(|error| Error::new(error.kind(), explained(&error)))
}

async fn one(admin: &Admin, entity: &Entity) -> Result<Vec<EntityStats>, Error> {
    match (entity.name(), entity.subscription_name()) {
        (topic, Some(name)) => match admin.subscription(topic, name).await? {
            Some(subscription) => Ok(vec![EntityStats::of_subscription(topic, &subscription)]),
            None => Err(not_found(&entity.path())),
        },
        (name, None) => match admin.queue(name).await? {
            Some(queue) => Ok(vec![EntityStats::of_queue(&queue)]),
            None => topic(admin, name).await,
        },
    }
}

async fn topic(admin: &Admin, name: &str) -> Result<Vec<EntityStats>, Error> {
    let topic = admin.topic(name).await?.ok_or_else(|| not_found(name))?;
    with_subscriptions(admin, EntityStats::of_topic(&topic)).await
}

/// The topic's line, and then those of its subscriptions.
async fn with_subscriptions(
    admin: &Admin,
    mut topic: EntityStats,
) -> Result<Vec<EntityStats>, Error> {
    let subscriptions = admin.subscriptions(&topic.entity).await?;
    let line = |it| EntityStats::of_subscription(&topic.entity, it);
    let mut lines = Vec::from_iter(subscriptions.iter().map(line));
    topic.subscriptions = lines.len() as u64;
    lines.insert(0, topic);
    Ok(lines)
}

fn not_found(path: &str) -> Error {
    Error::new(ErrorKind::EntityNotFound, path)
}

/// Counts one entity by peeking at all its messages, which needs only the Listen right.
pub async fn by_peeking(
    client: &ServiceBusClient,
    scope: &Scope,
    observer: &Observer,
) -> Result<EntityStats, Error> {
    let (entity, kind) = match scope {
        Scope::Namespace => {
            return Err(refusal("--peek counts one entity: add --queue or --topic"));
        }
        Scope::Topic(name) => (Entity::topic(name), EntityType::Topic),
        Scope::Entity(entity) => match entity.subscription_name() {
            Some(_) => (entity.owner(), EntityType::Subscription),
            None => (entity.owner(), EntityType::Queue),
        },
    };
    let mut line = EntityStats::new(entity.path(), kind);
    let share = Share::new(client);
    (line.active, line.scheduled) = peek_all(&client.receiver(&entity), &share, observer).await?;
    if kind != EntityType::Topic {
        if line.active == 0 {
            check_source(&client.receiver(&entity)).await?;
        }
        let (due, early) =
            peek_all(&client.receiver(entity.dead_letter_queue()), &share, observer).await?;
        line.dead_letters = due + early;
    }
    Ok(line)
}

/// How many messages are due, and how many are scheduled.
async fn peek_all(
    receiver: &Receiver,
    share: &Share,
    observer: &Observer,
) -> Result<(u64, u64), Error> {
    let mut pages = Pages::new(receiver, 1).with_malformed();
    let (mut seen, mut scheduled) = (0, 0);
    while let Some(page) = pages.next(usize::MAX).await? {
        share.spend(page.len()).await;
        seen += page.len();
        scheduled += page.iter().filter_map(due_time).count();
        observer.tell(Event::Looked { seen, selected: seen });
    }
    Ok(((seen - scheduled) as u64, scheduled as u64))
}
