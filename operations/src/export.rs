//! A namespace as the `Config.json` of Microsoft's emulator.

use std::time::Duration;

use serde_json::{Map, Value as Json, json};
use servicebus_processor::admin::{Filter, Rule, Setting, Settings, Subscription};
use servicebus_processor::{Entity, Error, ServiceBusClient, Value};
use servicebus_topology::SettingValue;
use servicebus_topology::atom::{Kind, write_duration};
use servicebus_topology::target_name;

use crate::counts::REQUESTS_A_SECOND;
use crate::pace::Pace;

/// All that the format has.
const WRITTEN: [Setting; 10] = [
    Setting::LockDuration,
    Setting::MaxDeliveryCount,
    Setting::DefaultMessageTimeToLive,
    Setting::DeadLetteringOnMessageExpiration,
    Setting::RequiresSession,
    Setting::RequiresDuplicateDetection,
    Setting::DuplicateDetectionHistoryTimeWindow,
    Setting::ForwardTo,
    Setting::ForwardDeadLetteredMessagesTo,
    Setting::EnablePartitioning,
];

/// Those of the others that change what becomes of a message, or who may see it.
const MISSED: [Setting; 4] = [
    Setting::AutoDeleteOnIdle,
    Setting::DeadLetteringOnFilterEvaluationExceptions,
    Setting::Status,
    Setting::AuthorizationRules,
];

/// A namespace's entities, and what the format has no place for.
#[derive(Debug, Default)]
pub struct Export {
    /// The file's content. It holds no key.
    pub config: Json,
    /// Settings that are not at their defaults and are left out, as in "Status of orders".
    pub settings_left_out: Vec<String>,
    /// Subscriptions that are written without their rules, and so would take every message.
    pub rules_left_out: Vec<Entity>,
}

impl Export {
    /// It only reads, and needs the Manage right.
    pub async fn read(client: &ServiceBusClient) -> Result<Self, Error> {
        let (admin, mut export) = (client.admin(), Self::default());
        let pace = Pace::new((REQUESTS_A_SECOND as u32).try_into().ok());
        let (mut queues, mut topics) = (Vec::new(), Vec::new());
        for queue in admin.queues().await? {
            let properties = export.properties(queue.name(), Kind::Queue, queue.settings());
            queues.push(json!({"Name": queue.name(), "Properties": properties}));
        }
        for topic in admin.topics().await? {
            let (name, mut subscriptions) = (topic.name(), Vec::new());
            pace.wait(1).await;
            for subscription in admin.subscriptions(name).await? {
                pace.wait(1).await;
                let rules = admin.rules(name, subscription.name()).await?;
                subscriptions.push(export.subscription(name, &subscription, rules));
            }
            let properties = export.properties(name, Kind::Topic, topic.settings());
            topics.push(
                json!({"Name": name, "Properties": properties, "Subscriptions": subscriptions}),
            );
        }
        // Microsoft's emulator takes no other name.
        let namespace = json!({"Name": "sbemulatorns", "Queues": queues, "Topics": topics});
        export.config =
            json!({"UserConfig": {"Namespaces": [namespace], "Logging": {"Type": "File"}}});
        Ok(export)
    }

    fn subscription(&mut self, topic: &str, it: &Subscription, mut rules: Vec<Rule>) -> Json {
        let entity = Entity::subscription(topic, it.name());
        let properties = self.properties(&entity.path(), Kind::Subscription, it.settings());
        // In the file, no rule at all stands for one that takes everything.
        if rules.is_empty() {
            rules.push(Rule::none("nothing"));
        }
        let rules: Option<Vec<_>> = rules.iter().map(rule).collect();
        self.rules_left_out.extend(rules.is_none().then_some(entity));
        json!({"Name": it.name(), "Properties": properties, "Rules": rules.unwrap_or_default()})
    }

    /// Every setting is written, since the emulator's defaults are not Azure's.
    fn properties(&mut self, path: &str, kind: Kind, settings: &Settings) -> Json {
        let usual = Settings::default();
        let missed = MISSED.into_iter().filter(|&it| settings.get(it) != usual.get(it));
        self.settings_left_out.extend(missed.map(|setting| format!("{setting} of {path}")));
        let member = |setting: Setting| {
            let value = match settings.get(setting) {
                SettingValue::Flag(flag) => flag.into(),
                SettingValue::Count(count) => count.into(),
                SettingValue::Span(span) => write_duration(span).into(),
                SettingValue::Limit(limit) => write_duration(limit.unwrap_or(Duration::MAX)).into(),
                SettingValue::Text(target) => target_name(&target.unwrap_or_default()).into(),
                _ => Json::Null,
            };
            (setting.as_str().to_owned(), value)
        };
        Json::Object(WRITTEN.into_iter().filter(|&it| kind.has(it)).map(member).collect())
    }
}

/// `None` if the format can't say exactly this: it has no parameters, and few types.
fn rule(rule: &Rule) -> Option<Json> {
    let sql = |text: &str| json!({"FilterType": "Sql", "SqlFilter": {"SqlExpression": text}});
    let mut properties = match &rule.filter {
        Filter::True => sql(Filter::ALWAYS),
        Filter::False => sql(Filter::NEVER),
        Filter::Sql(filter) if filter.parameters.is_empty() => sql(&filter.text),
        Filter::Correlation(filter) => {
            let system = filter.system_properties().map(|(name, text)| {
                (!text.trim().is_empty()).then(|| (name.to_owned(), text.into()))
            });
            let own =
                filter.properties.iter().map(|it| Some((it.name.clone(), scalar(&it.value)?)));
            let mut members = system.collect::<Option<Map<_, _>>>()?;
            members.insert("Properties".to_owned(), own.collect::<Option<Map<_, _>>>()?.into());
            json!({"FilterType": "Correlation", "CorrelationFilter": members})
        }
        _ => return None,
    };
    if let Some(action) = &rule.action {
        let action = action.parameters.is_empty().then_some(&action.text)?;
        properties["Action"] = json!({"SqlExpression": action});
    }
    Some(json!({"Name": rule.name, "Properties": properties}))
}

fn scalar(value: &Value) -> Option<Json> {
    match value {
        Value::String(text) => Some(text.as_str().into()),
        Value::Bool(flag) => Some((*flag).into()),
        Value::I64(number) => Some((*number).into()),
        Value::F64(number) if number.is_finite() => Some((*number).into()),
        _ => None,
    }
}
