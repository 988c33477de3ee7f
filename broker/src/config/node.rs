//! JSON values that know their line and their member's name, and read as .NET would bind them.

use std::fmt::Display;
use std::time::Duration;

use jsonc_parser::ast::Value as Json;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use servicebus_message::Value;

use crate::clock::parse_duration;
use crate::error::Error;

const MAX_TYPO_DISTANCE: usize = 2;

pub(super) struct JsonDocument<'a> {
    text: &'a str,
    value: Option<Json<'a>>,
}

impl<'a> JsonDocument<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
        let parsed = parse_to_ast(text, &CollectOptions::default(), &options).map_err(|error| {
            let (line, column) = (error.line_display(), error.column_display());
            Error::config(format!("line {line}, column {column}: {}", error.kind()))
        })?;
        let value = parsed.value;
        Ok(Self { text, value })
    }

    pub fn root(&self) -> JsonNode<'_> {
        JsonNode { text: self.text, path: String::new(), offset: 0, value: self.value.as_ref() }
    }
}

pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    text.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1
}

/// A member or an element. One that is missing or null has no value.
pub(super) struct JsonNode<'a> {
    text: &'a str,
    path: String,
    offset: usize,
    value: Option<&'a Json<'a>>,
}

impl<'a> JsonNode<'a> {
    pub fn error(&self, problem: impl Display) -> Error {
        let line = line_at(self.text.as_bytes(), self.offset);
        let path = self.path.strip_prefix('.').unwrap_or("the configuration");
        Error::config(format!("line {line}: {path}: {problem}"))
    }

    fn child(&self, step: impl Display, value: Option<&'a Json<'a>>) -> Self {
        Self {
            text: self.text,
            path: format!("{}{step}", self.path),
            offset: value.map_or(self.offset, |value| value.range().start),
            value: value.filter(|value| value.as_null_keyword().is_none()),
        }
    }

    pub fn required(&self) -> Result<&Self, Error> {
        self.value.map(|_| self).ok_or_else(|| self.error("is missing"))
    }

    pub fn or<T>(&self, default: T, read: fn(&Self) -> Result<T, Error>) -> Result<T, Error> {
        self.value.map_or(Ok(default), |_| read(self))
    }

    pub fn items(&self) -> Result<Vec<Self>, Error> {
        let elements = match self.value {
            None => &[][..],
            Some(Json::Array(array)) => &array.elements,
            Some(_) => return Err(self.error("has to be an array")),
        };
        let item = |(index, value)| self.child(format_args!("[{index}]"), Some(value));
        Ok(elements.iter().enumerate().map(item).collect())
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Self)>, Error> {
        let members = match self.value {
            None => &[][..],
            Some(Json::Object(object)) => &object.properties,
            Some(_) => return Err(self.error("has to be an object")),
        };
        let named = members.iter().map(|member| (member.name.as_str(), &member.value));
        let entry = |(name, value)| (name, self.child(format_args!(".{name}"), Some(value)));
        Ok(named.map(entry).collect())
    }

    pub fn members<const N: usize>(&self, names: [&str; N]) -> Result<[Self; N], Error> {
        self.required()?.members_if_any(names)
    }

    /// Names match in any case. One that is nearly right is an error, and any other is passed over,
    /// since files carry options of Azure's that mean nothing here.
    pub fn members_if_any<const N: usize>(&self, names: [&str; N]) -> Result<[Self; N], Error> {
        let mut found = names.map(|name| self.child(format_args!(".{name}"), None));
        for (name, member) in self.entries()? {
            let distances = names.map(|known| distance(known, name));
            match (0..N).min_by_key(|&index| distances[index]) {
                Some(index) if distances[index] == 0 => match found[index].value {
                    Some(_) => return Err(member.error("is given twice")),
                    None => found[index] = member,
                },
                Some(index)
                    if distances[index] <= MAX_TYPO_DISTANCE.min(names[index].len() / 4) =>
                {
                    return Err(member.error(format!("is unknown; did you mean {}?", names[index])));
                }
                _ if name.starts_with(['$', '_', '/']) => {}
                _ => tracing::warn!(member = &member.path[1..], "the broker ignores an option"),
            }
        }
        Ok(found)
    }

    pub fn text(&self) -> Result<&'a str, Error> {
        let text = self.required()?.value.and_then(Json::as_string_lit);
        text.map(|text| &*text.value).ok_or_else(|| self.error("has to be a string"))
    }

    /// The emulator's own sample writes an empty string for "none".
    pub fn text_if_any(&self) -> Result<Option<&'a str>, Error> {
        Ok(Some(self.or("", Self::text)?).filter(|text| !text.trim().is_empty()))
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        let value = match self.value {
            Some(Json::BooleanLit(literal)) => Some(literal.value),
            Some(Json::StringLit(text)) => text.value.to_ascii_lowercase().parse().ok(),
            _ => None,
        };
        value.ok_or_else(|| self.error("has to be true or false"))
    }

    pub fn count(&self) -> Result<u32, Error> {
        let count = match self.value {
            Some(Json::NumberLit(number)) => number.value.trim_end_matches(".0").parse().ok(),
            Some(Json::StringLit(text)) => text.value.parse().ok(),
            _ => None,
        };
        let count = count.filter(|&count| count > 0);
        count.ok_or_else(|| self.error("has to be a whole number, 1 or more"))
    }

    pub fn duration(&self) -> Result<Duration, Error> {
        let duration = self.text().ok().and_then(parse_duration);
        duration.ok_or_else(|| self.error("has to be a duration above zero, such as \"PT30S\""))
    }

    pub fn scalar(&self) -> Result<Value, Error> {
        let value = match self.value {
            Some(Json::StringLit(text)) => Some(Value::from(&*text.value)),
            Some(Json::BooleanLit(literal)) => Some(literal.value.into()),
            Some(Json::NumberLit(number)) => {
                let integer = number.value.parse().ok().map(Value::I64);
                integer.or_else(|| number.value.parse().ok().map(Value::F64))
            }
            _ => None,
        };
        value.ok_or_else(|| self.error("has to be a string, a number, true or false"))
    }
}

fn distance(known: &str, name: &str) -> usize {
    match known.len().abs_diff(name.len()) <= MAX_TYPO_DISTANCE {
        true => strsim::osa_distance(&known.to_ascii_lowercase(), &name.to_ascii_lowercase()),
        false => usize::MAX,
    }
}
