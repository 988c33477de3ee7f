//! Descriptions of a subscription's rules.

use std::time::SystemTime;

use servicebus_message::Value;

/// The rule that a subscription gets when it is created with none. It takes every message.
pub const DEFAULT_RULE: &str = "$Default";

/// A filter that selects a topic's messages for a subscription, with an optional action.
///
/// ```
/// # use servicebus_topology::{CorrelationFilter, Rule};
/// let large = Rule::sql("large", "total > @limit AND region IN ('eu', 'uk')")
///     .parameter("@limit", 1000)
///     .action("SET priority = 'high'");
/// let refunds = Rule::correlation("refunds", CorrelationFilter::new().subject("refund"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Rule {
    /// Its name, which is unique in its subscription whatever the case.
    pub name: String,
    /// Which messages it selects.
    pub filter: Filter,
    /// How it changes the subscription's copy.
    pub action: Option<Sql>,
    /// When the service stored it.
    pub created_at: Option<SystemTime>,
}

/// Which messages a [`Rule`] selects.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Filter {
    /// All of them.
    True,
    /// None.
    False,
    /// Those for which an expression is true.
    Sql(Sql),
    /// Those that have certain values.
    Correlation(Box<CorrelationFilter>),
}

/// The text of a filter or an action, with the values of its parameters.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sql {
    /// The expression or the statements.
    pub text: String,
    /// Each name begins with `@`.
    pub parameters: Vec<Binding>,
}

/// A name with a value: a parameter of SQL text, or a property that a filter wants.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Binding {
    /// The name.
    pub name: String,
    /// The value.
    pub value: Value,
    /// The XML type and text that the value was read from. They say more than the value does,
    /// such as that a time has no zone, and SDKs expect them back unchanged.
    #[cfg_attr(not(feature = "atom"), expect(dead_code))]
    pub(crate) spelling: Option<(String, String)>,
}

impl Rule {
    /// A rule with any filter, such as that of another rule, and no action.
    pub fn new(name: impl Into<String>, filter: Filter) -> Self {
        Self { name: name.into(), filter, action: None, created_at: None }
    }

    /// Selects every message.
    pub fn all(name: impl Into<String>) -> Self {
        Self::new(name, Filter::True)
    }

    /// Selects no message. As a subscription's only rule, it keeps the subscription empty.
    pub fn none(name: impl Into<String>) -> Self {
        Self::new(name, Filter::False)
    }

    /// Selects the messages for which a SQL expression is true.
    ///
    /// The grammar is Microsoft's, and this is how the embedded broker runs it.
    ///
    /// | SQL | Forms |
    /// |---|---|
    /// | Logic | `AND`, `OR`, `NOT`, from left to right and no further than is needed |
    /// | Tests | `=`, `<>`, `!=`, `<`, `<=`, `>`, `>=`, `IS [NOT] NULL`, `[NOT] IN`, `[NOT] LIKE` with `ESCAPE`, `EXISTS(p)` |
    /// | Values | `'text'`, 64-bit integers, doubles, `TRUE`, `FALSE`, `NULL`, `+ - * / %`, `newid()`, `property(x)`, `p(x)` |
    /// | Parameters | `@name`, the only way to write a time or a time span. One that has no value, or is not used, is refused |
    /// | Names | `name`, `user.name`, `sys.Label`, `[a b]`, `"a b"`, in any case |
    /// | System properties to read and set | `MessageId`, `CorrelationId`, `To`, `ReplyTo`, `Label`, `SessionId`, `ReplyToSessionId`, `ContentType`, `PartitionKey`, `TimeToLive`, `ScheduledEnqueueTimeUtc` |
    /// | To read | `SequenceNumber`, `EnqueuedSequenceNumber`, `EnqueuedTimeUtc`, `ExpiresAtUtc`, `DeliveryCount`, `Size`, `ViaPartitionKey`, `DeadLetterSource` |
    /// | Always null here | `LockToken`, `LockedUntilUtc`, `State`, `ForcePersistence` |
    /// | Limits | 1,024 characters, nested 32 deep; 32 statements |
    ///
    /// Azure refuses `sys.Subject`, `a.b`, a bare `urgent` or `TRUE` as a condition, `.5`, `1.`,
    /// `a + 1 IS NULL`, and commas between statements. So does the broker when a client sends them.
    /// In its builder and in `Config.json` they run, with a warning.
    ///
    /// The results below rest on the measurements that the project gkinsman/AlmostServiceBus
    /// published for a Standard namespace, which have not been repeated here.
    ///
    /// | Case | Result |
    /// |---|---|
    /// | A user property is missing | Unknown, and so is every test of it but `IS NULL` and `EXISTS` |
    /// | A system property is not set, or a property is null | Null, which equals only null |
    /// | Two texts | Equal or not, case included. `<` and `>` fail |
    /// | A text against a number, a boolean or a time | It fails |
    /// | A text against a Guid | The text is read as a Guid, or else it fails |
    /// | `LIKE` on any value, or `+` with a text | The value becomes text: `True`, `1.5` |
    /// | Numbers of different types | They compare. An integer overflow or division by zero fails |
    /// | Times and time spans | They compare, add and subtract |
    ///
    /// | Where the broker differs | Azure | The broker |
    /// |---|---|---|
    /// | A decimal against a double; a `ulong` against a signed integer | Fails | They compare |
    /// | `%` in a pattern meets a line break | No match | A match |
    /// | `property('sys.Label')` | A user property of that name | The system property |
    /// | The source of a failed rule's dead letter | `FilteringEngine` | None |
    pub fn sql(name: impl Into<String>, expression: impl Into<String>) -> Self {
        Self::new(name, Filter::Sql(Sql::new(expression)))
    }

    /// Selects the messages that have all of a filter's values.
    pub fn correlation(name: impl Into<String>, filter: CorrelationFilter) -> Self {
        Self::new(name, Filter::Correlation(Box::new(filter)))
    }

    /// Changes the subscription's copy with `SET` and `REMOVE` statements.
    ///
    /// They are separated by `;`, and run in order. The copy gains the property `RuleName`. `SET`
    /// converts to the type that the property has, and a time to live can be set from text such as
    /// `'3.00:00:00'`, up to the topic's. Setting the scheduled time does not hold the copy back.
    /// If a statement fails, the copy is dead-lettered with what the earlier ones did.
    ///
    /// | Where the broker differs | Azure | The broker |
    /// |---|---|---|
    /// | `SET` of an id, `To` or `ReplyTo` that the sender set | No effect on the delivered copy | It is set |
    /// | `SET sys.To = NULL` | No effect | It is cleared |
    /// | `REMOVE sys.To` | Fails on each message | The rule is refused |
    pub fn action(mut self, statements: impl Into<String>) -> Self {
        self.action = Some(Sql::new(statements));
        self
    }

    /// Gives a value to `@name` in the SQL text before this call: the action if there is one by
    /// now, and else the filter. A value that comes from outside belongs here, not in the text.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        let name = name.into();
        let name = if name.starts_with('@') { name } else { format!("@{name}") };
        if let (Some(sql), _) | (None, Filter::Sql(sql)) = (&mut self.action, &mut self.filter) {
            sql.parameters.push(Binding::new(name, value));
        }
        self
    }
}

impl Filter {
    /// How the SDKs spell the filter that matches everything.
    pub const ALWAYS: &str = "1=1";
    /// How they spell the filter that matches nothing.
    pub const NEVER: &str = "1=0";

    /// Whether it is a true or a false filter, in either form.
    pub fn constant(&self) -> Option<bool> {
        match self {
            Self::True => Some(true),
            Self::False => Some(false),
            Self::Sql(sql) if sql.text == Self::ALWAYS => Some(true),
            Self::Sql(sql) if sql.text == Self::NEVER => Some(false),
            _ => None,
        }
    }
}

impl Sql {
    /// A text with no parameters yet.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), parameters: Vec::new() }
    }
}

impl Binding {
    /// Gives `name` this value.
    pub fn new(name: impl Into<String>, value: impl Into<Value>) -> Self {
        Self { name: name.into(), value: value.into(), spelling: None }
    }
}

impl PartialEq for Binding {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.value == other.value
    }
}

/// Values that a message's properties have to equal.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct CorrelationFilter {
    /// In the order of [`CORRELATED`].
    #[doc(hidden)]
    pub system: [Option<String>; 8],
    /// The application properties that it wants.
    pub properties: Vec<Binding>,
}

/// A system property that filters can name.
pub struct Correlated {
    /// Its name in SQL, in XML and in `Config.json`.
    pub name: &'static str,
    /// Its key in an `add-rule` request.
    pub key: &'static str,
    /// Its position in a message's `properties` section.
    pub slot: usize,
}

macro_rules! correlated {
    ($($position:literal $setter:ident $name:literal $key:literal $slot:literal,)*) => {
        /// In the order in which the service lists them.
        pub const CORRELATED: [Correlated; 8] =
            [$(Correlated { name: $name, key: $key, slot: $slot },)*];

        impl CorrelationFilter {
            $(
                #[doc = concat!("The message's `", $name, "` has to be this.")]
                pub fn $setter(mut self, value: impl Into<String>) -> Self {
                    self.system[$position] = Some(value.into());
                    self
                }
            )*
        }
    };
}

correlated! {
    0 correlation_id "CorrelationId" "correlation-id" 5,
    1 message_id "MessageId" "message-id" 0,
    2 to "To" "to" 2,
    3 reply_to "ReplyTo" "reply-to" 4,
    4 subject "Label" "label" 3,
    5 session_id "SessionId" "session-id" 10,
    6 reply_to_session_id "ReplyToSessionId" "reply-to-session-id" 12,
    7 content_type "ContentType" "content-type" 6,
}

impl CorrelationFilter {
    /// A filter with no values yet. It needs at least one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The application property `name` has to be this.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.properties.push(Binding::new(name, value));
        self
    }

    /// The system properties that it wants, under Azure's names, such as `Label` for the subject.
    pub fn system_properties(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let wanted = CORRELATED.iter().zip(&self.system);
        wanted.filter_map(|(property, value)| Some((property.name, value.as_deref()?)))
    }
}
