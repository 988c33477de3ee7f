//! An HTTP proxy on loopback, whose every tunnel leads to one server.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{self, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

/// It lives as long as its runtime.
pub struct Proxy {
    /// Where it listens.
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    /// The answer that opens a tunnel.
    pub const OK: &str = "HTTP/1.1 200 Connection established\r\nVia: 1.1 test\r\n\r\n";

    /// Starts a proxy that gives `answer` to each request. If that is [`OK`](Self::OK), it then
    /// connects to `server`, whatever the request named.
    pub async fn start(server: SocketAddr, answer: impl Into<Arc<str>>) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let proxy = Self { address: listener.local_addr()?, requests: Arc::default() };
        let (requests, answer) = (Arc::clone(&proxy.requests), answer.into());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, server, Arc::clone(&answer), Arc::clone(&requests)));
            }
        });
        Ok(proxy)
    }

    /// The head of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().expect("no holder panics").clone()
    }
}

async fn serve(
    client: TcpStream,
    server: SocketAddr,
    answer: Arc<str>,
    requests: Arc<Mutex<Vec<String>>>,
) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    requests.lock().expect("no holder panics").push(head);
    client.write_all(answer.as_bytes()).await?;
    if *answer == *Proxy::OK {
        io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?;
    }
    Ok(())
}
