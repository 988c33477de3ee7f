//! What has to change for an entity to match a description. No I/O.

use servicebus_message::{Error, ErrorKind};
use servicebus_topology::atom::{self, Content, Kind};
use servicebus_topology::target_name;
use servicebus_topology::{Binding, Filter, Rule, Setting, SettingValue, Settings};

use super::requests::Write;
use super::resource::invalid;

/// Azure multiplies the size of a partitioned entity by this when it reports it.
const PARTITIONS: u64 = 16;
/// Those of the Standard and Premium tiers.
const DEFAULT_MESSAGE_SIZES: [u64; 2] = [256 * 1024, 1024 * 1024];

/// Gives `current` the values that `wanted` names, and says which settings that changed.
pub(super) fn overlay(
    kind: Kind,
    current: &mut Settings,
    wanted: &Settings,
) -> Result<Vec<Setting>, Error> {
    let differs = |&setting: &Setting| kind.has(setting) && !holds(setting, current, wanted);
    let changed: Vec<Setting> = wanted.named().filter(differs).collect();
    if let Some(&fixed) = changed.iter().find(|setting| setting.is_fixed()) {
        let is_on = current.get(fixed) == SettingValue::Flag(true);
        let text = format!("{fixed} is {is_on}, and can't be changed once the entity exists");
        return Err(Error::new(ErrorKind::NotAllowed, text));
    }
    // The service replaces a whole description, so an update would write the blanks back.
    if !changed.is_empty() && current.keys.iter().any(|key| key.primary.is_empty()) {
        let text = "its keys read as empty, as they do to an identity that may not list keys, and an \
                    update would erase them; use a connection string, or grant `listKeys`";
        return Err(Error::new(ErrorKind::Unauthorized, text));
    }
    for &setting in &changed {
        current.set(setting, wanted.get(setting));
    }
    check_idle_time(wanted, current)?;
    Ok(changed)
}

/// Azure takes an idle time for an entity that forwards, and then resets it, so it could never match.
pub(super) fn check_idle_time(wanted: &Settings, entity: &Settings) -> Result<(), Error> {
    let forwards = entity.forward_to.as_ref().is_some_and(|target| !target.is_empty());
    match atom::as_written(wanted.get(Setting::AutoDeleteOnIdle)) {
        SettingValue::Limit(Some(_)) if forwards => Err(invalid(
            "AutoDeleteOnIdle can't go with ForwardTo: Azure never deletes an entity that forwards"
                .into(),
        )),
        _ => Ok(()),
    }
}

fn holds(setting: Setting, current: &Settings, wanted: &Settings) -> bool {
    use SettingValue::{Keys, Size, SizeIfSet, Text};
    let is_target = matches!(setting, Setting::ForwardTo | Setting::ForwardDeadLetteredMessagesTo);
    match (current.get(setting), atom::as_written(wanted.get(setting))) {
        (Size(has), Size(wants)) if current.partitioned && has / PARTITIONS == wants => true,
        (SizeIfSet(Some(has)), SizeIfSet(None)) => DEFAULT_MESSAGE_SIZES.contains(&has),
        (Text(Some(has)), Text(Some(wants))) if is_target => {
            target_name(&has).eq_ignore_ascii_case(&target_name(&wants))
        }
        (Keys(has), Keys(wants)) => same_members(&has, &wants),
        (has, wants) => has == wants,
    }
}

fn same_members<T: PartialEq>(these: &[T], those: &[T]) -> bool {
    these.len() == those.len() && these.iter().all(|member| those.contains(member))
}

/// The rules as the service will give them back, with those that take nothing last. Written in that
/// order, they never leave a subscription with only such rules while it is meant to have others.
pub(super) fn prepare_rules(rules: &[Rule]) -> Result<Vec<Rule>, Error> {
    let mut prepared: Vec<Rule> = Vec::new();
    for rule in rules {
        if find(&prepared, &rule.name).is_some() {
            return Err(invalid(format!("two rules are named {:?}", rule.name)));
        }
        let written = atom::write_request(&Content::Rule(rule.clone()));
        let written =
            written.map_err(|error| error.context(format_args!("rule {:?}", rule.name)))?;
        prepared.extend(atom::read_entry(written.as_bytes())?.into_rule());
    }
    prepared.sort_by_key(|rule| rule.filter.constant() == Some(false));
    Ok(prepared)
}

pub(super) struct RuleStep<'a> {
    pub rule: &'a Rule,
    /// `None` deletes the rule.
    pub write: Option<Write>,
}

/// The steps from `current` to `wanted`. New rules come before any old one changes or goes, since
/// they may take over its messages.
pub(super) fn rule_steps<'a>(current: &'a [Rule], wanted: &'a [Rule]) -> Vec<RuleStep<'a>> {
    let differs = |rule: &&Rule| find(current, &rule.name).is_some_and(|old| !is_same(old, rule));
    let new = wanted.iter().filter(|rule| find(current, &rule.name).is_none());
    let surplus = current.iter().filter(|rule| find(wanted, &rule.name).is_none());
    let step = |write| move |rule| RuleStep { rule, write };
    (new.map(step(Some(Write::Create))))
        .chain(wanted.iter().filter(differs).map(step(Some(Write::Replace))))
        .chain(surplus.map(step(None)))
        .collect()
}

fn find<'a>(rules: &'a [Rule], name: &str) -> Option<&'a Rule> {
    rules.iter().find(|rule| rule.name.eq_ignore_ascii_case(name))
}

/// The service keeps parameters and properties in no promised order.
fn is_same(this: &Rule, that: &Rule) -> bool {
    let [this, that] = [this, that].map(|rule| {
        let Rule { mut filter, mut action, .. } = rule.clone();
        let sort = |bindings: &mut [Binding]| bindings.sort_by(|a, b| a.name.cmp(&b.name));
        match (filter.constant(), &mut filter) {
            (Some(takes), filter) => *filter = if takes { Filter::True } else { Filter::False },
            (_, Filter::Sql(sql)) => sort(&mut sql.parameters),
            (_, Filter::Correlation(correlation)) => sort(&mut correlation.properties),
            _ => {}
        }
        action.iter_mut().for_each(|sql| sort(&mut sql.parameters));
        (filter, action)
    });
    this == that
}
