//! Where a reply may go. The requester chooses `reply_to`, so it is not trusted.

use servicebus_amqp_connection::Endpoint;
use servicebus_message::{Entity, Error, ErrorKind};

/// The entity that `reply_to` names, if it is in `namespace` and one of the `allowed` patterns covers it.
pub(super) fn entity(
    reply_to: Option<&str>,
    namespace: &str,
    allowed: &str,
) -> Result<Entity, Error> {
    let address = reply_to.filter(|to| !to.is_empty()).ok_or_else(|| {
        Error::new(ErrorKind::InvalidArgument, "the message has no `reply_to` to reply to")
    })?;
    let refusal = |fault: &str| {
        let address: String = address.chars().take(300).collect();
        Error::new(ErrorKind::NotAllowed, format!("`reply_to` is {address:?}, which {fault}"))
    };
    let path = path_in(namespace, address).ok_or_else(|| refusal("is not in this namespace"))?;
    let lowercase = path.to_lowercase();
    let covers = |pattern: &str| match pattern.trim() {
        "*" => true,
        exact if !exact.contains('*') => exact.to_lowercase() == lowercase,
        pattern => !may_climb(path) && matches(&pattern.to_lowercase(), &lowercase),
    };
    match allowed.split(',').any(covers) {
        true => Ok(path.into()),
        false => Err(refusal(&format!("{allowed:?} does not allow"))),
    }
}

/// A name as it is, or a URL's path if its host is `namespace`.
fn path_in<'a>(namespace: &str, address: &'a str) -> Option<&'a str> {
    let Some((_, rest)) = address.split_once("://") else {
        return Some(address);
    };
    let path = &rest[rest.find('/')?..];
    let endpoint = Endpoint::parse(address.strip_suffix(path)?).ok()?;
    let path = path.split(['?', '#']).next()?.trim_matches('/');
    (endpoint.host() == namespace).then_some(path)
}

/// A broker that reads an address as a URL would take `replies-a/../payouts` for `payouts`.
fn may_climb(path: &str) -> bool {
    let path = path.to_lowercase().replace("%2e", ".");
    path.contains("..")
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
    let between = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    between.and_then(|rest| parts.try_fold(rest, |rest, it| Some(rest.split_once(it)?.1))).is_some()
}
