//! Managing one subscription's rules over AMQP.

use std::fmt;
use std::sync::Arc;

use servicebus_amqp_receiver::AmqpRules;
use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_topology::Rule;

use crate::client::ServiceBusClient;
use crate::client::retry::Retrier;

const PAGE: i32 = 100;
/// Azure's largest quota is that of a topic's correlation filters.
pub(super) const MAX_LISTED: usize = 100_000;

/// Adds, lists and deletes the rules of one subscription, over its client's AMQP connection.
///
/// It needs only the Listen right. To replace a rule, create the new one under another name before
/// you delete the old one, so that no message is missed in between.
///
/// ```no_run
/// use servicebus_processor::admin::Rule;
/// use servicebus_processor::{Error, ServiceBusClient};
///
/// async fn narrow(client: &ServiceBusClient) -> Result<(), Error> {
///     let rules = client.rule_manager("events", "eu");
///     rules.create(Rule::sql("eu", "region = 'eu'")).await?;
///     rules.delete("$Default").await
/// }
/// ```
#[derive(Clone)]
pub struct RuleManager {
    subscription: Entity,
    rules: Result<Arc<AmqpRules>, Error>,
    retry: Retrier,
}

impl ServiceBusClient {
    /// A manager of one subscription's rules, which needs only the Listen right.
    pub fn rule_manager(&self, topic: &str, subscription: &str) -> RuleManager {
        let subscription = Entity::subscription(topic, subscription);
        let rules = self.node(&subscription).map(AmqpRules::new).map(Arc::new);
        RuleManager { subscription, rules, retry: self.retry.clone() }
    }
}

impl RuleManager {
    /// Adds a rule. It fails as [`AlreadyExists`](ErrorKind::AlreadyExists) if the name is taken,
    /// and as [`Unsupported`](ErrorKind::Unsupported) if the rule has parameters.
    pub async fn create(&self, rule: Rule) -> Result<(), Error> {
        let rules = self.rules.clone()?;
        self.retry.run_until_sent(|| rules.add(&rule)).await
    }

    /// Deletes a rule. A subscription that has none left takes no messages.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let rules = self.rules.clone()?;
        self.retry.run_until_sent(|| rules.remove(name)).await
    }

    /// All rules. AMQP does not give the values of their parameters.
    pub async fn list(&self) -> Result<Vec<Rule>, Error> {
        let (rules, mut all) = (self.rules.clone()?, Vec::new());
        for skip in (0..=MAX_LISTED as i32).step_by(PAGE as usize) {
            let page = self.retry.run(|| rules.page(skip, PAGE)).await?;
            let is_last = page.len() < PAGE as usize;
            all.extend(page);
            if is_last {
                return Ok(all);
            }
        }
        let text = format!("the broker listed more than {MAX_LISTED} rules");
        Err(Error::new(ErrorKind::InvalidEncoding, text))
    }
}

impl fmt::Debug for RuleManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleManager")
            .field("subscription", &self.subscription)
            .finish_non_exhaustive()
    }
}
