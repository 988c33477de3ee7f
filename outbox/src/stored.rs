//! How messages and session state are stored. `docs/outbox.md` describes the format.

use bytes::{Buf, BufMut};
use servicebus_message::{Entity, Error, ErrorKind, Message, ReceivedMessage};
use servicebus_processor::{Bytes, unit_of_work::Effects};

const VERSION: u8 = 1;
const KEEPS_STATE: u8 = 0;
const CLEARS_STATE: u8 = 1;
const SETS_STATE: u8 = 2;

/// The most that one commit stores. As hex it is half of PostgreSQL's limit for a statement.
const MAX_BYTES: usize = 256 << 20;

/// Encodes the fields of [`Effects`], or says what a broker would refuse about one of the messages.
pub fn encode(
    sends: &[(Entity, Message)],
    session_state: Option<&Option<Bytes>>,
) -> Result<Vec<u8>, Error> {
    let mut out = vec![VERSION];
    match session_state {
        None => out.put_u8(KEEPS_STATE),
        Some(None) => out.put_u8(CLEARS_STATE),
        Some(Some(state)) => {
            out.put_u8(SETS_STATE);
            put_field(&mut out, state)?;
        }
    }
    for (to, message) in sends {
        put_field(&mut out, to.path().as_bytes())?;
        put_field(&mut out, &message.encode()?)?;
    }
    Ok(out)
}

/// Reads what [`encode`] wrote.
pub fn decode(mut bytes: Bytes) -> Result<Effects, Error> {
    match bytes.try_get_u8().map_err(|_| unreadable("it is empty"))? {
        VERSION => {}
        other => return Err(unreadable(format!("this release does not know format {other}"))),
    }
    let session_state = match bytes.try_get_u8() {
        Ok(KEEPS_STATE) => None,
        Ok(CLEARS_STATE) => Some(None),
        Ok(SETS_STATE) => Some(Some(take_field(&mut bytes)?)),
        _ => return Err(unreadable("it does not say what becomes of the session's state")),
    };
    let mut sends = Vec::new();
    while bytes.has_remaining() {
        let to = take_field(&mut bytes)?;
        let to = str::from_utf8(&to).map_err(|_| unreadable("a destination is not text"))?;
        sends.push((Entity::from(to), message(take_field(&mut bytes)?)?));
    }
    Ok(Effects { sends, session_state })
}

pub(crate) fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let text = format!("one commit can store at most {} MiB of messages", MAX_BYTES >> 20);
    Err(Error::new(ErrorKind::MessageTooLarge, text))
}

fn put_field(out: &mut Vec<u8>, field: &[u8]) -> Result<(), Error> {
    check_size(out.len() + field.len())?;
    out.put_u32(field.len() as u32);
    out.put_slice(field);
    Ok(())
}

fn take_field(bytes: &mut Bytes) -> Result<Bytes, Error> {
    match bytes.try_get_u32() {
        Ok(length) if length as usize <= bytes.len() => Ok(bytes.split_to(length as usize)),
        _ => Err(unreadable("it ends too soon")),
    }
}

fn message(encoded: Bytes) -> Result<Message, Error> {
    let stored = ReceivedMessage::peeked(encoded).map_err(unreadable)?;
    // The conversion makes a copy to forward, which has neither the trace nor an id of its own.
    let mut message = Message::from(&stored).with_message_id(stored.raw_message_id());
    *message.properties_mut() = stored.properties().clone();
    *message.annotations_mut() = stored.annotations().clone();
    Ok(message)
}

pub(crate) fn unreadable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidEncoding, format!("a stored row cannot be read: {why}"))
}
