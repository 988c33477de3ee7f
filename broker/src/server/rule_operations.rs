//! The `$management` operations on a subscription's rules.

use servicebus_amqp_proto::codec::{Item, Writer};
use servicebus_message::codec;

use super::Server;
use super::management::{count, member};
use super::requests::Response;
use crate::clock::{Millis, shown};
use crate::condition::{Condition, Refusal};
use crate::description::{Binding, CORRELATED, CorrelationFilter, Filter, Rule};
use crate::entities::EntityId;
use crate::entities::namespace::Kind;
use crate::entities::rules::{CompiledRule, Rules};

const RULE_DESCRIPTION: u64 = 0x0000_0137_0000_0004;
const EMPTY_ACTION: u64 = 0x0000_0137_0000_0005;
const SQL_ACTION: u64 = 0x0000_0137_0000_0006;
const SQL_FILTER: u64 = 0x0000_0013_7000_0006;
const TRUE_FILTER: u64 = 0x0000_0013_7000_0007;
const FALSE_FILTER: u64 = 0x0000_0013_7000_0008;
const CORRELATION_FILTER: u64 = 0x0000_0013_7000_0009;
const COMPATIBILITY_LEVEL: i32 = 20;

impl Server {
    pub(super) fn rules(&mut self, entity: EntityId) -> Result<&mut Rules, Refusal> {
        match &mut self.namespace.get_mut(entity)?.kind {
            Kind::Subscription { rules } => Ok(rules),
            _ => Err(Condition::NotAllowed.because("Only a subscription has rules.")),
        }
    }

    pub(super) fn add_rule(
        &mut self,
        entity: EntityId,
        body: Item<'_>,
    ) -> Result<Response, Refusal> {
        let name = member(body, "rule-name", "a string", Item::as_str)?;
        let kind = "a map with a sql-filter or a correlation-filter";
        let rule = member(body, "rule-description", kind, |map| read_rule(name, *map))?;
        let now = self.now();
        self.rules(entity)?.add(rule, now)?;
        Ok(Response::done())
    }

    pub(super) fn remove_rule(
        &mut self,
        entity: EntityId,
        body: Item<'_>,
    ) -> Result<Response, Refusal> {
        let name = member(body, "rule-name", "a string", Item::as_str)?;
        self.rules(entity)?.remove(name)?;
        Ok(Response::done())
    }

    pub(super) fn enumerate_rules(
        &mut self,
        entity: EntityId,
        body: Item<'_>,
    ) -> Result<Response, Refusal> {
        let (skip, top, skew) = (count(body, "skip")?, count(body, "top")?, self.skew);
        let rules = self.rules(entity)?.all().iter().skip(skip).take(top);
        Ok(Response::with(|map| {
            map.string("rules").list(|list| {
                for rule in rules {
                    list.map(|entry| write_rule(entry.string("rule-description"), rule, skew));
                }
            });
        }))
    }
}

fn read_rule(name: &str, description: Item<'_>) -> Option<Rule> {
    let expression = |key| description.at(key).at("expression").as_str();
    let rule = match description.at("correlation-filter").present() {
        Some(map) => Rule::correlation(name, read_correlation_filter(map)),
        None => Rule::sql(name, expression("sql-filter")?),
    };
    Some(match expression("sql-rule-action") {
        Some(action) if !action.trim().is_empty() => rule.action(action),
        _ => rule,
    })
}

fn read_correlation_filter(map: Item<'_>) -> CorrelationFilter {
    let read = |(name, value): (Item, Item)| {
        Some(Binding::new(name.as_str()?, codec::decode(&mut value.raw()).ok()?))
    };
    let mut filter = CorrelationFilter::new();
    filter.system = CORRELATED.map(|property| map.at(property.key).as_str().map(str::to_owned));
    filter.properties = map.at("properties").entries().filter_map(read).collect();
    filter
}

fn write_rule(writer: &mut Writer, compiled: &CompiledRule, skew: Millis) {
    let write_sql = |writer: &mut Writer, descriptor: u64, text: &str| {
        writer.descriptor(descriptor).list(|sql| _ = sql.string(text).int(COMPATIBILITY_LEVEL));
    };
    let rule = &compiled.rule;
    writer.descriptor(RULE_DESCRIPTION).list(|fields| {
        match &rule.filter {
            filter if filter.constant() == Some(true) => {
                fields.descriptor(TRUE_FILTER).list(|_| {});
            }
            filter @ Filter::Sql(sql) if filter.constant().is_none() => {
                write_sql(fields, SQL_FILTER, &sql.text)
            }
            Filter::Correlation(filter) => write_correlation_filter(fields, filter),
            _ => _ = fields.descriptor(FALSE_FILTER).list(|_| {}),
        }
        match &rule.action {
            Some(sql) => write_sql(fields, SQL_ACTION, &sql.text),
            None => _ = fields.descriptor(EMPTY_ACTION).list(|_| {}),
        }
        fields.string(&rule.name).timestamp(shown(compiled.created_at, skew));
    });
}

fn write_correlation_filter(writer: &mut Writer, filter: &CorrelationFilter) {
    writer.descriptor(CORRELATION_FILTER).list(|fields| {
        for value in &filter.system {
            fields.optional(value.as_deref(), Writer::string);
        }
        fields.map(|map| {
            for binding in &filter.properties {
                let mut value = Vec::new();
                codec::encode(&binding.value, &mut value);
                map.string(&binding.name).raw(&value);
            }
        });
    });
}
