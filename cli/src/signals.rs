//! SIGINT and SIGTERM: the first asks the command to drain, and the second ends it at once.

use std::io;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// `timeout` signals its child and then its whole group. Two signals this close count as one.
const ECHO: Duration = Duration::from_millis(100);

/// Runs a command, whose token is cancelled by the first signal. Gives `None` after a second.
pub async fn drained_on_signal<F: Future>(
    command: impl FnOnce(CancellationToken) -> F,
) -> io::Result<Option<F::Output>> {
    let mut signals = Signals::listen()?;
    let interrupted = CancellationToken::new();
    let twice = async {
        signals.next().await;
        interrupted.cancel();
        let echoes = async {
            loop {
                signals.next().await;
            }
        };
        let _ = timeout(ECHO, echoes).await;
        signals.next().await;
    };
    Ok(tokio::select! {
        output = command(interrupted.clone()) => Some(output),
        () = twice => None,
    })
}

#[cfg(unix)]
struct Signals(tokio::signal::unix::Signal, tokio::signal::unix::Signal);

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak);

impl Signals {
    #[cfg(unix)]
    fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    #[cfg(windows)]
    fn listen() -> io::Result<Self> {
        use tokio::signal::windows::{ctrl_break, ctrl_c};
        Ok(Self(ctrl_c()?, ctrl_break()?))
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
