//! The signals by which a terminal or an orchestrator asks a service to end.

use std::{future::pending, io};

use tokio::runtime::Handle;

/// Resolves at the first SIGINT or SIGTERM, or on Windows at Ctrl-C.
///
/// Called inside a runtime, it listens at once, so a signal that comes before it is awaited is not
/// missed. From then on these signals no longer end the process by themselves.
///
/// # Panics
///
/// Like tokio's signals, if the runtime was built without its I/O driver.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    let listening = Handle::try_current().is_ok().then(listen);
    async move {
        match listening.unwrap_or_else(listen) {
            Ok(signal) => signal.await,
            Err(error) => {
                tracing::error!(%error, "cannot listen for signals, so they will not start a drain");
                pending().await
            }
        }
    }
}

#[cfg(unix)]
fn listen() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn listen() -> io::Result<impl Future<Output = ()>> {
    let mut ctrl_c = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        ctrl_c.recv().await;
    })
}
