//! What a request's path and query name, in each of the spellings that the SDKs use.

use percent_encoding::percent_decode_str;

use super::Problem;

const MAX_PAGE_SIZE: usize = 100;
const DEFAULT_API_VERSION: &str = "2024-05";

/// A subscription, by the names of its topic and itself.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SubscriptionName {
    pub topic: String,
    pub name: String,
}

impl SubscriptionName {
    pub fn path(&self) -> String {
        format!("{}/Subscriptions/{}", self.topic, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Addressee {
    Health,
    Namespace,
    Queues,
    Topics,
    /// A queue or topic, or a path that could name nothing else.
    Entity(String),
    Subscriptions {
        topic: String,
    },
    Subscription(SubscriptionName),
    Rules(SubscriptionName),
    Rule(SubscriptionName, String),
}

impl Addressee {
    /// Reads a path that has been percent-decoded, and has no slash at either end.
    pub fn parse(path: &str) -> Self {
        let is = |segment: &str, word: &str| segment.eq_ignore_ascii_case(word);
        let segments: Vec<&str> = path.split('/').collect();
        let subscriptions = (1..segments.len()).find(|&at| is(segments[at], "subscriptions"));
        let Some(at) = subscriptions else {
            return match segments[..] {
                [word] if is(word, "$namespaceinfo") => Self::Namespace,
                [word, kind] if is(word, "$resources") && is(kind, "queues") => Self::Queues,
                [word, kind] if is(word, "$resources") && is(kind, "topics") => Self::Topics,
                _ => Self::Entity(path.to_owned()),
            };
        };
        let topic = segments[..at].join("/");
        let named = |name: &str| SubscriptionName { topic: topic.clone(), name: name.to_owned() };
        match segments[at + 1..] {
            [] => Self::Subscriptions { topic },
            [name] => Self::Subscription(named(name)),
            [name, word] if is(word, "rules") => Self::Rules(named(name)),
            [name, word, rule] if is(word, "rules") => Self::Rule(named(name), rule.to_owned()),
            _ => Self::Entity(path.to_owned()),
        }
    }

    /// The queue, topic or subscription that a request for this concerns, if any.
    pub fn entity_path(&self) -> String {
        match self {
            Self::Health | Self::Namespace | Self::Queues | Self::Topics => String::new(),
            Self::Entity(path) | Self::Subscriptions { topic: path } => path.clone(),
            Self::Subscription(name) | Self::Rules(name) | Self::Rule(name, _) => name.path(),
        }
    }
}

/// The parameters that the broker acts on. It ignores all others.
pub(super) struct Query {
    pub skip: usize,
    pub top: usize,
    /// Of the form `2021-05`, so that versions compare as text and need no escaping.
    pub api_version: String,
}

impl Query {
    pub fn parse(query: &str) -> Result<Self, Problem> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let parameter = |name: &str| {
            let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
            pairs.find_map(|(key, value)| {
                decode(key).eq_ignore_ascii_case(name).then(|| decode(value))
            })
        };
        let count = |name: &str, default: usize| {
            parameter(&format!("${name}")).map_or(Ok(default), |text| {
                let problem = format!("Parameter '{name}' should be non-negative integer.");
                text.parse().map_err(|_| Problem::invalid(problem))
            })
        };
        let api_version = parameter("api-version").unwrap_or(DEFAULT_API_VERSION.into());
        if !api_version.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(Problem::invalid("The api-version has to be of the form 2021-05."));
        }
        Ok(Self {
            skip: count("skip", 0)?,
            top: count("top", MAX_PAGE_SIZE)?.min(MAX_PAGE_SIZE),
            api_version: api_version.into_owned(),
        })
    }
}
