//! What Service Bus would refuse, refused here with a better error.

use super::Message;
use crate::{Body, Error, ErrorKind, Value, codec::MAX_DEPTH};

const MAX_ID_CHARS: usize = 128;

impl Message {
    /// Refuses what no entity would take: an id of more than 128 characters, a partition key that
    /// is not the session id, a property that is a list, a map or an array, or values nested too deep.
    pub fn check_limits(&self) -> Result<(), Error> {
        match self.first_fault() {
            Some(fault) => Err(Error::new(ErrorKind::InvalidArgument, fault)),
            None => Ok(()),
        }
    }

    fn first_fault(&self) -> Option<String> {
        let ids = [
            ("message id", self.message_id()),
            ("session id", self.session_id()),
            ("reply-to session id", self.reply_to_session_id()),
            ("partition key", self.partition_key()),
        ];
        for (what, id) in ids {
            if id.is_some_and(|id| id.chars().count() > MAX_ID_CHARS) {
                return Some(format!("the {what} is longer than {MAX_ID_CHARS} characters"));
            }
        }
        if let (Some(session), Some(key)) = (self.session_id(), self.partition_key())
            && session != key
        {
            return Some(format!("the partition key {key:?} is not the session id {session:?}"));
        }
        if let Some((name, _)) = self.properties.iter().find(|(_, value)| !is_simple(value)) {
            return Some(format!("the property {name:?} is a list, a map or an array"));
        }
        // A section's descriptor takes one level, and its map or list another.
        let fits_a_section = |value| fits(value, MAX_DEPTH - 2);
        let body_fits = match &self.body {
            Body::Data(_) => true,
            Body::Value(value) => fits(value, MAX_DEPTH - 1),
            Body::Sequence(lists) => lists.iter().flatten().all(fits_a_section),
        };
        let mut named = self.properties.iter().chain(self.annotations.iter());
        let all_fit = body_fits && named.all(|(_, value)| fits_a_section(value));
        (!all_fit).then(|| format!("the message nests values more than {MAX_DEPTH} deep"))
    }
}

pub(super) fn is_simple(value: &Value) -> bool {
    !matches!(value, Value::List(_) | Value::Map(_) | Value::Array(_))
}

fn fits(value: &Value, levels: usize) -> bool {
    let inner = |value| levels > 0 && fits(value, levels - 1);
    match value {
        Value::List(values) | Value::Array(values) => values.iter().all(inner),
        Value::Map(entries) => entries.iter().all(|(key, value)| inner(key) && inner(value)),
        Value::Described(descriptor, value) => inner(descriptor) && inner(value),
        Value::DateTimeOffset(_) | Value::TimeSpan(_) | Value::Uri(_) => levels > 0,
        _ => true,
    }
}
