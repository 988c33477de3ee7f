//! The warning before copies reach a topic, which confirms a message even if no rule selects it.

use std::time::Duration;

use reqwest::Url;
use servicebus_processor::admin::{Admin, Filter, Rule, Settings};
use servicebus_processor::{Error, ServiceBusClient};
use tokio::time::timeout;

use crate::target::explained;
use crate::terminal::say;

/// Each takes a request, and Azure throttles those as it does ten messages.
const MAX_SUBSCRIPTIONS: usize = 20;
/// A message that would be forwarded more often is dead-lettered, and so kept.
const MAX_HOPS: u8 = 4;
/// Where only AMQP gets through, the work should not wait long for a warning.
const DEADLINE: Duration = Duration::from_secs(10);
const ADVICE: &str = "--save FILE keeps what is removed";

/// Fails only where every copy is sure to be dropped, and nothing is saved.
pub async fn check(client: &ServiceBusClient, name: &str, is_saved: bool) -> Result<(), String> {
    let rules = match timeout(DEADLINE, narrow_rules(&client.admin(), name, 0)).await {
        Ok(rules) => rules.map_err(|error| explained(&error)),
        Err(_) => Err("the administration API does not answer".to_owned()),
    };
    let warning = match rules {
        Ok(None) => return Ok(()),
        Ok(Some(rules)) if rules.is_empty() => {
            let warning = format!(
                "{name} would drop every copy: it is or forwards to a topic \
                 in which no enabled subscription has a rule that can match"
            );
            if !is_saved {
                return Err(format!("{warning}; nothing was changed"));
            }
            warning
        }
        Ok(Some(rules)) => {
            format!("{name} drops a copy that none of these rules selects: {}", rules.join(", "))
        }
        Err(_) if is_saved => return Ok(()),
        Err(cause) => format!("cannot tell if {name} is a topic whose rules drop copies ({cause})"),
    };
    say(if is_saved {
        format!("warning: {warning}")
    } else {
        format!("warning: {warning}; {ADVICE}")
    });
    Ok(())
}

/// The rules that decide if a message for `name` is kept anywhere. `None` if every message is.
async fn narrow_rules(admin: &Admin, name: &str, hops: u8) -> Result<Option<Vec<String>>, Error> {
    if let Some(queue) = admin.queue(name).await? {
        return after_forwarding(admin, queue.settings(), hops).await;
    } else if admin.topic(name).await?.is_none() {
        return Ok(None);
    }
    let (mut subscriptions, mut described) = (admin.subscriptions(name).await?, Vec::new());
    subscriptions.retain(|subscription| subscription.settings().status.takes_sends());
    for subscription in subscriptions.iter().take(MAX_SUBSCRIPTIONS) {
        let mut rules = admin.rules(name, subscription.name()).await?;
        rules.retain(|rule| rule.filter.constant() != Some(false));
        let takes_all = rules.iter().any(|rule| rule.filter.constant() == Some(true));
        match after_forwarding(admin, subscription.settings(), hops).await? {
            None if takes_all => return Ok(None),
            Some(later) if takes_all || later.is_empty() => described.extend(later),
            _ if rules.is_empty() => {}
            later => {
                let path = format!("{name}/{}", subscription.name());
                let own = rules.iter().map(|it| format!("{path}/{} ({})", it.name, condition(it)));
                described.extend(own.chain(later.into_iter().flatten()));
            }
        }
    }
    if let more @ 1.. = subscriptions.len().saturating_sub(MAX_SUBSCRIPTIONS) {
        described.push(format!("and those of {more} more subscriptions"));
    }
    Ok(Some(described))
}

/// [`narrow_rules`] for a message that has reached a queue or a subscription.
async fn after_forwarding(
    admin: &Admin,
    settings: &Settings,
    hops: u8,
) -> Result<Option<Vec<String>>, Error> {
    let forwards = hops < MAX_HOPS && !settings.requires_session;
    let Some(target) = settings.forward_to.as_deref().filter(|_| forwards) else {
        return Ok(None);
    };
    let url = Url::parse(target);
    let name = url.as_ref().map_or(target, Url::path).trim_matches('/');
    Box::pin(narrow_rules(admin, name, hops + 1)).await
}

fn condition(rule: &Rule) -> String {
    match &rule.filter {
        Filter::Sql(sql) => sql.text.clone(),
        Filter::Correlation(filter) => {
            let system = filter.system_properties().map(|(name, text)| format!("{name} = {text}"));
            let others = filter.properties.iter().map(|it| format!("{} = {}", it.name, it.value));
            Vec::from_iter(system.chain(others)).join(" and ")
        }
        _ => "nothing".to_owned(),
    }
}
