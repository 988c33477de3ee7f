use std::fmt;

use crate::redact::{holds_secret, without_secrets};
use crate::{Error, ErrorKind};

const MAX_NAME_CHARS: usize = 260;
const MAX_SUBSCRIPTION_CHARS: usize = 50;
const DEAD_LETTERS: &str = "/$DeadLetterQueue";
const TRANSFER_DEAD_LETTERS: &str = "/$Transfer/$DeadLetterQueue";
const SUBSCRIPTIONS: &str = "/Subscriptions";

/// A queue, a topic, a subscription, or one of their dead-letter queues.
///
/// A string converts into the entity with that [path](Self::path), so a plain name is a queue.
///
/// ```
/// # use servicebus_message::Entity;
/// let entity = Entity::subscription("events", "audit").dead_letter_queue();
/// assert_eq!(entity.path(), "events/Subscriptions/audit/$DeadLetterQueue");
/// assert_eq!(Entity::from("events/subscriptions/audit/$deadletterqueue"), entity);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entity {
    name: String,
    subscription: Option<String>,
    sub_queue: Option<&'static str>,
}

impl Entity {
    /// The queue called `name`.
    pub fn queue(name: impl Into<String>) -> Self {
        // A name goes into logs, spans and metrics, and may be a connection string out of place.
        Self { name: without_secrets(name.into()), subscription: None, sub_queue: None }
    }

    /// The topic called `name`, to send to.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::queue(name)
    }

    /// The subscription `name` of `topic`.
    pub fn subscription(topic: impl Into<String>, name: impl Into<String>) -> Self {
        Self { subscription: Some(without_secrets(name.into())), ..Self::topic(topic) }
    }

    /// The dead-letter queue of this queue or subscription.
    #[must_use]
    pub fn dead_letter_queue(mut self) -> Self {
        self.sub_queue = Some(DEAD_LETTERS);
        self
    }

    /// The queue that holds the messages which this entity could not forward.
    #[must_use]
    pub fn transfer_dead_letter_queue(mut self) -> Self {
        self.sub_queue = Some(TRANSFER_DEAD_LETTERS);
        self
    }

    /// The name of the queue or topic.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the subscription, if this is one or its dead-letter queue.
    pub fn subscription_name(&self) -> Option<&str> {
        self.subscription.as_deref()
    }

    /// Whether this is a dead-letter queue of either kind.
    pub fn is_dead_letter_queue(&self) -> bool {
        self.sub_queue.is_some()
    }

    /// Whether this is the [queue](Self::transfer_dead_letter_queue) for what could not be forwarded.
    pub fn is_transfer_dead_letter_queue(&self) -> bool {
        self.sub_queue == Some(TRANSFER_DEAD_LETTERS)
    }

    /// The queue or subscription whose dead letters this holds, or else this entity itself.
    #[must_use]
    pub fn owner(&self) -> Self {
        Self { sub_queue: None, ..self.clone() }
    }

    /// The entity's address within its namespace.
    pub fn path(&self) -> String {
        self.to_string()
    }

    /// Refuses what cannot be sent to.
    pub fn check_destination(&self) -> Result<(), Error> {
        if self.subscription.is_some() || self.is_dead_letter_queue() {
            let text =
                format!("only a queue or a topic can be sent to, and {:?} is neither", self.path());
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        self.validate()
    }

    /// Refuses a name that no entity can have.
    pub fn validate(&self) -> Result<(), Error> {
        check_name("queue or topic", &self.name, MAX_NAME_CHARS)?;
        match &self.subscription {
            Some(name) => check_name("subscription", name, MAX_SUBSCRIPTION_CHARS),
            None => Ok(()),
        }
    }
}

/// An entity, and the namespace that it is in.
#[derive(Debug)]
pub struct Address {
    /// The namespace's host name.
    pub host: String,
    /// Its port, which tells the brokers of one machine apart.
    pub port: u16,
    /// The entity.
    pub entity: Entity,
}

impl Address {
    /// Whether `destination` is this entity's own queue or topic.
    pub(crate) fn is_reached_by(&self, destination: &Self) -> bool {
        self.port == destination.port
            && self.host.eq_ignore_ascii_case(&destination.host)
            && self.entity.name.eq_ignore_ascii_case(&destination.entity.name)
    }
}

fn check_name(what: &str, name: &str, max_chars: usize) -> Result<(), Error> {
    let fault = if name.trim().is_empty() {
        "is empty".to_owned()
    } else if holds_secret(name) {
        "is a connection string".to_owned()
    } else if name.chars().count() > max_chars {
        format!("is longer than {max_chars} characters")
    } else if name.chars().any(char::is_control) {
        format!("{name:?} holds a control character")
    } else {
        return Ok(());
    };
    let text = format!("the {what} name {fault}");
    Err(Error::new(ErrorKind::InvalidConfiguration, text))
}

fn strip_suffix_of_any_case<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}

impl From<&str> for Entity {
    fn from(path: &str) -> Self {
        let (path, sub_queue) = [TRANSFER_DEAD_LETTERS, DEAD_LETTERS]
            .into_iter()
            .find_map(|end| Some((strip_suffix_of_any_case(path, end)?, Some(end))))
            .unwrap_or((path, None));
        let subscription = path.rsplit_once('/').and_then(|(parent, name)| {
            let topic = strip_suffix_of_any_case(parent, SUBSCRIPTIONS)?;
            Some(Self::subscription(topic, name))
        });
        Self { sub_queue, ..subscription.unwrap_or_else(|| Self::queue(path)) }
    }
}

impl From<String> for Entity {
    fn from(path: String) -> Self {
        path.as_str().into()
    }
}

impl From<&String> for Entity {
    fn from(path: &String) -> Self {
        path.as_str().into()
    }
}

impl From<&Entity> for Entity {
    fn from(entity: &Entity) -> Self {
        entity.clone()
    }
}

impl fmt::Display for Entity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(subscription) = &self.subscription {
            write!(f, "{SUBSCRIPTIONS}/{subscription}")?;
        }
        f.write_str(self.sub_queue.unwrap_or_default())
    }
}
