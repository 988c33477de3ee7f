//! The settings of an entity, and the record of which ones were named.

use percent_encoding::percent_decode_str;
use std::fmt;
use std::time::Duration;

use super::AccessKey;

/// The value of any setting, for code that treats them all alike.
#[derive(Clone, Debug, PartialEq)]
pub enum SettingValue {
    /// On or off.
    Flag(bool),
    /// A number of times.
    Count(u32),
    /// A number of bytes.
    Size(u64),
    /// A number of bytes. `None` leaves it to the namespace.
    SizeIfSet(Option<u64>),
    /// A length of time.
    Span(Duration),
    /// A length of time. `None` is "never".
    Limit(Option<Duration>),
    /// A text, if there is one.
    Text(Option<String>),
    /// An entity's status.
    Status(Status),
    /// An entity's keys.
    Keys(Vec<AccessKey>),
}

/// An element of a description that this version does not know, kept to be written back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UnknownElement {
    /// The known element before it. Azure ignores an element that is out of order.
    pub after: Option<&'static str>,
    pub xml: String,
}

macro_rules! settings {
    ($($(#[$doc:meta])* $setting:ident $field:ident: $type:ty = $kind:ident($default:expr),)*) => {
        /// The settings of a queue, topic or subscription. One that was not named, or does not
        /// apply to that kind of entity, has its default.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$doc])* pub $field: $type,)*
            pub(crate) unknown: Vec<UnknownElement>,
            pub(crate) misplaced: Vec<Setting>,
            named: u32,
        }

        /// Names one of an entity's [`Settings`], as Azure does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Setting {
            $($(#[$doc])* $setting,)*
        }

        impl Setting {
            const ALL: &[Self] = &[$(Self::$setting,)*];

            /// Azure's name for it, such as `LockDuration`.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$setting => stringify!($setting),)*
                }
            }
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* unknown: Vec::new(), misplaced: Vec::new(), named: 0 }
            }
        }

        #[doc(hidden)]
        impl Settings {
            pub fn get(&self, setting: Setting) -> SettingValue {
                match setting {
                    $(Setting::$setting => SettingValue::$kind(self.$field.clone()),)*
                }
            }

            /// Sets and names `setting`. The value has to be of the kind that `get` gives for it.
            pub fn set(&mut self, setting: Setting, value: SettingValue) {
                match (setting, value) {
                    $((Setting::$setting, SettingValue::$kind(value)) => self.$field = value,)*
                    _ => return,
                }
                self.named |= setting.bit();
            }
        }
    };
}

settings! {
    /// How long a message or session lock lasts.
    LockDuration lock_duration: Duration = Span(Duration::from_secs(60)),
    /// How many deliveries a message gets before it is dead-lettered.
    MaxDeliveryCount max_delivery_count: u32 = Count(10),
    /// Whether messages belong to sessions.
    RequiresSession requires_session: bool = Flag(false),
    /// The longest that a message lives, if there is a limit.
    DefaultMessageTimeToLive time_to_live: Option<Duration> = Limit(None),
    /// Whether an expired message is dead-lettered, and not dropped.
    DeadLetteringOnMessageExpiration dead_letter_on_expiration: bool = Flag(false),
    /// Whether a message on which a rule fails is dead-lettered, and not dropped.
    DeadLetteringOnFilterEvaluationExceptions dead_letter_on_rule_failure: bool = Flag(true),
    /// Whether a message with an id that was seen before is dropped.
    RequiresDuplicateDetection detects_duplicates: bool = Flag(false),
    /// How long an id is remembered for that.
    DuplicateDetectionHistoryTimeWindow duplicate_window: Duration = Span(Duration::from_secs(600)),
    /// How many bytes of messages it holds at most.
    MaxSizeInMegabytes max_size: u64 = Size(5 << 30),
    /// The largest message in bytes, where the entity has a limit of its own.
    MaxMessageSizeInKilobytes max_message_size: Option<u64> = SizeIfSet(None),
    /// The queue or topic that messages are passed on to: its name, or its URL as it was written.
    ForwardTo forward_to: Option<String> = Text(None),
    /// The queue or topic that dead letters are passed on to, in the same form.
    ForwardDeadLetteredMessagesTo forward_dead_letters_to: Option<String> = Text(None),
    /// How long it may go unused before it is deleted, if there is a limit.
    AutoDeleteOnIdle auto_delete_on_idle: Option<Duration> = Limit(None),
    /// Whether its messages are spread over partitions.
    EnablePartitioning partitioned: bool = Flag(false),
    /// Whether it takes sends and receives.
    Status status: Status = Status(Status::Active),
    /// Any text of its owner's.
    UserMetadata user_metadata: Option<String> = Text(None),
    /// The shared access keys that are good for this entity alone.
    AuthorizationRules keys: Vec<AccessKey> = Keys(Vec::new()),
    /// Whether the service may batch its own writes to storage.
    EnableBatchedOperations batched_operations: bool = Flag(true),
    /// Whether the service may hold messages in memory before it stores them.
    EnableExpress express: bool = Flag(false),
    /// Whether a topic passes messages to its subscriptions in order.
    SupportOrdering supports_ordering: bool = Flag(true),
    /// A setting of older versions of the service, which is kept as it is.
    IsAnonymousAccessible anonymous_access: bool = Flag(false),
    /// A setting of older versions of the service, which is kept as it is.
    FilteringMessagesBeforePublishing filters_before_publishing: bool = Flag(false),
    /// A setting of older versions of the service, which is kept as it is.
    EnableSubscriptionPartitioning partitions_subscriptions: bool = Flag(false),
    /// Whether a subscription belongs to one JMS client.
    IsClientAffine client_affine: bool = Flag(false),
}

impl Setting {
    fn bit(self) -> u32 {
        1 << self as u32
    }

    /// Whether it is fixed when the entity is created.
    pub fn is_fixed(self) -> bool {
        matches!(
            self,
            Self::RequiresSession | Self::RequiresDuplicateDetection | Self::EnablePartitioning
        )
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Settings {
    /// Azure's defaults, which differ from the embedded broker's in the size.
    pub(crate) fn of_azure() -> Self {
        Self { max_size: 1 << 30, ..Self::default() }
    }

    /// Whether `setting` was given a value, by a method of the description or by the service.
    pub fn is_named(&self, setting: Setting) -> bool {
        self.named & setting.bit() != 0
    }

    /// Whether its XML came after an element that it should precede, so that Azure would ignore it.
    pub fn is_misplaced(&self, setting: Setting) -> bool {
        self.misplaced.contains(&setting)
    }

    /// Drops what was read and is not known to this version. Otherwise that is written back.
    pub fn drop_unknown(&mut self) {
        self.unknown.clear();
    }

    /// Every setting that was given a value.
    pub fn named(&self) -> impl Iterator<Item = Setting> {
        Setting::ALL.iter().copied().filter(|&setting| self.is_named(setting))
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
    /// The service is making it. Only the service sets this status and those below.
    Creating,
    /// The service is removing it.
    Deleting,
    /// The service is renaming it.
    Renaming,
    /// The service is bringing it back to an earlier state.
    Restoring,
    /// The service can't tell.
    Unknown,
}

impl Status {
    /// Whether a client may give an entity this status.
    pub fn can_be_set(self) -> bool {
        matches!(self, Self::Active | Self::Disabled | Self::SendDisabled | Self::ReceiveDisabled)
    }

    /// Whether the entity can be sent to.
    pub fn takes_sends(self) -> bool {
        matches!(self, Self::Active | Self::ReceiveDisabled)
    }

    /// Whether the entity can be received from.
    pub fn takes_receives(self) -> bool {
        matches!(self, Self::Active | Self::SendDisabled)
    }
}

/// The queue or topic in a forwarding setting, which is a name or a URL.
pub fn target_name(target: &str) -> String {
    match target.split_once("://").map(|(_, rest)| rest.split_once('/').unwrap_or_default().1) {
        Some(path) => percent_decode_str(path.trim_matches('/')).decode_utf8_lossy().into_owned(),
        None => target.trim_matches('/').to_owned(),
    }
}
