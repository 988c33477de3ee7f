//! fe2o3-amqp opens the connection: protocol headers, SASL and our Open. Then it hands the socket back.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use bytes::{Bytes, BytesMut};
use fe2o3_amqp::connection::OpenError;
use fe2o3_amqp::frames::amqp::{Frame as TheirFrame, FrameBody};
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::transport::Transport;
use fe2o3_amqp::transport::protocol_header::ProtocolHeaderCodec;
use fe2o3_amqp_types::definitions::Fields;
use fe2o3_amqp_types::performatives::Open;
use fe2o3_amqp_types::sasl::SaslCode;
use fe2o3_amqp_types::states::ConnectionState;
use futures::SinkExt;
use servicebus_amqp_proto::client::CHANNEL_MAX;
use servicebus_amqp_proto::frame::{AMQP_HEADER, Frame, MAX_FRAME_SIZE, Performative};
use servicebus_message::{Error, ErrorKind, clock};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::codec::{Decoder, FramedRead, FramedWrite};
use tokio_util::io::StreamReader;

use crate::dialer::{Reader, Writer};
use crate::errors::lost;

/// A stream on which our Open has been sent.
pub(crate) struct Socket {
    pub(crate) reader: Reader,
    /// What has been read beyond the broker's protocol header.
    pub(crate) unread: BytesMut,
    pub(crate) writer: Writer,
}

pub(crate) async fn handshake(
    (reader, writer): (Reader, Writer),
    hostname: &str,
    profile: SaslProfile,
    idle_timeout: Duration,
) -> Result<Socket, Error> {
    let gate = Gate { reader: StreamReader::new(FramedRead::new(reader, Checker)), writer };
    let Gate { reader, writer } =
        negotiate(gate, hostname, profile, idle_timeout).await.map_err(explain)?;
    let mut checked = reader.into_inner();
    let unread = checked.read_buffer_mut().split();
    Ok(Socket { reader: checked.into_inner(), unread, writer })
}

async fn negotiate(
    gate: Gate,
    hostname: &str,
    profile: SaslProfile,
    idle_timeout: Duration,
) -> Result<Gate, OpenError> {
    let mut builder = fe2o3_amqp::Connection::builder()
        .container_id(clock::new_uuid().to_string())
        .hostname(hostname)
        .sasl_hostname(hostname)
        .max_frame_size(MAX_FRAME_SIZE as u32)
        .channel_max(CHANNEL_MAX)
        .properties(identification());

    let (reader, writer) = tokio::io::split(gate);
    let writer = FramedWrite::new(writer, ProtocolHeaderCodec::new());
    let reader = FramedRead::new(reader, ProtocolHeaderCodec::new());
    let mut sasl = Transport::negotiate_sasl_header(writer, reader).await?;
    builder.negotiate_sasl(&mut sasl, profile).await?;

    let (writer, reader) = sasl.into_framed_codec();
    let writer = writer.map_encoder(|_| ProtocolHeaderCodec::new());
    let reader = reader.map_decoder(|_| ProtocolHeaderCodec::new());
    let mut state = ConnectionState::Start;
    let mut amqp = Transport::negotiate_amqp_header(writer, reader, &mut state, None).await?;

    // The broker is asked for a sign of life well before we would give up on it.
    let millis = u32::try_from(idle_timeout.as_millis() * 2 / 3).unwrap_or(u32::MAX);
    let open = Open { idle_time_out: Some(millis), ..builder.into() };
    amqp.send(TheirFrame::new(0u16, FrameBody::Open(open))).await?;
    let (writer, reader) = amqp.into_framed_codec();
    Ok(reader.into_inner().unsplit(writer.into_inner()))
}

fn identification() -> Fields {
    let properties = [
        ("product", "servicebus-processor"),
        ("version", env!("CARGO_PKG_VERSION")),
        ("platform", std::env::consts::OS),
        ("framework", "rust"),
    ];
    properties.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn explain(fault: OpenError) -> Error {
    match fault {
        OpenError::NotImplemented(_) | OpenError::ProtocolHeaderMismatch(_) => {
            let text = format!("it does not offer AMQP 1.0 with our SASL mechanism: {fault}");
            Error::new(ErrorKind::Connection, text).lasting()
        }
        OpenError::SaslError { code: SaslCode::SysTemp, .. } => {
            Error::new(ErrorKind::Connection, "the broker can't check credentials at the moment")
        }
        OpenError::SaslError { .. } => Error::new(
            ErrorKind::Unauthorized,
            "the broker refused the user name and password, or needs them",
        ),
        OpenError::Io(fault) => lost(fault.into()),
        other => lost(io::Error::other(other.to_string()).into()),
    }
}

/// The socket as fe2o3 sees it: one checked header or frame for each read, and never a byte more.
struct Gate {
    reader: StreamReader<FramedRead<Reader, Checker>, Bytes>,
    writer: Writer,
}

/// fe2o3's decoder allocates a declared length before it has seen the bytes, so ours looks first.
struct Checker;

impl Decoder for Checker {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let broken = |what: &dyn fmt::Display| {
            let text = format!("the broker broke the AMQP protocol: {what}");
            io::Error::new(io::ErrorKind::InvalidData, text)
        };
        let mut rest = &buffer[..];
        let is_whole = if rest.starts_with(b"AMQP") {
            rest.split_off(..AMQP_HEADER.len()).is_some()
        } else {
            match Frame::take(&mut rest).map_err(|fault| broken(&fault))? {
                None => false,
                Some(Frame {
                    performative: Performative::SaslMechanisms(_) | Performative::SaslOutcome(_),
                    payload: [],
                    ..
                }) => true,
                Some(_) => return Err(broken(&"it sent a frame that SASL has no place for")),
            }
        };
        let length = buffer.len() - rest.len();
        Ok(is_whole.then(|| buffer.split_to(length).freeze()))
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").finish_non_exhaustive()
    }
}

impl AsyncRead for Gate {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

impl AsyncWrite for Gate {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
