//! What handlers, hooks and the error handler are given.

/// The methods that every context has. `$pipeline` leads from the context to its pipeline.
macro_rules! processor_methods {
    ($($pipeline:tt)+) => {
        /// The path of the queue or subscription.
        pub fn entity_path(&self) -> &str {
            &self.$($pipeline)+.entity_path
        }

        /// The namespace's host name.
        pub fn namespace(&self) -> &str {
            &self.$($pipeline)+.namespace
        }

        /// The processor, to stop, close or inspect it. This handle does not keep it alive.
        pub fn processor(&self) -> $crate::ProcessorAsyncClient {
            $crate::ProcessorAsyncClient::borrowing(&self.$($pipeline)+)
        }

        /// Waits until the processor begins to close, so that long work can end before the drain
        /// timeout cuts it off. A `stop()` is only a pause, and does not end this wait.
        pub async fn stopping(&self) {
            self.processor().stopping().await;
        }
    };
}

/// The methods that act on a session. The context has `read_state` and `write_state`, and `$channel`
/// leads from it to its channel.
macro_rules! session_methods {
    ($($channel:tt)+) => {
        /// Reads the session's state, if it has any.
        ///
        /// Like all state operations, it fails once the session is lost or given up, and with
        /// [`NotAllowed`](crate::ErrorKind::NotAllowed) in a processor without sessions.
        pub async fn session_state(&self) -> Result<Option<bytes::Bytes>, Error> {
            self.read_state().await
        }

        /// Replaces the session's state.
        ///
        /// In a handler of an [atomic](crate::ProcessorBuilder::atomic) processor, the change is
        /// stored with the message's settlement, and reading gives it at once.
        pub async fn set_session_state(&self, state: impl Into<bytes::Bytes>) -> Result<(), Error> {
            self.write_state(Some(state.into())).await
        }

        /// Removes the session's state.
        pub async fn clear_session_state(&self) -> Result<(), Error> {
            self.write_state(None).await
        }

        /// Reads the session's state as JSON, if it has any.
        pub async fn session_state_json<T: serde::de::DeserializeOwned>(&self) -> Result<Option<T>, Error> {
            let state = self.session_state().await?.filter(|state| !state.is_empty());
            state.map(|state| serde_json::from_slice(&state)).transpose().map_err(super::invalid_state)
        }

        /// Replaces the session's state with `state` as JSON.
        pub async fn set_session_state_json(&self, state: &impl serde::Serialize) -> Result<(), Error> {
            let encoded = serde_json::to_vec(state).map_err(super::invalid_state)?;
            self.set_session_state(encoded).await
        }

        /// Gives the session up once its current work is settled. Without sessions it does nothing.
        pub fn release_session(&self) {
            self.$($channel)+.release_session();
        }
    };
}

mod attempt;
mod error;
mod message;
mod send;
mod session;

use servicebus_message::{Error, ErrorKind};

pub(crate) use attempt::Attempt;
pub(crate) use error::SharedError;
pub use error::{ErrorContext, ErrorSource};
pub use message::MessageContext;
pub use session::SessionContext;

fn invalid_state(error: serde_json::Error) -> Error {
    Error::new(
        ErrorKind::InvalidBody,
        format!("the session's state is not the JSON expected: {error}"),
    )
}
