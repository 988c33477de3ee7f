//! The credential that a client has now, which its user may replace.

use tokio::sync::watch;

use super::Credential;

/// Clones share the credential, and each knows whether it has seen the latest.
#[derive(Clone)]
pub(crate) struct Keyring {
    shared: watch::Sender<Credential>,
    seen: watch::Receiver<Credential>,
}

impl Keyring {
    pub(crate) fn new(credential: Credential) -> Self {
        let (shared, seen) = watch::channel(credential);
        Self { shared, seen }
    }

    pub(crate) fn current(&self) -> Credential {
        self.shared.borrow().clone()
    }

    /// The current credential, which from now on counts as seen.
    pub(crate) fn take_note(&mut self) -> Credential {
        self.seen.borrow_and_update().clone()
    }

    /// The same credential again is no change, and costs no request.
    pub(crate) fn replace(&self, credential: Credential) {
        self.shared.send_if_modified(|held| std::mem::replace(held, credential) != *held);
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.seen.has_changed().unwrap_or(false)
    }

    /// Waits for a credential that has not been seen.
    pub(crate) async fn changed(&mut self) {
        // This holds a sender, so the channel never closes.
        let _ = self.seen.changed().await;
    }
}
