use std::time::Duration;

use servicebus_message::{Error, ErrorKind};
use tokio::time::sleep;
use uuid::Uuid;

use crate::{AbandonOptions, Outcome, Settler, back_off};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The way to settle a message when its link could not: by its lock token.
pub struct Fallback<'a> {
    /// Where the request goes.
    pub settler: &'a dyn Settler,
    /// The message's lock token, if its broker gives any.
    pub token: Option<Uuid>,
    /// Whether the message's lock is a session's, and so ends with the link.
    pub in_session: bool,
    /// Called each time the broker says that it is busy.
    pub throttled: &'a (dyn Fn() + Sync),
}

impl Fallback<'_> {
    /// Takes over a settlement that failed on its link, and tries it until `lock_lost` resolves.
    ///
    /// It gives the outcome that the broker confirmed. A token cannot release, so that becomes an
    /// abandon: the delivery would be counted anyway once the lock ran out.
    pub async fn take_over(
        &self,
        outcome: Outcome,
        link_error: Error,
        lock_lost: impl Future<Output = Error>,
    ) -> Result<Outcome, Error> {
        let link_is_gone = link_error.kind() == ErrorKind::Connection;
        let can_retry = match self.in_session {
            true => link_error.kind() == ErrorKind::Busy,
            false => link_error.is_transient(),
        };
        let token = match self.token {
            Some(token) if can_retry => token,
            _ if link_is_gone => return Err(self.lost_with_link(&link_error)),
            _ => return Err(link_error),
        };
        let outcome = match outcome {
            Outcome::Release => Outcome::Abandon(AbandonOptions::new()),
            other => other,
        };
        let mut unanswered = left_unanswered(&link_error);
        let result = tokio::select! {
            biased;
            lost = lock_lost => Err(lost),
            result = self.retry(token, &outcome, link_error, &mut unanswered) => result,
        };
        // After an unanswered attempt, a lost lock may only mean that the attempt worked.
        result.map(|()| outcome).map_err(|error| unanswered.unwrap_or(error))
    }

    async fn retry(
        &self,
        token: Uuid,
        outcome: &Outcome,
        mut error: Error,
        unanswered: &mut Option<Error>,
    ) -> Result<(), Error> {
        let mut failures = 0;
        while error.is_transient() {
            let busy = error.kind() == ErrorKind::Busy;
            if busy {
                (self.throttled)();
            }
            if busy || failures > 0 {
                sleep(back_off(FIRST_PAUSE, LONGEST_PAUSE, failures)).await;
            }
            failures += 1;
            // If the lock's end cuts this attempt short, nobody knows what became of it.
            let before = unanswered.replace(unknown(&"the lock ran out before the answer came"));
            error = match self.settler.settle(token, outcome).await {
                Ok(()) => return Ok(()),
                Err(error) => error,
            };
            *unanswered = before.or_else(|| left_unanswered(&error));
        }
        Err(error)
    }

    fn lost_with_link(&self, cause: &Error) -> Error {
        let kind = match self.in_session {
            true => ErrorKind::SessionLockLost,
            false => ErrorKind::LockLost,
        };
        Error::new(kind, format!("the lock ended with its link: {cause}"))
    }
}

fn left_unanswered(error: &Error) -> Option<Error> {
    match error.kind() {
        ErrorKind::OutcomeUnknown => Some(error.clone()),
        ErrorKind::Timeout => Some(unknown(error)),
        _ => None,
    }
}

fn unknown(cause: &dyn std::fmt::Display) -> Error {
    let text = format!("the settlement may or may not have taken effect: {cause}");
    Error::new(ErrorKind::OutcomeUnknown, text)
}
