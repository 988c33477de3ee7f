//! A WebSocket as a byte stream.

use std::future::ready;
use std::io;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::HeaderValue;
use tokio_tungstenite::tungstenite::http::header::SEC_WEBSOCKET_PROTOCOL;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use crate::dialer::{Reader, Writer};

pub(crate) async fn upgrade<S>(stream: S, address: &str) -> Result<(Reader, Writer), Error>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let host = address.strip_suffix(":443").unwrap_or(address);
    let mut request = format!("ws://{host}/$servicebus/websocket").into_client_request()?;
    let protocol = HeaderValue::from_static("AMQPWSB10");
    request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, protocol);
    let (socket, _) = tokio_tungstenite::client_async(request, stream).await?;
    let (sink, source) = socket.split();
    let source = source
        .map_err(io::Error::other)
        .try_filter_map(|message| ready(Ok(message.is_binary().then(|| message.into_data()))));
    let sink = sink
        .sink_map_err(io::Error::other)
        .with(|bytes: Bytes| ready(Ok::<_, io::Error>(Message::Binary(bytes))));
    let writer = SinkWriter::new(CopyToBytes::new(sink));
    Ok((Box::new(StreamReader::new(source)), Box::new(writer)))
}
