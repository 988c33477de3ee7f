//! The administration client.

use std::fmt;
use std::sync::Arc;

use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_topology::atom::Content;
use servicebus_topology::{Counts, Description, NamespaceInfo, Queue, Rule, Subscription, Topic};

use super::http::Http;
use super::part::EntityPart;
use super::requests::Write;
use super::resource::{Resource, invalid};
use crate::client::ServiceBusClient;
use crate::client::retry::Retrier;

/// Creates, reads, changes and deletes a namespace's entities, through its HTTP API.
///
/// It uses its client's endpoint, credential, certificates, timeout and retries. Clones
/// share their connections. Every call but [`namespace`](Self::namespace) needs the Manage right.
///
/// A read or an update that gets no answer is tried again. A creation or a deletion fails as
/// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) instead. An answer may have 16 MiB and a list
/// 100,000 entries, and redirects are not followed.
///
/// Requests go to port 443, or to the port that the endpoint names. Microsoft's emulator serves
/// them on a port of their own, so give that a second client, with `Endpoint=sb://localhost:5300`.
///
/// ```no_run
/// use servicebus_processor::admin::{Queue, Rule, Subscription, Topic};
/// use servicebus_processor::{Error, ServiceBusClient};
///
/// async fn set_up(client: &ServiceBusClient) -> Result<u64, Error> {
///     let admin = client.admin();
///     admin.ensure(Queue::new("orders").max_delivery_count(5)).await?;
///     let europe = Subscription::new("eu").rule(Rule::sql("eu", "region = 'eu'"));
///     admin.ensure(Topic::new("events").subscription(europe)).await?;
///     Ok(admin.counts("orders").await?.active)
/// }
/// ```
#[derive(Clone)]
pub struct Admin {
    pub(super) http: Arc<Http>,
    pub(super) retry: Retrier,
}

impl ServiceBusClient {
    /// A client of the namespace's administration API. Keep it or clone it: each new one opens
    /// connections of its own.
    pub fn admin(&self) -> Admin {
        Admin { http: Arc::new(Http::new(self.namespace.clone())), retry: self.retry.clone() }
    }
}

impl Admin {
    /// The namespace's name and tier.
    pub async fn namespace(&self) -> Result<NamespaceInfo, Error> {
        let read = match self.read_path("$namespaceinfo").await {
            Ok(Some(Content::Namespace(info))) => return Ok(info),
            Ok(_) => Error::new(ErrorKind::Unsupported, "the server does not describe it"),
            Err(error) => error,
        };
        Err(read.context("can't read the namespace"))
    }

    /// What a queue, topic or subscription holds. It counts that entity's dead letters too.
    ///
    /// Locked and deferred messages count as active, and a topic counts the scheduled messages of
    /// its subscriptions.
    pub async fn counts(&self, entity: impl Into<Entity>) -> Result<Counts, Error> {
        let resource = Resource::of(entity.into())?;
        let content = self.read(&resource).await?.ok_or_else(|| resource.not_found())?;
        content.runtime().map(|runtime| runtime.counts).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                format!("the server gave no counts for '{resource}'"),
            )
        })
    }

    /// The queue of that name, if there is one.
    pub async fn queue(&self, name: &str) -> Result<Option<Queue>, Error> {
        Ok(self.read(&Resource::queue_or_topic(name)?).await?.and_then(Content::into_queue))
    }

    /// The topic of that name, if there is one, without its subscriptions.
    pub async fn topic(&self, name: &str) -> Result<Option<Topic>, Error> {
        Ok(self.read(&Resource::queue_or_topic(name)?).await?.and_then(Content::into_topic))
    }

    /// The topic's subscription of that name, if there is one, without its rules.
    pub async fn subscription(
        &self,
        topic: &str,
        name: &str,
    ) -> Result<Option<Subscription>, Error> {
        let content = self.read(&Resource::subscription(topic, name)?).await?;
        Ok(content.and_then(Content::into_subscription))
    }

    /// The subscription's rule of that name, if there is one.
    pub async fn rule(
        &self,
        topic: &str,
        subscription: &str,
        name: &str,
    ) -> Result<Option<Rule>, Error> {
        let resource = Resource::subscription(topic, subscription)?.rule(name)?;
        Ok(self.read(&resource).await?.and_then(Content::into_rule))
    }

    /// All queues, with their counts. Each hundred takes a request, as in every list.
    pub async fn queues(&self) -> Result<Vec<Queue>, Error> {
        self.list(None, "queues", Content::into_queue).await
    }

    /// All topics, with their counts.
    pub async fn topics(&self) -> Result<Vec<Topic>, Error> {
        self.list(None, "topics", Content::into_topic).await
    }

    /// All subscriptions of a topic, with their counts.
    pub async fn subscriptions(&self, topic: &str) -> Result<Vec<Subscription>, Error> {
        let topic = Resource::queue_or_topic(topic)?;
        self.list(Some(&topic), "subscriptions", Content::into_subscription).await
    }

    /// All rules of a subscription.
    pub async fn rules(&self, topic: &str, subscription: &str) -> Result<Vec<Rule>, Error> {
        let subscription = Resource::subscription(topic, subscription)?;
        self.list(Some(&subscription), "rules", Content::into_rule).await
    }

    /// Creates a queue, or a topic with its subscriptions and their rules. It fails as
    /// [`AlreadyExists`](ErrorKind::AlreadyExists) if the name is taken.
    ///
    /// Each part takes a request, and those that succeeded stay if a later one fails.
    pub async fn create(&self, description: impl Into<Description>) -> Result<(), Error> {
        for part in EntityPart::of(description.into())? {
            self.create_part(part).await?;
        }
        Ok(())
    }

    /// Creates a subscription with its rules.
    pub async fn create_subscription(
        &self,
        topic: &str,
        subscription: impl Into<Subscription>,
    ) -> Result<(), Error> {
        self.create_part(EntityPart::of_subscription(topic, subscription.into())?).await
    }

    /// Adds a rule to a subscription, beside those that it has.
    pub async fn create_rule(
        &self,
        topic: &str,
        subscription: &str,
        rule: Rule,
    ) -> Result<(), Error> {
        let resource = Resource::subscription(topic, subscription)?.rule(&rule.name)?;
        self.write(&resource, Content::Rule(rule), Write::Create).await
    }

    /// Changes the settings that the description names, and keeps all others, also those that
    /// this version does not know. Subscriptions are for [`ensure`](Self::ensure).
    pub async fn update(&self, description: impl Into<Description>) -> Result<(), Error> {
        self.update_only(&EntityPart::of(description.into())?).await
    }

    /// Like [`update`](Self::update) for a subscription. Rules are for
    /// [`ensure_subscription`](Self::ensure_subscription).
    pub async fn update_subscription(
        &self,
        topic: &str,
        subscription: Subscription,
    ) -> Result<(), Error> {
        self.update_only(&[EntityPart::of_subscription(topic, subscription)?]).await
    }

    /// Replaces the filter and the action of the subscription's rule of the same name, in one step.
    pub async fn update_rule(
        &self,
        topic: &str,
        subscription: &str,
        rule: Rule,
    ) -> Result<(), Error> {
        let resource = Resource::subscription(topic, subscription)?.rule(&rule.name)?;
        self.write(&resource, Content::Rule(rule), Write::Replace).await
    }

    /// Deletes a queue, a subscription, or a topic with its subscriptions, and all their messages.
    pub async fn delete(&self, entity: impl Into<Entity>) -> Result<(), Error> {
        self.remove(&Resource::of(entity.into())?).await
    }

    /// Deletes a rule. A subscription that has none left takes no messages.
    pub async fn delete_rule(
        &self,
        topic: &str,
        subscription: &str,
        name: &str,
    ) -> Result<(), Error> {
        self.remove(&Resource::subscription(topic, subscription)?.rule(name)?).await
    }

    async fn create_part(&self, part: EntityPart) -> Result<(), Error> {
        self.write(&part.resource, part.content, Write::Create).await?;
        for rule in part.rules.into_iter().skip(1) {
            self.write(&part.resource.rule(&rule.name)?, Content::Rule(rule), Write::Create)
                .await?;
        }
        Ok(())
    }

    async fn update_only(&self, parts: &[EntityPart]) -> Result<(), Error> {
        let Some(part) = parts.first().filter(|part| parts.len() == 1 && part.rules.is_empty())
        else {
            let text =
                "an update changes only settings; `ensure` takes subscriptions and rules too";
            return Err(invalid(text.into()));
        };
        let mut current =
            self.read(&part.resource).await?.ok_or_else(|| part.resource.not_found())?;
        if part.overlay(&mut current)?.is_empty() {
            return Ok(());
        }
        // The service replaces a whole description, so all that was read goes back.
        self.write(&part.resource, current, Write::Replace).await
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin")
            .field("namespace", &self.http.namespace.host())
            .finish_non_exhaustive()
    }
}
