//! Tokens from the application, cached for all of a client's entities.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::FutureExt;
use parking_lot::Mutex;
use servicebus_message::{BoxError, Error, ErrorKind, clock};
use tokio::time::{Instant, timeout};

use super::Secret;
use crate::slot::{Live, Slot};

const SCOPE: &str = "https://servicebus.azure.net/.default";
/// A token that claims to last longer is refreshed as if it lasted this long.
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

/// A source of access tokens, such as Microsoft Entra ID.
///
/// A client shares one token among all its entities, and asks for the next once half of that token's
/// life has passed. If that fails, it asks again with back-off and uses the old token meanwhile.
#[async_trait]
pub trait TokenProvider: Send + Sync + 'static {
    /// Fetches a token for `scope`, which is `https://servicebus.azure.net/.default`.
    ///
    /// A failure counts as transient. To end the waiting operation at once, as for a wrong secret,
    /// fail with an [`Error`] that is not.
    async fn token(&self, scope: &str) -> Result<AccessToken, BoxError>;
}

/// A token from a [`TokenProvider`]. Its `Debug` output hides the token.
#[derive(Clone, Debug)]
pub struct AccessToken {
    text: Secret,
    expires_at: SystemTime,
}

impl AccessToken {
    /// A JSON web token, or a shared access signature that starts with `SharedAccessSignature `.
    pub fn new(token: impl Into<String>, expires_at: SystemTime) -> Self {
        let text = Secret::new(token);
        Self { text, expires_at }
    }
}

pub(crate) struct TokenCache {
    provider: Arc<dyn TokenProvider>,
    deadline: Duration,
    fresh: Slot<Cached>,
    last_good: Mutex<Option<Arc<Cached>>>,
}

struct Cached {
    text: Secret,
    refresh_at: Instant,
    expires_at: Instant,
}

impl Live for Cached {
    fn is_live(&self) -> bool {
        Instant::now() < self.refresh_at
    }
}

impl TokenCache {
    pub(crate) fn new(provider: Arc<dyn TokenProvider>, deadline: Duration) -> Self {
        Self { provider, deadline, fresh: Slot::default(), last_good: Mutex::new(None) }
    }

    /// A token, and how long it has left.
    pub(crate) async fn token(&self) -> Result<(Secret, Duration), Error> {
        let fetched = self.fresh.get(|| fetch(self.provider.clone(), self.deadline)).await;
        let now = Instant::now();
        let mut last_good = self.last_good.lock();
        let token = match fetched {
            Ok(token) => last_good.insert(token),
            Err(error) => {
                let Some(token) = last_good.as_ref().filter(|token| now < token.expires_at) else {
                    return Err(error);
                };
                tracing::warn!(%error, "keeping the current token, which has not expired yet");
                token
            }
        };
        Ok((token.text.clone(), token.expires_at - now))
    }

    pub(crate) fn forget(&self, refused: &Secret) {
        if self.last_good.lock().take_if(|token| token.text == *refused).is_some() {
            self.fresh.take();
        }
    }
}

async fn fetch(provider: Arc<dyn TokenProvider>, deadline: Duration) -> Result<Cached, Error> {
    let failed =
        |fault: String| Error::new(ErrorKind::Connection, format!("the token provider {fault}"));
    let call = AssertUnwindSafe(async { provider.token(SCOPE).await }).catch_unwind();
    let token = timeout(deadline, call)
        .await
        .map_err(|_| failed(format!("did not answer within {deadline:?}")))?
        .map_err(|_| failed("panicked".into()))?
        .map_err(|cause| match cause.downcast_ref::<Error>() {
            Some(error) if !error.is_transient() => error.clone(),
            _ => failed(format!("failed: {cause}")).with_source(cause),
        })?;
    let life = token.expires_at.duration_since(clock::now());
    let life = life.map_err(|_| failed("returned an expired token".into()))?.min(LONGEST_LIFE);
    let now = Instant::now();
    Ok(Cached { text: token.text, refresh_at: now + life / 2, expires_at: now + life })
}

impl fmt::Debug for TokenCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenCache").finish_non_exhaustive()
    }
}

/// A cache equals only itself.
impl PartialEq for TokenCache {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}
