//! Descriptions of queues, topics and subscriptions.

use std::time::Duration;

use crate::rule::Rule;

/// The options of any entity. Each public description sets those that apply to it.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub lock_duration: Duration,
    pub max_delivery_count: u32,
    pub requires_session: bool,
    pub time_to_live: Option<Duration>,
    pub dead_letter_on_expiration: bool,
    pub duplicate_window: Option<Duration>,
    pub max_size: u64,
    pub forward_to: Option<String>,
    pub forward_dead_letters_to: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            lock_duration: Duration::from_secs(60),
            max_delivery_count: 10,
            requires_session: false,
            time_to_live: None,
            dead_letter_on_expiration: false,
            duplicate_window: None,
            max_size: 5 << 30,
            forward_to: None,
            forward_dead_letters_to: None,
        }
    }
}

/// The description of a queue. A name alone converts into one with Azure's defaults.
///
/// ```
/// use std::time::Duration;
/// use servicebus_broker::Queue;
///
/// let orders = Queue::new("orders")
///     .lock_duration(Duration::from_millis(500))
///     .max_delivery_count(3);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Queue {
    pub(crate) name: String,
    pub(crate) options: Options,
}

/// The description of a topic and its subscriptions.
///
/// ```
/// use servicebus_broker::{Rule, Subscription, Topic};
///
/// let events = Topic::new("events")
///     .subscription("audit")
///     .subscription(Subscription::new("large").rule(Rule::sql("large", "total > 1000")));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Topic {
    pub(crate) name: String,
    pub(crate) options: Options,
    pub(crate) subscriptions: Vec<Subscription>,
}

/// The description of a subscription. Without rules it takes every message of its topic.
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription {
    pub(crate) name: String,
    pub(crate) options: Options,
    pub(crate) rules: Vec<Rule>,
}

macro_rules! common_options {
    ($description:ident $(, $list:ident)?) => {
        impl $description {
            /// A description with Azure's defaults.
            pub fn new(name: impl Into<String>) -> Self {
                Self {
                    name: name.into(),
                    options: Options::default(),
                    $($list: Vec::new(),)?
                }
            }

            /// The longest that a message lives, whatever its sender asks. Default: no limit.
            pub fn time_to_live(mut self, time_to_live: Duration) -> Self {
                self.options.time_to_live = Some(time_to_live);
                self
            }
        }

        impl From<&str> for $description {
            fn from(name: &str) -> Self {
                Self::new(name)
            }
        }

        impl From<String> for $description {
            fn from(name: String) -> Self {
                Self::new(name)
            }
        }
    };
}

macro_rules! sending_options {
    ($description:ident) => {
        impl $description {
            /// Silently drops a message whose id was seen within `window`. Default: off.
            pub fn duplicate_detection(mut self, window: Duration) -> Self {
                self.options.duplicate_window = Some(window);
                self
            }

            /// Refuses sends while it holds this many bytes of messages, those of its subscriptions
            /// and dead-letter queues included. Default: 5 GiB.
            pub fn max_size(mut self, bytes: u64) -> Self {
                self.options.max_size = bytes;
                self
            }
        }
    };
}

macro_rules! receiving_options {
    ($description:ident) => {
        impl $description {
            /// How long a message or session lock lasts, from 1 ms up. Default: 1 minute.
            pub fn lock_duration(mut self, duration: Duration) -> Self {
                self.options.lock_duration = duration;
                self
            }

            /// How many deliveries a message gets before it is dead-lettered. Default: 10.
            pub fn max_delivery_count(mut self, count: u32) -> Self {
                self.options.max_delivery_count = count;
                self
            }

            /// Messages need a session id, and receivers have to accept a session.
            pub fn requires_session(mut self) -> Self {
                self.options.requires_session = true;
                self
            }

            /// Dead-letters a message that outlives its time to live, instead of dropping it.
            pub fn dead_letter_on_expiration(mut self) -> Self {
                self.options.dead_letter_on_expiration = true;
                self
            }

            /// Passes every message on to another queue or topic.
            pub fn forward_to(mut self, entity: impl Into<String>) -> Self {
                self.options.forward_to = Some(entity.into());
                self
            }

            /// Passes every dead letter on to another queue or topic.
            pub fn forward_dead_letters_to(mut self, entity: impl Into<String>) -> Self {
                self.options.forward_dead_letters_to = Some(entity.into());
                self
            }
        }
    };
}

common_options!(Queue);
common_options!(Topic, subscriptions);
common_options!(Subscription, rules);
sending_options!(Queue);
sending_options!(Topic);
receiving_options!(Queue);
receiving_options!(Subscription);

impl Topic {
    /// Adds a subscription.
    pub fn subscription(mut self, subscription: impl Into<Subscription>) -> Self {
        self.subscriptions.push(subscription.into());
        self
    }
}

impl Subscription {
    /// Adds a rule, in place of the `$Default` rule that matches everything.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }
}

/// Whether an entity takes sends and receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It takes both.
    #[default]
    Active,
    /// It takes neither.
    Disabled,
    /// It can only be received from.
    SendDisabled,
    /// It can only be sent to.
    ReceiveDisabled,
}

impl Status {
    pub(crate) fn takes_sends(self) -> bool {
        matches!(self, Self::Active | Self::ReceiveDisabled)
    }

    pub(crate) fn takes_receives(self) -> bool {
        matches!(self, Self::Active | Self::SendDisabled)
    }
}
