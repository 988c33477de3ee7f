//! The user's code: the forms that it takes, what it is given, and the guards around each call.

mod context;
mod forms;
mod gate;
mod reply_to;
mod router;
mod send;
mod session;
mod user_code;

pub use context::MessageContext;
pub(crate) use forms::{Handler, HandlerSetup, Hooks, Layers, callback};
pub use forms::{HandlerService, MessageHandler};
pub use router::{RouteHandler, Router};
pub use session::SessionContext;
pub(crate) use user_code::{Ready, UserCode, catching, error_type};

/// The methods that act on a session. The context has `link`, `read_state` and `write_state`.
macro_rules! session_methods {
    () => {
        /// Reads the session's state, if it has any.
        ///
        /// Like all state operations, it fails once the session is lost or given up, and with
        /// [`NotAllowed`](crate::ErrorKind::NotAllowed) in a processor without sessions.
        pub async fn session_state(&self) -> Result<Option<bytes::Bytes>, Error> {
            self.read_state().await
        }

        /// Replaces the session's state.
        ///
        /// Until a handler's message is settled, the change is only noted, and reading gives it. It
        /// is stored in one transaction with the settlement, so an attempt that fails leaves none.
        /// After the settlement, in a hook and in receive-and-delete mode it is written at once.
        pub async fn set_session_state(&self, state: impl Into<bytes::Bytes>) -> Result<(), Error> {
            self.write_state(Some(state.into())).await
        }

        /// Removes the session's state.
        pub async fn clear_session_state(&self) -> Result<(), Error> {
            self.write_state(None).await
        }

        /// Reads the session's state as JSON, if it has any.
        pub async fn session_state_json<T: serde::de::DeserializeOwned>(
            &self,
        ) -> Result<Option<T>, Error> {
            let state = self.session_state().await?.filter(|state| !state.is_empty());
            state
                .map(|state| serde_json::from_slice(&state))
                .transpose()
                .map_err(|error| servicebus_message::invalid_json("the session's state", error))
        }

        /// Replaces the session's state with `state` as JSON.
        pub async fn set_session_state_json(
            &self,
            state: &impl serde::Serialize,
        ) -> Result<(), Error> {
            let encoded = serde_json::to_vec(state).map_err(|error| {
                let text = format!("the session's state cannot be written as JSON: {error}");
                Error::new(crate::ErrorKind::InvalidBody, text)
            })?;
            self.set_session_state(encoded).await
        }

        /// Gives the session up once its current work is settled. Without sessions it does nothing.
        pub fn release_session(&self) {
            self.link().release_session();
        }
    };
}
use session_methods;
