//! Cutting a byte stream into frames, and reading their performatives.

use super::field::{Field, MAX_DEPTH, code};
use super::writer::Writer;
use crate::condition::{Condition, Refusal};

pub(crate) const AMQP_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
pub(crate) const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
pub(crate) const HEARTBEAT: &[u8; 8] = &[0, 0, 0, 8, 2, 0, 0, 0];
pub(crate) const MAX_FRAME_SIZE: usize = 65_536;

pub(crate) struct Frame<'a> {
    pub channel: u16,
    pub performative: Performative<'a>,
}

pub(crate) enum Performative<'a> {
    Heartbeat,
    SaslInit { mechanism: &'a str, response: &'a [u8] },
    Open(Open),
    Begin(Begin),
    Attach(Attach<'a>),
    Flow(Flow),
    Transfer(Transfer<'a>),
    Disposition(Disposition<'a>),
    Detach { handle: u32, closed: bool },
    End,
    Close,
}

pub(crate) struct Open {
    pub max_frame_size: u32,
    pub channel_max: u16,
    pub idle_timeout: u32,
}

pub(crate) struct Begin {
    pub next_outgoing_id: u32,
    pub incoming_window: u32,
    pub handle_max: u32,
}

pub(crate) struct Attach<'a> {
    /// The encoded fields, for reading again when the answer is due.
    pub raw: &'a [u8],
    pub name: &'a str,
    pub handle: u32,
    pub peer_receives: bool,
    pub snd_settle_mode: Option<u8>,
    pub rcv_settle_mode: Option<u8>,
    pub source: Field<'a>,
    pub target: Field<'a>,
    pub initial_delivery_count: u32,
    pub properties: Field<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct Flow {
    pub next_incoming_id: Option<u32>,
    pub incoming_window: u32,
    pub handle: Option<u32>,
    pub delivery_count: Option<u32>,
    pub link_credit: Option<u32>,
    pub drain: bool,
    pub echo: bool,
}

pub(crate) struct Transfer<'a> {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    pub message_format: u32,
    pub settled: bool,
    pub more: bool,
    pub aborted: bool,
    pub payload: &'a [u8],
}

pub(crate) struct Disposition<'a> {
    pub from_receiver: bool,
    pub first: u32,
    pub last: u32,
    pub settled: bool,
    pub state: Field<'a>,
}

fn malformed(what: &str) -> Refusal {
    Condition::DecodeError.because(format!("The frame is malformed: {what}."))
}

/// Takes the next frame off `input`, or nothing if it has not all arrived.
pub(crate) fn take_frame<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, Refusal> {
    let Some(&size) = input.first_chunk() else {
        return Ok(None);
    };
    let size = u32::from_be_bytes(size) as usize;
    if !(8..=MAX_FRAME_SIZE).contains(&size) {
        return Err(Condition::FramingError.because(format!(
            "A frame of {size} bytes is outside the limits of 8 and {MAX_FRAME_SIZE}."
        )));
    }
    let Some(frame) = input.split_off(..size) else {
        return Ok(None);
    };
    let body = frame.get(usize::from(frame[4]) * 4..).filter(|_| frame[4] >= 2);
    let body = body.ok_or_else(|| malformed("its data offset is out of range"))?;
    Ok(Some(Frame {
        channel: u16::from_be_bytes([frame[6], frame[7]]),
        performative: read_performative(body)?,
    }))
}

fn read_performative(mut body: &[u8]) -> Result<Performative<'_>, Refusal> {
    if body.is_empty() {
        return Ok(Performative::Heartbeat);
    }
    let (code, list) = Field::take(&mut body)
        .filter(|performative| performative.is_well_formed())
        .and_then(Field::composite)
        .filter(|(_, list)| list.list().is_some())
        .ok_or_else(|| malformed(&format!("bad encoding, or over {MAX_DEPTH} levels deep")))?;
    read_fields(code, list, body).ok_or_else(|| {
        malformed(&format!("performative {code:#x} is unknown or lacks a mandatory field"))
    })
}

fn read_fields<'a>(code: u8, list: Field<'a>, payload: &'a [u8]) -> Option<Performative<'a>> {
    Some(match code {
        code::SASL_INIT => {
            let [mechanism, response] = list.fields();
            Performative::SaslInit {
                mechanism: mechanism.text()?,
                response: response.binary().unwrap_or_default(),
            }
        }
        code::OPEN => {
            let [_, _, max_frame_size, channel_max, idle_timeout] = list.fields();
            Performative::Open(Open {
                max_frame_size: max_frame_size.integer().unwrap_or(u32::MAX),
                channel_max: channel_max.integer().unwrap_or(u16::MAX),
                idle_timeout: idle_timeout.integer().unwrap_or(0),
            })
        }
        code::BEGIN => {
            let [_, next_outgoing_id, incoming_window, _, handle_max] = list.fields();
            Performative::Begin(Begin {
                next_outgoing_id: next_outgoing_id.integer()?,
                incoming_window: incoming_window.integer()?,
                handle_max: handle_max.integer().unwrap_or(u32::MAX),
            })
        }
        code::ATTACH => Performative::Attach(Attach::read(list)?),
        code::FLOW => {
            let [next_id, window, _, _, handle, count, credit, _, drain, echo] = list.fields();
            Performative::Flow(Flow {
                next_incoming_id: next_id.integer(),
                incoming_window: window.integer()?,
                handle: handle.integer(),
                delivery_count: count.integer(),
                link_credit: credit.integer(),
                drain: drain.is_true(),
                echo: echo.is_true(),
            })
        }
        code::TRANSFER => {
            let [handle, id, _, format, settled, more, _, _, _, aborted] = list.fields();
            Performative::Transfer(Transfer {
                handle: handle.integer()?,
                delivery_id: id.integer(),
                message_format: format.integer().unwrap_or(0),
                settled: settled.is_true(),
                more: more.is_true(),
                aborted: aborted.is_true(),
                payload,
            })
        }
        code::DISPOSITION => {
            let [role, first, last, settled, state] = list.fields();
            Performative::Disposition(Disposition {
                from_receiver: role.boolean()?,
                first: first.integer()?,
                last: last.integer().or(first.integer())?,
                settled: settled.is_true(),
                state,
            })
        }
        code::DETACH => {
            let [handle, closed] = list.fields();
            Performative::Detach { handle: handle.integer()?, closed: closed.is_true() }
        }
        code::END => Performative::End,
        code::CLOSE => Performative::Close,
        _ => return None,
    })
}

impl<'a> Attach<'a> {
    pub fn read(list: Field<'a>) -> Option<Self> {
        let [name, handle, role, snd, rcv, source, target, _, _, count, .., properties] =
            list.fields::<14>();
        Some(Self {
            raw: list.raw,
            name: name.text()?,
            handle: handle.integer()?,
            peer_receives: role.boolean()?,
            snd_settle_mode: snd.integer(),
            rcv_settle_mode: rcv.integer(),
            source,
            target,
            initial_delivery_count: count.integer().unwrap_or(0),
            properties,
        })
    }

    /// The terminus at the broker's end.
    pub fn node(&self) -> Field<'a> {
        match self.peer_receives {
            true => self.source,
            false => self.target,
        }
    }
}

/// The address of a source or target.
pub(crate) fn address_of(terminus: Field<'_>) -> Option<&str> {
    let [address] = terminus.composite()?.1.fields();
    address.text()
}

/// Appends a frame whose body is a performative and whatever `payload` adds, and gives its size.
pub(crate) fn write_frame(
    bytes: &mut Vec<u8>,
    channel: u16,
    performative: u8,
    fields: impl FnOnce(&mut Writer),
    payload: impl FnOnce(&mut Vec<u8>),
) -> usize {
    let start = bytes.len();
    let is_sasl = performative >= code::SASL_MECHANISMS;
    let [high, low] = channel.to_be_bytes();
    bytes.extend_from_slice(&[0, 0, 0, 0, 2, u8::from(is_sasl), high, low]);
    Writer::new(bytes).descriptor(performative).list(fields);
    payload(bytes);
    let size = bytes.len() - start;
    bytes[start..start + 4].copy_from_slice(&(size as u32).to_be_bytes());
    size
}
