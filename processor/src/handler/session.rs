//! What a session hook is given.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use servicebus_message::{Error, ErrorKind};

use super::{UserCode, session_methods};
use crate::{
    control::{Control, processor_methods},
    delivery::Link,
};

/// A held session, as its hooks see it.
#[derive(Clone)]
pub struct SessionContext {
    link: Arc<Link>,
    /// A clone that a handler uses later must not wait for that handler's own transaction.
    hook: Weak<RunningHook>,
}

/// It lives as long as the call of the hook.
pub(super) struct RunningHook(pub(super) Arc<UserCode>);

impl SessionContext {
    pub(super) fn new(link: Arc<Link>, hook: &Arc<RunningHook>) -> Self {
        Self { link, hook: Arc::downgrade(hook) }
    }

    /// The session's id.
    pub fn session_id(&self) -> &str {
        self.link.session_id().unwrap_or_default()
    }

    /// Whether the session is still ours. In the closing hook of a lost session it is not.
    pub fn is_held(&self) -> bool {
        self.link.loss().is_none()
    }

    session_methods!();
    processor_methods!();

    fn link(&self) -> &Link {
        &self.link
    }

    fn control(&self) -> &Arc<Control> {
        &self.link.consumer.control
    }

    async fn read_state(&self) -> Result<Option<Bytes>, Error> {
        self.catch_up().await?;
        self.link.session_state().await
    }

    async fn write_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        // A state that stayed pending would overwrite this one.
        self.link.doubt_state();
        self.catch_up().await?;
        self.link.set_session_state(state).await
    }

    async fn catch_up(&self) -> Result<(), Error> {
        let hook = self.hook.upgrade().filter(|_| self.is_held());
        let Some(store) = hook.as_ref().and_then(|it| it.0.unit_of_work.as_deref()) else {
            return Ok(());
        };
        self.link.catch_up(store).await.map_err(|error| match error.downcast::<Error>() {
            Ok(error) => *error,
            Err(error) => Error::new(ErrorKind::Database, error.to_string()),
        })
    }
}

impl fmt::Debug for SessionContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SessionContext").field(&self.session_id()).finish()
    }
}
