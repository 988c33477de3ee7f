//! Reading and changing a subscription's rules.

use super::problem::Named;
use super::route::SubscriptionName;
use super::{ApiRequest, ApiResult, Problem};
use crate::description::{DEFAULT_RULE, Filter, Rule};
use crate::entities::EntityId;
use crate::entities::address::check_name;
use crate::entities::namespace::Kind;
use crate::entities::rules::Rules;
use crate::server::Server;

impl Server {
    pub(super) fn rules_of(&self, id: EntityId) -> Option<&Rules> {
        match &self.namespace.get(id).ok()?.kind {
            Kind::Subscription { rules } => Some(rules),
            _ => None,
        }
    }

    pub(super) fn rule_entry(
        &self,
        call: &ApiRequest,
        name: &SubscriptionName,
        rule: &str,
    ) -> ApiResult {
        let rules = self.find_subscription(name).and_then(|id| self.rules_of(id));
        let found = rules.and_then(|rules| rules.get(rule));
        let found = found.ok_or_else(|| Named(name, Some(rule)).not_found())?;
        let path = format!("{}/Rules/{}", name.path(), found.rule.name);
        Ok(self.entry(call, &path, self.describe_rule(found)))
    }

    pub(super) fn rule_feed(&self, call: &ApiRequest, name: &SubscriptionName) -> ApiResult {
        let rules = self.find_subscription(name).and_then(|id| self.rules_of(id));
        let mut rules: Vec<_> =
            rules.ok_or_else(|| Named(name, None).not_found())?.all().iter().collect();
        rules.sort_by_cached_key(|compiled| compiled.rule.name.to_lowercase());
        let path = format!("{}/Rules", name.path());
        Ok(self.feed(call, "Rules", &path, rules.into_iter(), |compiled| {
            Some((format!("{path}/{}", compiled.rule.name), self.describe_rule(compiled)))
        }))
    }

    pub(super) fn put_rule(
        &mut self,
        call: &ApiRequest,
        name: &SubscriptionName,
        rule: Rule,
    ) -> ApiResult {
        let id = self.find_subscription(name).ok_or_else(|| Named(name, None).missing())?;
        check_rule(&rule)?;
        let (rule_name, now) = (rule.name.clone(), self.now());
        let rules = self.rules(id)?;
        match (rules.get(&rule_name), call.is_update()) {
            (None, false) => rules.add(rule, now)?,
            (Some(_), true) => rules.replace(rule)?,
            (Some(_), false) => return Err(Named(name, Some(&rule_name)).exists()),
            (None, true) => return Err(Named(name, Some(&rule_name)).missing()),
        }
        self.namespace.touch(id);
        self.rule_entry(call, name, &rule_name)
    }

    pub(super) fn delete_rule(
        &mut self,
        name: &SubscriptionName,
        rule: &str,
    ) -> Result<(), Problem> {
        let missing = || Named(name, Some(rule)).missing();
        let id = self.find_subscription(name).ok_or_else(missing)?;
        self.rules(id)?.remove(rule).map_err(|_| missing())?;
        self.namespace.touch(id);
        Ok(())
    }
}

/// Tries a rule on its own, to refuse it in Azure's words.
pub(super) fn check_rule(rule: &Rule) -> Result<(), Problem> {
    if rule.name != DEFAULT_RULE {
        check_name("rule", &rule.name, false).map_err(Problem::bad_name)?;
    }
    let has_sql = matches!(rule.filter, Filter::Sql(_)) || rule.action.is_some();
    Rules::default().add(rule.clone(), 0).map_err(|refusal| match has_sql {
        true => Problem::invalid(format!(
            "There was an error parsing the SQL expression: {}",
            refusal.description
        )),
        false => refusal.into(),
    })
}
