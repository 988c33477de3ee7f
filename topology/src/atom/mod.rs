//! The Atom XML of the administration API, both ways, for the client and the broker alike.
//!
//! Reading goes by namespace and not by prefix, and takes elements in any order. Writing keeps
//! Azure's order, since Azure silently ignores an element that is out of place.

mod content;
mod entity;
mod incoming;
mod outgoing;
mod reader;
mod rule;
mod text;
mod writer;

use crate::Tier;
use servicebus_message::{Error, ErrorKind};

pub use content::Content;
pub use entity::{Kind, as_written};
pub use incoming::{Document, read, read_entry, read_error};
pub use outgoing::{
    Author, Entry, write_entry, write_error, write_feed, write_not_found, write_request,
};
pub use reader::{MAX_DEPTH, MAX_ELEMENTS, MAX_SIZE};

/// The content type of an entry.
pub const ENTRY_TYPE: &str = "application/atom+xml;type=entry;charset=utf-8";
/// The content type of a feed.
pub const FEED_TYPE: &str = "application/atom+xml;type=feed;charset=utf-8";
/// The content type of an error.
pub const ERROR_TYPE: &str = "application/xml; charset=utf-8";
/// The title of the empty feed that Azure gives, with status 200, for a missing queue or topic.
const NOT_FOUND_TITLE: &str = "Publicly Listed Services";

const ATOM: &str = "http://www.w3.org/2005/Atom";
const CONNECT: &str = "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect";
const INSTANCE: &str = "http://www.w3.org/2001/XMLSchema-instance";
const TIERS: [(Tier, &str); 3] =
    [(Tier::Basic, "Basic"), (Tier::Standard, "Standard"), (Tier::Premium, "Premium")];

fn invalid(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidEncoding, format!("the XML is invalid: {problem}"))
}

/// A duration as the service writes it, such as `PT30S`. The longest stands for "never".
pub fn write_duration(duration: std::time::Duration) -> String {
    text::Text::write(&duration)
}
