//! The warning before copies go to a topic, which confirms a message even if no rule selects it.

use std::time::Duration;

use servicebus_processor::admin::{Admin, Filter, Rule};
use servicebus_processor::{Error, ServiceBusClient};
use tokio::time::timeout;

use crate::target::explained;
use crate::terminal::say;

/// Each takes a request, and Azure throttles those as it does ten messages.
const MAX_SUBSCRIPTIONS: usize = 20;
/// Where only AMQP gets through, the work should not wait long for a warning.
const DEADLINE: Duration = Duration::from_secs(10);
const ADVICE: &str = "--save FILE keeps what is removed";

/// Fails only where every copy is sure to be dropped, and nothing is saved.
pub async fn check(client: &ServiceBusClient, name: &str, is_saved: bool) -> Result<(), String> {
    let rules = match timeout(DEADLINE, narrow_rules(&client.admin(), name)).await {
        Ok(rules) => rules.map_err(|error| explained(&error)),
        Err(_) => Err("the administration API does not answer".to_owned()),
    };
    let warning = match rules {
        Ok(None) => return Ok(()),
        Ok(Some(rules)) if rules.is_empty() => {
            let warning = format!("the topic {name} has no rule, so it would drop every copy");
            if !is_saved {
                return Err(format!("{warning}; nothing was changed"));
            }
            warning
        }
        Ok(Some(rules)) => {
            format!(
                "the topic {name} drops a copy that none of its rules selects: {}",
                rules.join(", ")
            )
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

/// The rules of the topic `name`. `None` if it is a queue, or if one rule selects everything.
async fn narrow_rules(admin: &Admin, name: &str) -> Result<Option<Vec<String>>, Error> {
    if admin.topic(name).await?.is_none() {
        return Ok(None);
    }
    let (subscriptions, mut described) = (admin.subscriptions(name).await?, Vec::new());
    for subscription in subscriptions.iter().take(MAX_SUBSCRIPTIONS) {
        for rule in admin.rules(name, subscription.name()).await? {
            if rule.filter.constant() == Some(true) {
                return Ok(None);
            }
            described.push(format!("{}/{} ({})", subscription.name(), rule.name, condition(&rule)));
        }
    }
    if let more @ 1.. = subscriptions.len().saturating_sub(MAX_SUBSCRIPTIONS) {
        described.push(format!("and those of {more} more subscriptions"));
    }
    Ok(Some(described))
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
