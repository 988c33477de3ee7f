//! Descriptions of a subscription's rules.

use servicebus_message::{Value, codec};

use crate::entities::content::slot;

/// A filter that selects a topic's messages for a subscription, with an optional action.
///
/// ```
/// use servicebus_broker::{CorrelationFilter, Rule};
///
/// let large = Rule::sql("large", "total > 1000 AND region IN ('eu', 'uk')")
///     .action("SET priority = 'high'");
/// let refunds = Rule::correlation("refunds", CorrelationFilter::new().subject("refund"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(crate) name: String,
    pub(crate) filter: Filter,
    pub(crate) action: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Filter {
    Sql(String),
    Correlation(Box<CorrelationFilter>),
}

impl Rule {
    /// Selects the messages for which a SQL expression is true.
    pub fn sql(name: impl Into<String>, expression: impl Into<String>) -> Self {
        Self { name: name.into(), filter: Filter::Sql(expression.into()), action: None }
    }

    /// Selects the messages that have all of a filter's values.
    pub fn correlation(name: impl Into<String>, filter: CorrelationFilter) -> Self {
        Self { name: name.into(), filter: Filter::Correlation(Box::new(filter)), action: None }
    }

    /// Changes the subscription's copy with `SET` and `REMOVE` statements.
    pub fn action(mut self, statements: impl Into<String>) -> Self {
        self.action = Some(statements.into());
        self
    }
}

/// Values that a message's properties have to equal.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CorrelationFilter {
    /// In the order of [`CORRELATED`].
    pub(crate) system: [Option<String>; 8],
    /// Names with encoded values.
    pub(crate) properties: Vec<(String, Vec<u8>)>,
}

/// A system property that filters can name.
pub(crate) struct Correlated {
    /// Its name in SQL and in `Config.json`.
    pub name: &'static str,
    /// Its key in an `add-rule` request.
    pub key: &'static str,
    pub slot: usize,
}

macro_rules! correlated {
    ($($position:literal $setter:ident $name:literal $key:literal $slot:ident,)*) => {
        /// In the order in which `enumerate-rules` lists them.
        pub(crate) const CORRELATED: [Correlated; 8] =
            [$(Correlated { name: $name, key: $key, slot: slot::$slot },)*];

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
    0 correlation_id "CorrelationId" "correlation-id" CORRELATION_ID,
    1 message_id "MessageId" "message-id" MESSAGE_ID,
    2 to "To" "to" TO,
    3 reply_to "ReplyTo" "reply-to" REPLY_TO,
    4 subject "Label" "label" SUBJECT,
    5 session_id "SessionId" "session-id" SESSION_ID,
    6 reply_to_session_id "ReplyToSessionId" "reply-to-session-id" REPLY_TO_SESSION_ID,
    7 content_type "ContentType" "content-type" CONTENT_TYPE,
}

impl CorrelationFilter {
    /// A filter with no values yet. It needs at least one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The application property `name` has to be this.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        let mut bytes = Vec::new();
        codec::encode(&value.into(), &mut bytes);
        self.properties.push((name.into(), bytes));
        self
    }
}
