//! Who may administer: a token with the Manage right, for the path or one above it.

use hyper::StatusCode;
use hyper::header::AUTHORIZATION;

use super::route::Addressee;
use super::{ApiRequest, Problem, Verb};
use crate::server::Server;
use crate::server::auth::Rights;

fn unauthorized(detail: impl Into<String>) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, detail)
}

impl Server {
    pub(super) fn authorize(&self, call: &ApiRequest) -> Result<(), Problem> {
        let header = call.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok());
        // Go and Java send a bearer token without the word.
        let token = match header.unwrap_or_default().split_once(' ') {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("Bearer") => token.trim_start(),
            _ => header.unwrap_or_default(),
        };
        if token.is_empty() {
            return Err(unauthorized("claim is empty or token is invalid."));
        }
        // Any valid key may read the namespace's description.
        let is_open = call.target == Addressee::Namespace;
        let grant = self.check_token(token, (!is_open).then(|| call.audience()).as_deref())?;
        match is_open || grant.rights.allows(Rights::Manage) {
            true => Ok(()),
            false => Err(unauthorized(lacking_right(call))),
        }
    }
}

fn lacking_right(call: &ApiRequest) -> String {
    let operation = match (&call.target, call.verb) {
        (Addressee::Subscriptions { .. }, _) => "EnumerateSubscriptions",
        (Addressee::Subscription(_), Verb::Get) => "GetSubscription",
        (Addressee::Subscription(_), Verb::Put) => "CreateOrUpdateSubscription",
        (Addressee::Subscription(_), Verb::Delete) => "DeleteSubscription",
        (Addressee::Rules(_), Verb::Get) => "EnumerateRules",
        (Addressee::Rule(..), Verb::Get) => "GetRule",
        (Addressee::Rules(_) | Addressee::Rule(..), Verb::Put) => "CreateOrUpdateRule",
        (Addressee::Rules(_) | Addressee::Rule(..), Verb::Delete) => "DeleteRule",
        (_, Verb::Get) => return "Manage,EntityRead claims required for this operation.".into(),
        (_, Verb::Put) => {
            return "Authorization failed for specified action: Manage,EntityWrite.".into();
        }
        (_, Verb::Delete) => {
            return "Authorization failed for specified action: Manage,EntityDelete.".into();
        }
    };
    format!(
        "401 SubCode=40100: Unauthorized : Unauthorized access for '{operation}' operation. \
         The token needs the Manage right."
    )
}
