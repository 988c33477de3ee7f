//! Waits that fail a test instead of hanging it. Each suite sets its own patience.

use std::panic::Location;
use std::time::Duration;

use servicebus_processor::{ReceivedMessage, Receiver};
use tokio::time::timeout;

/// Awaits `future`, or panics with the place of the call.
#[track_caller]
pub fn within<F: IntoFuture>(patience: Duration, future: F) -> impl Future<Output = F::Output> {
    let caller = Location::caller();
    async move {
        let result = timeout(patience, future).await;
        result.unwrap_or_else(|_| panic!("the wait at {caller} never ended"))
    }
}

/// Receives one message, or panics.
pub async fn next_within(patience: Duration, receiver: &Receiver) -> ReceivedMessage {
    let mut messages = receiver.receive(1, patience).await.expect("receiving failed");
    messages.pop().expect("no message came")
}
