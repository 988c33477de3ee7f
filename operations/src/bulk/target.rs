//! The one check before an original is removed: will the target keep its copy?
//!
//! Rules, forwarding and expiry are read from the [`Route`]. Duplicate detection needs no check of
//! its own, since each copy has a new id.

use std::time::Duration;

use humantime::format_duration;
use servicebus_message::copies;
use servicebus_processor::admin::{Filter, Rule};
use servicebus_processor::{Entity, Error, ErrorKind, ReceivedMessage, Sender, ServiceBusClient};

use super::job::{Action, Job};
use crate::route::{End, Route, in_time};
use crate::send;
use crate::text::{cannot, explained};

/// The longest that the Basic tier keeps a message. A life this long is as good as any.
const LONG_LIFE: Duration = Duration::from_secs(14 * 24 * 3600);

pub struct Target {
    pub sender: Sender,
    pub route: Result<Route, Error>,
    source: Entity,
    /// Whether they go back to the queue that they were sent to, which kept them then.
    is_home: bool,
    /// Whether they are dead letters that lose their time to live.
    is_timeless: bool,
    /// Whether they would outlast their time to live at the source, as dead letters.
    outlast_expiry: bool,
}

/// Why a copy should not be made.
pub enum Objection {
    /// It may be lost. Saving its original makes up for that.
    Loss(String),
    /// Nothing makes up for it.
    Harm(String),
}

impl Target {
    pub async fn open(client: &ServiceBusClient, job: &Job, to: Entity) -> Result<Self, Error> {
        let (sender, source) = (client.sender(&to), &job.source);
        send::open(&sender).await?;
        let route = match Route::read(client, to.name()).await {
            Err(error) if error.kind() == ErrorKind::EntityNotFound => {
                return Err(cannot(format_args!("send to {to}"), &error));
            }
            route => route,
        };
        let is_home = source.subscription_name().is_none()
            && source.name().eq_ignore_ascii_case(to.name())
            && !source.is_transfer_dead_letter_queue();
        let is_timeless =
            source.is_dead_letter_queue() && matches!(job.action, Action::Move { .. });
        let outlast_expiry =
            is_timeless || !is_home && route.is_ok() && keeps_expired(client, source).await;
        Ok(Self { sender, route, source: source.clone(), is_home, is_timeless, outlast_expiry })
    }

    pub fn objection_to(&self, original: &ReceivedMessage) -> Option<Objection> {
        let name = self.sender.entity().name();
        let mut passed = copies::subscriptions_passed(original, &self.source);
        if let Some(harm) = passed.find_map(|own| self.second_delivery(original, &own)) {
            return Some(Objection::Harm(harm));
        }
        let route = match &self.route {
            Ok(route) => route,
            Err(_) if self.is_home => return None,
            Err(error) => {
                let cause = explained(error);
                let text = format!("cannot tell if {name} would keep the copies ({cause})");
                return Some(Objection::Loss(text));
            }
        };
        let mut expiry = None;
        for end in route.ends.iter().filter(|end| end.conditions.is_empty()) {
            expiry = Some((end, self.early_expiry(original, end)?));
        }
        Some(Objection::Loss(match expiry {
            Some((end, life)) => {
                format!("{} would drop a copy that waits for {}", end.entity, format_duration(life))
            }
            None if route.ends.is_empty() && route.unread == 0 => format!(
                "{name} would drop every copy: it is or forwards to a topic in which no enabled \
                 subscription has a rule that can match, or it forwards in a circle"
            ),
            None => {
                let mut rules: Vec<_> =
                    route.ends.iter().flat_map(|it| it.conditions.clone()).collect();
                rules.dedup();
                rules.extend(unread(route).map(|more| format!("and those of {more}")));
                format!(
                    "{name} drops a copy that none of these rules selects: {}",
                    rules.join(", ")
                )
            }
        }))
    }

    /// After how long `end` would delete the copy, if the original would still be there by then.
    fn early_expiry(&self, original: &ReceivedMessage, end: &End) -> Option<Duration> {
        let own = original.full_life().filter(|_| !self.is_timeless).unwrap_or(Duration::MAX);
        let expiry = (!end.settings.dead_letter_on_expiration).then(|| own.min(end.time_to_live));
        let life = expiry.into_iter().chain(end.settings.auto_delete_on_idle).min()?;
        let owed = if self.outlast_expiry { LONG_LIFE } else { own.min(LONG_LIFE) };
        let is_at_home =
            self.is_home && end.entity.path().eq_ignore_ascii_case(self.sender.entity().name());
        (life < owed && !is_at_home).then_some(life)
    }

    /// A subscription's message that goes through its own topic again reaches the others twice.
    fn second_delivery(&self, original: &ReceivedMessage, own: &Entity) -> Option<String> {
        let is_own_topic = |entity: &Entity| entity.name().eq_ignore_ascii_case(own.name());
        let others = match &self.route {
            Ok(route) => {
                let is_rival = |(entity, rules): &&(Entity, Vec<Rule>)| {
                    is_own_topic(entity)
                        && !entity.path().eq_ignore_ascii_case(&own.path())
                        && rules.iter().any(|rule| may_match(rule, original))
                };
                let rival = route.subscriptions.iter().find(is_rival).map(|it| it.0.path());
                rival.or_else(|| unread(route).filter(|_| is_own_topic(self.sender.entity())))?
            }
            Err(error) if is_own_topic(self.sender.entity()) => {
                format!("other subscriptions, whose rules can't be read ({}),", explained(error))
            }
            Err(_) => return None,
        };
        Some(format!(
            "{others} may get these messages a second time; \
             send them to a queue, such as the retry queue of {own}"
        ))
    }
}

fn unread(route: &Route) -> Option<String> {
    (route.unread > 0).then(|| format!("{} more subscriptions", route.unread))
}

/// Whether `source` dead-letters what expires. If that can't be read, it may.
async fn keeps_expired(client: &ServiceBusClient, source: &Entity) -> bool {
    let admin = client.admin();
    let reading = async {
        Ok(match source.subscription_name() {
            Some(name) => admin.subscription(source.name(), name).await?.map(|it| it.settings),
            None => admin.queue(source.name()).await?.map(|it| it.settings),
        })
    };
    in_time(reading).await.ok().flatten().is_none_or(|it| it.dead_letter_on_expiration)
}

/// False only where a correlation filter plainly wants another subject or text. SQL is not evaluated.
fn may_match(rule: &Rule, message: &ReceivedMessage) -> bool {
    let Filter::Correlation(filter) = &rule.filter else {
        return true;
    };
    let is =
        |has: Option<&str>, wanted: &str| has.is_some_and(|it| it.eq_ignore_ascii_case(wanted));
    let system = filter.system_properties().all(|(name, wanted)| match name {
        "CorrelationId" => is(message.correlation_id(), wanted),
        "To" => is(message.to(), wanted),
        "ReplyTo" => is(message.reply_to(), wanted),
        "Label" => is(message.subject(), wanted),
        "SessionId" => is(message.session_id(), wanted),
        "ContentType" => is(message.content_type(), wanted),
        _ => true,
    });
    system
        && filter.properties.iter().all(|wanted| {
            let mut named = message.properties().iter();
            named.any(|(name, has)| {
                let texts = has.as_str().zip(wanted.value.as_str());
                name.eq_ignore_ascii_case(&wanted.name)
                    && texts.is_none_or(|(has, wanted)| is(Some(has), wanted))
            })
        })
}
