//! What a session hook is given.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use servicebus_message::Error;

use super::session_methods;
use crate::{
    control::{Control, processor_methods},
    delivery::Link,
};

/// A held session, as its hooks see it.
#[derive(Clone)]
pub struct SessionContext(pub(crate) Arc<Link>);

impl SessionContext {
    /// The session's id.
    pub fn session_id(&self) -> &str {
        self.0.session_id().unwrap_or_default()
    }

    /// Whether the session is still ours. In the closing hook of a lost session it is not.
    pub fn is_held(&self) -> bool {
        self.0.loss().is_none()
    }

    session_methods!();
    processor_methods!();

    fn link(&self) -> &Link {
        &self.0
    }

    fn control(&self) -> &Arc<Control> {
        &self.0.consumer.control
    }

    async fn read_state(&self) -> Result<Option<Bytes>, Error> {
        self.0.session_state().await
    }

    async fn write_state(&self, state: Option<Bytes>) -> Result<(), Error> {
        self.0.set_session_state(state).await
    }
}

impl fmt::Debug for SessionContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SessionContext").field(&self.session_id()).finish()
    }
}
