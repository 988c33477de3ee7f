//! The one task of a connection. It carries bytes and the time to the state machine, and has no rules.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use servicebus_amqp_proto::client::GRACE;
use servicebus_amqp_proto::frame::MAX_FRAME_SIZE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{coop, yield_now};
use tokio::time::{timeout, timeout_at};

use crate::dialer::{Reader, Writer};
use crate::engine::{Engine, now};
use crate::handshake::Socket;

pub(crate) fn spawn(engine: Arc<Engine>, socket: Socket) {
    tokio::spawn(Driver(engine).run(socket));
}

struct Driver(Arc<Engine>);

impl Driver {
    async fn run(self, Socket { reader, unread, mut writer }: Socket) {
        // Deadlines come last, so that an answer that is here already beats its own.
        let fault = tokio::select! {
            biased;
            Err(fault) = self.write(&mut writer) => Some(fault),
            Err(fault) = self.read(reader, unread) => Some(fault),
            () = coop::unconstrained(self.keep_time()) => None,
        };
        match fault {
            Some(fault) => self.0.abort(fault),
            None => {
                drop(self);
                let _ = timeout(GRACE, writer.shutdown()).await;
            }
        }
    }

    async fn read(&self, mut reader: Reader, mut buffer: BytesMut) -> io::Result<Infallible> {
        loop {
            let used = self.0.update(|state| state.machine.handle_input(&buffer, now()));
            buffer.advance(used);
            buffer.reserve(MAX_FRAME_SIZE);
            if reader.read_buf(&mut buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the broker hung up"));
            }
        }
    }

    async fn write(&self, writer: &mut Writer) -> io::Result<Infallible> {
        let mut out = Vec::new();
        loop {
            self.0.has_output.notified().await;
            // The other tasks that are ready add their frames to the same write.
            yield_now().await;
            self.0.update(|state| state.machine.poll_transmit(&mut out, now()));
            writer.write_all(&out).await?;
            writer.flush().await?;
            out.clear();
            out.shrink_to(4 * MAX_FRAME_SIZE);
            self.0.update(|state| {
                state.machine.handle_sent();
                state.is_writer_awake = false;
            });
        }
    }

    /// Ends when the connection has finished.
    async fn keep_time(&self) {
        while let Some(alarm) = self.0.update(|state| {
            state.machine.handle_timeout(now());
            state.alarm = state.machine.poll_timeout();
            (!state.machine.is_finished()).then_some(state.alarm)
        }) {
            let _ = timeout_at(alarm.into(), self.0.alarm_moved.notified()).await;
        }
    }
}

/// However the task ends, with its runtime too, nothing is left waiting on it.
impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort(io::Error::other("its runtime has shut down"));
        self.0.stopped.cancel();
    }
}
