//! The errors of the administration API. SDKs and frameworks match on how their texts begin.

use hyper::StatusCode;

use super::NAMESPACE_NAME;
use super::route::SubscriptionName;
use crate::condition::{Condition, Refusal};

const MAX_DETAIL: usize = 2048;

#[derive(Debug)]
pub(crate) struct Problem {
    pub(super) status: StatusCode,
    pub(super) detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        // It may quote the request.
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL));
        Self { status, detail }
    }

    pub fn invalid(detail: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("SubCode=40000. {}", detail.as_ref()))
    }

    pub(super) fn bad_name(cause: String) -> Self {
        Self::invalid(format!("The name is not allowed by Service Bus: {cause}."))
    }

    pub(super) fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub(super) fn wrong_method() -> Self {
        Self::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "This path does not take that method. The embedded broker administers entities over \
             HTTP, and carries messages only over AMQP.",
        )
    }

    /// A fault that claims an entity exists stands for a clash with another change, which passes.
    pub(super) fn injected(refusal: Refusal) -> Self {
        match refusal.condition {
            Condition::EntityAlreadyExists => Self::new(
                StatusCode::CONFLICT,
                "SubCode=40901. Another conflicting operation is in progress.",
            ),
            _ => refusal.into(),
        }
    }
}

impl From<Refusal> for Problem {
    fn from(Refusal { condition, description }: Refusal) -> Self {
        match u16::try_from(condition.status()).map(StatusCode::from_u16) {
            Ok(Ok(StatusCode::BAD_REQUEST)) => Self::invalid(description),
            Ok(Ok(status)) => Self::new(status, description),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, description),
        }
    }
}

/// A subscription or one of its rules, as Azure names it in errors.
pub(super) struct Named<'a>(pub &'a SubscriptionName, pub Option<&'a str>);

impl Named<'_> {
    fn text(&self) -> String {
        let Self(SubscriptionName { topic, name }, rule) = self;
        let rule = rule.map(|rule| format!("|{rule}")).unwrap_or_default();
        format!("{NAMESPACE_NAME}:Topic:{topic}|{name}{rule}")
    }

    pub fn exists(&self) -> Problem {
        let detail = format!("The messaging entity '{}' already exists.", self.text());
        Problem::new(StatusCode::CONFLICT, detail)
    }

    /// For a request that reads it.
    pub fn not_found(&self) -> Problem {
        Problem::not_found(format!("Entity '{}' was not found.", self.text()))
    }

    /// For a request that changes it.
    pub fn missing(&self) -> Problem {
        Refusal::not_found(&self.text()).into()
    }
}
