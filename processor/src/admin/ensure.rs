//! Making entities match their descriptions, while other replicas do the same.
//!
//! Each part is read, compared and written, and then read again, until a reading matches. So a race
//! that was lost, an answer that never came and a write that was overwritten all end alike. Only a
//! creation that succeeds is not read again.

use std::fmt;
use std::time::Duration;

use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_settlement::BUSY_REST;
use servicebus_topology::atom::Content;
use servicebus_topology::{Description, Rule, Setting, Subscription};

use super::client::Admin;
use super::difference::{RuleStep, rule_steps};
use super::part::EntityPart;
use super::requests::Write;

const MAX_ROUNDS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// Something that [`Admin::ensure`] wrote, or would write.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// It created this queue, topic or subscription, the last with its first rule.
    Created(Entity),
    /// It changed these settings of this entity.
    Updated(Entity, Vec<Setting>),
    /// It gave this subscription the rule of this name.
    RuleCreated(Entity, String),
    /// It changed the filter or action of this subscription's rule of this name.
    RuleUpdated(Entity, String),
    /// It took the rule of this name from this subscription.
    RuleDeleted(Entity, String),
}

impl Change {
    fn of_rule(part: &EntityPart, step: &RuleStep<'_>) -> Self {
        let change = match step.write {
            Some(Write::Create) => Self::RuleCreated,
            Some(Write::Replace) => Self::RuleUpdated,
            None => Self::RuleDeleted,
        };
        change(part.resource.entity.clone(), step.rule.name.clone())
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Created(entity) => write!(f, "created '{entity}'"),
            Self::Updated(entity, settings) => {
                write!(f, "updated {} of '{entity}'", listed(settings))
            }
            Self::RuleCreated(entity, rule) => write!(f, "created the rule '{rule}' of '{entity}'"),
            Self::RuleUpdated(entity, rule) => write!(f, "updated the rule '{rule}' of '{entity}'"),
            Self::RuleDeleted(entity, rule) => write!(f, "deleted the rule '{rule}' of '{entity}'"),
        }
    }
}

fn listed(settings: &[Setting]) -> String {
    settings.iter().map(|setting| setting.as_str()).collect::<Vec<_>>().join(", ")
}

/// What one round found.
enum Reconciliation {
    Matches,
    /// It wrote these, and has yet to see that they hold.
    Wrote(String),
}

impl Admin {
    /// Makes a queue, or a topic with the subscriptions that it names, match its description, and
    /// says what it wrote. Any number of replicas may call this at once as they start.
    ///
    /// It creates what is missing, and updates the settings that the description names. Where a
    /// subscription names rules, they become its only rules. If all matches, it writes nothing. It
    /// never deletes an entity: a setting that can't be changed fails as
    /// [`NotAllowed`](ErrorKind::NotAllowed), and the error names it.
    ///
    /// A subscription is created with its first rule, so it never takes everything. Rules are
    /// added, then changed, and only then deleted. Subscriptions that the description does not name
    /// stay. It fails if one of its writes is undone ten times over.
    pub async fn ensure(&self, description: impl Into<Description>) -> Result<Vec<Change>, Error> {
        self.ensure_all(EntityPart::of(description.into())?).await
    }

    /// Like [`ensure`](Self::ensure) for one subscription, of a topic that someone else owns. It
    /// fails as [`EntityNotFound`](ErrorKind::EntityNotFound) if the topic is missing.
    pub async fn ensure_subscription(
        &self,
        topic: &str,
        subscription: impl Into<Subscription>,
    ) -> Result<Vec<Change>, Error> {
        self.ensure_all(vec![EntityPart::of_subscription(topic, subscription.into())?]).await
    }

    /// What [`ensure`](Self::ensure) would write now. It only reads.
    pub async fn plan(&self, description: impl Into<Description>) -> Result<Vec<Change>, Error> {
        let mut changes = Vec::new();
        for part in EntityPart::of(description.into())? {
            let entity = part.resource.entity.clone();
            let rules = if let Some(mut current) = self.read(&part.resource).await? {
                let changed = part.overlay(&mut current)?;
                changes.extend((!changed.is_empty()).then_some(Change::Updated(entity, changed)));
                self.rules_to_match(&part).await?
            } else {
                changes.push(Change::Created(entity));
                part.rules.iter().take(1).cloned().collect()
            };
            let steps = rule_steps(&rules, &part.rules);
            changes.extend(steps.iter().map(|step| Change::of_rule(&part, step)));
        }
        Ok(changes)
    }

    /// The present rules, or none if the description leaves them to others.
    async fn rules_to_match(&self, part: &EntityPart) -> Result<Vec<Rule>, Error> {
        match part.rules.is_empty() {
            true => Ok(Vec::new()),
            false => self.list(Some(&part.resource), "rules", Content::into_rule).await,
        }
    }

    async fn ensure_all(&self, parts: Vec<EntityPart>) -> Result<Vec<Change>, Error> {
        let mut changes = Vec::new();
        for part in &parts {
            for done in 1.. {
                if !self.go_on(part, done, self.match_settings(part, &mut changes).await).await? {
                    break;
                }
            }
            for done in 1.. {
                if !self.go_on(part, done, self.match_rules(part, &mut changes).await).await? {
                    break;
                }
            }
        }
        Ok(changes)
    }

    /// Decides whether another round follows the `done` so far, and waits for it.
    async fn go_on(
        &self,
        part: &EntityPart,
        done: u32,
        round: Result<Reconciliation, Error>,
    ) -> Result<bool, Error> {
        use ErrorKind::{AlreadyExists, Busy, OutcomeUnknown};
        let error = match round {
            Ok(Reconciliation::Matches) => return Ok(false),
            Ok(Reconciliation::Wrote(what)) => {
                let text = format!(
                    "{what} of '{}' did not stay as written; does another service set it too?",
                    part.resource
                );
                Error::new(ErrorKind::Broker, text)
            }
            Err(error) if matches!(error.kind(), AlreadyExists | Busy | OutcomeUnknown) => error,
            Err(error) => return Err(error),
        };
        if done == MAX_ROUNDS {
            return Err(error);
        }
        // The first check follows at once. Later ones are spread out, so that replicas fall out of step.
        let spread = (FIRST_PAUSE * ((1 << done) - 2)).min(LONGEST_PAUSE).mul_f64(fastrand::f64());
        self.retry.pause(if error.kind() == Busy { BUSY_REST + spread } else { spread }).await?;
        Ok(true)
    }

    async fn match_settings(
        &self,
        part: &EntityPart,
        changes: &mut Vec<Change>,
    ) -> Result<Reconciliation, Error> {
        let entity = part.resource.entity.clone();
        let Some(mut current) = self.read(&part.resource).await? else {
            self.write(&part.resource, part.content.clone(), Write::Create).await?;
            note(changes, Change::Created(entity));
            return Ok(Reconciliation::Matches);
        };
        let changed = part.overlay(&mut current)?;
        if changed.is_empty() {
            return Ok(Reconciliation::Matches);
        }
        self.write(&part.resource, current, Write::Replace).await?;
        let wrote = Reconciliation::Wrote(listed(&changed));
        note(changes, Change::Updated(entity, changed));
        Ok(wrote)
    }

    async fn match_rules(
        &self,
        part: &EntityPart,
        changes: &mut Vec<Change>,
    ) -> Result<Reconciliation, Error> {
        let current = self.rules_to_match(part).await?;
        let mut round = Reconciliation::Matches;
        for step in rule_steps(&current, &part.rules) {
            round = Reconciliation::Wrote(format!("the rule '{}'", step.rule.name));
            let resource = part.resource.rule(&step.rule.name)?;
            let result = match step.write {
                Some(write) => self.write(&resource, Content::Rule(step.rule.clone()), write).await,
                None => self.remove(&resource).await,
            };
            match result {
                // Another replica is ahead. The next reading shows what it has left to do.
                Err(error) if error.kind() == ErrorKind::EntityNotFound => break,
                result => result?,
            }
            note(changes, Change::of_rule(part, &step));
        }
        Ok(round)
    }
}

fn note(changes: &mut Vec<Change>, change: Change) {
    if !changes.contains(&change) {
        tracing::info!("{change}");
        changes.push(change);
    }
}
