//! Where a message ends up that is sent to a queue or topic, by rules and forwarding.
//!
//! A broker confirms a message that no rule selects, or that expires a moment later, so a
//! confirmation alone does not show that it is kept.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use servicebus_processor::admin::{Admin, Filter, Rule, Settings};
use servicebus_processor::{Entity, Error, ErrorKind, ServiceBusClient};
use servicebus_topology::Sql;
use servicebus_topology::target_name;
use tokio::time::timeout;

/// Each takes a request, and Azure throttles those as it does ten messages.
const MAX_SUBSCRIPTIONS: usize = 50;
/// A message that would be forwarded more often is dead-lettered, and so kept.
const MAX_HOPS: usize = 4;
/// Where only AMQP gets through, the work should not wait long to hear it.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Route {
    /// The queues and subscriptions in which a message may come to rest.
    pub ends: Vec<End>,
    /// Every subscription on the way, with those of its rules that can match.
    pub subscriptions: Vec<(Entity, Vec<Rule>)>,
    /// How many more subscriptions there are, whose rules were not read.
    pub unread: usize,
    pub detects_duplicates: bool,
}

pub struct End {
    pub entity: Entity,
    /// The rules that decide whether a message gets here. With none, every message does.
    pub conditions: Vec<String>,
    /// The shortest time to live on the way here.
    pub time_to_live: Duration,
    pub settings: Settings,
}

/// What a message has been through.
#[derive(Clone)]
struct Way {
    conditions: Vec<String>,
    time_to_live: Duration,
    /// The queues and topics, in lower case.
    passed: Vec<String>,
}

impl Way {
    fn capped_by(mut self, settings: &Settings) -> Self {
        self.time_to_live = self.time_to_live.min(settings.time_to_live.unwrap_or(Duration::MAX));
        self
    }
}

impl Route {
    /// It needs the Manage right.
    pub async fn read(client: &ServiceBusClient, name: &str) -> Result<Self, Error> {
        let (admin, mut route) = (client.admin(), Self::default());
        let way = Way { conditions: Vec::new(), time_to_live: Duration::MAX, passed: Vec::new() };
        match in_time(route.enter(&admin, name.to_owned(), way)).await? {
            true => Ok(route),
            false => Err(Error::new(ErrorKind::EntityNotFound, name)),
        }
    }

    /// Follows a message into a queue or topic, and tells whether that exists.
    fn enter<'a>(
        &'a mut self,
        admin: &'a Admin,
        name: String,
        mut way: Way,
    ) -> BoxFuture<'a, Result<bool, Error>> {
        async move {
            let queue = admin.queue(&name).await?.map(|queue| queue.settings);
            let settings = match &queue {
                Some(settings) => settings.clone(),
                None => match admin.topic(&name).await? {
                    Some(topic) => topic.settings,
                    None => return Ok(false),
                },
            };
            self.detects_duplicates |= settings.detects_duplicates;
            // A message that comes round again is a duplicate of itself.
            if settings.detects_duplicates && way.passed.contains(&name.to_lowercase()) {
                return Ok(true);
            }
            way.passed.push(name.to_lowercase());
            match queue {
                Some(_) => self.arrive(admin, Entity::queue(name), settings, way).await?,
                None => self.publish(admin, &name, way.capped_by(&settings)).await?,
            }
            Ok(true)
        }
        .boxed()
    }

    async fn publish(&mut self, admin: &Admin, topic: &str, way: Way) -> Result<(), Error> {
        for subscription in admin.subscriptions(topic).await? {
            if !subscription.settings.status.takes_sends() {
                continue;
            } else if self.subscriptions.len() == MAX_SUBSCRIPTIONS {
                self.unread += 1;
                continue;
            }
            let (name, mut way) = (subscription.name(), way.clone());
            let mut rules = admin.rules(topic, name).await?;
            rules.retain(|rule| rule.filter.constant() != Some(false));
            if !rules.iter().any(takes_all) {
                let path = format!("{topic}/{name}");
                let named = rules.iter().map(|it| format!("{path}/{} ({})", it.name, describe(it)));
                way.conditions.extend(named);
            }
            let (entity, can_match) = (Entity::subscription(topic, name), !rules.is_empty());
            self.subscriptions.push((entity.clone(), rules));
            if can_match {
                self.arrive(admin, entity, subscription.settings, way).await?;
            }
        }
        Ok(())
    }

    /// Follows a message that has reached a queue or a subscription.
    async fn arrive(
        &mut self,
        admin: &Admin,
        entity: Entity,
        settings: Settings,
        way: Way,
    ) -> Result<(), Error> {
        let way = way.capped_by(&settings);
        let forwards = way.passed.len() <= MAX_HOPS && !settings.requires_session;
        let next = settings.forward_to.as_deref().filter(|_| forwards).map(target_name);
        // What is forwarded to an entity that is gone stays behind.
        if let Some(next) = next
            && self.enter(admin, next, way.clone()).await?
        {
            return Ok(());
        }
        let Way { conditions, time_to_live, .. } = way;
        self.ends.push(End { entity, conditions, time_to_live, settings });
        Ok(())
    }
}

/// The answer of the administration API, unless that takes too long.
pub async fn in_time<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let silence = |_| Error::new(ErrorKind::Timeout, "the administration API does not answer");
    timeout(DEADLINE, request).await.map_err(silence)?
}

/// An action can make a message expire at once.
fn takes_all(rule: &Rule) -> bool {
    let sets_life = |text: &str| text.to_lowercase().contains("timetolive");
    rule.filter.constant() == Some(true) && !rule.action.iter().any(|it| sets_life(&it.text))
}

/// A rule's filter and action, for a person.
pub fn describe(rule: &Rule) -> String {
    let filter = match &rule.filter {
        Filter::Sql(sql) => with_parameters(sql),
        Filter::Correlation(filter) => {
            let system = filter.system_properties().map(|(name, text)| format!("{name} = {text}"));
            let others = filter.properties.iter().map(|it| format!("{} = {}", it.name, it.value));
            Vec::from_iter(system.chain(others)).join(" and ")
        }
        other if other.constant() == Some(true) => Filter::ALWAYS.to_owned(),
        _ => Filter::NEVER.to_owned(),
    };
    rule.action
        .iter()
        .fold(filter, |filter, action| format!("{filter}; {}", with_parameters(action)))
}

fn with_parameters(sql: &Sql) -> String {
    let values = sql.parameters.iter().map(|it| format!(", with {} = {}", it.name, it.value));
    values.fold(sql.text.clone(), |text, value| text + &value)
}
