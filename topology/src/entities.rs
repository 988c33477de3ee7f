//! Descriptions of queues, topics and subscriptions.

use std::time::Duration;

use super::SettingValue::{Count, Flag, Keys, Limit, Size, SizeIfSet, Span, Text};
use super::{AccessKey, Rule, Runtime, Setting, SettingValue, Settings, Status};

/// The description of a queue. A name alone converts into one with Azure's defaults.
///
/// ```
/// # use std::time::Duration;
/// # use servicebus_topology::Queue;
/// let orders = Queue::new("orders").lock_duration(Duration::from_secs(30)).max_delivery_count(3);
/// assert_eq!(orders.settings().max_delivery_count, 3);
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Queue {
    /// Its name.
    pub name: String,
    // Hidden, since a value that is assigned here is not named, and an update would pass it over.
    #[doc(hidden)]
    pub settings: Settings,
    /// Its counts and times, if this description was read from the service.
    pub runtime: Option<Runtime>,
}

/// The description of a topic and its subscriptions.
///
/// ```
/// # use servicebus_topology::{Rule, Subscription, Topic};
/// let events = Topic::new("events")
///     .subscription("audit")
///     .subscription(Subscription::new("large").rule(Rule::sql("large", "total > 1000")));
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    #[doc(hidden)]
    pub settings: Settings,
    /// Its counts and times, if this description was read from the service.
    pub runtime: Option<Runtime>,
    /// Those that were added to it. A topic that was read from the service has none.
    pub subscriptions: Vec<Subscription>,
}

/// The description of a subscription. Without rules it takes every message of its topic.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Subscription {
    /// Its name.
    pub name: String,
    #[doc(hidden)]
    pub settings: Settings,
    /// Its counts and times, if this description was read from the service.
    pub runtime: Option<Runtime>,
    /// Those that were added to it. A subscription that was read from the service has none.
    pub rules: Vec<Rule>,
}

/// A queue or a topic. The two share one set of names, and each converts into this.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Description {
    /// A queue.
    Queue(Queue),
    /// A topic, with any subscriptions that it names.
    Topic(Topic),
}

impl From<Queue> for Description {
    fn from(queue: Queue) -> Self {
        Self::Queue(queue)
    }
}

impl From<Topic> for Description {
    fn from(topic: Topic) -> Self {
        Self::Topic(topic)
    }
}

macro_rules! common_settings {
    ($description:ident $(, $list:ident)?) => {
        impl $description {
            /// A description that names no setting, so that each has its default.
            pub fn new(name: impl Into<String>) -> Self {
                Self {
                    name: name.into(),
                    settings: Settings::default(),
                    runtime: None,
                    $($list: Vec::new(),)?
                }
            }

            /// Its name.
            pub fn name(&self) -> &str {
                &self.name
            }

            /// Its settings.
            pub fn settings(&self) -> &Settings {
                &self.settings
            }

            /// Its counts and times, if this description was read from the service.
            pub fn runtime(&self) -> Option<&Runtime> {
                self.runtime.as_ref()
            }

            /// The longest that a message lives, whatever its sender asks. Default: no limit.
            pub fn time_to_live(self, time_to_live: Duration) -> Self {
                self.with(Setting::DefaultMessageTimeToLive, Limit(Some(time_to_live)))
            }

            /// Deletes the entity and its messages once it is unused for this long. Default: never.
            ///
            /// Azure takes 5 minutes or more.
            pub fn auto_delete_on_idle(self, idle: Duration) -> Self {
                self.with(Setting::AutoDeleteOnIdle, Limit(Some(idle)))
            }

            /// Whether it takes sends and receives. Default: both.
            pub fn status(self, status: Status) -> Self {
                self.with(Setting::Status, SettingValue::Status(status))
            }

            /// Any text, up to 1,024 characters on Azure.
            pub fn user_metadata(self, text: impl Into<String>) -> Self {
                self.with(Setting::UserMetadata, Text(Some(text.into())))
            }

            /// Whether the service may batch its own writes to storage. Default: yes.
            pub fn batched_operations(self, enabled: bool) -> Self {
                self.with(Setting::EnableBatchedOperations, Flag(enabled))
            }

            /// Names a setting with Azure's default, so that an update turns it off or puts it back.
            pub fn reset(self, setting: Setting) -> Self {
                self.with(setting, Settings::of_azure().get(setting))
            }

            fn with(mut self, setting: Setting, value: SettingValue) -> Self {
                self.settings.set(setting, value);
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

macro_rules! sending_settings {
    ($description:ident) => {
        impl $description {
            /// Silently drops a message whose id was seen within `window`. Default: off.
            ///
            /// The window can be changed later, but detection can't be turned on or off.
            pub fn duplicate_detection(self, window: Duration) -> Self {
                self.with(Setting::RequiresDuplicateDetection, Flag(true))
                    .with(Setting::DuplicateDetectionHistoryTimeWindow, Span(window))
            }

            /// Refuses sends while it holds this many bytes of messages, those of its subscriptions
            /// and dead-letter queues included.
            ///
            /// Azure takes whole GiB, and its default is 1. The embedded broker's is 5 GiB.
            pub fn max_size(self, bytes: u64) -> Self {
                self.with(Setting::MaxSizeInMegabytes, Size(bytes))
            }

            /// The largest message, in bytes. Azure takes this only on the Premium tier.
            ///
            /// Its default is 256 KiB, and in Premium 1 MiB, which can be raised to 100 MiB.
            pub fn max_message_size(self, bytes: u64) -> Self {
                self.with(Setting::MaxMessageSizeInKilobytes, SizeIfSet(Some(bytes)))
            }

            /// Spreads its messages over 16 partitions, and keeps their order only within each.
            /// It can't be changed later.
            ///
            /// The Standard tier then reports 16 times the `max_size`. In Premium, the whole
            /// namespace is partitioned or not.
            ///
            /// The embedded broker numbers its partitions from 1. A key has the same one in every
            /// run, though not the one that it has on Azure. A batch without keys goes to one
            /// partition, a message with only a via partition key has that as its key, and a
            /// transaction that sends via the entity without one is refused.
            pub fn partitioned(self) -> Self {
                self.with(Setting::EnablePartitioning, Flag(true))
            }

            /// Lets the service hold messages in memory before it stores them, so that a crash may
            /// lose them. Default: off.
            pub fn express(self) -> Self {
                self.with(Setting::EnableExpress, Flag(true))
            }

            /// Adds a key that is good for this entity alone, in place of any of that name.
            ///
            /// Azure takes 12 for an entity.
            pub fn key(self, key: AccessKey) -> Self {
                let mut keys = self.settings.keys.clone();
                keys.retain(|other| other.name != key.name);
                keys.push(key);
                self.with(Setting::AuthorizationRules, Keys(keys))
            }
        }
    };
}

macro_rules! receiving_settings {
    ($description:ident) => {
        impl $description {
            /// How long a message or session lock lasts. Default: 1 minute.
            ///
            /// Azure takes 5 seconds to 5 minutes, and the embedded broker anything from 1 ms up.
            pub fn lock_duration(self, duration: Duration) -> Self {
                self.with(Setting::LockDuration, Span(duration))
            }

            /// How many deliveries a message gets before it is dead-lettered. Default: 10.
            pub fn max_delivery_count(self, count: u32) -> Self {
                self.with(Setting::MaxDeliveryCount, Count(count))
            }

            /// Messages need a session id, and receivers have to accept a session. It can't be
            /// changed later.
            pub fn requires_session(self) -> Self {
                self.with(Setting::RequiresSession, Flag(true))
            }

            /// Dead-letters a message that outlives its time to live, instead of dropping it.
            pub fn dead_letter_on_expiration(self) -> Self {
                self.with(Setting::DeadLetteringOnMessageExpiration, Flag(true))
            }

            /// Passes every message on to another queue or topic.
            pub fn forward_to(self, entity: impl Into<String>) -> Self {
                self.with(Setting::ForwardTo, Text(Some(entity.into())))
            }

            /// Passes every dead letter on to another queue or topic.
            pub fn forward_dead_letters_to(self, entity: impl Into<String>) -> Self {
                self.with(Setting::ForwardDeadLetteredMessagesTo, Text(Some(entity.into())))
            }
        }
    };
}

common_settings!(Queue);
common_settings!(Topic, subscriptions);
common_settings!(Subscription, rules);
sending_settings!(Queue);
sending_settings!(Topic);
receiving_settings!(Queue);
receiving_settings!(Subscription);

impl Topic {
    /// Adds a subscription.
    pub fn subscription(mut self, subscription: impl Into<Subscription>) -> Self {
        self.subscriptions.push(subscription.into());
        self
    }

    /// Whether messages reach the subscriptions in order. Default: yes, unless it is partitioned.
    pub fn support_ordering(self, ordered: bool) -> Self {
        self.with(Setting::SupportOrdering, Flag(ordered))
    }
}

impl Subscription {
    /// Adds a rule, in place of the `$Default` rule that matches everything.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Drops a message on which a rule fails, instead of dead-lettering it.
    pub fn drop_on_rule_failure(self) -> Self {
        self.with(Setting::DeadLetteringOnFilterEvaluationExceptions, Flag(false))
    }
}
