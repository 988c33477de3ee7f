//! `PUT` and `DELETE`: creating, updating and deleting entities.

use hyper::StatusCode;
use hyper::header::IF_MATCH;
use servicebus_topology::atom::{self, Content};

use super::describe::version;
use super::problem::Named;
use super::route::Addressee;
use super::rules::check_rule;
use super::{ApiRequest, ApiResult, Problem};
use crate::description::{Setting, Settings};
use crate::entities::address::{check_name, key_of, path_of};
use crate::entities::namespace::{Entity, Kind};
use crate::entities::{EntityId, Maker};
use crate::server::Server;

const EXISTS: &str = "SubCode=40900. Conflict. You're requesting an operation that isn't allowed \
    in the resource's current state. An entity of that name exists.";

impl Server {
    pub(super) fn put(&mut self, call: &ApiRequest) -> ApiResult {
        let content =
            atom::read_entry(&call.body).map_err(|error| Problem::invalid(error.to_string()))?;
        let is_update = call.is_update();
        let mut response = match (&call.target, content) {
            (Addressee::Rule(name, rule_name), Content::Rule(mut rule)) => {
                rule.name.clone_from(rule_name);
                self.put_rule(call, name, rule)
            }
            // Go sends a rule that has no name of its own to the list.
            (Addressee::Rules(name), Content::Rule(rule)) if !is_update => {
                self.put_rule(call, name, rule)
            }
            (_, content) if is_update => self.update_entity(call, content),
            (_, content) => self.create_entity(call, content),
        }?;
        if !is_update {
            *response.status_mut() = StatusCode::CREATED;
        }
        Ok(response)
    }

    pub(super) fn delete(&mut self, call: &ApiRequest) -> Result<(), Problem> {
        let id = match &call.target {
            Addressee::Entity(path) => (self.find_queue_or_topic(path)).ok_or_else(|| {
                Problem::not_found("No service is hosted at the specified address.")
            })?,
            Addressee::Subscription(name) => {
                self.find_subscription(name).ok_or_else(|| Named(name, None).missing())?
            }
            Addressee::Rule(name, rule) => return self.delete_rule(name, rule),
            _ => return Err(Problem::wrong_method()),
        };
        check_version(call, self.namespace.get(id)?)?;
        Ok(self.remove_entity(id)?)
    }

    fn find_queue_or_topic(&self, path: &str) -> Option<EntityId> {
        let id = self.namespace.find(path).ok()?;
        self.namespace.get(id).ok()?.parent.is_none().then_some(id)
    }

    fn create_entity(&mut self, call: &ApiRequest, mut content: Content) -> ApiResult {
        match &call.target {
            Addressee::Entity(path) if self.find_queue_or_topic(path).is_some() => {
                return Err(Problem::new(StatusCode::CONFLICT, EXISTS));
            }
            Addressee::Subscription(name) if self.find_subscription(name).is_some() => {
                return Err(Named(name, None).exists());
            }
            Addressee::Entity(path) => {
                check_name("entity", path, true).map_err(Problem::bad_name)?
            }
            Addressee::Subscription(name) => {
                check_name("subscription", &name.name, false).map_err(Problem::bad_name)?;
            }
            _ => {}
        }
        let settings = settings_of(call, &mut content)?;
        self.prepare(settings, &Settings::default())?;
        // It is kept for show, as Azure keeps it, but the entity can't be made with it.
        let idle_target = settings.forward_to.take_if(|_| settings.requires_session);
        let id = match (&call.target, content) {
            (Addressee::Entity(path), Content::Queue(mut queue)) => {
                queue.name.clone_from(path);
                self.namespace.add_queue(queue, Maker::Client)?
            }
            (Addressee::Entity(path), Content::Topic(mut topic)) => {
                topic.name.clone_from(path);
                self.namespace.add_topic(topic, Maker::Client)?
            }
            (Addressee::Subscription(name), Content::Subscription(mut subscription)) => {
                subscription.name.clone_from(&name.name);
                subscription.rules.iter().try_for_each(check_rule)?;
                let topic =
                    self.find_topic(&name.topic).ok_or_else(|| Named(name, None).missing())?;
                self.namespace.add_subscription(topic, subscription, Maker::Client)?
            }
            _ => return Err(mismatch()),
        };
        let options = &mut self.namespace.get_mut(id)?.store.options;
        options.forward_to = options.forward_to.take().or(idle_target);
        self.entity_entry(call, id).ok_or_else(mismatch)
    }

    fn update_entity(&mut self, call: &ApiRequest, mut content: Content) -> ApiResult {
        let id = match &call.target {
            Addressee::Entity(path) => self.find_queue_or_topic(path).ok_or_else(|| {
                Problem::not_found("SubCode=40400. Not Found. The Operation doesn't exist.")
            })?,
            Addressee::Subscription(name) => {
                self.find_subscription(name).ok_or_else(|| Named(name, None).missing())?
            }
            _ => return Err(mismatch()),
        };
        let entity = self.namespace.get(id)?;
        check_version(call, entity)?;
        let kind = match (&entity.kind, &content) {
            (Kind::Queue, Content::Queue(_)) => "Queue",
            (Kind::Topic { .. }, Content::Topic(_)) => "Topic",
            (Kind::Subscription { .. }, Content::Subscription(_)) => "Subscription",
            _ => return Err(mismatch()),
        };
        let mut settings = std::mem::take(settings_of(call, &mut content)?);
        let (old, shown) = (&entity.store.options, self.shown_settings(call, entity));
        check_fixed(kind, old, &settings)?;
        // The SDKs send back all that they read, and these are not shown as they are stored.
        for setting in [Setting::MaxSizeInMegabytes, Setting::MaxMessageSizeInKilobytes] {
            if settings.get(setting) == atom::as_written(shown.get(setting)) {
                settings.set(setting, old.get(setting));
            }
        }
        self.prepare(&mut settings, &shown)?;
        self.namespace.change_settings(id, settings)?;
        self.detach_unusable_links();
        self.entity_entry(call, id).ok_or_else(mismatch)
    }

    /// Checks the forwarding that `settings` add to the `old` ones, and readies them to be stored.
    fn prepare(&self, settings: &mut Settings, old: &Settings) -> Result<(), Problem> {
        let targets = [
            (&settings.forward_to, &old.forward_to),
            (&settings.forward_dead_letters_to, &old.forward_dead_letters_to),
        ];
        let [forward_to, dead_letters_to] = targets.map(|(new, old)| {
            let key = |target: &String| key_of(&path_of(target));
            new.as_ref().filter(|new| old.as_ref().map(key) != Some(key(new)))
        });
        // Azure ignores the element where Python's and Go's SDKs put it, so it refuses nothing.
        if forward_to.is_some()
            && settings.requires_session
            && !settings.is_misplaced(Setting::ForwardTo)
        {
            return Err(Problem::invalid(
                "An entity that requires sessions cannot forward its messages.",
            ));
        }
        forward_to
            .iter()
            .chain(&dead_letters_to)
            .try_for_each(|target| self.check_target(target))?;

        settings.max_message_size.take_if(|size| *size == self.settings.max_message_size as u64);
        settings.drop_unknown();
        Ok(())
    }

    fn check_target(&self, target: &str) -> Result<(), Problem> {
        if !target.contains("://") {
            return Err(Problem::invalid("Absolute URI must be provided."));
        }
        match self.namespace.takes_forwards(target) {
            true => Ok(()),
            false => Err(Problem::new(
                StatusCode::BAD_REQUEST,
                format!(
                    "SubCode=40400. The auto forwarding destination entity does not exist: '{target}'."
                ),
            )),
        }
    }
}

fn mismatch() -> Problem {
    Problem::invalid("The description in the body is not of the kind that the path names.")
}

fn settings_of<'a>(
    call: &ApiRequest,
    content: &'a mut Content,
) -> Result<&'a mut Settings, Problem> {
    match (&call.target, content) {
        (Addressee::Entity(_), Content::Queue(queue)) => Ok(&mut queue.settings),
        (Addressee::Entity(_), Content::Topic(topic)) => Ok(&mut topic.settings),
        (Addressee::Subscription(_), Content::Subscription(subscription)) => {
            Ok(&mut subscription.settings)
        }
        _ => Err(mismatch()),
    }
}

fn check_fixed(kind: &str, old: &Settings, new: &Settings) -> Result<(), Problem> {
    let mut fixed = old.named().chain(new.named()).filter(|setting| setting.is_fixed());
    match fixed.find(|&setting| old.get(setting) != new.get(setting)) {
        None => Ok(()),
        Some(Setting::EnablePartitioning) => {
            Err(Problem::invalid(format!("Partitioning cannot be changed for {kind}.")))
        }
        Some(setting) => Err(Problem::invalid(format!(
            "The value for the {setting} property of an existing {kind} cannot be changed."
        ))),
    }
}

fn check_version(call: &ApiRequest, entity: &Entity) -> Result<(), Problem> {
    let wanted = call.headers.get(IF_MATCH).map_or(Ok("*"), |wanted| wanted.to_str());
    let current = version(entity).to_string();
    match wanted.is_ok_and(|wanted| ["*", &current].contains(&wanted.trim_matches('"'))) {
        true => Ok(()),
        false => Err(Problem::new(
            StatusCode::PRECONDITION_FAILED,
            "The entity has changed since the version in If-Match.",
        )),
    }
}
