//! A subscription's rules, and which copies of a message they select.

use servicebus_amqp_proto::codec::Item;

use super::address::check_name;
use super::content::{PropertyChange, id_text};
use super::store::Stored;
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};
use crate::description::{CORRELATED, CorrelationFilter, DEFAULT_RULE, Filter, Rule};
use crate::sql::{self, Expression, Scalar, Statement};

const MAX_RULES: usize = 100_000;

#[derive(Default)]
pub(crate) struct Rules(Vec<CompiledRule>);

pub(crate) struct CompiledRule {
    pub rule: Rule,
    pub created_at: Millis,
    /// Set for a SQL filter.
    condition: Option<Expression>,
    statements: Vec<Statement>,
}

impl Rules {
    pub fn new(mut rules: Vec<Rule>, now: Millis) -> Result<Self, Refusal> {
        if rules.is_empty() {
            rules.push(Rule::all(DEFAULT_RULE));
        }
        let mut compiled = Self::default();
        rules.into_iter().try_for_each(|rule| compiled.add(rule, now))?;
        Ok(compiled)
    }

    pub fn all(&self) -> &[CompiledRule] {
        &self.0
    }

    pub fn add(&mut self, rule: Rule, now: Millis) -> Result<(), Refusal> {
        if self.position(&rule.name).is_some() {
            let text = format!("a rule named '{}' already exists", rule.name);
            return Err(Condition::EntityAlreadyExists.because(text));
        }
        if self.0.len() >= MAX_RULES {
            let text = format!("a subscription may have at most {MAX_RULES} rules");
            return Err(Condition::ResourceLimitExceeded.because(text));
        }
        let compiled = CompiledRule::new(rule, now);
        self.0.push(compiled.map_err(|text| Condition::ArgumentError.because(text))?);
        Ok(())
    }

    #[cfg(feature = "admin")]
    pub fn get(&self, name: &str) -> Option<&CompiledRule> {
        self.0.get(self.position(name)?)
    }

    /// Gives the rule of the same name a new filter and action, in one step.
    #[cfg(feature = "admin")]
    pub fn replace(&mut self, mut rule: Rule) -> Result<(), Refusal> {
        let position = self.position(&rule.name).ok_or_else(|| Refusal::not_found(&rule.name))?;
        let old = &mut self.0[position];
        rule.name.clone_from(&old.rule.name);
        *old = CompiledRule::new(rule, old.created_at)
            .map_err(|text| Condition::ArgumentError.because(text))?;
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<(), Refusal> {
        let position = self.position(name).ok_or_else(|| Refusal::not_found(name))?;
        self.0.remove(position);
        Ok(())
    }

    fn position(&self, name: &str) -> Option<usize> {
        (self.0.iter()).position(|known| known.rule.name.eq_ignore_ascii_case(name))
    }

    /// One copy for all matching rules without an action, and one more for each with an action.
    /// A rule that cannot be evaluated gives the reason in place of a copy.
    pub fn select(&self, message: &Stored) -> Vec<Result<Stored, String>> {
        let mut copies = Vec::new();
        let mut has_plain_copy = false;
        for compiled in &self.0 {
            let is_plain = compiled.statements.is_empty();
            if is_plain && has_plain_copy {
                continue;
            }
            let copy = compiled.apply(message);
            has_plain_copy |= is_plain && matches!(copy, Ok(Some(_)));
            let name = &compiled.rule.name;
            copies.extend(
                copy.map_err(|text| format!("The rule '{name}' failed: {text}.")).transpose(),
            );
        }
        copies
    }
}

impl CompiledRule {
    pub fn new(rule: Rule, created_at: Millis) -> Result<Self, String> {
        if rule.name != DEFAULT_RULE {
            check_name("rule", &rule.name, false)?;
        }
        let invalid =
            |part: &str, text: String| format!("the {part} of rule '{}' {text}", rule.name);
        let condition = match &rule.filter {
            Filter::Sql(filter) => {
                Some(sql::parse_filter(&filter.text).map_err(|text| invalid("filter", text))?)
            }
            Filter::Correlation(filter) if is_blank(filter) => {
                return Err(invalid("filter", "names no property".to_owned()));
            }
            _ => None,
        };
        let statements =
            rule.action.as_ref().map(|action| sql::parse_action(&action.text)).transpose();
        Ok(Self {
            statements: statements.map_err(|text| invalid("action", text))?.unwrap_or_default(),
            rule,
            created_at,
            condition,
        })
    }

    fn apply(&self, message: &Stored) -> Result<Option<Stored>, String> {
        let matches = match (&self.rule.filter, &self.condition) {
            (Filter::Correlation(filter), _) => correlates(filter, message),
            (_, Some(condition)) => condition.evaluate(message)? == Scalar::Boolean(true),
            (filter, None) => *filter == Filter::True,
        };
        if !matches {
            return Ok(None);
        }
        let mut copy = message.clone();
        if !self.statements.is_empty() {
            (self.statements.iter()).try_for_each(|statement| statement.apply(&mut copy))?;
            copy.change(&[PropertyChange::text("RuleName", &self.rule.name)]);
        }
        Ok(Some(copy))
    }
}

fn is_blank(filter: &CorrelationFilter) -> bool {
    filter.properties.is_empty() && filter.system.iter().all(Option::is_none)
}

fn correlates(filter: &CorrelationFilter, message: &Stored) -> bool {
    let content = &message.content;
    let has_system = CORRELATED.iter().zip(&filter.system).all(|(property, wanted)| {
        wanted.as_deref().is_none_or(|wanted| {
            let found = content.property(property.slot).present();
            found.is_some_and(|found| &*id_text(found) == wanted)
        })
    });
    has_system
        && filter.properties.iter().all(|binding| {
            let (name, mut wanted) = (&binding.name, Vec::new());
            servicebus_message::codec::encode(&binding.value, &mut wanted);
            let wanted = Scalar::read(Item::first(&wanted));
            let found = content.application_property(name).map(|(_, value)| Scalar::read(value));
            found.is_some_and(|found| found.compare(&wanted).is_some_and(|order| order.is_eq()))
        })
}
