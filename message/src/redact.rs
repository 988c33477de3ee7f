//! Keeping keys and bodies out of text. Every [`Error`] is worded through here.

use std::ops::Range;

use serde::de::Error as _;

use crate::{Error, ErrorKind};

const QUOTES: [char; 3] = ['"', '\'', '\\'];
/// How far past `://` a password is looked for.
const LONGEST_LOGIN: usize = 512;
/// What serde calls the values of JSON.
const JSON_TYPES: [&str; 8] =
    ["string", "integer", "floating point", "boolean", "null", "sequence", "map", "character"];

/// `text` without the key or signature of any connection string in it, or the password of any URL.
pub fn redacted(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some(secret) = first_secret(rest) {
        shown.extend([&rest[..secret.start], "***"]);
        rest = &rest[secret.end..];
    }
    shown + rest
}

/// Whether `text` has a place for a secret, be it redacted or not.
pub(crate) fn holds_secret(text: &str) -> bool {
    first_secret(text).is_some()
}

/// [`redacted`], which keeps the string if there is nothing to hide.
pub(crate) fn without_secrets(text: String) -> String {
    if holds_secret(&text) { redacted(&text) } else { text }
}

fn first_secret(text: &str) -> Option<Range<usize>> {
    text.match_indices(['=', ':']).find_map(|(at, sign)| {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let secret = if sign == "=" { value_of(before, after) } else { password_in(after) }?;
        Some(at + 1 + secret.start..at + 1 + secret.end)
    })
}

/// The secret that `after` begins with, if `before` ends in the name of one.
fn value_of(before: &str, after: &str) -> Option<Range<usize>> {
    let before = before.trim_end().as_bytes();
    let is = |name: &str| {
        before[before.len().saturating_sub(name.len())..].eq_ignore_ascii_case(name.as_bytes())
    };
    // A whole signature has a blank in it.
    let ends: &[char] = match () {
        () if is("SharedAccessKey") => &[';', '"', '\'', '\n', ' '],
        () if is("SharedAccessSignature") => &[';', '"', '\'', '\n'],
        () if is("&sig") || is(" sig") => &[';', '"', '\'', '\n', ' ', '&'],
        () => return None,
    };
    let value = after.trim_start().trim_start_matches(QUOTES);
    Some(0..after.len() - value.len() + value.find(ends).unwrap_or(value.len()))
}

/// The password in what follows a URL's scheme. Advice that spells out a URL's form has none.
fn password_in(after: &str) -> Option<Range<usize>> {
    let near = &after[..after.floor_char_boundary(LONGEST_LOGIN)];
    let url = near.strip_prefix("//")?.split([' ', '\n', '"']).next()?;
    let login = &url[..url.rfind('@')?];
    let start = login.find(':').filter(|_| !login.ends_with("user:password"))? + 1;
    Some(2 + start..2 + login.len())
}

/// Says where `what` differs from the JSON that was expected, and quotes none of it.
///
/// The source is a `serde_json::Error` with the same line and column, since whoever prints a chain of
/// causes would print the values in the original.
pub fn invalid_json(what: &str, mut error: serde_json::Error) -> Error {
    if error.is_data() {
        let place = format!(" at line {} column {}", error.line(), error.column());
        let text = error.to_string();
        let fault = text.strip_suffix(&place);
        let place = fault.map_or("", |_| &place);
        error = serde_json::Error::custom(without_values(fault.unwrap_or(&text)) + place);
    }
    Error::new(ErrorKind::InvalidBody, format!("{what} is not the JSON expected: {error}"))
        .with_source(error)
}

/// Keeps only the parts of serde's own wordings that come from the expected type. Any other wording is
/// a type's own, and may quote anything.
fn without_values(fault: &str) -> String {
    let starts = |starts: &[&'static str]| starts.iter().copied().find(|it| fault.starts_with(it));
    // A quoted value may hold these words too, but it stands before the real ones.
    let expected = match fault.rfind(", expected ") {
        Some(at) if !fault.ends_with("no variants") && !fault.ends_with("no fields") => {
            &fault[at..]
        }
        _ => "",
    };
    if let Some(start) = starts(&["invalid type: ", "invalid value: "]) {
        let found = JSON_TYPES.into_iter().find(|it| fault[start.len()..].starts_with(it));
        format!("{start}{}{expected}", found.unwrap_or("something else"))
    } else if let Some(start) = starts(&["invalid length", "unknown variant", "unknown field"]) {
        format!("{start}{expected}")
    } else if starts(&["missing field `", "duplicate field `", "data did not match any"]).is_some()
    {
        fault.to_owned()
    } else {
        "a value that its type refuses".to_owned()
    }
}
