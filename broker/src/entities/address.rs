//! Entity paths in the spellings that the SDKs use.

use percent_encoding::percent_decode_str;

pub(crate) const DEAD_LETTERS: &str = "/$DeadLetterQueue";
pub(crate) const TRANSFER_DEAD_LETTERS: &str = "/$Transfer/$DeadLetterQueue";
const MANAGEMENT: &str = "/$management";

/// The path in a link address or token audience, without scheme, host, query or outer slashes.
pub(crate) fn path_of(address: &str) -> String {
    let path = match address.split_once("://") {
        Some((_, rest)) => rest.split_once('/').map_or("", |(_, path)| path),
        None => address,
    };
    let path = path.split_once('?').map_or(path, |(path, _)| path);
    let path = percent_decode_str(path).decode_utf8_lossy();
    path.trim_matches('/').to_owned()
}

/// The form in which paths are compared.
pub(crate) fn key_of(path: &str) -> String {
    path.trim_matches('/').to_lowercase()
}

/// The entity that a `$management` path belongs to.
pub(crate) fn managed_entity(path: &str) -> Option<&str> {
    let (entity, node) = path.split_at_checked(path.len().checked_sub(MANAGEMENT.len())?)?;
    node.eq_ignore_ascii_case(MANAGEMENT).then_some(entity)
}

/// The key of the queue or topic that the key `path` names, or that it is a part of.
pub(crate) fn owner_of(path: &str) -> &str {
    let end = ["/subscriptions/", "/$"].into_iter().filter_map(|mark| path.find(mark)).min();
    &path[..end.unwrap_or(path.len())]
}

/// Whether the key `path` is `scope` or lies beneath it.
pub(crate) fn covers(scope: &str, path: &str) -> bool {
    let beneath = |rest: &str| rest.is_empty() || rest.starts_with('/');
    scope.is_empty() || path.strip_prefix(scope).is_some_and(beneath)
}

/// Checks a name by Azure's rules. Only queues and topics are `nested`, with slashes.
pub(crate) fn check_name(kind: &str, name: &str, nested: bool) -> Result<(), String> {
    let (limit, marks) = if nested { (260, "._-/") } else { (50, "._-") };
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    let problem = if name.is_empty() {
        "is empty".to_owned()
    } else if name.len() > limit {
        format!("is longer than {limit} characters")
    } else if let Some(odd) = name.chars().find(|&c| !is_plain(c) && !marks.contains(c)) {
        format!("has {odd:?}, but may have only letters, digits and any of {marks}")
    } else if !name.starts_with(is_plain) || !name.ends_with(is_plain) {
        "has to begin and end with a letter or digit".to_owned()
    } else if key_of(name).contains("/subscriptions/") || name.contains("//") {
        "has an empty or reserved segment".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("the {kind} name {name:?} {problem}"))
}
