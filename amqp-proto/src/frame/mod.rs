//! Frames: cutting a byte stream into them, and their performatives with named fields.

mod composite;
mod types;

pub use composite::{Composite, Field, code};
pub use types::*;

use crate::codec::{Item, MAX_IMPLIED, Malformed, Writer};

/// What opens a connection, or the part of it that follows SASL.
pub const AMQP_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
/// What opens the SASL exchange.
pub const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
/// An empty frame.
pub const HEARTBEAT: &[u8; 8] = &[0, 0, 0, 8, 2, 0, 0, 0];
/// The largest frame that we take or send.
pub const MAX_FRAME_SIZE: usize = 65_536;
/// The standard's floor for a peer's largest frame.
pub const MIN_FRAME_SIZE: usize = 512;
const HEADER_SIZE: usize = 8;

/// A frame that has been checked, and read in place.
#[derive(Clone, Debug)]
pub struct Frame<'a> {
    /// The sender's number for the session.
    pub channel: u16,
    /// What the frame says.
    pub performative: Performative<'a>,
    /// What follows the performative: part of a message, in a transfer.
    pub payload: &'a [u8],
}

/// Why bytes are no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadFrame {
    /// It claims this many bytes, which is outside the limits.
    Size(usize),
    /// Its data offset lies outside it.
    Offset,
    /// A value in it is invalid.
    Encoding(Malformed),
    /// It holds no performative that we know, or one that lacks a mandatory field.
    Performative,
}

impl std::fmt::Display for BadFrame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Size(size) => write!(
                f,
                "{size} bytes are not an AMQP frame, which has {HEADER_SIZE} to {MAX_FRAME_SIZE}"
            ),
            Self::Offset => f.write_str("a frame's data offset is out of range"),
            Self::Encoding(fault) => write!(f, "a frame is badly encoded: {fault}"),
            Self::Performative => {
                f.write_str("a frame's performative is unknown, or lacks a mandatory field")
            }
        }
    }
}

impl std::error::Error for BadFrame {}

macro_rules! performatives {
    ($($name:ident($type:ty),)*) => {
        /// The body of a frame.
        #[derive(Clone, Debug)]
        pub enum Performative<'a> {
            /// An empty frame, which shows that the peer lives.
            Heartbeat,
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($type),)*
        }

        impl<'a> Performative<'a> {
            #[inline]
            fn read((code, list): (u8, Item<'a>)) -> Option<Self> {
                match code {
                    _ if !list.is_list() => None,
                    $($name::CODE => Some(Self::$name($name::from_list(list)?.into())),)*
                    _ => None,
                }
            }
        }
    };
}

// The large ones are rare, and boxed so that they do not slow the others.
performatives! {
    Open(Box<Open<'a>>), Begin(Box<Begin<'a>>), Attach(Box<Attach<'a>>), Flow(Flow<'a>),
    Transfer(Transfer<'a>), Disposition(Disposition<'a>), Detach(Detach<'a>), End(End<'a>),
    Close(Close<'a>), SaslMechanisms(SaslMechanisms<'a>), SaslInit(SaslInit<'a>),
    SaslOutcome(SaslOutcome<'a>),
}

impl<'a> Frame<'a> {
    /// Takes the next frame off `input`, or nothing if it has not all arrived.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Result<Option<Self>, BadFrame> {
        let Some(&size) = input.first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes(size) as usize;
        if !(HEADER_SIZE..=MAX_FRAME_SIZE).contains(&size) {
            return Err(BadFrame::Size(size));
        }
        let Some(frame) = input.split_off(..size) else {
            return Ok(None);
        };
        let offset = Some(usize::from(frame[4]) * 4).filter(|offset| *offset >= HEADER_SIZE);
        let mut body = offset.and_then(|offset| frame.get(offset..)).ok_or(BadFrame::Offset)?;
        let performative = match body {
            [] => Performative::Heartbeat,
            _ => Item::read_composite(&mut body, &mut { MAX_IMPLIED })
                .map_err(BadFrame::Encoding)?
                .and_then(Performative::read)
                .ok_or(BadFrame::Performative)?,
        };
        let channel = u16::from_be_bytes([frame[6], frame[7]]);
        Ok(Some(Self { channel, performative, payload: body }))
    }
}

/// Appends a frame that holds only `performative`.
pub fn write<'a, P: Composite<'a>>(out: &mut Vec<u8>, channel: u16, performative: &P) {
    write_with(out, channel, performative, |_| {});
}

/// Appends a frame with `performative` and whatever `payload` adds, and gives its size.
pub fn write_with<'a, P: Composite<'a>>(
    out: &mut Vec<u8>,
    channel: u16,
    performative: &P,
    payload: impl FnOnce(&mut Vec<u8>),
) -> usize {
    wrap(out, channel, P::CODE >= code::SASL_MECHANISMS, |out| {
        performative.write(&mut Writer::new(out));
        payload(out);
    })
}

/// Puts a frame's header before what `body` appends, and gives the frame's size.
pub(crate) fn wrap(
    out: &mut Vec<u8>,
    channel: u16,
    is_sasl: bool,
    body: impl FnOnce(&mut Vec<u8>),
) -> usize {
    let start = out.len();
    let [high, low] = channel.to_be_bytes();
    out.extend([0, 0, 0, 0, 2, u8::from(is_sasl), high, low]);
    body(out);
    let size = out.len() - start;
    out[start..start + 4].copy_from_slice(&(size as u32).to_be_bytes());
    size
}
