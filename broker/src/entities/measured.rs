//! What Azure does otherwise than the broker would. It holds only under a tier, since nearly all of
//! it rests on what one other project says that it measured.

use std::collections::HashMap;

use servicebus_amqp_proto::codec::{Item, Writer, encoded};

use super::EntityId;
use super::address::{owner_of, path_of};
use super::content::Content;
use super::namespace::Namespace;
use super::stored::{State, StoredMessage};
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};

const SIGNATURE_GRACE: Millis = 300_000;

impl Namespace {
    /// How long a shared access signature is still taken after it has expired.
    pub fn signature_grace(&self) -> Millis {
        self.tier.map_or(0, |_| SIGNATURE_GRACE)
    }

    /// Refuses a token for a missing queue or topic. A missing subscription is found out later.
    pub fn check_audience(&self, audience: &str) -> Result<(), Refusal> {
        match owner_of(audience) {
            owner if self.tier.is_none() || owner.is_empty() => Ok(()),
            owner => self.find(owner).map(drop),
        }
    }

    /// Gives a sent message in the form that it is stored in, or refuses it.
    pub(super) fn screen(&self, mut content: Content) -> Result<Content, Refusal> {
        let lives_no_time = content.time_to_live.take_if(|lifetime| *lifetime == 0).is_some();
        if self.tier.is_none() {
            return Ok(content);
        }
        if lives_no_time {
            let text = "The time to live has to be more than zero.";
            return Err(Condition::ArgumentOutOfRange.because(text));
        }
        let properties = content.application_properties();
        // Microsoft's reference for .NET calls this a bug of the service.
        if let Some((name, _)) = properties.entries().find(|(_, value)| value.as_binary().is_some())
        {
            return Err(Condition::MessageSizeExceeded.because(format!(
                "The property '{}' is binary, which Service Bus refuses as too large. Send it as \
                 base64 text.",
                name.as_str().unwrap_or_default()
            )));
        }
        if let Some(merged) = merge_spellings(properties) {
            content.application_properties = merged.into();
        }
        Ok(content)
    }

    /// Refuses to cancel what is not scheduled. Azure minds only if it never was, which the broker
    /// can no longer tell of a message that has left.
    pub fn check_cancellation(&self, id: EntityId, number: i64) -> Result<(), Refusal> {
        let entity = self.get(id)?;
        let message = entity.store.get(number);
        let may_have_been = message.map_or_else(
            || entity.numbering.has_issued(number),
            |message| message.content.scheduled_at.is_some(),
        );
        let condition = match self.tier {
            _ if message.is_some_and(StoredMessage::is_scheduled) => return Ok(()),
            Some(_) if may_have_been => return Ok(()),
            Some(_) => Condition::NotAllowed,
            None => Condition::MessageNotFound,
        };
        let text = format!("There is no scheduled message with sequence number {number}.");
        Err(condition.because(text))
    }

    /// Ends a peek before the first scheduled message, unless it begins with one.
    pub fn cut_peek(&self, found: &mut Vec<StoredMessage>) {
        if let (Some(_), Some(end @ 1..)) =
            (self.tier, found.iter().position(StoredMessage::is_scheduled))
        {
            found.truncate(end);
        }
    }

    /// Makes a scheduled message available. Azure goes on showing it as scheduled.
    pub(super) fn activate(&self, message: &mut StoredMessage) {
        message.state = State::Available;
        message.looks_scheduled = self.tier.is_some();
    }

    /// Whether messages leave for this target. Azure keeps them back while it is deleted.
    pub(super) fn forwards_to(&self, target: &str) -> bool {
        self.tier.is_none() || self.find(&path_of(target)).is_ok()
    }

    /// Forwards the messages that were kept back for a target which now exists again.
    pub(super) fn resume_forwarding(&mut self) {
        if self.tier.is_none() {
            return;
        }
        let sources = self.entities.iter().filter(|(_, entity)| {
            entity.store.counts.available > 0 && entity.store.forward_target().is_some()
        });
        for id in sources.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.forward_available(id);
        }
    }
}

/// Makes one of the properties whose names differ only in case, with the first spelling and the last
/// value. None if there are no such.
fn merge_spellings(properties: Item<'_>) -> Option<Vec<u8>> {
    let (mut merged, mut places) = (Vec::<[Item; 2]>::new(), HashMap::new());
    for (name, value) in properties.entries() {
        let place = *places.entry(name.as_str()?.to_lowercase()).or_insert(merged.len());
        match merged.get_mut(place) {
            Some([_, earlier]) => *earlier = value,
            None => merged.push([name, value]),
        }
    }
    let entries =
        |map: &mut Writer| merged.iter().flatten().for_each(|item| _ = map.raw(item.raw()));
    (merged.len() < properties.entries().count()).then(|| encoded(|writer| _ = writer.map(entries)))
}
